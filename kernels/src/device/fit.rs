//! Choosing parameters for blocks of any shape, with no planes or barriers.

use cubecl::{ir::FloatKind, prelude::*, server::Handle, std::tensor::TensorHandle};

use super::{
    floats::{Run, load_run},
    geometry::{Divisor, Geometry, divisor, geometry},
    operand::{bind_tensor, bind_words, new_tensor, new_words, quad_width},
    spread::{Dispatch, Spread, busy_units, dispatch, team_max},
    words::{ParamSink, ParamSinkLaunch},
};
use crate::{
    Granularity, Layout, Mapping,
    element::{Quad, exact, integer},
    format::Format,
    reference,
};

/// The quads that a unit loads before it looks at them.
const BATCH: usize = 4;
/// The quads that a GPU unit scans.
const PART: usize = 8 * BATCH;

/// How far values reach below and above zero.
#[derive(CubeType)]
pub(super) struct Extent {
    below: f32,
    above: f32,
}

#[cube]
impl Extent {
    pub fn zero() -> Extent {
        Extent { below: 0.0f32, above: 0.0f32 }
    }

    fn include(&mut self, values: Quad) {
        let numbers = exact::without_nan(values);
        #[unroll]
        for i in 0..4usize {
            self.below = self.below.max(-numbers.extract(i));
            self.above = self.above.max(numbers.extract(i));
        }
    }

    pub fn include_runs(
        &mut self,
        runs: &Sequence<Run>,
        #[comptime] count: usize,
        #[comptime] run: usize,
    ) {
        #[unroll]
        for i in 0..count {
            let loaded = &runs[i];
            #[unroll]
            for quad in 0..comptime![run / 4] {
                self.include(loaded.quads[quad]);
            }
        }
    }

    /// The scale and zero field for what all of a team's lanes saw.
    pub fn fit(&self, #[comptime] lanes: usize, #[comptime] format: Format) -> (f32, f32) {
        let mapping = comptime![format.integer().unwrap().mapping];
        let mut below = 0.0f32;
        let mut above = self.above;
        if comptime![matches!(mapping, Mapping::Affine | Mapping::NoClipping)] {
            below = team_max(self.below, lanes);
        } else {
            above = above.max(self.below);
        }
        integer::fit(below, team_max(above, lanes), format)
    }
}

/// How a block's quads are dealt to its parts.
#[derive(CubeLaunch, CubeType)]
struct Parts {
    count: Divisor,
    blocks: Divisor,
    batches: usize,
    part_stride: usize,
    quad_stride: usize,
    /// Narrow blocks lie side by side, so neighbouring units take neighbouring blocks.
    #[cube(comptime)]
    across_blocks: bool,
}

#[cube]
fn scan_part<F: Float, N: Size>(
    input: &[Vector<F, N>],
    geometry: &Geometry,
    parts: &Parts,
    block: usize,
    part: usize,
) -> Extent {
    let mut extent = Extent::zero();
    for batch in 0..parts.batches {
        let mut runs = Sequence::new();
        #[unroll]
        for i in 0..BATCH {
            let index = part * parts.part_stride + (batch * BATCH + i) * parts.quad_stride;
            runs.push(load_run(input, geometry, geometry.place_in_block(block, index)));
        }
        extent.include_runs(&runs, BATCH, 4usize);
    }
    extent
}

/// Writes the smallest and largest value of each part, as `[blocks, parts, 2]`.
#[cube(launch_unchecked)]
fn find_ranges<F: Float, N: Size>(
    input: &[Vector<F, N>],
    ranges: &mut [f32],
    geometry: Geometry,
    spread: Spread,
    parts: Parts,
    #[define(F)] _dtype: ElemType,
) {
    for round in 0..spread.rounds() {
        let unit = spread.item_or_last(round, 0usize);
        let block = if comptime![parts.across_blocks] {
            unit - parts.blocks.div(unit) * parts.blocks.value
        } else {
            parts.count.div(unit)
        };
        let part = if comptime![parts.across_blocks] {
            parts.blocks.div(unit)
        } else {
            unit - block * parts.count.value
        };
        let extent = scan_part(input, &geometry, &parts, block, part);
        let at = 2 * (block * parts.count.value + part);
        ranges[at] = -extent.below;
        ranges[at + 1] = extent.above;
    }
}

/// For blocks of one part.
#[cube(launch_unchecked)]
fn fit_blocks<F: Float, N: Size>(
    input: &[Vector<F, N>],
    params: &mut ParamSink,
    geometry: Geometry,
    spread: Spread,
    parts: Parts,
    #[comptime] format: Format,
    #[define(F)] _dtype: ElemType,
) {
    for round in 0..spread.rounds() {
        let block = spread.item(round, 0usize);
        if block < params.blocks {
            let extent = scan_part(input, &geometry, &parts, block, 0usize);
            let (scale, zero) = extent.fit(1usize, format);
            params.write(block, scale, zero, format);
        }
    }
}

#[cube(launch_unchecked)]
fn fit_ranges<L: Float, H: Float>(
    lows: &[L],
    highs: &[H],
    params: &mut ParamSink,
    spread: Spread,
    #[comptime] format: Format,
    #[define(L, H)] _types: [ElemType; 2],
) {
    for round in 0..spread.rounds() {
        let block = spread.item(round, 0usize);
        if block < params.blocks {
            let low = exact::without_nan(Quad::cast_from(lows[block])).extract(0usize);
            let high = exact::without_nan(Quad::cast_from(highs[block]));
            let (below, above) = ((-low).max(0.0f32), high.extract(0usize).max(0.0f32));
            let (scale, zero) = integer::fit(below, above, format);
            params.write(block, scale, zero, format);
        }
    }
}

pub(super) fn sink(layout: &Layout, params: &Handle) -> ParamSinkLaunch {
    ParamSinkLaunch::new(bind_words(params), layout.scale_words(), layout.blocks())
}

pub(super) fn launch(client: &Client, input: &TensorHandle, layout: &Layout) -> Handle {
    if layout.param_words() == 0 {
        return new_words(client, 0);
    }
    if layout.elements() == 0 {
        let params = reference::fit(&[], layout).unwrap_or_default();
        return client.create_from_slice(bytemuck::cast_slice(&params));
    }
    let params = new_words(client, layout.param_words());
    reduce(client, input, layout, sink(layout, &params));
    params
}

/// Leaves a row of ranges for each block, and takes those rows as the blocks, until one unit can
/// scan a block.
fn reduce(client: &Client, input: &TensorHandle, layout: &Layout, sink: ParamSinkLaunch) {
    let (blocks, quads) = (layout.blocks(), layout.block_rows() * layout.block_cols().div_ceil(4));
    let on_cpu = client.properties().hardware.num_cpu_cores.is_some();
    let count = match on_cpu {
        true => quads.div_ceil(PART).min(busy_units(client).div_ceil(blocks)),
        false => quads.div_ceil(PART),
    };
    let batches = quads.div_ceil(count * BATCH);
    let (part_stride, quad_stride) = if on_cpu { (batches * BATCH, 1) } else { (1, count) };
    let across_blocks = layout.block_cols() < 32;
    let parts = PartsLaunch::new(
        divisor(count),
        divisor(blocks),
        batches,
        part_stride,
        quad_stride,
        across_blocks,
    );
    let width = if layout.keeps_together(4) { quad_width(input) } else { 1 };
    let (values, geometry) = (bind_tensor(input), geometry(layout, input.strides(), 4));
    let Dispatch { cubes, units, spread } = dispatch(client, blocks * count, 1);
    let (format, dtype) = (layout.format(), input.dtype);
    if count == 1 {
        // SAFETY: the input was checked against the layout, whose blocks are the sink's.
        return unsafe {
            fit_blocks::launch_unchecked(
                client, cubes, units, width, values, sink, geometry, spread, parts, format, dtype,
            );
        };
    }
    let ranges = new_tensor(client, &[blocks, 2 * count], ElemType::Float(FloatKind::F32));
    let output = bind_tensor(&ranges);
    // SAFETY: the input was checked against the layout, and `ranges` has a pair for each unit.
    unsafe {
        find_ranges::launch_unchecked(
            client, cubes, units, width, values, output, geometry, spread, parts, dtype,
        );
    }
    let by_row = Layout::new(&layout.scheme().regrouped(Granularity::Axis(0)), ranges.shape());
    reduce(client, &ranges, &by_row.expect("a matrix has rows"), sink);
}

pub(super) fn from_ranges(
    client: &Client,
    [lows, highs]: [&TensorHandle; 2],
    layout: &Layout,
) -> Handle {
    let params = new_words(client, layout.param_words());
    if layout.param_words() == 0 {
        return params;
    }
    let Dispatch { cubes, units, spread } = dispatch(client, layout.blocks(), 1);
    // SAFETY: both tensors are dense and have a value for each block.
    unsafe {
        fit_ranges::launch_unchecked(
            client,
            cubes,
            units,
            bind_tensor(lows),
            bind_tensor(highs),
            sink(layout, &params),
            spread,
            layout.format(),
            [lows.dtype, highs.dtype],
        );
    }
    params
}
