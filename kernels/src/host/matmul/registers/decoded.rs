//! A few input rows, times a weight that cannot be decoded in registers: a row of it at a time.

use pulp::{Arch, Simd, WithSimd};

use crate::host::{
    elementwise::tiling::GivenTile,
    matmul::Operands,
    runtime::{memory::Aligned, pool},
    simd::lanes::dot,
};

pub(super) fn matmul(arch: Arch, operands: &Operands<'_>) {
    let (Operands { input, weight, .. }, cols) = (operands, operands.weight.layout.cols());
    operands.for_rows(operands.rows.len().div_ceil(8 * pool::threads()), |rows| {
        let mut tile = GivenTile::decoder(arch, weight.qparams());
        let mut decoded = Aligned::new(cols);
        for row in rows {
            tile.decode_row(weight.codes, row, &mut decoded);
            for (index, input) in input.chunks(cols).enumerate() {
                // SAFETY: each task has its own rows of the weight, and so its own outputs.
                let output = unsafe { operands.outputs(index, &(row..row + 1)) };
                output[0] = arch.dispatch(Dot(input, &decoded[..cols]));
            }
        }
    });
}

struct Dot<'a>(&'a [f32], &'a [f32]);

impl WithSimd for Dot<'_> {
    type Output = f32;

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> f32 {
        dot(simd, self.0, self.1)
    }
}
