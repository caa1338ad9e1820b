//! Turning rows into lanes.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use pulp::Simd;

use crate::host::{runtime::memory::Aligned, simd::lanes::alternate};

/// The values of a row that are moved at once. Shuffles are quick within this many lanes.
pub(crate) const VEC4: usize = 4;

/// Makes `count` columns, each with a value of every row. Rows start `stride` apart in `values`.
/// It reads and writes whole vec4s.
#[inline(always)]
pub(crate) fn transpose<S: Simd, T: Pod, const VECTORS: usize>(
    simd: S,
    values: &[T],
    stride: usize,
    count: usize,
    columns: &mut Aligned,
) {
    let (values, lanes) = (cast_slice::<_, f32>(values), S::F32_LANES);
    let columns = &mut columns.vectors_mut::<S::f32s, VECTORS>()[..count.next_multiple_of(VEC4)];
    assert!((VECTORS * lanes - 1) * stride + columns.len() <= values.len());
    for vector in 0..VECTORS {
        for (index, columns) in columns.as_chunks_mut::<VEC4>().0.iter_mut().enumerate() {
            let vec4 = |lane: usize| -> [f32; VEC4] {
                let start = (vector * lanes + lane) * stride + index * VEC4;
                // SAFETY: in bounds by the assertion. Checks would outnumber the shuffles.
                unsafe { values.as_ptr().add(start).cast::<[f32; VEC4]>().read() }
            };
            let mut square = [simd.splat_f32s(0.0); VEC4];
            if lanes == 1 {
                cast_slice_mut(&mut square)[0] = vec4(0);
            } else {
                for (row, rows) in square.iter_mut().enumerate() {
                    let parts = cast_slice_mut::<_, [f32; VEC4]>(std::slice::from_mut(rows));
                    for (part, slot) in parts.iter_mut().enumerate() {
                        *slot = vec4(part * VEC4 + row);
                    }
                }
                for _ in 0..2 {
                    let low = alternate(simd, [square[0], square[1]], VEC4);
                    let high = alternate(simd, [square[2], square[3]], VEC4);
                    square = [low[0], high[0], low[1], high[1]];
                }
            }
            for (column, values) in columns.iter_mut().zip(square) {
                column[vector] = values;
            }
        }
    }
}
