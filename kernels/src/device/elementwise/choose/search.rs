//! The search, with a unit for each span.

use cubecl::{prelude::*, std::tensor::TensorHandle};

use crate::{
    Layout,
    device::{
        io::{
            floats::load_quad,
            params::{ParamSink, ParamSinkLaunch},
        },
        launch::{
            geometry::{Geometry, Place, geometry},
            operand::{bind_tensor, quad_width},
            teams::{Dispatch, Spread, dispatch_in},
        },
    },
    format::{Format, qparams::RawQParams},
    rules::search::{SLOTS, TERMS, prepared, search},
};

#[cube(launch_unchecked)]
fn search_spans<F: Float, N: Size>(
    input: &[Vector<F, N>],
    params: &mut ParamSink,
    geometry: Geometry,
    spread: Spread,
    #[comptime] format: Format,
    #[define(F)] _dtype: ElemType,
) {
    let (side, span) = (comptime![format.search_block_size()], comptime![format.search_cols()]);
    let mut values = Array::<f32>::new(span);
    let mut codes = Array::<u32>::new(SLOTS);
    let mut wanted = Array::<f32>::new(SLOTS);
    let mut terms = Array::<f32>::new(TERMS);
    for round in 0..spread.rounds() {
        let index = spread.item(round, 0usize);
        if index < spread.count {
            let place = geometry.place(index);
            for quad in 0..comptime![span / 4].runtime() {
                let own = Place {
                    row: place.row,
                    offset: place.offset,
                    col: place.col + 4 * quad,
                    end: place.end,
                };
                let loaded = load_quad(input, own, geometry.col_stride, 0usize);
                #[unroll]
                for i in 0..4usize {
                    values[4 * quad + i] = prepared(loaded.extract(i));
                }
            }
            let outer = search(
                values.as_slice(),
                codes.as_mut_slice(),
                wanted.as_mut_slice(),
                terms.as_mut_slice(),
                format,
            );
            let first = geometry.first_block(place.row) + place.col / side;
            for block in 0..(place.end - place.col).min(span).div_ceil(side) {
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
    let (format, span) = (layout.format(), layout.format().search_cols());
    let Dispatch { cubes, units, spread } =
        dispatch_in(client, layout.rows() * layout.cols().div_ceil(span), 1, 64);
    let (width, geometry) = (quad_width(input), geometry(layout, input.strides(), span));
    // SAFETY: the input was checked against the layout, whose blocks are the sink's.
    unsafe {
        search_spans::launch_unchecked(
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
