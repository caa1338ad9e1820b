//! Loading and storing quads of a tensor: as one vector where it is aligned, else one by one.

use cubecl::{prelude::*, std::tensor::TensorHandle};

use super::{
    geometry::{Geometry, Place},
    operand::bind_tensor,
    spread::{Dispatch, Spread, dispatch},
    words::Quad,
};

/// Columns from the place's end on read as zero.
#[cube]
pub(super) fn load_quad<F: Float, N: Size>(
    input: &[Vector<F, N>],
    place: Place,
    col_stride: usize,
    #[comptime] quad: usize,
) -> Quad {
    let col = place.col + 4 * quad;
    let width = N::value().comptime();
    // Selecting the address, not branching, lets a unit issue all its loads before it waits.
    if comptime![width == 4] {
        let inside = col < place.end;
        let values = Quad::cast_from(input[select(inside, (place.offset + col) / 4, 0usize)]);
        select(inside, values, Quad::new(0.0f32))
    } else {
        let mut values = Quad::empty();
        #[unroll]
        for i in 0..4usize {
            let inside = col + i < place.end;
            let value = input[select(inside, place.offset + (col + i) * col_stride, 0usize)];
            values.insert(i, select(inside, f32::cast_from(value.extract(0usize)), 0.0f32));
        }
        values
    }
}

#[cube]
pub(super) fn store_quad<F: Numeric, N: Size>(
    output: &mut [Vector<F, N>],
    place: Place,
    col_stride: usize,
    values: Quad,
    #[comptime] quad: usize,
) {
    let col = place.col + 4 * quad;
    let width = N::value().comptime();
    if comptime![width == 4] {
        if col < place.end {
            output[(place.offset + col) / 4] = Vector::cast_from(values);
        }
    } else {
        #[unroll]
        for i in 0..4usize {
            if col + i < place.end {
                output[place.offset + (col + i) * col_stride] =
                    Vector::cast_from(values.extract(i));
            }
        }
    }
}

/// A run of the input, in registers.
#[derive(CubeType, Clone)]
#[expand(derive(Clone))]
pub(super) struct Run {
    pub place: Place,
    pub quads: Sequence<Quad>,
}

#[cube]
pub(super) fn load_run<F: Float, N: Size>(
    input: &[Vector<F, N>],
    geometry: &Geometry,
    place: Place,
) -> Run {
    let mut quads = Sequence::new();
    #[unroll]
    for quad in 0..comptime![geometry.run / 4] {
        quads.push(load_quad(input, place, geometry.col_stride, quad));
    }
    Run { place, quads }
}

#[cube(launch_unchecked)]
fn write_zeros<T: Numeric>(output: &mut [T], spread: Spread, #[define(T)] _dtype: ElemType) {
    for round in 0..spread.rounds() {
        output[spread.item_or_last(round, 0usize)] = T::from_int(0);
    }
}

/// The tensor is dense, and not empty.
pub(super) fn clear(client: &Client, tensor: &TensorHandle) {
    let Dispatch { cubes, units, spread } = dispatch(client, tensor.shape().num_elements(), 1);
    // SAFETY: each unit writes one of the tensor's elements.
    unsafe {
        write_zeros::launch_unchecked(
            client,
            cubes,
            units,
            bind_tensor(tensor),
            spread,
            tensor.dtype,
        );
    }
}
