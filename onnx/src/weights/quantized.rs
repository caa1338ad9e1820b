//! Integer codes with their scales, as ONNX defines them, and their packed form.

use burn::tensor::{DType, TensorData};
use burn_cubequant::{
    Granularity, Layout, Mapping, Packed, Params, ScaleType, Scheme, cubequant::Result,
};

use crate::graph::IntType;

/// Each value is `(code - zero point) * scale`.
pub struct Quantized {
    pub shape: Vec<usize>,
    /// The shape of the blocks that share a scale.
    pub block: Vec<usize>,
    pub code_type: IntType,
    pub codes: Vec<i32>,
    /// The type of the scales, and so of the values.
    pub dtype: DType,
    pub scales: Vec<f32>,
    /// One for each scale. `MatMulNBits` may have fractions.
    pub zero_points: Vec<f32>,
}

impl Quantized {
    /// For each code, the index of its block.
    pub fn blocks(&self) -> impl Iterator<Item = usize> + use<> {
        let mut starts = vec![0];
        let mut axes = self.shape.iter().copied().zip(self.block.iter().copied());
        let (width, block_width) = axes.next_back().unwrap_or((1, 1));
        for (size, block) in axes {
            let along = |start| (0..size).map(move |at| start * size.div_ceil(block) + at / block);
            starts = starts.into_iter().flat_map(along).collect();
        }
        let across = width.div_ceil(block_width);
        (starts.into_iter())
            .flat_map(move |start| (0..width).map(move |at| start * across + at / block_width))
    }

    pub fn decode(&self) -> TensorData {
        let value = |(&code, block): (&i32, usize)| {
            (code as f32 - self.zero_points[block]) * self.scales[block]
        };
        let values: Vec<_> = self.codes.iter().zip(self.blocks()).map(value).collect();
        TensorData::new(values, self.shape.clone()).convert_dtype(self.dtype)
    }

    /// Swaps the axes of a matrix.
    pub fn transposed(self) -> Self {
        let across = self.shape[1].div_ceil(self.block[1]);
        Self {
            codes: transposed(&self.codes, self.shape[1]),
            scales: transposed(&self.scales, across),
            zero_points: transposed(&self.zero_points, across),
            shape: vec![self.shape[1], self.shape[0]],
            block: vec![self.block[1], self.block[0]],
            ..self
        }
    }

    /// The same values as a matrix, if its blocks can stay rectangles.
    pub fn into_matrix(self) -> Option<Self> {
        let merged = |shape: &[usize], block: &[usize]| {
            // Blocks stay runs if only their leading axis is partial, and it divides evenly.
            let start = block.iter().take_while(|&&size| size == 1).count().min(block.len() - 1);
            let is_run = shape[start + 1..] == block[start + 1..]
                && (start == 0 || shape[start].is_multiple_of(block[start]));
            is_run.then(|| [shape, block].map(|sizes| sizes.iter().product::<usize>()))
        };
        let (rows, cols) = (1..self.shape.len()).find_map(|split| {
            merged(&self.shape[..split], &self.block[..split])
                .zip(merged(&self.shape[split..], &self.block[split..]))
        })?;
        Some(Self { shape: vec![rows[0], cols[0]], block: vec![rows[1], cols[1]], ..self })
    }

    /// Packs a matrix with no change to its values, and with no zero points if it needs none.
    pub fn pack(mut self) -> Result<Packed> {
        self.make_scales_positive();
        let (bits, [low, high]) = (self.code_type.bits, self.code_type.range());
        let middle = (low + high + 1) / 2;
        let is_code = |zero: &f32| zero.fract() == 0.0 && (low..=high).contains(&(*zero as i32));
        let mut params = Params::new(self.scales.clone());
        let scheme = if self.zero_points.iter().all(|&zero| zero == middle as f32) {
            if middle != 0 {
                self.codes.iter_mut().for_each(|code| *code -= middle);
            }
            Scheme::signed(bits).mapping(Mapping::FullRange)
        } else if self.zero_points.iter().all(is_code) {
            params.zero_points = self.zero_points.iter().map(|&zero| zero as i32).collect();
            let scheme = if self.code_type.is_signed { Scheme::signed } else { Scheme::unsigned };
            scheme(bits).mapping(Mapping::Affine)
        } else {
            let blocks = self.zero_points.iter().zip(&self.scales);
            params.offsets = blocks.map(|(zero, scale)| -zero * scale).collect();
            // A narrower type would round those products.
            self.dtype = DType::F32;
            Scheme::unsigned(bits).mapping(Mapping::Offset)
        };
        let scheme = match [0, 1].map(|axis| self.block[axis] >= self.shape[axis]) {
            [true, true] => scheme.granularity(Granularity::Tensor),
            [false, true] if self.block[0] == 1 => scheme.axis(0),
            [true, false] if self.block[1] == 1 => scheme.axis(1),
            _ if self.block[0] == 1 => scheme.group(self.block[1]),
            _ => scheme.block(self.block),
        };
        let pack = |scale_type| {
            let layout = Layout::new(&scheme.clone().scale_type(scale_type).build()?, &self.shape)?;
            Packed::from_codes(layout, &self.codes, &params)
        };
        match self.dtype {
            DType::F16 => pack(ScaleType::F16).or_else(|_| pack(ScaleType::F32)),
            DType::BF16 => pack(ScaleType::Bf16),
            _ => pack(ScaleType::F32),
        }
    }

    /// onnxruntime writes negative and zero scales, which integer schemes do not have. Mirroring
    /// such a block's codes, or setting them to its zero point, keeps its values.
    fn make_scales_positive(&mut self) {
        let is_zero = |scale: f32| scale.abs() < f32::MIN_POSITIVE;
        if self.scales.iter().all(|&scale| scale >= f32::MIN_POSITIVE) {
            return;
        }
        let [low, high] = self.code_type.range();
        let middle = (low + high + 1) / 2;
        let blocks = self.blocks();
        for (code, block) in self.codes.iter_mut().zip(blocks) {
            match self.scales[block] {
                scale if is_zero(scale) => *code = middle,
                ..0.0 => *code = low + high - *code,
                _ => {}
            }
        }
        for (scale, zero) in self.scales.iter_mut().zip(&mut self.zero_points) {
            match *scale {
                _ if is_zero(*scale) => (*scale, *zero) = (1.0, middle as f32),
                ..0.0 => (*scale, *zero) = (-*scale, (low + high) as f32 - *zero),
                _ => {}
            }
        }
    }
}

fn transposed<T: Copy>(values: &[T], cols: usize) -> Vec<T> {
    (0..cols).flat_map(|col| values[col..].iter().step_by(cols).copied()).collect()
}
