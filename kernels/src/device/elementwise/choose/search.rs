//! Searching for qparams. Each unit takes a block, or a super-block if the format has them.

use cubecl::{prelude::*, std::tensor::TensorHandle};

use crate::{
    Layout,
    device::{
        io::{
            floats::load_vec4,
            params::{ParamSink, ParamSinkLaunch},
        },
        launch::{
            geometry::{Geometry, Place, geometry},
            operand::{bind_tensor, vec4_width},
            teams::{Dispatch, Spread, dispatch_in},
        },
    },
    format::{Format, qparams::RawQParams},
    rules::search::{SLOTS, TERMS, prepared, search},
};

#[cube(launch_unchecked)]
fn search_chunks<F: Float, N: Size>(
    input: &[Vector<F, N>],
    params: &mut ParamSink,
    geometry: Geometry,
    spread: Spread,
    #[comptime] format: Format,
    #[define(F)] _dtype: ElemType,
) {
    let (block_size, chunk_cols) =
        (comptime![format.search_block_size()], comptime![format.search_cols()]);
    let mut values = Array::<f32>::new(chunk_cols);
    let mut codes = Array::<u32>::new(SLOTS);
    let mut wanted = Array::<f32>::new(SLOTS);
    let mut terms = Array::<f32>::new(TERMS);
    for round in 0..spread.rounds() {
        let index = spread.item(round, 0usize);
        if index < spread.count {
            let place = geometry.place(index);
            for vec4 in 0..comptime![chunk_cols / 4].runtime() {
                let vec4_place = Place {
                    row: place.row,
                    offset: place.offset,
                    col: place.col + 4 * vec4,
                    end: place.end,
                };
                let loaded = load_vec4(input, vec4_place, geometry.col_stride, 0usize);
                #[unroll]
                for i in 0..4usize {
                    values[4 * vec4 + i] = prepared(loaded.extract(i));
                }
            }
            let outer = search(
                values.as_slice(),
                codes.as_mut_slice(),
                wanted.as_mut_slice(),
                terms.as_mut_slice(),
                format,
            );
            let first = geometry.first_block(place.row) + place.col / block_size;
            for block in 0..(place.end - place.col).min(chunk_cols).div_ceil(block_size) {
                let stored =
                    RawQParams { scale: codes[2 * block], zero_point: codes[2 * block + 1], outer };
                params.write(first + block, stored, format);
            }
            if comptime![format.has_super_blocks()] {
                params.write_outer(index, outer, index + 1 == spread.count, format);
            }
        }
    }
}

pub(super) fn launch(
    client: &Client,
    input: &TensorHandle,
    layout: &Layout,
    sink: ParamSinkLaunch,
) {
    let (format, chunk_cols) = (layout.format(), layout.format().search_cols());
    let Dispatch { cubes, units, spread } =
        dispatch_in(client, layout.rows() * layout.cols().div_ceil(chunk_cols), 1, 64);
    let (width, geometry) = (vec4_width(input), geometry(layout, input.strides(), chunk_cols));
    // SAFETY: the input was checked against the layout, whose blocks are the sink's.
    unsafe {
        search_chunks::launch_unchecked(
            client,
            cubes,
            units,
            width,
            bind_tensor(input),
            sink,
            geometry,
            spread,
            format,
            input.dtype,
        );
    }
}
