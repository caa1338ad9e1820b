//! The kernels for plain slices, on every core and with the widest SIMD that the processor has.

mod attention;
mod elementwise;
mod fit;
mod integer;
mod known;
mod lanes;
mod learn;
mod levels;
mod matmul;
mod matvec;
mod memory;
mod narrow;
mod pool;
mod ranges;
mod round;
mod scan;
mod steps;
mod tile;
mod tiling;
mod training;

use std::convert::Infallible;

use pulp::Arch;

use self::{elementwise::{work::{Work, with_given}, choose::with_fitted, tile::Uses, tiling::{SteppedTile, Tiling}}, runtime::{memory::Sink, pool::Disjoint}};
use crate::{W8A8Layer, Layout, Packed, Result, error::{check_capacity, check_length, check_range}, tensor::{layout::checked_elements, params::QParamReader}};

/// The processor's kernels. They use Rayon's threads, and AVX-512, AVX2 or NEON as found at run
/// time.
///
/// Tensors are row-major slices, and `params` is as in [`reference`](mod@crate::reference). Every
/// method returns [`Error::Length`](crate::Error::Length) for a slice of the wrong length.
#[derive(Debug, Clone, Copy, Default)]
pub struct Host {
    arch: Arch,
}

impl Host {
    /// The kernels for the widest instruction set.
    pub fn new() -> Self {
        Self::default()
    }

    /// The kernels for each instruction set that this processor has, widest first.
    #[doc(hidden)]
    pub fn all() -> Vec<Self> {
        let mut all = vec![Arch::new()];
        #[cfg(target_arch = "x86_64")]
        if let Arch::V4(_) = all[0] {
            all.extend(pulp::x86::V3::try_new().map(Arch::V3));
        }
        if !matches!(all[0], Arch::Scalar) {
            all.push(Arch::Scalar);
        }
        all.into_iter().map(|arch| Self { arch }).collect()
    }

    /// Chooses each block's parameters from its values.
    ///
    /// # Errors
    ///
    /// [`Error::Length`](crate::Error::Length) for a slice that does not match the layout.
    pub fn choose_qparams(self, input: &[f32], layout: &Layout) -> Result<Vec<u32>> {
        self.run(input, layout, None, &Work::Nothing)
    }

    /// Encodes and packs.
    ///
    /// # Errors
    ///
    /// [`Error::Length`](crate::Error::Length) for a slice that does not match the layout.
    pub fn quantize(
        self,
        input: &[f32],
        layout: &Layout,
        params: Option<&[u32]>,
    ) -> Result<Packed> {
        check_length("input", layout.elements(), input.len())?;
        let mut fitted = Vec::new();
        let encode = |sink: Sink<'_, u32>| {
            self.run(input, layout, params, &Work::Encode(sink)).map(|words| fitted = words)
        };
        // SAFETY: the tiles cover every word of every row.
        let codes = unsafe { Sink::collect(layout.code_words(), encode) }?;
        Ok(Packed { layout: layout.clone(), codes, params: params.map_or(fitted, <[_]>::to_vec) })
    }

    /// Encodes and decodes in one pass.
    ///
    /// # Errors
    ///
    /// [`Error::Length`](crate::Error::Length) for a slice that does not match the layout.
    pub fn fake_quantize(
        self,
        input: &[f32],
        layout: &Layout,
        params: Option<&[u32]>,
    ) -> Result<Vec<f32>> {
        self.map(input, layout, params, None)
    }

    /// Decodes to a new buffer.
    pub fn dequantize<B: AsRef<[u32]>>(self, packed: &Packed<B>) -> Vec<f32> {
        let decode = |sink: Sink<'_, f32>| {
            self.decode(packed, sink);
            Ok::<_, Infallible>(())
        };
        // SAFETY: the tiles cover the tensor.
        let Ok(values) = unsafe { Sink::collect(packed.layout.elements(), decode) };
        values
    }

    /// Decodes into the caller's buffer.
    ///
    /// # Errors
    ///
    /// [`Error::Length`](crate::Error::Length) for a slice that does not match the layout.
    pub fn dequantize_into<B: AsRef<[u32]>>(
        self,
        packed: &Packed<B>,
        output: &mut [f32],
    ) -> Result<()> {
        check_length("output", packed.layout.elements(), output.len())?;
        self.decode(packed, Sink::over(output));
        Ok(())
    }

    /// Decodes only these rows of a matrix.
    ///
    /// # Errors
    ///
    /// Also [`Error::OutOfRange`](crate::Error::OutOfRange) for a row that it does not have.
    pub fn gather<B: AsRef<[u32]>>(self, packed: &Packed<B>, indices: &[i64]) -> Result<Vec<f32>> {
        let [rows, cols] = packed.layout.matrix()?;
        for (at, &index) in indices.iter().enumerate() {
            check_range("indices", at, index, (0, rows as i64 - 1))?;
        }
        let (tiling, steps) = (Tiling::new(&packed.layout), packed.qparams());
        let mut values = vec![0.0; indices.len() * cols];
        let (codes, output) = (packed.codes.as_ref(), Disjoint::new(&mut values));
        pool::for_ranges(indices.len(), tiling.per_task(), |part| {
            let mut tile = SteppedTile::new(self.arch, tiling, steps, Uses::DECODING);
            for at in part {
                // SAFETY: each task has its own indices, and so its own rows of output.
                let row = unsafe { output.part(at * cols, cols) };
                tile.decode_row(codes, indices[at] as usize, row);
            }
        });
        Ok(values)
    }

    /// `input · weightᵀ` for an input of `rows` rows, within the budget of
    /// [`compare_matmul`](crate::testing::compare_matmul).
    ///
    /// # Errors
    ///
    /// [`Error::Length`](crate::Error::Length) for a slice that does not match the layout, [`Error::Shape`](crate::Error::Shape) for a weight that is
    /// no matrix, and [`Error::TooLarge`](crate::Error::TooLarge).
    pub fn matmul<B: AsRef<[u32]>>(
        self,
        input: &[f32],
        rows: usize,
        weight: &Packed<B>,
    ) -> Result<Vec<f32>> {
        let [outputs, inputs] = weight.layout.matrix()?;
        check_length("input", rows.saturating_mul(inputs), input.len())?;
        // With no columns, nothing else bounds the rows.
        let mut output = vec![0.0; checked_elements(&[rows, outputs])?];
        self.multiply(input, weight, &mut output);
        Ok(output)
    }

    /// `weight · input` for one vector, into the start of the caller's buffer. Either slice may be
    /// longer than the weight needs; the rest is neither read nor written.
    ///
    /// # Errors
    ///
    /// [`Error::Length`](crate::Error::Length) for a slice that does not match the layout, [`Error::Shape`](crate::Error::Shape) for a weight that is
    /// no matrix, and [`Error::TooLarge`](crate::Error::TooLarge).
    pub fn matvec_into<B: AsRef<[u32]>>(
        self,
        input: &[f32],
        weight: &Packed<B>,
        output: &mut [f32],
    ) -> Result<()> {
        let [outputs, inputs] = weight.layout.matrix()?;
        check_capacity("input", inputs, input.len())?;
        check_capacity("output", outputs, output.len())?;
        self.multiply(&input[..inputs], weight, &mut output[..outputs]);
        Ok(())
    }

    /// [`reference::w8a8`](crate::reference::w8a8).
    #[doc(hidden)]
    pub fn w8a8<B: AsRef<[u32]>>(
        self,
        layer: &W8A8Layer,
        [input, weight]: [&Packed<B>; 2],
        bias: &[f32],
    ) -> Result<Vec<f32>> {
        layer.check_operands([&input.layout, &weight.layout], bias.len())?;
        let mut output = vec![0.0; layer.output_shape().iter().product()];
        if !output.is_empty() {
            integer::multiply(
                self.arch,
                layer,
                [&borrowed(input), &borrowed(weight)],
                bias,
                &mut output,
            );
        }
        Ok(output)
    }

    fn multiply<B: AsRef<[u32]>>(self, input: &[f32], weight: &Packed<B>, output: &mut [f32]) {
        if input.is_empty() || output.is_empty() {
            return output.fill(0.0);
        }
        let weight = borrowed(weight);
        if matmul::pays(self.arch, &weight.layout, input.len() / weight.layout.cols()) {
            matmul::matmul(self.arch, input, &weight, output);
        } else {
            matvec::matmul(self.arch, input, &weight, output);
        }
    }

    fn decode<B: AsRef<[u32]>>(
        self,
        Packed { layout, codes, params }: &Packed<B>,
        sink: Sink<'_, f32>,
    ) {
        with_given(
            self.arch,
            &[],
            layout,
            (params.as_ref(), &[]),
            &Work::Decode(codes.as_ref(), sink),
        );
    }

    /// Fake-quant, or with `upstream` its gradient.
    fn map(
        self,
        input: &[f32],
        layout: &Layout,
        params: Option<&[u32]>,
        upstream: Option<&[f32]>,
    ) -> Result<Vec<f32>> {
        let fill = |sink: Sink<'_, f32>| {
            let work = match upstream {
                Some(upstream) => Work::Gradient(upstream, sink),
                None => Work::FakeQuant(sink),
            };
            self.run(input, layout, params, &work).map(drop)
        };
        // SAFETY: `run` fails unless the input has the layout's length, and the tiles cover that.
        unsafe { Sink::collect(input.len(), fill) }
    }

    /// Returns the parameters if it fitted them, unless the work writes floats.
    fn run(
        self,
        input: &[f32],
        layout: &Layout,
        params: Option<&[u32]>,
        work: &Work<'_>,
    ) -> Result<Vec<u32>> {
        check_length("input", layout.elements(), input.len())?;
        let Some(params) = params else { return Ok(with_fitted(self.arch, input, layout, work)) };
        QParamReader::checked(layout, params)?;
        with_given(self.arch, input, layout, (params, &[]), work);
        Ok(Vec::new())
    }
}

fn borrowed<B: AsRef<[u32]>>(Packed { layout, codes, params }: &Packed<B>) -> Packed<&[u32]> {
    Packed { layout: layout.clone(), codes: codes.as_ref(), params: params.as_ref() }
}
