//! Reading and writing one head of the packed keys or values.

use cubecl::{prelude::*, server::Handle};

use super::head::{CHUNK, Head, HeadShape, Levels, lane_vec4};
use crate::{
    Packed, ScaleType,
    device::{
        elementwise::choose::Extremes,
        io::{
            codec::Codec,
            floats::Chunk,
            params::{BlockAt, ParamSource, QParamWords, bind_source},
            registers::{Vec4, opaque},
            words::{align, keep_writable, position, write_shared},
        },
        launch::{geometry::Place, operand::bind_words},
    },
    format::{
        Format, Scale,
        element::{Element, Minifloat},
        encoding, qparams, scale,
    },
    rules::min_max,
};

/// What a kernel is compiled for.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Storage {
    pub format: Format,
    pub head: HeadShape,
    block_size: usize,
}

impl Storage {
    pub fn new(packed: &Packed<Handle>, head: HeadShape) -> Self {
        let format = packed.layout.format();
        let block_size =
            if format.scale == Scale::None { CHUNK } else { packed.layout.block_cols() };
        Self { format, head, block_size }
    }

    /// The most codes of a chunk that a word holds. They are read and written as one *packet*.
    fn packet_codes(self) -> usize {
        (1 << (32 / self.format.bits()).ilog2()).min(CHUNK)
    }

    fn packet_bits(self) -> usize {
        self.packet_codes() * self.format.bits()
    }

    fn chunk_packets(self) -> usize {
        CHUNK / self.packet_codes()
    }

    /// The words in one load: those of a whole chunk if packets fill their words, else 1.
    pub fn word_width(self) -> usize {
        if self.packet_bits() == 32 { self.chunk_packets() } else { 1 }
    }

    /// The chunks of a lane that are in one block.
    fn block_chunks(self) -> usize {
        (self.block_size / CHUNK / self.head.lanes).max(1)
    }

    fn block_lanes(self) -> usize {
        (self.block_size / CHUNK).min(self.head.lanes)
    }
}

/// The index of one of this lane's chunks in the whole tensor.
#[cube]
fn chunk_at(slot: usize, #[comptime] chunk: usize, #[comptime] head: HeadShape) -> usize {
    slot * comptime![head.size() / CHUNK] + lane_vec4(comptime![2 * chunk], head) / 2
}

#[cube]
fn block_at(slot: usize, #[comptime] chunk: usize, #[comptime] storage: Storage) -> BlockAt {
    let block = chunk_at(slot, chunk, storage.head) / comptime![storage.block_size / CHUNK];
    BlockAt { block, outer: 0usize }
}

#[derive(CubeLaunch, CubeType)]
pub(super) struct Source<W: Size> {
    /// In vectors of [`Storage::word_width`] words.
    codes: Box<[Vector<u32, W>]>,
    params: ParamSource,
    #[cube(comptime)]
    pub storage: Storage,
}

pub(super) fn bind_source_of<W: Size>(
    packed: &Packed<Handle>,
    storage: Storage,
) -> SourceLaunch<W> {
    let params = bind_source(&packed.layout, &packed.params, false);
    SourceLaunch::new(bind_words(&packed.codes), params, storage)
}

/// A lane's part of a head, still packed. The GPU waits for the loads only when it is decoded.
#[derive(CubeType, Clone)]
#[expand(derive(Clone))]
pub(super) struct Loaded {
    slot: usize,
    /// The word in which each packet starts, and the next.
    words: Sequence<u32>,
    qparam_words: Sequence<QParamWords>,
}

crate::macros::copied_on_deref!(crate::device::io::params::QParamWordsExpand);

#[cube]
impl<W: Size> Source<W> {
    pub fn load(&self, slot: usize) -> Loaded {
        let storage = comptime![self.storage];
        let (packets, bits) =
            (comptime![storage.chunk_packets()], comptime![storage.packet_bits()]);
        let (mut words, mut qparam_words) =
            (Sequence::<u32>::new(), Sequence::<QParamWords>::new());
        #[unroll]
        for chunk in 0..comptime![storage.head.chunks] {
            let at = chunk_at(slot, chunk, comptime![storage.head]);
            if comptime![bits == 32] {
                let vector = self.codes[at];
                #[unroll]
                for packet in 0..packets {
                    words.push(vector.extract(packet));
                    words.push(0u32.runtime());
                }
            } else {
                #[unroll]
                for packet in 0..packets {
                    let (word, _) = position(at * packets + packet, bits);
                    words.push(self.codes[word].extract(0usize));
                    words.push(self.codes[(word + 1).min(self.codes.len() - 1)].extract(0usize));
                }
            }
            qparam_words.push(self.params.fetch(block_at(slot, chunk, storage)));
        }
        Loaded { slot, words, qparam_words }
    }

    pub fn decode(&self, codec: &Codec, loaded: &Loaded) -> Levels {
        let (storage, format) = (comptime![self.storage], comptime![self.storage.format]);
        let (packets, codes) =
            (comptime![storage.chunk_packets()], comptime![storage.packet_codes()]);
        let (mut head, mut scales) =
            (Head::zeroed(comptime![storage.head]), Sequence::<f32>::new());
        #[unroll]
        for chunk in 0..comptime![storage.head.chunks] {
            let stored = self
                .params
                .aligned(loaded.qparam_words[chunk], block_at(loaded.slot, chunk, storage));
            let qparams = qparams::decode(stored, format);
            scales.push(if comptime![format.has_offset()] {
                f32::new(1.0f32)
            } else {
                qparams.scale
            });
            let first = chunk_at(loaded.slot, chunk, comptime![storage.head]) * packets;
            #[unroll]
            for packet in 0..packets {
                let held = comptime![chunk * packets + packet];
                let (low, high) =
                    (loaded.words[comptime![2 * held]], loaded.words[comptime![2 * held + 1]]);
                let word = align(low, high, first + packet, comptime![storage.packet_bits()]);
                #[unroll]
                for i in 0..codes {
                    let shift = comptime![(i * format.bits()) as u32];
                    let level = if comptime![format.element == Element::Float(Minifloat::F16)] {
                        // Many devices convert this type in one instruction.
                        scale::decode(word >> shift, ScaleType::F16)
                    } else {
                        encoding::level(
                            word,
                            qparams.zero_point,
                            opaque(0u32),
                            &codec.table,
                            shift,
                            format,
                        )
                    };
                    head.values[comptime![held * codes + i]] = if comptime![format.has_offset()] {
                        fma(level, qparams.scale, qparams.zero_point)
                    } else {
                        level
                    };
                }
            }
        }
        Levels { unscaled: head, scales }
    }
}

/// Neighbouring heads may share a word, so the buffers are written by atomics.
#[derive(CubeLaunch, CubeType)]
pub(super) struct Sink {
    codes: Box<[Atomic<u32>]>,
    params: Box<[Atomic<u32>]>,
    zero_points_start: usize,
    #[cube(comptime)]
    pub storage: Storage,
}

pub(super) fn bind_sink_of(packed: &Packed<Handle>, storage: Storage) -> SinkLaunch {
    let (codes, params) = (bind_words(&packed.codes), bind_words(&packed.params));
    SinkLaunch::new(codes, params, packed.layout.scale_words(), storage)
}

/// A sink that takes no bindings: it writes to the kernel's buffers `first` and `first + 1`.
pub(super) fn alias_sink(first: usize, packed: &Packed<Handle>, storage: Storage) -> SinkLaunch {
    let [codes, params] = [first, first + 1].map(|position| BufferArg::alias(position, 1));
    SinkLaunch::new(codes, params, packed.layout.scale_words(), storage)
}

#[cube]
impl Sink {
    /// Quantizes a head, and stores it if `is_kept`. Whole planes call this together.
    pub fn write(&mut self, codec: &Codec, head: &Head, slot: usize, is_kept: bool) {
        let (storage, format) = (comptime![self.storage], comptime![self.storage.format]);
        let chunks = comptime![storage.block_chunks()];
        if comptime![format.scale_bits() == 0] {
            keep_writable(&mut self.params);
        }
        #[unroll]
        for block in 0..comptime![storage.head.chunks / chunks] {
            let first = comptime![block * chunks];
            let choice = choose(head, first, storage);
            if is_kept {
                #[unroll]
                for chunk in first..comptime![first + chunks] {
                    self.write_codes(codec, head, choice.inverse, slot, chunk);
                }
                if (UNIT_POS_X as usize).is_multiple_of(comptime![storage.block_lanes()]) {
                    let at = block_at(slot, first, storage).block;
                    if comptime![format.scale_bits() > 0] {
                        let bits = comptime![format.scale_bits()];
                        write_shared(
                            &mut self.params,
                            0usize,
                            at,
                            choice.stored.scale,
                            false,
                            bits,
                        );
                    }
                    if comptime![format.zero_point_bits() > 0] {
                        let (start, bits) =
                            (self.zero_points_start, comptime![format.zero_point_bits()]);
                        write_shared(
                            &mut self.params,
                            start,
                            at,
                            choice.stored.zero_point,
                            false,
                            bits,
                        );
                    }
                }
            }
        }
    }

    fn write_codes(
        &mut self,
        codec: &Codec,
        head: &Head,
        inverse: qparams::QParams,
        slot: usize,
        #[comptime] chunk: usize,
    ) {
        let (storage, format) = (comptime![self.storage], comptime![self.storage.format]);
        let (packets, codes) =
            (comptime![storage.chunk_packets()], comptime![storage.packet_codes()]);
        #[unroll]
        for packet in 0..packets {
            let mut word = 0u32;
            #[unroll]
            for i in 0..codes {
                let value = head.values[comptime![chunk * CHUNK + packet * codes + i]];
                let code = encoding::encode(value, inverse, 0.0f32, &codec.table, format);
                word |= code << comptime![(i * format.bits()) as u32];
            }
            let at = chunk_at(slot, chunk, comptime![storage.head]) * packets + packet;
            write_shared(
                &mut self.codes,
                0usize,
                at,
                word,
                false,
                comptime![storage.packet_bits()],
            );
        }
    }
}

/// Chooses the qparams of the block that starts at this lane's chunk `first`.
#[cube]
fn choose(
    head: &Head,
    #[comptime] first: usize,
    #[comptime] storage: Storage,
) -> crate::rules::Choice {
    let format = comptime![storage.format];
    if comptime![format.scale == Scale::None] {
        let stored = qparams::RawQParams { scale: 0u32, zero_point: 0u32, outer: 0u32 };
        crate::rules::Choice { stored, inverse: qparams::inverse(stored, format) }
    } else {
        let mut chunks = Sequence::<Chunk>::new();
        #[unroll]
        for chunk in first..comptime![first + storage.block_chunks()] {
            let mut vec4s = Sequence::<Vec4>::new();
            vec4s.push(head.vec4(comptime![2 * chunk]));
            vec4s.push(head.vec4(comptime![2 * chunk + 1]));
            let col = 4 * lane_vec4(comptime![2 * chunk], comptime![storage.head]);
            let place = Place { row: 0usize, offset: 0usize, col, end: col + CHUNK };
            chunks.push(Chunk { place, vec4s });
        }
        let mut extremes = Extremes::new(format);
        extremes.include(&chunks, format);
        min_max::choose(extremes.of_team(comptime![storage.block_lanes()], format), 0u32, format)
    }
}
