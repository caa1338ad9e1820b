//! The RMS norm of a matmul's input, as a launch of its own on a GPU.

use cubecl::{calculate_cube_count_elemwise, prelude::*};

use crate::device::{
    io::{
        floats::narrowed,
        input::{Input, Matrix},
        registers::Vec4,
    },
    launch::{
        operand::{bind_tensor, new_tensor},
        teams::{team_sum, widest_team},
    },
};

#[derive(CubeLaunch, CubeType)]
pub(super) struct Norm<F: Float, N: Size> {
    pub gain: Input<F, N>,
    cols: f32,
    epsilon: f32,
}

/// The widest vectors that the input and the gain both have.
pub(super) fn width(input: &Matrix, gain: &Matrix) -> usize {
    input.width(4).min(gain.width(4))
}

/// `reach` is how many columns the kernel will ask for.
pub(super) fn bind<F: Float, N: Size>(
    gain: &Matrix,
    epsilon: f32,
    width: usize,
    reach: usize,
) -> NormLaunch<F, N> {
    NormLaunch::new(gain.bind(width, reach), gain.cols() as f32, epsilon)
}

#[cube]
impl<F: Float, N: Size> Norm<F, N> {
    /// What multiplies a row with this sum of squares.
    pub fn factor(&self, squares: f32) -> f32 {
        1.0f32 / (squares / self.cols + self.epsilon).sqrt()
    }
}

#[cube]
pub(super) fn add_squares(sum: f32, values: Vec4) -> f32 {
    let mut sum = sum;
    #[unroll]
    for i in 0..4usize {
        sum = fma(values.extract(i), values.extract(i), sum);
    }
    sum
}

/// A cube takes a row. The output's rows are padded to whole vec4s.
#[cube(launch_unchecked)]
fn normalize_rows<F: Float, N: Size>(
    input: &Input<F, N>,
    norm: &Norm<F, N>,
    output: &mut [Vector<F, Const<4>>],
    vec4s: usize,
    #[comptime] units: usize,
    #[comptime] plane: usize,
    #[define(F)] _dtype: ElemType,
) {
    let (row, unit) = (CUBE_POS.min(input.rows - 1), UNIT_POS_X as usize);
    // Most rows take only one vec4 for each unit, which is then loaded only once.
    let (first, first_gain) = (input.floats(row, unit), norm.gain.floats(0usize, unit));
    let mut squares = add_squares(0.0f32, first);
    for turn in 1..vec4s.div_ceil(units) {
        squares = add_squares(squares, input.floats(row, turn * units + unit));
    }
    let planes = comptime![units / plane];
    let mut shared = Shared::<[f32]>::new_slice(planes);
    shared[unit / plane] = team_sum::<f32>(squares, plane);
    sync_cube();
    let mut share = 0.0f32;
    #[unroll]
    for turn in 0..comptime![planes.div_ceil(plane)] {
        share += shared[(comptime![turn * plane] + unit % plane) % planes];
    }
    let factor = Vec4::new(norm.factor(team_sum::<f32>(share, comptime![plane.min(planes)])));
    if unit < vec4s {
        output[row * vec4s + unit] = narrowed::<F, Const<4>>(first * factor * first_gain);
    }
    for turn in 1..vec4s.div_ceil(units) {
        let vec4 = turn * units + unit;
        if vec4 < vec4s {
            let values = input.floats(row, vec4) * factor * norm.gain.floats(0usize, vec4);
            output[row * vec4s + vec4] = narrowed::<F, Const<4>>(values);
        }
    }
}

pub(super) fn launch(client: &Client, input: &Matrix, gain: &Matrix, epsilon: f32) -> Matrix {
    let (plane, vec4s, dtype) = (widest_team(client), input.cols().div_ceil(4), input.tensor.dtype);
    let most = (client.properties().hardware.max_units_per_cube as usize).min(32 * plane);
    let units = vec4s.next_power_of_two().clamp(plane, 1 << most.ilog2());
    let (width, reach) = (width(input, gain), 4 * vec4s.next_multiple_of(units));
    let output = new_tensor(client, &[input.rows, 4 * vec4s], dtype);
    let dim = CubeDim::new_1d(units as u32);
    // SAFETY: each cube writes one row of the output, and the operands keep to their edges.
    unsafe {
        normalize_rows::launch_unchecked(
            client,
            calculate_cube_count_elemwise(client, input.rows * units, dim),
            dim,
            width,
            input.bind(width, reach),
            bind(gain, epsilon, width, reach),
            bind_tensor(&output),
            vec4s,
            units,
            plane,
            dtype,
        );
    }
    Matrix::first_cols(client, output, input.cols())
}
