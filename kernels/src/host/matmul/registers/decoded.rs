//! A few input rows, times a weight that cannot be decoded in registers: a row of it at a time.

use pulp::{Arch, Simd, WithSimd};

use crate::{
    Packed,
    host::{
        elementwise::tiling::GivenTile,
        runtime::{
            memory::Aligned,
            pool::{self, Disjoint},
        },
        simd::lanes::dot,
    },
};

pub(super) fn matmul(
    arch: Arch,
    input: &[f32],
    weight: &Packed<&[u32]>,
    output: &Disjoint<'_, f32>,
) {
    let (outputs, cols) = (weight.layout.rows(), weight.layout.cols());
    pool::for_ranges(outputs, outputs.div_ceil(8 * pool::threads()), |rows| {
        let mut tile = GivenTile::decoder(arch, weight.qparams());
        let mut decoded = Aligned::new(cols);
        for row in rows {
            tile.decode_row(weight.codes, row, &mut decoded);
            for (index, input) in input.chunks(cols).enumerate() {
                // SAFETY: each task has its own rows of the weight, and so its own outputs.
                let output = unsafe { output.part(index * outputs + row, 1) };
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
