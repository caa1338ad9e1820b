//! A packed matrix as the matmul kernels read it.

use cubecl::{features::TypeUsage, ir::UIntKind, prelude::*, server::Handle};

use crate::{
    Packed,
    device::{
        geometry::{Divisor, divisor},
        operand::{self, bind_words},
        words::{StepWords, decode_step, fetch_step, read_step},
    },
    element,
    format::Format,
    scale,
};

#[derive(CubeLaunch, CubeType)]
pub(super) struct Weight<W: Size, S: Int> {
    codes: Box<[Vector<u32, W>]>,
    params: Box<[u32]>,
    /// The same buffer, in [`scale_unit`]s.
    scales: Box<[S]>,
    block_rows: Divisor,
    block_cols: Divisor,
    grid_cols: usize,
    zeros_start: usize,
    row_vectors: usize,
    pub rows: usize,
    pub cols: usize,
    #[cube(comptime)]
    pub format: Format,
    /// The codes that a unit loads at a time. They fill whole vectors.
    #[cube(comptime)]
    pub run: usize,
}

/// The widest vector of words that runs of this length are made of, and rows start on.
pub(super) fn word_width(weight: &Packed<Handle>, run: usize) -> usize {
    let start = weight.codes.offset_start.unwrap_or(0) as usize / 4;
    let words = run * weight.layout.format().bits() / 32;
    1 << (words | weight.layout.row_words() | start | 4).trailing_zeros()
}

/// Loading a 16-bit scale by itself saves finding it in its word, on devices that can.
pub(super) fn scale_unit(client: &Client, format: Format) -> ElemType {
    let short = ElemType::UInt(UIntKind::U16);
    let loads_short = client.features().type_usage(short).contains(TypeUsage::Buffer);
    if format.scale_bits() == 16 && loads_short { short } else { ElemType::UInt(UIntKind::U32) }
}

pub(super) fn bind<W: Size, S: Int>(
    client: &Client,
    weight: &Packed<Handle>,
    run: usize,
) -> WeightLaunch<W, S> {
    let layout = &weight.layout;
    WeightLaunch::new(
        bind_words(&weight.codes),
        bind_words(&weight.params),
        operand::bind(&weight.params, scale_unit(client, layout.format()).size()),
        divisor(layout.block_rows()),
        divisor(layout.block_cols()),
        layout.grid_cols(),
        layout.scale_words(),
        layout.row_words() / word_width(weight, run),
        layout.rows(),
        layout.cols(),
        layout.format(),
        run,
    )
}

/// Where a row's codes and blocks start.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(super) struct Row {
    vector: usize,
    block: usize,
}

crate::copied::copied_on_deref!(RowExpand);

// Rows and columns past the edge read as the last one: their input is zero, or their output unused.
#[cube]
impl<W: Size, S: Int> Weight<W, S> {
    /// A unit's rows, `gap` apart.
    pub fn rows_from(
        &self,
        first: usize,
        #[comptime] count: usize,
        #[comptime] gap: usize,
    ) -> Sequence<Row> {
        let mut rows = Sequence::<Row>::new();
        #[unroll]
        for i in 0..count {
            rows.push(self.row(first + comptime![gap * i]));
        }
        rows
    }

    fn row(&self, row: usize) -> Row {
        let row = row.min(self.rows - 1);
        Row { vector: row * self.row_vectors, block: self.block_rows.div(row) * self.grid_cols }
    }

    fn block(&self, row: Row, col: usize) -> usize {
        row.block + self.block_cols.div(col.min(self.cols - 1))
    }

    /// The scale and zero field at a column of a row.
    pub fn step(&self, row: Row, col: usize) -> (f32, f32) {
        read_step(&self.params, self.zeros_start, self.block(row, col), self.format)
    }
}

/// One run of each of a unit's rows, as it came from memory. Loading does not wait for it.
#[derive(CubeType, Clone)]
#[expand(derive(Clone))]
pub(super) struct Runs {
    pub codes: Array<u32>,
    steps: Array<u32>,
    #[cube(comptime)]
    count: usize,
}

#[cube]
impl Runs {
    pub fn new<W: Size, S: Int>(weight: &Weight<W, S>, #[comptime] count: usize) -> Runs {
        let codes = Array::new(comptime![count * weight.run * weight.format.bits() / 32]);
        Runs { codes, steps: Array::new(comptime![3 * count]), count }
    }

    /// A GPU waits for all of its loads at once, so one is copied before the next is started.
    pub fn copy<W: Size, S: Int>(&self, weight: &Weight<W, S>) -> Runs {
        let mut copy = Runs::new(weight, self.count);
        #[unroll]
        for i in 0..comptime![self.count * weight.run * weight.format.bits() / 32] {
            copy.codes[i] = self.codes[i];
        }
        #[unroll]
        for i in 0..comptime![3 * self.count] {
            copy.steps[i] = self.steps[i];
        }
        copy
    }

    /// Loads the run at `index` of each row.
    pub fn load<W: Size, S: Int>(
        &mut self,
        weight: &Weight<W, S>,
        rows: &Sequence<Row>,
        index: usize,
    ) {
        let width = W::value().comptime();
        let vectors = comptime![weight.run * weight.format.bits() / 32 / width];
        #[unroll]
        for i in 0..comptime![self.count * vectors] {
            let row = rows[comptime![i / vectors]];
            let at = (index * vectors + comptime![i % vectors]).min(weight.row_vectors - 1);
            let vector = weight.codes[row.vector + at];
            #[unroll]
            for lane in 0..width {
                self.codes[comptime![i * width + lane]] = vector.extract(lane);
            }
        }
        #[unroll]
        for i in 0..self.count {
            let block = weight.block(rows[i], index * weight.run);
            let words = fetch_step(&weight.params, weight.zeros_start, block, weight.format);
            let unit = S::size().comptime();
            self.steps[comptime![3 * i]] = if comptime![unit == 2] {
                u32::cast_from(weight.scales[block])
            } else {
                words.scale
            };
            self.steps[comptime![3 * i + 1]] = words.zero_low;
            self.steps[comptime![3 * i + 2]] = words.zero_high;
        }
    }

    /// The scale and zero field at the start of the `i`-th run, given what it was loaded with.
    pub fn step<W: Size, S: Int>(
        &self,
        weight: &Weight<W, S>,
        rows: &Sequence<Row>,
        index: usize,
        #[comptime] i: usize,
    ) -> (f32, f32) {
        let words = StepWords {
            scale: self.steps[comptime![3 * i]],
            zero_low: self.steps[comptime![3 * i + 1]],
            zero_high: self.steps[comptime![3 * i + 2]],
        };
        let (in_word, zero) =
            decode_step(words, weight.block(rows[i], index * weight.run), weight.format);
        let unit = S::size().comptime();
        let scale = if comptime![unit == 2] {
            scale::decode(words.scale, comptime![weight.format.scale.unwrap()])
        } else {
            in_word
        };
        (scale, zero)
    }
}

/// The unscaled value of field `index` of the loaded words.
#[cube]
pub(super) fn level(
    words: &Array<u32>,
    zero: f32,
    #[comptime] index: usize,
    #[comptime] format: Format,
) -> f32 {
    let word = comptime![index * format.bits() / 32];
    let shift = comptime![(index * format.bits() % 32) as u32];
    if comptime![shift as usize + format.bits() <= 32] {
        element::level(words[word], zero, shift, format.element)
    } else {
        let joined = (words[word] >> shift) | (words[comptime![word + 1]] << comptime![32 - shift]);
        element::level(joined, zero, 0u32, format.element)
    }
}
