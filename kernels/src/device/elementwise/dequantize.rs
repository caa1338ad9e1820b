//! Dequantize, and gather, which is dequantize of chosen rows.

use cubecl::{prelude::*, server::Handle, std::tensor::TensorHandle};

use crate::{
    Packed,
    device::{
        io::{
            floats::store_vec4,
            registers::{UVec4, Vec4},
            view::{PackedView, bind_view},
        },
        launch::{
            geometry::Place,
            operand::{bind_tensor, vec4_width},
            teams::{Dispatch, Spread, dispatch, dispatch_in},
        },
    },
};

#[cube(launch_unchecked)]
fn decode_all<F: Float, N: Size>(
    view: &PackedView,
    output: &mut [Vector<F, N>],
    spread: Spread,
    #[define(F)] _dtype: ElemType,
) {
    let codec = view.codec();
    for round in 0..spread.rounds() {
        let mut places = Sequence::<Place>::new();
        let mut vec4s = Sequence::<Vec4>::new();
        #[unroll]
        for i in 0..spread.batch {
            let place = view.geometry.place(spread.item_or_last(round, i));
            places.push(place);
            vec4s.push(view.quad(&codec, place.row, place.col));
        }
        #[unroll]
        for i in 0..spread.batch {
            store_vec4(output, places[i], view.geometry.col_stride, vec4s[i], 0usize);
        }
    }
}

/// A row that the matrix does not have comes out as NaN; a kernel cannot return an error.
#[cube(launch_unchecked)]
fn decode_rows<F: Float, N: Size, I: Int>(
    view: &PackedView,
    indices: &[I],
    output: &mut [Vector<F, N>],
    spread: Spread,
    rows: u32,
    nan_bits: u32,
    #[define(F, I)] _types: [ElemType; 2],
) {
    let codec = view.codec();
    for round in 0..spread.rounds() {
        let place = view.geometry.place(spread.item_or_last(round, 0usize));
        let index = indices[place.row];
        let row = clamp(index, I::from_int(0), I::cast_from(rows - 1));
        let values = view.quad(&codec, usize::cast_from(row), place.col);
        let values = select(row == index, values, Vec4::reinterpret(UVec4::new(nan_bits)));
        store_vec4(output, place, 1usize, values, 0usize);
    }
}

pub(crate) fn launch(
    client: &Client,
    packed: &Packed<Handle>,
    output: &TensorHandle,
    width: usize,
) {
    let layout = &packed.layout;
    if layout.elements() == 0 {
        return;
    }
    let vec4s = layout.rows() * layout.cols().div_ceil(4);
    let Dispatch { cubes, units, spread } = dispatch_in(client, vec4s, 2, 1024);
    // SAFETY: the operands were checked against the layout.
    unsafe {
        decode_all::launch_unchecked(
            client,
            cubes,
            units,
            width,
            bind_view(packed, output.strides()),
            bind_tensor(output),
            spread,
            output.dtype,
        );
    }
}

/// `indices` and `output` are dense.
pub(crate) fn launch_gather(
    client: &Client,
    packed: &Packed<Handle>,
    indices: &TensorHandle,
    output: &TensorHandle,
) {
    let layout = &packed.layout;
    let vec4s = indices.shape().num_elements() * layout.cols().div_ceil(4);
    let Dispatch { cubes, units, spread } = dispatch(client, vec4s, 1);
    // SAFETY: the output has a row for each index, and the kernel clamps the indices.
    unsafe {
        decode_rows::launch_unchecked(
            client,
            cubes,
            units,
            vec4_width(output),
            bind_view(packed, &[layout.cols(), 1]),
            bind_tensor(indices),
            bind_tensor(output),
            spread,
            layout.rows() as u32,
            // An argument, because WGSL refuses NaN as a constant.
            f32::NAN.to_bits(),
            [output.dtype, indices.dtype],
        );
    }
}
