//! The sums that tensor cores add to.

use cubecl::prelude::*;

/// For each product of 16 weight rows by 8 input rows: a lane's two of the first by two of the second.
pub(super) type Sums<C> = Sequence<Array<Vector<C, Const<2>>>>;

#[cube]
pub(super) fn zeroed_sums<C: Numeric>(#[comptime] products: usize) -> Sums<C> {
    let mut sums = Sequence::new();
    #[unroll]
    for _product in 0..products {
        let mut sum = Array::<Vector<C, Const<2>>>::new(2usize);
        sum[0usize] = Vector::new(C::from_int(0));
        sum[1usize] = Vector::new(C::from_int(0));
        sums.push(sum);
    }
    sums
}
