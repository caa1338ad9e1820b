//! Converting a parameter buffer to and from the floats that training updates.

use cubecl::{prelude::*, server::Handle, std::tensor::TensorHandle};

use super::choose;
use crate::{
    Layout,
    device::{
        io::params::{BlockAt, ParamSink, ParamSource, bind_sink, bind_source},
        launch::{
            geometry::{Divisor, divisor},
            operand::{bind_tensor, new_words},
            teams::{Dispatch, Spread, dispatch},
        },
    },
    format::{Format, qparams::QParams},
    rules::learned,
};

#[cube(launch_unchecked)]
fn round_floats(
    floats: &[f32],
    params: &mut ParamSink,
    spread: Spread,
    grid_cols: Divisor,
    #[comptime] format: Format,
) {
    let (blocks, siblings) = (params.blocks, comptime![format.siblings()]);
    for round in 0..spread.rounds() {
        let block = spread.item(round, 0usize);
        if block < blocks {
            let mut outer = params.tensor_scale(format);
            if comptime![format.has_super_blocks()] {
                let (row, col) = grid_cols.div_mod(block);
                let first = block - col % siblings;
                let end = (first + siblings).min(block - col + grid_cols.value);
                outer = learned::shared_code(floats, first, end, blocks, format);
                if block == first {
                    let index = row * grid_cols.value.div_ceil(siblings) + col / siblings;
                    params.write_outer(index, outer, end == blocks, format);
                }
            }
            let zero_point = floats[blocks * comptime![format.floats() - 1] + block];
            params.write(
                block,
                learned::rounded(QParams { scale: floats[block], zero_point }, outer, format),
                format,
            );
        }
    }
}

#[cube(launch_unchecked)]
fn decode_floats(params: &ParamSource, floats: &mut [f32], spread: Spread, grid_cols: Divisor) {
    let format = comptime![params.format];
    for round in 0..spread.rounds() {
        let block = spread.item_or_last(round, 0usize);
        let (row, col) = grid_cols.div_mod(block);
        let outer = params.outer_index(row, col * comptime![format.search_block_size()]);
        let qparams = learned::floats(params.stored(BlockAt { block, outer }), format);
        floats[block] = qparams.scale;
        if comptime![format.floats() == 2] {
            floats[spread.count + block] = qparams.zero_point;
        }
    }
}

/// `floats` is dense.
pub(crate) fn round(client: &Client, floats: &TensorHandle, layout: &Layout) -> Handle {
    let params = new_words(client, layout.param_words());
    if layout.blocks() == 0 {
        return params;
    }
    if let Some(outer) = layout.over_scales() {
        let scales =
            TensorHandle::new_contiguous([layout.blocks()], floats.handle.clone(), floats.dtype);
        choose::reduce(
            client,
            &scales,
            &outer,
            bind_sink(client, &outer, &params, layout.outer_start()),
        );
    }
    let Dispatch { cubes, units, spread } = dispatch(client, layout.blocks(), 1);
    let (sink, grid_cols) = (bind_sink(client, layout, &params, 0), divisor(layout.grid_cols()));
    // SAFETY: there are floats for each of the sink's blocks.
    unsafe {
        round_floats::launch_unchecked(
            client,
            cubes,
            units,
            bind_tensor(floats),
            sink,
            spread,
            grid_cols,
            layout.format(),
        );
    }
    params
}

pub(crate) fn decode(client: &Client, params: &Handle, layout: &Layout, floats: &TensorHandle) {
    if layout.blocks() == 0 {
        return;
    }
    let Dispatch { cubes, units, spread } = dispatch(client, layout.blocks(), 1);
    let (source, grid_cols) = (bind_source(layout, params, false), divisor(layout.grid_cols()));
    // SAFETY: there are floats for each of the source's blocks.
    unsafe {
        decode_floats::launch_unchecked(
            client,
            cubes,
            units,
            source,
            bind_tensor(floats),
            spread,
            grid_cols,
        )
    };
}
