//! A packed matrix as the matmul kernels read it.

use cubecl::{ir::UIntKind, prelude::*, server::Handle};

use crate::{
    Layout, Packed,
    device::{
        hopper,
        io::{
            codec::Codec,
            params::{BlockAt, ParamSource, QParamWords, bind_source},
            registers::opaque,
        },
        launch::{
            geometry::{Divisor, divisor},
            operand::{self, bind_words, has_buffers_of, is_spirv},
        },
    },
    format::{
        Format, encoding,
        qparams::{self, QParams, RawQParams},
    },
};

/// The words of a [`QParamWords`].
const QPARAM_WORDS: usize = 5;

/// Whether the format uses word number `word` of a [`QParamWords`].
fn reads(format: Format, word: usize) -> bool {
    let bits = [format.scale_bits(), format.zero_point_bits(), format.outer_bits()][word / 2];
    bits > 0 && (word.is_multiple_of(2) || !bits.is_power_of_two())
}

/// The codes that a unit loads at a time. They fill whole vectors.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct ChunkShape {
    pub cols: usize,
    /// How many equal *segments* it has, each of which lies in one block.
    pub segments: usize,
}

impl ChunkShape {
    /// `None` unless a chunk of `cols` lies in one block, or is a few whole blocks whose scales fit
    /// in one word.
    pub fn new(layout: &Layout, cols: usize) -> Option<Self> {
        if layout.keeps_together(cols) {
            return Some(Self { cols, segments: 1 });
        }
        let (block_size, segments) = (layout.block_cols(), cols / layout.block_cols());
        let fits = block_size >= 16
            && cols.is_multiple_of(block_size)
            && layout.grid_cols().is_multiple_of(segments)
            && segments * layout.format().scale_bits().max(layout.format().zero_point_bits()) <= 32;
        fits.then_some(Self { cols, segments })
    }

    pub fn segment_cols(self) -> usize {
        self.cols / self.segments
    }

    /// The widest vector of words that divides both a chunk and the start of each row.
    pub fn word_width(self, weight: &Packed<Handle>) -> usize {
        let start = weight.codes.offset_start.unwrap_or(0) as usize / 4;
        let words = self.cols * weight.layout.format().bits() / 32;
        1 << (words | weight.layout.row_words() | start | 4).trailing_zeros()
    }

    /// The integer type to load a chunk's scales in. One of exactly their width saves a shift. Not
    /// in SPIR-V: there the GPU widens it at once, and so waits for a load that was meant to run
    /// ahead.
    pub fn scale_unit(self, client: &Client, format: Format) -> ElemType {
        let unit = ElemType::UInt(match self.segments * format.scale_bits() {
            8 => UIntKind::U8,
            16 => UIntKind::U16,
            _ => UIntKind::U32,
        });
        let loads = has_buffers_of(client, unit) && !is_spirv(client);
        if loads { unit } else { ElemType::UInt(UIntKind::U32) }
    }
}

#[derive(CubeLaunch, CubeType)]
pub(super) struct Weight<W: Size, S: Int> {
    codes: Box<[Vector<u32, W>]>,
    params: ParamSource,
    /// The parameter buffer again, as [`ChunkShape::scale_unit`]s.
    narrow: Box<[S]>,
    block_rows: Divisor,
    pub block_cols: Divisor,
    pub grid_cols: usize,
    row_vectors: usize,
    pub rows: usize,
    pub cols: usize,
    #[cube(comptime)]
    pub format: Format,
    #[cube(comptime)]
    pub chunk: ChunkShape,
    #[cube(comptime)]
    on_hopper: bool,
    /// Whether the rows of its two halves alternate, so that a gated layer's two sums are
    /// neighbours.
    #[cube(comptime)]
    is_interleaved: bool,
}

pub(super) fn bind<W: Size, S: Int>(
    client: &Client,
    weight: &Packed<Handle>,
    chunk: ChunkShape,
    is_interleaved: bool,
) -> WeightLaunch<W, S> {
    let layout = &weight.layout;
    WeightLaunch::new(
        bind_words(&weight.codes),
        bind_source(layout, &weight.params, false),
        operand::bind(&weight.params, chunk.scale_unit(client, layout.format()).size()),
        divisor(layout.block_rows()),
        divisor(layout.block_cols()),
        layout.grid_cols(),
        layout.row_words() / chunk.word_width(weight),
        layout.rows(),
        layout.cols(),
        layout.format(),
        chunk,
        hopper::is_present(client),
        is_interleaved,
    )
}

/// Where a row's codes, blocks and second-level scales start.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(super) struct Row {
    vector: usize,
    block: usize,
    outer: usize,
}

crate::macros::copied_on_deref!(RowExpand);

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
        let mut row = row.min(self.rows - 1);
        if comptime![self.is_interleaved] {
            row = row % 2 * (self.rows / 2) + row / 2;
        }
        Row {
            vector: row * self.row_vectors,
            block: self.block_rows.div(row) * self.grid_cols,
            outer: self.params.outer_index(row, 0usize),
        }
    }

    fn block(&self, row: Row, col: usize) -> BlockAt {
        let inside = col.min(self.cols - 1);
        let outer = row.outer + self.params.outer_index(0usize, inside);
        let in_row = if comptime![self.format.has_super_blocks()] {
            inside / comptime![self.format.search_block_size()]
        } else {
            self.block_cols.div(inside)
        };
        BlockAt { block: row.block + in_row, outer }
    }

    pub fn qparams(&self, row: Row, col: usize) -> QParams {
        qparams::decode(self.params.stored(self.block(row, col)), self.format)
    }
}

/// One chunk of each of a unit's rows, with its qparams still packed. The loads may be in flight.
#[derive(CubeType, Clone)]
#[expand(derive(Clone))]
pub(super) struct Chunks {
    codes: Array<u32>,
    qparam_words: Array<u32>,
    #[cube(comptime)]
    count: usize,
}

/// The same after the loads, with the qparams decoded.
#[derive(CubeType, Clone)]
#[expand(derive(Clone))]
pub(super) struct ReadyChunks {
    pub codes: Array<u32>,
    /// By row, and then by segment.
    pub qparams: Sequence<QParams>,
}

#[cube]
impl Chunks {
    pub fn new<W: Size, S: Int>(weight: &Weight<W, S>, #[comptime] count: usize) -> Chunks {
        let codes = Array::new(comptime![count * weight.chunk.cols * weight.format.bits() / 32]);
        Chunks { codes, qparam_words: Array::new(comptime![QPARAM_WORDS * count]), count }
    }

    /// Copies the chunks out, so that the next ones can be loaded. Call it before starting those,
    /// as a GPU waits for all of its loads at once. `rows` and `index` are what they were loaded
    /// with.
    pub fn arrived<W: Size, S: Int>(
        &self,
        weight: &Weight<W, S>,
        rows: &Sequence<Row>,
        index: usize,
    ) -> ReadyChunks {
        self.arrived_times(weight, rows, index, CUBE_POS_Z + 1)
    }

    /// The same without a copy, where nothing is loaded here again.
    pub fn arrived_once<W: Size, S: Int>(
        &self,
        weight: &Weight<W, S>,
        rows: &Sequence<Row>,
        index: usize,
    ) -> ReadyChunks {
        ReadyChunks { qparams: self.qparams(weight, rows, index), codes: self.codes }
    }

    /// Copies by multiplying by `one`, whose value the compiler must not know. It would drop a
    /// plain copy, and make one later that waits for the next load. Pass a literal 1 if the chunks
    /// are used before the next load.
    pub fn arrived_times<W: Size, S: Int>(
        &self,
        weight: &Weight<W, S>,
        rows: &Sequence<Row>,
        index: usize,
        one: u32,
    ) -> ReadyChunks {
        let mut copy = Chunks::new(weight, self.count);
        #[unroll]
        for i in 0..comptime![self.count * weight.chunk.cols * weight.format.bits() / 32] {
            copy.codes[i] = times(self.codes[i], one, weight.on_hopper);
        }
        #[unroll]
        for i in 0..comptime![QPARAM_WORDS * self.count] {
            let is_pinned = comptime![weight.on_hopper && reads(weight.format, i % QPARAM_WORDS)];
            copy.qparam_words[i] = times(self.qparam_words[i], one, is_pinned);
        }
        ReadyChunks { qparams: copy.qparams(weight, rows, index), codes: copy.codes }
    }

    /// Loads the chunk at `index` of each row.
    pub fn load<W: Size, S: Int>(
        &mut self,
        weight: &Weight<W, S>,
        rows: &Sequence<Row>,
        index: usize,
    ) {
        let (width, unit) = (W::value().comptime(), S::size().comptime());
        let vectors = comptime![weight.chunk.cols * weight.format.bits() / 32 / width];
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
            let at = weight.block(rows[i], index * comptime![weight.chunk.cols]);
            let words = weight.params.fetch(at);
            let narrow_index = at.block / comptime![weight.chunk.segments];
            let first = comptime![QPARAM_WORDS * i];
            self.qparam_words[first] = if comptime![unit < 4] {
                u32::cast_from(weight.narrow[narrow_index])
            } else {
                words.scale_low
            };
            self.qparam_words[comptime![first + 1]] = words.scale_high;
            self.qparam_words[comptime![first + 2]] =
                if comptime![unit < 4 && weight.format.has_offset()] {
                    u32::cast_from(
                        weight.narrow
                            [weight.params.zero_points_start * comptime![4 / unit] + narrow_index],
                    )
                } else {
                    words.zero_point_low
                };
            self.qparam_words[comptime![first + 3]] = words.zero_point_high;
            self.qparam_words[comptime![first + 4]] = words.outer;
        }
    }

    fn qparams<W: Size, S: Int>(
        &self,
        weight: &Weight<W, S>,
        rows: &Sequence<Row>,
        index: usize,
    ) -> Sequence<QParams> {
        let (format, unit) = (comptime![weight.format], S::size().comptime());
        let mut qparams = Sequence::new();
        #[unroll]
        for i in 0..self.count {
            let first = comptime![QPARAM_WORDS * i];
            let words = QParamWords {
                scale_low: self.qparam_words[first],
                scale_high: self.qparam_words[comptime![first + 1]],
                zero_point_low: self.qparam_words[comptime![first + 2]],
                zero_point_high: self.qparam_words[comptime![first + 3]],
                outer: self.qparam_words[comptime![first + 4]],
            };
            let at = weight.block(rows[i], index * comptime![weight.chunk.cols]);
            let found = weight.params.aligned(words, at);
            let scales = if comptime![unit < 4] { words.scale_low } else { found.scale };
            let zero_points = if comptime![unit < 4 && format.has_offset()] {
                words.zero_point_low
            } else {
                found.zero_point
            };
            #[unroll]
            for segment in 0..comptime![weight.chunk.segments] {
                let stored = RawQParams {
                    scale: scales >> comptime![(segment * format.scale_bits()) as u32],
                    zero_point: zero_points
                        >> comptime![(segment * format.zero_point_bits()) as u32],
                    outer: found.outer,
                };
                qparams.push(qparams::decode(stored, format));
            }
        }
        qparams
    }
}

#[cube]
fn times(word: u32, factor: u32, #[comptime] is_pinned: bool) -> u32 {
    if comptime![is_pinned] { hopper::product_now(word, factor) } else { word * factor }
}

/// Where the wanted bits begin in the word that [`word_with`] gives.
pub(super) fn shift_of(start: usize, count: usize) -> u32 {
    if start % 32 + count <= 32 { (start % 32) as u32 } else { 0 }
}

/// A word that contains `count` bits of `words`, from bit `start`.
#[cube]
pub(super) fn word_with(
    words: &Array<u32>,
    #[comptime] start: usize,
    #[comptime] count: usize,
) -> u32 {
    let (word, shift) = (comptime![start / 32], comptime![(start % 32) as u32]);
    if comptime![start % 32 + count <= 32] {
        words[word]
    } else {
        (words[word] >> shift) | (words[comptime![word + 1]] << comptime![32 - shift])
    }
}

/// The unscaled value of code `index` of the loaded words.
#[cube]
pub(super) fn level(
    codec: &Codec,
    words: &Array<u32>,
    zero_point: f32,
    #[comptime] index: usize,
) -> f32 {
    let (start, bits) = (comptime![index * codec.format.bits()], comptime![codec.format.bits()]);
    let shift = comptime![shift_of(start, bits)];
    let word = word_with(words, start, bits);
    encoding::level(word, zero_point, opaque(0u32), &codec.table, shift, codec.format)
}

/// Its scaled value, which a fused multiply-add may round differently from dequantizing.
#[cube]
pub(super) fn value(
    codec: &Codec,
    words: &Array<u32>,
    qparams: QParams,
    #[comptime] index: usize,
) -> f32 {
    let level = level(codec, words, qparams.zero_point, index);
    if comptime![codec.format.has_offset()] {
        fma(level, qparams.scale, qparams.zero_point)
    } else {
        level * qparams.scale
    }
}
