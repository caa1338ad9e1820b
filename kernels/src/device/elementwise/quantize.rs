//! Quantize, fake-quant and its straight-through gradient, with qparams that are given or chosen in
//! the same launch.

use cubecl::{prelude::*, server::Handle, std::tensor::TensorHandle};

use super::choose::{self, Team, load_batch};
use crate::{
    Layout,
    device::{
        io::{
            codec::{ChunkQParams, Codec},
            floats::{Chunk, load_chunk, load_vec4, store_vec4},
            params::{ParamSink, ParamSource, bind_sink, bind_source},
            registers::Vec4,
        },
        launch::{
            geometry::{Geometry, geometry},
            operand::{bind_tensor, new_words, pitch, vec4_width},
            teams::{Dispatch, Spread, busy_units, cube_team, dispatch, widest_team},
        },
    },
    format::{Format, Rule, Scale},
};

/// What is written for each chunk.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Emit {
    Codes,
    FakeQuant,
    /// The upstream gradient, or zero where the value saturates.
    Gradient,
}

/// Packs a chunk into whole words, so that no other unit writes them.
#[cube]
fn emit_codes<O: Numeric, M: Size>(
    output: &mut [Vector<O, M>],
    pitch: usize,
    geometry: &Geometry,
    codec: &Codec,
    chunk: &Chunk,
    qparams: &ChunkQParams,
) {
    let bits = comptime![codec.format.bits()];
    let count = comptime![geometry.chunk_cols * bits / 32];
    let place = chunk.place;
    let mut words = Array::<u32>::new(count);
    #[unroll]
    for word in 0..count {
        words[word] = 0u32;
    }
    #[unroll]
    for vec4 in 0..comptime![geometry.chunk_cols / 4] {
        let codes = codec.encode_vec4(geometry, chunk, qparams, vec4);
        #[unroll]
        for i in 0..4usize {
            let index = comptime![4 * vec4 + i];
            let mut code = codes.extract(i);
            if comptime![!geometry.whole_chunks] {
                code = select(place.col + index < place.end, code, 0u32);
            }
            let word = comptime![index * bits / 32];
            let shift = comptime![(index * bits % 32) as u32];
            words[word] |= code << shift;
            if comptime![shift as usize + bits > 32] {
                words[comptime![word + 1]] |= code >> comptime![32 - shift];
            }
        }
    }
    let first = place.col / geometry.chunk_cols * count;
    let limit = select(place.col < place.end, geometry.row_words, 0usize);
    #[unroll]
    for word in 0..count {
        if first + word < limit {
            output[place.row * pitch + first + word] = Vector::cast_from(words[word]);
        }
    }
}

#[cube]
#[allow(clippy::too_many_arguments, reason = "a kernel's struct cannot hold references")]
fn emit_chunk<O: Numeric, M: Size>(
    upstream: &[Vector<O, M>],
    output: &mut [Vector<O, M>],
    pitch: usize,
    geometry: &Geometry,
    codec: &Codec,
    chunk: &Chunk,
    qparams: &ChunkQParams,
    #[comptime] emit: Emit,
) {
    if comptime![emit == Emit::Codes] {
        emit_codes(output, pitch, geometry, codec, chunk, qparams);
    } else {
        let to = chunk.place.with_pitch(pitch);
        #[unroll]
        for vec4 in 0..comptime![geometry.chunk_cols / 4] {
            let result = if comptime![emit == Emit::FakeQuant] {
                codec.fake_quant(geometry, chunk, qparams, vec4)
            } else {
                let gradients = load_vec4(upstream, to, 1usize, vec4);
                select_many(
                    codec.saturation(geometry, chunk, qparams, vec4),
                    Vec4::new(0.0f32),
                    gradients,
                )
            };
            store_vec4(output, to, 1usize, result, vec4);
        }
    }
}

#[cube(launch_unchecked)]
fn encode_given<F: Float, N: Size, O: Numeric, M: Size>(
    input: &[Vector<F, N>],
    upstream: &[Vector<O, M>],
    params: &ParamSource,
    output: &mut [Vector<O, M>],
    pitch: usize,
    geometry: Geometry,
    spread: Spread,
    #[comptime] emit: Emit,
    #[define(F, O)] _types: [ElemType; 2],
) {
    let codec = Codec::new(params.format);
    for round in 0..spread.rounds() {
        let mut chunks = Sequence::<Chunk>::new();
        let mut qparams = Sequence::<ChunkQParams>::new();
        #[unroll]
        for i in 0..spread.batch {
            let place = geometry.place(spread.item_or_last(round, i));
            chunks.push(load_chunk(input, &geometry, place));
            qparams.push(params.chunk_qparams(&geometry, place.row, place.col, true));
        }
        #[unroll]
        for i in 0..spread.batch {
            emit_chunk(upstream, output, pitch, &geometry, &codec, &chunks[i], &qparams[i], emit);
        }
    }
}

/// A team scans a block, chooses its qparams and encodes it, in one launch.
#[cube(launch_unchecked)]
fn encode_chosen<F: Float, N: Size, O: Numeric, M: Size>(
    input: &[Vector<F, N>],
    upstream: &[Vector<O, M>],
    params: &mut ParamSink,
    output: &mut [Vector<O, M>],
    pitch: usize,
    geometry: Geometry,
    spread: Spread,
    passes: usize,
    #[comptime] team: Team,
    #[comptime] format: Format,
    #[comptime] emit: Emit,
    #[define(F, O)] _types: [ElemType; 2],
) {
    let codec = Codec::new(format);
    let outer = params.tensor_scale(format);
    if comptime![emit != Emit::Codes] {
        params.keep_writable();
    }
    for round in 0..spread.rounds() {
        let unit = spread.item(round, 0usize);
        let block = (unit / team.lanes).min(params.blocks - 1);

        let first = load_batch(input, &geometry, block, 0usize, team);
        let choice = choose::choose(input, &geometry, &first, block, passes, outer, team, format);
        let qparams = ChunkQParams::chosen(choice, format);
        if comptime![team.resident] {
            #[unroll]
            for i in 0..team.batch {
                emit_chunk(upstream, output, pitch, &geometry, &codec, &first[i], &qparams, emit);
            }
        } else {
            for pass in 0..passes {
                let chunks = load_batch(input, &geometry, block, pass, team);
                #[unroll]
                for i in 0..team.batch {
                    emit_chunk(
                        upstream, output, pitch, &geometry, &codec, &chunks[i], &qparams, emit,
                    );
                }
            }
        }
        if comptime![emit == Emit::Codes] {
            params.write_by_teams(unit, choice.stored, team.lanes, format);
        }
    }
}

/// One element-wise launch over a tensor that is not empty.
pub(crate) struct Encoding<'a> {
    pub client: &'a Client,
    pub input: &'a TensorHandle,
    /// Read only for `Emit::Gradient`, when it has the output's strides.
    pub upstream: &'a TensorHandle,
    pub layout: &'a Layout,
    /// Packed words for `Emit::Codes`, else a tensor of the input's shape. It is written in vectors
    /// of `width`.
    pub output: &'a TensorHandle,
    pub width: usize,
    pub emit: Emit,
}

impl Encoding<'_> {
    /// Returns the parameter buffer. If it was not given, it is complete only for `Emit::Codes`.
    pub fn launch(&self, params: Option<&Handle>) -> Handle {
        let has_thresholds = params.is_none() && self.layout.format().has_chosen_threshold();
        let params = match (params, self.team()) {
            (Some(given), _) => given.clone(),
            (None, Some((team, passes))) => return self.with_chosen(team, passes),
            (None, None) => choose::launch(self.client, self.input, self.layout),
        };
        self.with_given(&params, has_thresholds);
        params
    }

    fn chunk_cols(&self) -> usize {
        if self.emit == Emit::Codes { self.layout.format().chunk_cols() } else { 4 }
    }

    /// How many chunks a unit loads at once. One short chunk would not keep enough bytes in flight.
    fn batch(&self) -> usize {
        match widest_team(self.client) {
            1 => 1,
            _ => (16 / self.chunk_cols()).max(1),
        }
    }

    /// From one row of the output to the next.
    fn pitch(&self) -> usize {
        match self.emit {
            Emit::Codes => self.layout.row_words(),
            _ => pitch(self.output),
        }
    }

    /// The team for a block and its passes over it, or `None` if a separate launch should choose
    /// the qparams.
    fn team(&self) -> Option<(Team, usize)> {
        let (layout, chunk_cols) = (self.layout, self.chunk_cols());
        let chunks = layout.block_rows() * layout.block_cols().div_ceil(chunk_cols);
        let batch = self.batch().min(chunks.next_power_of_two());
        let lanes = chunks.div_ceil(batch).next_power_of_two().min(widest_team(self.client));
        let team = |lanes: usize| {
            let passes = chunks.div_ceil(lanes * batch);
            (Team { lanes, batch, resident: passes == 1 }, passes)
        };
        let fills_device = layout.blocks() * lanes >= busy_units(self.client);
        // A small tensor gets one launch even where that leaves the device idle.
        let most_passes = if layout.elements() <= 1 << 17 { 32 } else { 4 };
        match layout.format().rule {
            _ if layout.format().scale == Scale::None => None,
            Rule::Search { .. } => None,
            // These encode with the unrounded scale, which a second launch could not read back.
            Rule::Ggml(_) => Some(team(lanes)),
            _ if !layout.keeps_together(chunk_cols) => None,
            _ if fills_device || team(lanes).1 <= most_passes => Some(team(lanes)),
            // A few long blocks, such as a batch's tokens, get a cube each.
            _ if layout.format().uses_min_max() => {
                cube_team(self.client).map(team).filter(|(_, passes)| *passes <= most_passes)
            }
            _ => None,
        }
    }

    fn with_given(&self, params: &Handle, has_thresholds: bool) {
        let Self { client, input, upstream, layout, output, width, emit } = *self;
        let chunks = layout.rows() * layout.cols().div_ceil(self.chunk_cols());
        let Dispatch { cubes, units, spread } = dispatch(client, chunks, self.batch());
        // SAFETY: the operands were checked against the layout.
        unsafe {
            encode_given::launch_unchecked(
                client,
                cubes,
                units,
                vec4_width(input),
                width,
                bind_tensor(input),
                bind_tensor(upstream),
                bind_source(layout, params, has_thresholds),
                bind_tensor(output),
                self.pitch(),
                geometry(layout, input.strides(), self.chunk_cols()),
                spread,
                emit,
                [input.dtype, output.dtype],
            );
        }
    }

    fn with_chosen(&self, team: Team, passes: usize) -> Handle {
        let Self { client, input, upstream, layout, output, width, emit } = *self;
        let params = match emit == Emit::Codes || layout.format().has_tensor_scale() {
            true => choose::start(client, input, layout, 0),
            false => new_words(client, 0),
        };
        let Dispatch { cubes, units, spread } = dispatch(client, layout.blocks() * team.lanes, 1);
        // SAFETY: the operands were checked against the layout.
        unsafe {
            encode_chosen::launch_unchecked(
                client,
                cubes,
                units,
                vec4_width(input),
                width,
                bind_tensor(input),
                bind_tensor(upstream),
                bind_sink(client, layout, &params, 0),
                bind_tensor(output),
                self.pitch(),
                geometry(layout, input.strides(), self.chunk_cols()),
                spread,
                passes,
                team,
                layout.format(),
                emit,
                [input.dtype, output.dtype],
            );
        }
        params
    }
}
