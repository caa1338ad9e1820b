//! Quantize and fake-quant, with parameters that are given or fitted on the way.

use cubecl::{prelude::*, server::Handle, std::tensor::TensorHandle};

use super::{
    fit::{self, Extent},
    floats::{Run, load_run, store_quad},
    geometry::{Geometry, Place, geometry},
    operand::{bind_tensor, bind_words, new_words, quad_width},
    spread::{Dispatch, Spread, busy_units, dispatch, widest_team},
    words::{ParamSink, read_steps, uniform_steps},
};
use crate::{
    Layout,
    element::{self, Steps, exact},
    format::Format,
};

/// What is written for each run.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Emit {
    Codes,
    RoundTrip,
    Saturation,
}

/// Packs a run into whole words, so that no other unit writes them.
#[cube]
fn emit_codes<O: Numeric, M: Size>(
    output: &mut [Vector<O, M>],
    pitch: usize,
    geometry: &Geometry,
    run: &Run,
    steps: &Sequence<Steps>,
    #[comptime] format: Format,
) {
    let bits = comptime![format.bits()];
    let count = comptime![geometry.run * bits / 32];
    let place = run.place;
    let mut words = Array::<u32>::new(count);
    #[unroll]
    for word in 0..count {
        words[word] = 0u32;
    }
    #[unroll]
    for quad in 0..comptime![geometry.run / 4] {
        let fields = element::encode(run.quads[quad], steps[quad], format.element);
        #[unroll]
        for i in 0..4usize {
            let index = comptime![4 * quad + i];
            let mut field = fields.extract(i);
            if comptime![!geometry.whole_runs] {
                field = select(place.col + index < place.end, field, 0u32);
            }
            let word = comptime![index * bits / 32];
            let shift = comptime![(index * bits % 32) as u32];
            words[word] |= field << shift;
            if comptime![shift as usize + bits > 32] {
                words[comptime![word + 1]] |= field >> comptime![32 - shift];
            }
        }
    }
    let first = place.col / geometry.run * count;
    let limit = select(place.col < place.end, geometry.row_words, 0usize);
    #[unroll]
    for word in 0..count {
        if first + word < limit {
            output[place.row * pitch + first + word] = Vector::cast_from(words[word]);
        }
    }
}

#[cube]
fn emit_run<O: Numeric, M: Size>(
    output: &mut [Vector<O, M>],
    pitch: usize,
    geometry: &Geometry,
    run: &Run,
    steps: &Sequence<Steps>,
    #[comptime] format: Format,
    #[comptime] emit: Emit,
) {
    if comptime![emit == Emit::Codes] {
        emit_codes(output, pitch, geometry, run, steps, format);
    } else {
        let from = run.place;
        let to = Place { row: from.row, offset: from.row * pitch, col: from.col, end: from.end };
        #[unroll]
        for quad in 0..comptime![geometry.run / 4] {
            let (values, steps) = (run.quads[quad], steps[quad]);
            let result = if comptime![emit == Emit::RoundTrip] {
                let fields = element::encode(values, steps, format.element);
                let decoded = element::decode(fields, steps, format.element);
                select_many(exact::is_nan(values), values, decoded)
            } else {
                element::saturation(values, steps, format.element)
            };
            store_quad(output, to, 1usize, result, quad);
        }
    }
}

#[cube(launch_unchecked)]
fn encode_given<F: Float, N: Size, O: Numeric, M: Size>(
    input: &[Vector<F, N>],
    params: &[u32],
    output: &mut [Vector<O, M>],
    pitch: usize,
    geometry: Geometry,
    spread: Spread,
    #[comptime] format: Format,
    #[comptime] emit: Emit,
    #[define(F, O)] _types: [ElemType; 2],
) {
    for round in 0..spread.rounds() {
        let mut runs = Sequence::<Run>::new();
        let mut steps = Sequence::<Sequence<Steps>>::new();
        #[unroll]
        for i in 0..spread.batch {
            let place = geometry.place(spread.item_or_last(round, i));
            runs.push(load_run(input, &geometry, place));
            steps.push(read_steps(params, &geometry, place.row, place.col, format));
        }
        #[unroll]
        for i in 0..spread.batch {
            emit_run(output, pitch, &geometry, &runs[i], &steps[i], format, emit);
        }
    }
}

/// How the units that share a block divide it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Team {
    lanes: usize,
    /// The runs that a lane holds at once.
    batch: usize,
    /// Whether one batch covers the block, which is then read only once.
    resident: bool,
}

/// A team finds a block's range, chooses its parameters and encodes it, in one launch.
#[cube(launch_unchecked)]
fn encode_fitted<F: Float, N: Size, O: Numeric, M: Size>(
    input: &[Vector<F, N>],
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
    for round in 0..spread.rounds() {
        let unit = spread.item(round, 0usize);
        let lane = unit % team.lanes;
        let block = (unit / team.lanes).min(params.blocks - 1);

        let first = load_batch(input, &geometry, block, lane, 0usize, team);
        let mut extent = Extent::zero();
        extent.include_runs(&first, team.batch, geometry.run);
        if comptime![!team.resident] {
            for pass in 1..passes {
                let runs = load_batch(input, &geometry, block, lane, pass, team);
                extent.include_runs(&runs, team.batch, geometry.run);
            }
        }
        let (scale, zero) = extent.fit(team.lanes, format);
        let mut steps = Sequence::new();
        #[unroll]
        for _quad in 0..comptime![geometry.run / 4] {
            steps.push(uniform_steps(scale, zero));
        }

        if comptime![team.resident] {
            #[unroll]
            for i in 0..team.batch {
                emit_run(output, pitch, &geometry, &first[i], &steps, format, emit);
            }
        } else {
            for pass in 0..passes {
                let runs = load_batch(input, &geometry, block, lane, pass, team);
                #[unroll]
                for i in 0..team.batch {
                    emit_run(output, pitch, &geometry, &runs[i], &steps, format, emit);
                }
            }
        }
        if comptime![emit == Emit::Codes] {
            let leads = unit == block * team.lanes;
            if leads {
                params.write(block, scale, zero, format);
            }
        }
    }
}

#[cube]
fn load_batch<F: Float, N: Size>(
    input: &[Vector<F, N>],
    geometry: &Geometry,
    block: usize,
    lane: usize,
    pass: usize,
    #[comptime] team: Team,
) -> Sequence<Run> {
    let mut runs = Sequence::new();
    #[unroll]
    for i in 0..team.batch {
        let index = (pass * team.batch + i) * team.lanes + lane;
        runs.push(load_run(input, geometry, geometry.place_in_block(block, index)));
    }
    runs
}

/// One element-wise launch over a tensor that is not empty.
pub(super) struct Encoding<'a> {
    pub client: &'a Client,
    pub input: &'a TensorHandle,
    pub layout: &'a Layout,
    /// Words for `Emit::Codes`, else rows of the input's shape, and the width to write it in.
    pub output: &'a TensorHandle,
    pub width: usize,
    pub emit: Emit,
}

impl Encoding<'_> {
    /// Returns the parameters used. Fitted ones are complete only for `Emit::Codes`.
    pub fn launch(&self, params: Option<&Handle>) -> Handle {
        let params = match (params, self.team()) {
            (Some(given), _) => given.clone(),
            (None, Some((team, passes))) => return self.with_fitted(team, passes),
            (None, None) => fit::launch(self.client, self.input, self.layout),
        };
        self.with_given(&params);
        params
    }

    fn run(&self) -> usize {
        if self.emit == Emit::Codes { self.layout.format().run() } else { 4 }
    }

    /// The runs that a unit holds at once. Narrow ones do not keep enough bytes in flight alone.
    fn batch(&self) -> usize {
        match widest_team(self.client) {
            1 => 1,
            _ => (16 / self.run()).max(1),
        }
    }

    /// From one row of the output to the next.
    fn pitch(&self) -> usize {
        match self.emit {
            Emit::Codes => self.layout.row_words(),
            _ => self.output.strides().iter().rev().nth(1).copied().unwrap_or(0),
        }
    }

    /// The team for a block and its passes over it, unless fitting apart would be faster.
    fn team(&self) -> Option<(Team, usize)> {
        let (layout, run) = (self.layout, self.run());
        let runs = layout.block_rows() * layout.block_cols().div_ceil(run);
        let batch = self.batch().min(runs.next_power_of_two());
        let lanes = runs.div_ceil(batch).next_power_of_two().min(widest_team(self.client));
        let passes = runs.div_ceil(lanes * batch);
        let fills_device = layout.blocks() * lanes >= busy_units(self.client);
        let fits = layout.format().scale.is_some() && layout.keeps_together(run);
        (fits && (fills_device || passes <= 32))
            .then_some((Team { lanes, batch, resident: passes == 1 }, passes))
    }

    fn with_given(&self, params: &Handle) {
        let Self { client, input, layout, output, width, emit } = *self;
        let runs = layout.rows() * layout.cols().div_ceil(self.run());
        let Dispatch { cubes, units, spread } = dispatch(client, runs, self.batch());
        // SAFETY: the operands were checked against the layout.
        unsafe {
            encode_given::launch_unchecked(
                client,
                cubes,
                units,
                quad_width(input),
                width,
                bind_tensor(input),
                bind_words(params),
                bind_tensor(output),
                self.pitch(),
                geometry(layout, input.strides(), self.run()),
                spread,
                layout.format(),
                emit,
                [input.dtype, output.dtype],
            );
        }
    }

    fn with_fitted(&self, team: Team, passes: usize) -> Handle {
        let Self { client, input, layout, output, width, emit } = *self;
        let params = new_words(client, if emit == Emit::Codes { layout.param_words() } else { 0 });
        let Dispatch { cubes, units, spread } = dispatch(client, layout.blocks() * team.lanes, 1);
        // SAFETY: the operands were checked against the layout.
        unsafe {
            encode_fitted::launch_unchecked(
                client,
                cubes,
                units,
                quad_width(input),
                width,
                bind_tensor(input),
                fit::sink(layout, &params),
                bind_tensor(output),
                self.pitch(),
                geometry(layout, input.strides(), self.run()),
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
