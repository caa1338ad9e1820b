//! The bytes that the integer kernels read, and what becomes of their sums.

use cubecl::{prelude::*, server::Handle, std::tensor::TensorHandle};

use crate::{
    Layout, Packed, W8A8Layer,
    device::{
        hopper,
        io::{
            floats::narrowed_one,
            params::{BlockAt, ParamSource, bind_source},
        },
        launch::{
            geometry::{Divisor, divisor},
            operand::{bind_tensor, bind_words},
        },
    },
    format::{ZeroKind, exact, qparams},
};

/// Sixteen neighbouring bytes of a row.
pub(super) type Chunk = Vector<u32, Const<4>>;

pub(super) const SIGNS: u32 = 0x8080_8080;
pub(super) const ONES: u32 = 0x0101_0101;

/// Rows of codes, each padded to a word.
pub(super) struct Matrix {
    pub words: Handle,
    pub rows: usize,
    pub cols: usize,
}

impl Matrix {
    pub fn of(packed: &Packed<Handle>) -> Self {
        Self { words: packed.codes.clone(), rows: packed.layout.rows(), cols: packed.layout.cols() }
    }

    /// 4 if each chunk is one aligned vector, else 1.
    pub fn width(&self) -> usize {
        let start = self.words.offset_start.unwrap_or(0) as usize;
        if self.cols.div_ceil(4).is_multiple_of(4) && start.is_multiple_of(16) { 4 } else { 1 }
    }

    /// `reach` is how many chunks of a row the kernel will ask for.
    pub fn bind<N: Size>(&self, reach: usize) -> BytesLaunch<N> {
        let row_vectors = self.cols.div_ceil(4) / self.width();
        BytesLaunch::new(
            bind_words(&self.words),
            self.rows,
            self.cols,
            row_vectors,
            self.cols < 16 * reach,
        )
    }
}

/// A [`Matrix`] in a kernel.
#[derive(CubeLaunch, CubeType)]
pub(super) struct Bytes<N: Size> {
    vectors: Box<[Vector<u32, N>]>,
    pub rows: usize,
    cols: usize,
    row_vectors: usize,
    #[cube(comptime)]
    ends_early: bool,
}

#[cube]
impl<N: Size> Bytes<N> {
    /// Where a row starts. Those past the last read as that one.
    pub fn start(&self, row: usize) -> usize {
        row.min(self.rows - 1) * self.row_vectors
    }

    /// The codes as they are stored. Those past the row's end mean nothing.
    pub fn load(&self, start: usize, chunk: usize) -> Chunk {
        let width = N::value().comptime();
        let mut words = Chunk::empty();
        #[unroll]
        for i in 0..comptime![4 / width] {
            let mut index = chunk * comptime![4 / width] + i;
            if comptime![self.ends_early] {
                index = index.min(self.row_vectors - 1);
            }
            let vector = self.vectors[start + index];
            #[unroll]
            for lane in 0..width {
                words.insert(comptime![i * width + lane], vector.extract(lane));
            }
        }
        words
    }

    pub fn address(&self) -> u64 {
        hopper::global_start::<Vector<u32, N>>(&self.vectors)
    }

    /// For rows of whole vectors: `chunk` clamped to the row, and how many of its bytes are in the
    /// row.
    pub fn within_row(&self, chunk: usize) -> (usize, u32) {
        let mut nearest = chunk;
        let mut bytes = 16u32;
        if comptime![self.ends_early] {
            nearest = chunk.min(self.row_vectors - 1);
            bytes = (self.cols - self.cols.min(16 * chunk)).min(16usize) as u32;
        }
        (nearest, bytes)
    }

    /// Clears the bytes past a row's end.
    pub fn trimmed(&self, words: Chunk, chunk: usize) -> Chunk {
        let mut kept = words;
        if comptime![self.ends_early] {
            #[unroll]
            for i in 0..4usize {
                let bytes = (self.cols - self.cols.min(16 * chunk + 4 * i)).min(4usize) as u32;
                // Two shifts, because a shift by 32 is undefined.
                let mask = ((1u32 << (4 * bytes)) << (4 * bytes)) - 1;
                kept.insert(i, words.extract(i) & mask);
            }
        }
        kept
    }
}

/// The scale and the zero point of each row of an operand.
#[derive(CubeLaunch, CubeType)]
pub(super) struct RowParams {
    params: ParamSource,
    block_rows: Divisor,
    last: usize,
    #[cube(comptime)]
    pub has_zeros: bool,
}

fn bind_rows(layout: &Layout, params: &Handle, repeats: usize) -> RowParamsLaunch {
    RowParamsLaunch::new(
        bind_source(layout, params, false),
        divisor(layout.block_rows() * repeats),
        layout.rows() * repeats - 1,
        layout.format().zero_point == ZeroKind::ZeroPoint,
    )
}

#[cube]
impl RowParams {
    fn qparams(&self, row: usize) -> qparams::QParams {
        let at = BlockAt { block: self.block_rows.div(row.min(self.last)), outer: 0usize };
        qparams::decode(self.params.stored(at), self.params.format)
    }

    /// The zero point, as a signed byte.
    pub fn zero(&self, row: usize) -> i32 {
        self.qparams(row).zero_point as i32 - 128
    }
}

/// Turns sums into outputs. A *row* is a position in a sample.
#[derive(CubeLaunch, CubeType)]
pub(super) struct Finish<B: Float> {
    pub input: RowParams,
    pub weight: RowParams,
    bias: Box<[B]>,
    positions: Divisor,
    pub rows: usize,
    pub outputs: usize,
    pub terms: i32,
    #[cube(comptime)]
    has_bias: bool,
}

/// A layer's operands, with a convolution's input cut into patches.
pub(super) struct Product<'a> {
    pub client: &'a Client,
    pub layer: &'a W8A8Layer,
    /// A row for each position and group.
    pub input: Matrix,
    pub weight: Matrix,
    pub params: [&'a Handle; 2],
    pub bias: Option<&'a TensorHandle>,
    pub output: &'a TensorHandle,
}

impl Product<'_> {
    pub fn rows(&self) -> usize {
        self.input.rows / self.layer.groups
    }

    /// The types of the output and of the bias.
    pub fn types(&self) -> [ElemType; 2] {
        [self.output.dtype, self.bias.unwrap_or(self.output).dtype]
    }

    pub fn finish<B: Float>(&self) -> FinishLaunch<B> {
        let (layer, [input, weight]) = (self.layer, self.params);
        FinishLaunch::new(
            bind_rows(&layer.input, input, layer.positions()),
            bind_rows(&layer.weight, weight, 1),
            // With no bias, any buffer will do.
            self.bias.map_or_else(|| bind_words(&self.client.empty(8)), bind_tensor),
            divisor(layer.positions()),
            self.rows(),
            self.weight.rows,
            self.weight.cols as i32,
            self.bias.is_some(),
        )
    }
}

#[cube]
impl<B: Float> Finish<B> {
    /// Takes the zero points' part out of a sum, given the sums of both operands' bytes.
    pub fn centred(&self, sum: i32, inputs: i32, weights: i32, row: usize, output: usize) -> i32 {
        let mut total = sum;
        if comptime![self.input.has_zeros] {
            total -= self.input.zero(row) * weights;
        }
        if comptime![self.weight.has_zeros] {
            total -= self.weight.zero(output) * inputs;
        }
        total
    }

    /// Stores a centred sum: as an output, or with split-K in this cube's layer of partial sums.
    pub fn store_part<F: Float>(
        &self,
        outputs: &mut [F],
        layers: &mut [i32],
        sum: i32,
        row: usize,
        output: usize,
        #[comptime] is_split: bool,
    ) {
        if comptime![!is_split] {
            self.store(outputs, sum, row, output);
        } else if row < self.rows && output < self.outputs {
            layers[(CUBE_POS_Y as usize * self.rows + row) * self.outputs + output] = sum;
        }
    }

    /// Scales a complete, [centred](Self::centred) sum, adds the bias, and stores it.
    pub fn store<F: Float>(&self, outputs: &mut [F], sum: i32, row: usize, output: usize) {
        let mut total = sum;
        if comptime![self.input.has_zeros && self.weight.has_zeros] {
            total += self.terms * self.input.zero(row) * self.weight.zero(output);
        }
        let scale = exact::mul(self.input.qparams(row).scale, self.weight.qparams(output).scale);
        let mut value = exact::mul(total as f32, scale);
        if comptime![self.has_bias] {
            value += f32::cast_from(self.bias[output.min(self.outputs - 1)]);
        }
        let (sample, position) = self.positions.div_mod(row);
        if row < self.rows && output < self.outputs {
            let index = (sample * self.outputs + output) * self.positions.value + position;
            outputs[index] = narrowed_one::<F>(value);
        }
    }
}
