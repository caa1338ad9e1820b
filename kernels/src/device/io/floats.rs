//! Loading and storing four floats of a tensor: as one vector where they are aligned, else one by
//! one.

use cubecl::{
    frontend::comptime::hardware_properties, ir::FloatKind, prelude::*, std::tensor::TensorHandle,
};

use super::registers::Vec4;
use crate::{
    device::launch::{
        geometry::{Divisor, Geometry, Place, divisor},
        operand::{bind_tensor, new_tensor},
        teams::{Dispatch, Spread, dispatch},
    },
    format::exact::{INFINITY, MAGNITUDE},
};

/// Columns from `place.end` on read as zero.
#[cube]
pub(crate) fn load_vec4<F: Numeric, N: Size>(
    input: &[Vector<F, N>],
    place: Place,
    col_stride: usize,
    #[comptime] vec4: usize,
) -> Vec4 {
    let col = place.col + 4 * vec4;
    let width = N::value().comptime();
    // Selecting the address, not branching, lets a unit issue all its loads before it waits.
    if comptime![width == 4] {
        let inside = col < place.end;
        let values = Vec4::cast_from(input[select(inside, (place.offset + col) / 4, 0usize)]);
        select(inside, values, Vec4::new(0.0f32))
    } else {
        let mut values = Vec4::empty();
        #[unroll]
        for i in 0..4usize {
            let inside = col + i < place.end;
            let value = input[select(inside, place.offset + (col + i) * col_stride, 0usize)];
            values.insert(i, select(inside, f32::cast_from(value.extract(0usize)), 0.0f32));
        }
        values
    }
}

/// `2^(power - floor(log2(size)))`, kept within the normal floats.
#[cube]
pub(crate) fn power_over(#[comptime] power: i32, size: f32) -> f32 {
    let exponent = comptime![254 + power] - i32::reinterpret(size.to_bits() >> 23);
    f32::reinterpret(exponent.clamp(1, 254) << 23)
}

/// Rounds to the type of a tensor.
#[cube]
pub(crate) fn narrowed<F: Numeric, N: Size>(values: Vector<f32, N>) -> Vector<F, N> {
    let (dtype, hardware) = (elem_type_of::<F>(), hardware_properties());
    let is_bf16 = comptime![dtype == FloatKind::BF16.into()];
    if comptime![is_bf16 && hardware.num_cpu_cores.is_some()] {
        // Without the instruction, the CPU runtime calls a function that many systems lack.
        Vector::reinterpret(Vector::<u16, N>::cast_from(nearest_bf16::<N>(values)))
    } else if comptime![is_bf16 && hardware.num_streaming_multiprocessors.is_none()] {
        // Vulkan lets a conversion truncate, and NVIDIA's does, so round first.
        let bits = nearest_bf16::<N>(values) << Vector::new(16u32);
        Vector::cast_from(Vector::<f32, N>::reinterpret(bits))
    } else {
        Vector::cast_from(values)
    }
}

#[cube]
pub(crate) fn narrowed_one<F: Numeric>(value: f32) -> F {
    narrowed::<F, Const<1>>(Vector::new(value)).extract(0usize)
}

#[cube]
fn nearest_bf16<N: Size>(values: Vector<f32, N>) -> Vector<u32, N> {
    let bits = Vector::<u32, N>::reinterpret(values);
    let high = bits >> Vector::new(16u32);
    let rounded =
        (bits + Vector::new(0x7fffu32) + (high & Vector::new(1u32))) >> Vector::new(16u32);
    let is_nan = (bits & Vector::new(MAGNITUDE)).greater_than(&Vector::new(INFINITY));
    select_many(is_nan, Vector::new(0x7fc0u32), rounded)
}

#[cube]
pub(crate) fn store_vec4<F: Numeric, N: Size>(
    output: &mut [Vector<F, N>],
    place: Place,
    col_stride: usize,
    values: Vec4,
    #[comptime] vec4: usize,
) {
    let col = place.col + 4 * vec4;
    let width = N::value().comptime();
    if comptime![width == 4] {
        if col < place.end {
            output[(place.offset + col) / 4] = narrowed::<F, N>(Vector::cast_from(values));
        }
    } else {
        #[unroll]
        for i in 0..4usize {
            if col + i < place.end {
                output[place.offset + (col + i) * col_stride] =
                    narrowed::<F, N>(Vector::new(values.extract(i)));
            }
        }
    }
}

/// A chunk of the input, in registers.
#[derive(CubeType, Clone)]
#[expand(derive(Clone))]
pub(crate) struct Chunk {
    pub place: Place,
    pub vec4s: Sequence<Vec4>,
}

#[cube]
pub(crate) fn load_chunk<F: Float, N: Size>(
    input: &[Vector<F, N>],
    geometry: &Geometry,
    place: Place,
) -> Chunk {
    let mut vec4s = Sequence::new();
    #[unroll]
    for vec4 in 0..comptime![geometry.chunk_cols / 4] {
        vec4s.push(load_vec4(input, place, geometry.col_stride, vec4));
    }
    Chunk { place, vec4s }
}

#[cube(launch_unchecked)]
fn write_zeros<T: Numeric>(output: &mut [T], spread: Spread, #[define(T)] _dtype: ElemType) {
    for round in 0..spread.rounds() {
        output[spread.item_or_last(round, 0usize)] = T::from_int(0);
    }
}

/// Fills a dense tensor with zeros.
pub(crate) fn clear(client: &Client, tensor: &TensorHandle) {
    if tensor.shape().num_elements() == 0 {
        return;
    }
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

/// The rows that one unit adds.
const FAN_IN: usize = 32;

#[cube(launch_unchecked)]
fn add_some_rows(input: &[f32], output: &mut [f32], spread: Spread, rows: usize, cols: Divisor) {
    for round in 0..spread.rounds() {
        let index = spread.item_or_last(round, 0usize);
        let (sum_row, col) = cols.div_mod(index);
        let mut sum = 0.0f32;
        #[unroll]
        for i in 0..FAN_IN {
            let row = sum_row * FAN_IN + i;
            sum += select(row < rows, input[row.min(rows - 1) * cols.value + col], 0.0f32);
        }
        output[index] = sum;
    }
}

/// The sum of the rows of a dense `f32` matrix that is not empty, always in the same order.
pub(crate) fn add_rows(client: &Client, matrix: TensorHandle) -> TensorHandle {
    let (rows, cols) = (matrix.shape()[0], matrix.shape()[1]);
    if rows == 1 {
        return TensorHandle::new_contiguous([cols], matrix.handle, matrix.dtype);
    }
    let sums = new_tensor(client, &[rows.div_ceil(FAN_IN), cols], matrix.dtype);
    let Dispatch { cubes, units, spread } = dispatch(client, sums.shape().num_elements(), 1);
    let (input, output) = (bind_tensor(&matrix), bind_tensor(&sums));
    // SAFETY: each unit writes one of the sums, and clamps its rows to the matrix.
    unsafe {
        add_some_rows::launch_unchecked(
            client,
            cubes,
            units,
            input,
            output,
            spread,
            rows,
            divisor(cols),
        )
    };
    add_rows(client, sums)
}
