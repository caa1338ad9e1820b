//! The types that kernels keep in registers.

use cubecl::prelude::*;

/// Four neighbours in a row, which is what kernels load, encode and store at a time.
pub(crate) type Vec4 = Vector<f32, Const<4>>;
pub(crate) type UVec4 = Vector<u32, Const<4>>;

/// For each product of 16 weight rows by 8 input rows: a lane's two of the first by two of the second.
pub(crate) type Sums<C> = Sequence<Array<Vector<C, Const<2>>>>;

#[cube]
pub(crate) fn zeroed(#[comptime] count: usize) -> Array<f32> {
    let mut sums = Array::<f32>::new(count);
    #[unroll]
    for i in 0..count {
        sums[i] = 0.0f32;
    }
    sums
}

#[cube]
pub(crate) fn zeroed_sums<C: Numeric>(#[comptime] products: usize) -> Sums<C> {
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

/// `value` in a lane's own register, as `CUBE_POS_Z` is 0. An instruction takes only one operand
/// that is constant or the same for all lanes.
#[cube]
pub(crate) fn opaque(#[comptime] value: u32) -> u32 {
    (CUBE_POS_Z & UNIT_POS_X) ^ value
}
