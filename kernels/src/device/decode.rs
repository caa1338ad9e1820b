//! Dequantize, and gather, which is dequantize of chosen rows.

use cubecl::{prelude::*, server::Handle, std::tensor::TensorHandle};

use super::{
    floats::store_quad,
    geometry::{Geometry, Place, geometry},
    operand::{bind_tensor, bind_words, quad_width},
    spread::{Dispatch, Spread, dispatch, dispatch_in},
    words::{read_quad, read_steps},
};
use crate::{
    Packed,
    element::{self, Fields, Quad},
    format::Format,
};

#[cube]
fn decode_quad(
    codes: &[u32],
    params: &[u32],
    geometry: &Geometry,
    row: usize,
    col: usize,
    #[comptime] format: Format,
) -> Quad {
    let fields = read_quad(codes, row * geometry.row_words, col, comptime![format.bits()]);
    let steps = read_steps(params, geometry, row, col, format);
    element::decode(fields, steps[0usize], format.element)
}

#[cube(launch_unchecked)]
fn decode_all<F: Float, N: Size>(
    codes: &[u32],
    params: &[u32],
    output: &mut [Vector<F, N>],
    geometry: Geometry,
    spread: Spread,
    #[comptime] format: Format,
    #[define(F)] _dtype: ElemType,
) {
    for round in 0..spread.rounds() {
        let mut places = Sequence::<Place>::new();
        let mut quads = Sequence::<Quad>::new();
        #[unroll]
        for i in 0..spread.batch {
            let place = geometry.place(spread.item_or_last(round, i));
            places.push(place);
            quads.push(decode_quad(codes, params, &geometry, place.row, place.col, format));
        }
        #[unroll]
        for i in 0..spread.batch {
            store_quad(output, places[i], geometry.col_stride, quads[i], 0usize);
        }
    }
}

/// A row that the matrix does not have comes out as NaN; a kernel cannot return an error.
#[cube(launch_unchecked)]
fn decode_rows<F: Float, N: Size, I: Int>(
    codes: &[u32],
    params: &[u32],
    indices: &[I],
    output: &mut [Vector<F, N>],
    geometry: Geometry,
    spread: Spread,
    rows: u32,
    nan_bits: u32,
    #[comptime] format: Format,
    #[define(F, I)] _types: [ElemType; 2],
) {
    for round in 0..spread.rounds() {
        let place = geometry.place(spread.item_or_last(round, 0usize));
        let index = indices[place.row];
        let row = clamp(index, I::from_int(0), I::cast_from(rows - 1));
        let values =
            decode_quad(codes, params, &geometry, usize::cast_from(row), place.col, format);
        let values = select(row == index, values, Quad::reinterpret(Fields::new(nan_bits)));
        store_quad(output, place, 1usize, values, 0usize);
    }
}

pub(super) fn launch(
    client: &Client,
    packed: &Packed<Handle>,
    output: &TensorHandle,
    width: usize,
) {
    let layout = &packed.layout;
    if layout.elements() == 0 {
        return;
    }
    let quads = layout.rows() * layout.cols().div_ceil(4);
    let Dispatch { cubes, units, spread } = dispatch_in(client, quads, 2, 1024);
    // SAFETY: the operands were checked against the layout.
    unsafe {
        decode_all::launch_unchecked(
            client,
            cubes,
            units,
            width,
            bind_words(&packed.codes),
            bind_words(&packed.params),
            bind_tensor(output),
            geometry(layout, output.strides(), 4),
            spread,
            layout.format(),
            output.dtype,
        );
    }
}

/// `indices` and `output` are dense.
pub(super) fn launch_gather(
    client: &Client,
    packed: &Packed<Handle>,
    indices: &TensorHandle,
    output: &TensorHandle,
) {
    let layout = &packed.layout;
    let quads = indices.shape().num_elements() * layout.cols().div_ceil(4);
    let Dispatch { cubes, units, spread } = dispatch(client, quads, 1);
    // SAFETY: the output has a row for each index, and the kernel clamps the indices.
    unsafe {
        decode_rows::launch_unchecked(
            client,
            cubes,
            units,
            quad_width(output),
            bind_words(&packed.codes),
            bind_words(&packed.params),
            bind_tensor(indices),
            bind_tensor(output),
            geometry(layout, &[layout.cols(), 1], 4),
            spread,
            layout.rows() as u32,
            // An argument, because WGSL refuses NaN as a constant.
            f32::NAN.to_bits(),
            layout.format(),
            [output.dtype, indices.dtype],
        );
    }
}
