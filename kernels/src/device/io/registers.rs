//! The types that kernels keep in registers.

use cubecl::prelude::*;

/// Four neighbours in a row, which is what kernels load, encode and store at a time.
pub(crate) type Vec4 = Vector<f32, Const<4>>;
pub(crate) type UVec4 = Vector<u32, Const<4>>;

/// Tensor-core accumulators. Of each product of 16 weight rows by 8 input rows, a lane holds 2 by 2
/// sums.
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

/// `value`, which the compiler cannot tell is constant (`CUBE_POS_Z` is always 0). That keeps it in
/// a register, as an instruction takes only one operand that is constant or uniform.
#[cube]
pub(crate) fn opaque(#[comptime] value: u32) -> u32 {
    (CUBE_POS_Z & UNIT_POS_X) ^ value
}
