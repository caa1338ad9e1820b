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
        let mut extent = Extent::zero();
        for batch in 0..parts.batches {
            let mut runs = Sequence::new();
            #[unroll]
            for i in 0..BATCH {
                let index = part * parts.part_stride + (batch * BATCH + i) * parts.quad_stride;
                runs.push(load_run(input, &geometry, geometry.place_in_block(block, index)));
            }
            extent.include_runs(&runs, BATCH, 4usize);
        }
        let at = 2 * (block * parts.count.value + part);
        ranges[at] = -extent.below;
        ranges[at + 1] = extent.above;
    }
}

/// Block `b` spans from `lows[b * stride]` to `highs[b * stride + stride - 1]`.
#[cube(launch_unchecked)]
fn fit_ranges<L: Float, H: Float>(
    lows: &[L],
    highs: &[H],
    params: &mut ParamSink,
    spread: Spread,
    stride: usize,
    #[comptime] format: Format,
    #[define(L, H)] _types: [ElemType; 2],
) {
    for round in 0..spread.rounds() {
        let block = spread.item(round, 0usize);
        if block < params.blocks {
            let low = exact::without_nan(Quad::cast_from(lows[block * stride])).extract(0usize);
            let high = exact::without_nan(Quad::cast_from(highs[block * stride + stride - 1]));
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
    // Each round leaves a row of ranges for each block. Those rows are the next round's blocks.
    let mut ranges = find_part_ranges(client, input, layout);
    while ranges.shape()[1] > 2 {
        let by_row = Layout::new(&layout.scheme().regrouped(Granularity::Axis(0)), ranges.shape());
        ranges = find_part_ranges(client, &ranges, &by_row.expect("a matrix has rows"));
    }
    from_ranges(client, [&ranges, &ranges], 2, layout)
}

fn find_part_ranges(client: &Client, input: &TensorHandle, layout: &Layout) -> TensorHandle {
    let (blocks, quads) = (layout.blocks(), layout.block_rows() * layout.block_cols().div_ceil(4));
    let on_cpu = client.properties().hardware.num_cpu_cores.is_some();
    let parts = match on_cpu {
        true => quads.div_ceil(PART).min(busy_units(client).div_ceil(blocks)),
        false => quads.div_ceil(PART),
    };
    let batches = quads.div_ceil(parts * BATCH);
    let (part_stride, quad_stride) = if on_cpu { (batches * BATCH, 1) } else { (1, parts) };
    let across_blocks = layout.block_cols() < 32;
    let ranges = new_tensor(client, &[blocks, 2 * parts], ElemType::Float(FloatKind::F32));
    let Dispatch { cubes, units, spread } = dispatch(client, blocks * parts, 1);
    // SAFETY: the input was checked against the layout, and `ranges` has a pair for each unit.
    unsafe {
        find_ranges::launch_unchecked(
            client,
            cubes,
            units,
            if layout.keeps_together(4) { quad_width(input) } else { 1 },
            bind_tensor(input),
            bind_tensor(&ranges),
            geometry(layout, input.strides(), 4),
            spread,
            PartsLaunch::new(
                divisor(parts),
                divisor(blocks),
                batches,
                part_stride,
                quad_stride,
                across_blocks,
            ),
            input.dtype,
        );
    }
    ranges
}

pub(super) fn from_ranges(
    client: &Client,
    [lows, highs]: [&TensorHandle; 2],
    stride: usize,
    layout: &Layout,
) -> Handle {
    let params = new_words(client, layout.param_words());
    if layout.param_words() == 0 {
        return params;
    }
    let Dispatch { cubes, units, spread } = dispatch(client, layout.blocks(), 1);
    // SAFETY: both tensors are dense and have `stride` values for each block.
    unsafe {
        fit_ranges::launch_unchecked(
            client,
            cubes,
            units,
            bind_tensor(lows),
            bind_tensor(highs),
            sink(layout, &params),
            spread,
            stride,
            layout.format(),
            [lows.dtype, highs.dtype],
        );
    }
    params
}
