//! The kernels for plain slices, on every core and with the widest SIMD that the processor has.

mod attention;
mod elementwise;
mod experts;
mod matmul;
mod runtime;
mod simd;
mod w8a8;

use std::{
    convert::Infallible,
    sync::{LazyLock, Mutex, PoisonError},
};

use pulp::Arch;

use self::{
    elementwise::{
        choose::with_chosen,
        learned,
        tiling::{GivenTile, Tiling},
        work::Work,
    },
    matmul::{Dot, Operands},
    runtime::{
        memory::new_output,
        pool::{self, Disjoint},
    },
};
use crate::{
    AttentionInput, AttentionLayer, Error, Fused, HISTOGRAM_BINS, Layout, Packed, Result,
    W8A8Layer,
    error::{check_capacity, check_length, check_range},
    layers::attention::append,
    reference,
    tensor::{layout::checked_elements, params::QParamReader},
};

/// The processor's kernels. They use Rayon's threads, and AVX-512, AVX2 or NEON as found at run
/// time.
///
/// Tensors are row-major slices, and `params` is as in [`reference`](mod@reference). Every
/// method returns [`Error::Length`] for a slice of the wrong length.
///
/// Setting the environment variable `CUBEQUANT_SIMD` to `avx2` keeps them from using AVX-512 and VNNI.
#[derive(Debug, Clone, Copy)]
pub struct Host {
    arch: Arch,
    /// It is set if matmuls may round their input.
    dot: Option<Dot>,
}

static STOPS_AT_AVX2: LazyLock<bool> =
    LazyLock::new(|| std::env::var_os("CUBEQUANT_SIMD").is_some_and(|name| name == "avx2"));

impl Default for Host {
    fn default() -> Self {
        Self::new()
    }
}

impl Host {
    /// The kernels for the widest instruction set.
    pub fn new() -> Self {
        // A browser refuses a module with instructions that it lacks, so a running one has these.
        #[cfg(target_arch = "wasm32")]
        pulp::wasm::enable_simd128();
        let arch = match Arch::new() {
            #[cfg(target_arch = "x86_64")]
            Arch::V4(simd) if *STOPS_AT_AVX2 => Arch::V3(*simd),
            arch => arch,
        };
        Self { arch, dot: None }
    }

    /// Lets matmuls round their input to int8, with a scale for each 32 values, and multiply in
    /// integers, which is several times faster. Each input is then off by up to 1/254 of the largest
    /// of its 32. So is each weight, if int8 cannot hold its levels, as with NF4 and 8-bit floats.
    ///
    /// Weights of more than 8 bits are still multiplied in floats, as all are on a processor that has
    /// none of AVX2, Arm's dot product and WebAssembly's SIMD128.
    ///
    /// ```
    /// use cubequant::{Host, Layout};
    ///
    /// let layout = Layout::new(&"int4".parse()?, &[1, 2])?;
    /// let weight = Host::new().quantize(&[7.0, -2.0], &layout, None)?;
    /// let output = Host::new().with_int8_inputs().matmul(&[1.0, 0.3], 1, &weight)?;
    /// assert!((output[0] - 6.4).abs() < 0.01);
    /// # Ok::<(), cubequant::Error>(())
    /// ```
    #[must_use]
    pub fn with_int8_inputs(self) -> Self {
        let mut available = Dot::available(self.arch);
        Self { dot: if *STOPS_AT_AVX2 { available.next_back() } else { available.next() }, ..self }
    }

    /// The kernels for each instruction set that this processor has, widest first.
    #[doc(hidden)]
    pub fn all() -> Vec<Self> {
        let mut all = vec![Arch::new()];
        #[cfg(target_arch = "x86_64")]
        if let Arch::V4(simd) = all[0] {
            all.push(Arch::V3(*simd));
        }
        if !matches!(all[0], Arch::Scalar) {
            all.push(Arch::Scalar);
        }
        all.into_iter().map(|arch| Self { arch, dot: None }).collect()
    }

    /// The same for each of its integer dot products.
    #[doc(hidden)]
    pub fn all_with_int8_inputs() -> Vec<Self> {
        Dot::available(Arch::new()).map(|dot| Self { arch: Arch::new(), dot: Some(dot) }).collect()
    }

    /// Chooses each block's qparams from its values, and returns their buffer.
    ///
    /// # Errors
    ///
    /// [`Error::Length`] for a slice that does not match the layout.
    pub fn choose_qparams(self, input: &[f32], layout: &Layout) -> Result<Vec<u32>> {
        self.run(input, layout, None, &Work::Nothing)
    }

    /// Encodes and packs.
    ///
    /// # Errors
    ///
    /// [`Error::Length`] for a slice that does not match the layout.
    pub fn quantize(
        self,
        input: &[f32],
        layout: &Layout,
        params: Option<&[u32]>,
    ) -> Result<Packed> {
        check_length("input", layout.elements(), input.len())?;
        let fill =
            |codes: Disjoint<'_, u32>| self.run(input, layout, params, &Work::Quantize { codes });
        // SAFETY: the tiles cover every word of every row.
        let (codes, chosen) = unsafe { new_output(layout.code_words(), fill) }?;
        Ok(Packed { layout: layout.clone(), codes, params: params.map_or(chosen, <[_]>::to_vec) })
    }

    /// Encodes and decodes in one pass.
    ///
    /// # Errors
    ///
    /// [`Error::Length`] for a slice that does not match the layout.
    pub fn fake_quantize(
        self,
        input: &[f32],
        layout: &Layout,
        params: Option<&[u32]>,
    ) -> Result<Vec<f32>> {
        let fill = |output: Disjoint<'_, f32>| {
            self.run(input, layout, params, &Work::FakeQuant { output })
        };
        // SAFETY: `run` fails unless the input has the layout's length, and the tiles cover that.
        Ok(unsafe { new_output(input.len(), fill) }?.0)
    }

    /// [`reference::gradient`], in one pass.
    ///
    /// # Errors
    ///
    /// [`Error::Length`] for a slice that does not match the layout.
    pub fn gradient(
        self,
        input: &[f32],
        upstream: &[f32],
        layout: &Layout,
        params: Option<&[u32]>,
    ) -> Result<Vec<f32>> {
        check_length("upstream", layout.elements(), upstream.len())?;
        let fill = |output: Disjoint<'_, f32>| {
            self.run(input, layout, params, &Work::Gradient { upstream, output })
        };
        // SAFETY: as in `fake_quantize`.
        Ok(unsafe { new_output(input.len(), fill) }?.0)
    }

    /// [`reference::learned_gradients`], in one pass.
    ///
    /// # Errors
    ///
    /// Those of the reference.
    pub fn learned_gradients(
        self,
        input: &[f32],
        upstream: &[f32],
        layout: &Layout,
        params: &[u32],
        factor: f32,
    ) -> Result<[Vec<f32>; 2]> {
        layout.param_floats()?;
        check_length("input", layout.elements(), input.len())?;
        check_length("upstream", layout.elements(), upstream.len())?;
        let reader = QParamReader::checked(layout, params)?;
        let fill = |passed: Disjoint<'_, f32>| {
            Ok::<_, Error>(learned::backward(self.arch, input, upstream, reader, &passed))
        };
        // SAFETY: the tiles cover the input.
        let (passed, sums) = unsafe { new_output(input.len(), fill) }?;
        Ok([passed, sums.into_iter().map(|sum| sum * factor).collect()])
    }

    /// [`reference::ranges`].
    #[doc(hidden)]
    pub fn ranges(self, input: &[f32], layout: &Layout) -> Result<Vec<f32>> {
        self.choose_qparams(input, &layout.ends()?).map(bytemuck::cast_vec)
    }

    /// [`reference::histogram`].
    #[doc(hidden)]
    pub fn histogram(self, input: &[f32], range: [f32; 2]) -> Vec<u32> {
        let totals = Mutex::new(vec![0; HISTOGRAM_BINS]);
        pool::for_ranges(input.len(), 1 << 17, |part| {
            let counts = reference::histogram(&input[part], range);
            let mut totals = totals.lock().unwrap_or_else(PoisonError::into_inner);
            totals.iter_mut().zip(counts).for_each(|(total, count)| *total += count);
        });
        totals.into_inner().unwrap_or_else(PoisonError::into_inner)
    }

    /// Decodes to a new buffer.
    pub fn dequantize<B: AsRef<[u32]>>(self, packed: &Packed<B>) -> Vec<f32> {
        let fill = |output: Disjoint<'_, f32>| {
            self.decode(&borrowed(packed), output);
            Ok::<_, Infallible>(())
        };
        // SAFETY: the tiles cover the tensor.
        let Ok((output, ())) = unsafe { new_output(packed.layout.elements(), fill) };
        output
    }

    /// Decodes into the caller's buffer.
    ///
    /// # Errors
    ///
    /// [`Error::Length`] for a slice that does not match the layout.
    pub fn dequantize_into<B: AsRef<[u32]>>(
        self,
        packed: &Packed<B>,
        output: &mut [f32],
    ) -> Result<()> {
        check_length("output", packed.layout.elements(), output.len())?;
        self.decode(&borrowed(packed), Disjoint::new(output));
        Ok(())
    }

    /// Decodes a matrix into the caller's buffer, with its axes swapped.
    #[doc(hidden)]
    pub fn dequantize_transposed_into<B: AsRef<[u32]>>(
        self,
        packed: &Packed<B>,
        output: &mut [f32],
    ) -> Result<()> {
        check_length("output", packed.layout.matrix()?.iter().product(), output.len())?;
        if !output.is_empty() {
            matmul::panels::transposed::dequantize(self.arch, &borrowed(packed), output);
        }
        Ok(())
    }

    /// Decodes only these rows of a matrix.
    ///
    /// # Errors
    ///
    /// Also [`Error::OutOfRange`] for a row that it does not have.
    pub fn gather<B: AsRef<[u32]>>(self, packed: &Packed<B>, indices: &[i64]) -> Result<Vec<f32>> {
        let [rows, cols] = packed.layout.matrix()?;
        for (at, &index) in indices.iter().enumerate() {
            check_range("indices", at, index, (0, rows as i64 - 1))?;
        }
        let (tiling, reader) = (Tiling::new(&packed.layout), packed.qparams());
        let mut values = vec![0.0; indices.len() * cols];
        let (codes, output) = (packed.codes.as_ref(), Disjoint::new(&mut values));
        pool::for_ranges(indices.len(), tiling.per_task(), |part| {
            let mut tile = GivenTile::decoder(self.arch, reader);
            for at in part {
                // SAFETY: each task has its own indices, and so its own rows of output.
                let row = unsafe { output.part(at * cols, cols) };
                tile.decode_row(codes, indices[at] as usize, row);
            }
        });
        Ok(values)
    }

    /// `input · weightᵀ` for an input of `rows` rows, within the budget of
    /// [`compare_matmul`](crate::testing::compare_matmul) unless it is [`with_int8_inputs`](Self::with_int8_inputs).
    ///
    /// # Errors
    ///
    /// [`Error::Length`] for a slice that does not match the layout, [`Error::Shape`] for a weight that is
    /// no matrix, and [`Error::TooLarge`].
    pub fn matmul<B: AsRef<[u32]>>(
        self,
        input: &[f32],
        rows: usize,
        weight: &Packed<B>,
    ) -> Result<Vec<f32>> {
        let [outputs, inputs] = weight.layout.matrix()?;
        check_length("input", rows.saturating_mul(inputs), input.len())?;
        // With no columns, nothing else bounds the rows.
        let count = checked_elements(&[rows, outputs])?;
        if input.is_empty() {
            return Ok(vec![0.0; count]);
        }
        let fill = |output: Disjoint<'_, f32>| {
            matmul::multiply(
                self.arch,
                self.dot,
                &Operands::new(input, &borrowed(weight), &output),
            );
            Ok(())
        };
        // SAFETY: each strategy writes all of its outputs.
        unsafe { new_output(count, fill) }.map(|(output, ())| output)
    }

    /// [`matmul`](Self::matmul) with the steps around it.
    #[doc(hidden)]
    pub fn fused_matmul<B: AsRef<[u32]>>(
        self,
        input: &[f32],
        rows: usize,
        weight: &Packed<B>,
        fused: &Fused<&[f32]>,
    ) -> Result<Vec<f32>> {
        let [outputs, inputs] = weight.layout.matrix()?;
        let results = checked_elements(&fused.output_shape(&weight.layout, &[rows, inputs])?)?;
        check_length("input", rows.saturating_mul(inputs), input.len())?;
        let given = [
            ("norm's gain", inputs, fused.norm.map(|norm| norm.0)),
            ("bias", outputs, fused.bias),
            ("residual", results, fused.residual),
        ];
        for (name, expected, values) in given {
            check_length(name, expected, values.map_or(expected, <[_]>::len))?;
        }
        let normalized = fused
            .norm
            .map(|(gain, epsilon)| matmul::fused::normalized(self.arch, input, gain, epsilon));
        let sums = self.matmul(normalized.as_deref().unwrap_or(input), rows, weight)?;
        Ok(match fused.has_epilogue() && results > 0 {
            true => matmul::fused::epilogue(self.arch, sums, outputs, fused),
            false => sums,
        })
    }

    /// `weight · input` for one vector, into the start of the caller's buffer. Either slice may be
    /// longer than the weight needs; the rest is neither read nor written.
    ///
    /// # Errors
    ///
    /// [`Error::Length`] for a slice that does not match the layout, [`Error::Shape`] for a weight that is
    /// no matrix, and [`Error::TooLarge`].
    pub fn matvec_into<B: AsRef<[u32]>>(
        self,
        input: &[f32],
        weight: &Packed<B>,
        output: &mut [f32],
    ) -> Result<()> {
        let [outputs, inputs] = weight.layout.matrix()?;
        check_capacity("input", inputs, input.len())?;
        check_capacity("output", outputs, output.len())?;
        output[..outputs].fill(0.0);
        let output = &Disjoint::new(&mut output[..outputs]);
        matmul::multiply(
            self.arch,
            self.dot,
            &Operands::new(&input[..inputs], &borrowed(weight), output),
        );
        Ok(())
    }

    /// [`reference::w8a8`]: a layer whose input and weight are both 8-bit integers.
    ///
    /// # Errors
    ///
    /// Those of the reference.
    pub fn w8a8<B: AsRef<[u32]>>(
        self,
        layer: &W8A8Layer,
        [input, weight]: [&Packed<B>; 2],
        bias: &[f32],
    ) -> Result<Vec<f32>> {
        layer.check_operands([&input.layout, &weight.layout], bias.len())?;
        let mut output = vec![0.0; layer.output_shape().iter().product()];
        if !output.is_empty() {
            w8a8::multiply(
                self.arch,
                layer,
                [&borrowed(input), &borrowed(weight)],
                bias,
                &mut output,
            );
        }
        Ok(output)
    }

    /// [`reference::attend`].
    #[doc(hidden)]
    pub fn attend(
        self,
        layer: &AttentionLayer,
        input: &AttentionInput<&[f32], &[i32]>,
        cache: &mut [Packed<&mut [u32]>; 2],
    ) -> Result<Vec<f32>> {
        let quantize = |values: &[f32], layout: &_| self.quantize(values, layout, None);
        let mut heads = append::append(layer, input, cache, quantize)?;
        attention::attend(
            self.arch,
            layer,
            input.positions,
            &cache.each_ref().map(borrowed),
            &mut heads,
        );
        Ok(heads)
    }

    fn decode(self, packed: &Packed<&[u32]>, output: Disjoint<'_, f32>) {
        let work = Work::Dequantize { codes: packed.codes, output };
        work.with_given(self.arch, &[], packed.qparams(), &[]);
    }

    /// Returns the qparams if it chose them.
    fn run(
        self,
        input: &[f32],
        layout: &Layout,
        params: Option<&[u32]>,
        work: &Work<'_>,
    ) -> Result<Vec<u32>> {
        check_length("input", layout.elements(), input.len())?;
        let Some(params) = params else { return Ok(with_chosen(self.arch, input, layout, work)) };
        work.with_given(self.arch, input, QParamReader::checked(layout, params)?, &[]);
        Ok(Vec::new())
    }
}

fn borrowed<B: AsRef<[u32]>>(Packed { layout, codes, params }: &Packed<B>) -> Packed<&[u32]> {
    Packed { layout: layout.clone(), codes: codes.as_ref(), params: params.as_ref() }
}
