//! Choosing qparams for blocks of any shape.

mod means;
mod parts;
mod scan;
mod search;
mod team;

use cubecl::{ir::FloatKind, prelude::*, server::Handle, std::tensor::TensorHandle};

use self::parts::{BATCH, Division, Parts};
pub(crate) use self::{
    scan::Extremes,
    team::{Team, choose, load_batch},
};
use crate::{
    Granularity, Layout,
    device::{
        io::params::{ParamSink, ParamSinkLaunch, bind_sink},
        launch::{
            geometry::{Geometry, geometry},
            operand::{bind_tensor, new_tensor, new_words, upload_words},
            teams::{Dispatch, Spread, dispatch},
        },
    },
    format::{
        Format, Rule,
        exact::{self, INFINITY},
    },
    reference,
    rules::min_max::{self, Extent},
};

const ALONE: Team = Team { lanes: 1, batch: BATCH, resident: false };

/// Writes the bits of each part's smallest and largest value, as `[blocks, parts, 2]`. A part with
/// no values gives NaN, which the next launch ignores.
#[cube(launch_unchecked)]
fn find_ranges<F: Float, N: Size>(
    input: &[Vector<F, N>],
    ranges: &mut [u32],
    geometry: Geometry,
    spread: Spread,
    parts: Parts,
    #[comptime] format: Format,
    #[define(F)] _dtype: ElemType,
) {
    for round in 0..spread.rounds() {
        let unit = spread.item_or_last(round, 0usize);
        let (block, part) = parts.of_unit(unit);
        let extent = parts.extremes::<F, N>(input, &geometry, unit, format).of_team(1usize, format);
        let at = 2 * (block * parts.count.value + part);
        let nan = select(min_max::is_empty(extent), exact::MAGNITUDE, 0u32);
        ranges[at] = (-extent.below).to_bits() | nan;
        ranges[at + 1] = extent.above.to_bits() | nan;
    }
}

/// For blocks that are small enough for one unit to scan.
#[cube(launch_unchecked)]
fn choose_for_blocks<F: Float, N: Size>(
    input: &[Vector<F, N>],
    params: &mut ParamSink,
    geometry: Geometry,
    spread: Spread,
    batches: usize,
    #[comptime] format: Format,
    #[define(F)] _dtype: ElemType,
) {
    let outer = params.tensor_scale(format);
    for round in 0..spread.rounds() {
        let block = spread.item(round, 0usize);
        if block < params.blocks {
            let first = load_batch(input, &geometry, block, 0usize, ALONE);
            let choice = choose(input, &geometry, &first, block, batches, outer, ALONE, format);
            params.write_with_inverse(block, choice.stored, choice.inverse, format);
        }
    }
}

#[cube]
fn end_or_floor(end: f32, #[comptime] format: Format) -> f32 {
    let floor = comptime![format.extent_floor()];
    select(exact::magnitude(end) > INFINITY, floor, end).max(floor)
}

#[cube(launch_unchecked)]
fn choose_from_ranges<L: Float, H: Float>(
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
            let below = end_or_floor(-f32::cast_from(lows[block]), format);
            let above = end_or_floor(f32::cast_from(highs[block]), format);
            let choice = min_max::choose(Extent { below, above, sign: 0u32 }, 0u32, format);
            params.write(block, choice.stored, format);
        }
    }
}

/// A parameter buffer with `spare` more words, and the tensor's scale in place if it has one.
pub(crate) fn start(
    client: &Client,
    input: &TensorHandle,
    layout: &Layout,
    spare: usize,
) -> Handle {
    let params = new_words(client, layout.param_words() + spare);
    if let Some(outer) = layout.outer() {
        reduce(client, input, &outer, bind_sink(client, &outer, &params, layout.outer_start()));
    }
    params
}

/// Returns the parameter buffer. Each block's threshold follows it, if the format chooses one.
pub(crate) fn launch(client: &Client, input: &TensorHandle, layout: &Layout) -> Handle {
    if layout.param_words() == 0 {
        return new_words(client, 0);
    }
    if layout.elements() == 0 {
        return upload_words(client, &reference::choose_qparams(&[], layout).unwrap_or_default());
    }
    let thresholds = if layout.format().has_chosen_threshold() { layout.blocks() } else { 0 };
    let params = start(client, input, layout, thresholds);
    match layout.format().rule {
        Rule::Search { .. } => {
            search::launch(client, input, layout, bind_sink(client, layout, &params, 0))
        }
        _ => reduce(client, input, layout, bind_sink(client, layout, &params, 0)),
    }
    params
}

/// Reduces each block to a row of partial ranges, and repeats that on the rows until one unit can
/// scan a block and choose its qparams.
pub(crate) fn reduce(
    client: &Client,
    input: &TensorHandle,
    layout: &Layout,
    sink: ParamSinkLaunch,
) {
    let division = Division::new(client, input, layout);
    let Division { count, batches, width, .. } = division;
    let (format, dtype, blocks) = (layout.format(), input.dtype, layout.blocks());
    if count > 1 && !format.uses_min_max() {
        return means::launch(client, input, layout, &division, sink);
    }
    let (values, geometry) = (bind_tensor(input), geometry(layout, input.strides(), 4));
    let Dispatch { cubes, units, spread } = dispatch(client, blocks * count, 1);
    if count == 1 {
        // SAFETY: the input was checked against the layout, whose blocks are the sink's.
        return unsafe {
            choose_for_blocks::launch_unchecked(
                client, cubes, units, width, values, sink, geometry, spread, batches, format, dtype,
            );
        };
    }
    let ranges = new_tensor(client, &[blocks, 2 * count], ElemType::Float(FloatKind::F32));
    let (output, parts) = (bind_tensor(&ranges), division.bind(layout));
    // SAFETY: the input was checked against the layout, and `ranges` has a pair for each unit.
    unsafe {
        find_ranges::launch_unchecked(
            client, cubes, units, width, values, output, geometry, spread, parts, format, dtype,
        );
    }
    let by_row = Layout::new(&layout.scheme().regrouped(Granularity::Axis(0)), ranges.shape());
    reduce(client, &ranges, &by_row.expect("a matrix has rows"), sink);
}

pub(crate) fn from_ranges(
    client: &Client,
    lows: &TensorHandle,
    highs: &TensorHandle,
    layout: &Layout,
) -> Handle {
    let params = new_words(client, layout.param_words());
    if layout.param_words() == 0 {
        return params;
    }
    let Dispatch { cubes, units, spread } = dispatch(client, layout.blocks(), 1);
    // SAFETY: both tensors are dense and have a value for each block.
    unsafe {
        choose_from_ranges::launch_unchecked(
            client,
            cubes,
            units,
            bind_tensor(lows),
            bind_tensor(highs),
            bind_sink(client, layout, &params, 0),
            spread,
            layout.format(),
            [lows.dtype, highs.dtype],
        );
    }
    params
}
