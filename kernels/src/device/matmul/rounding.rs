//! Rounding each row of the input to 8 bits with a scale of its own, as its scheme would. A row that
//! is not finite gets NaN for its scale.

use cubecl::{calculate_cube_count_elemwise, prelude::*};

use crate::{
    Granularity, Layout, Scheme,
    device::{
        io::{
            codec::{ChunkQParams, Codec},
            floats::narrowed,
            input::{Input, Matrix},
            registers::Vec4,
        },
        launch::{
            operand::{bind_tensor, new_tensor},
            teams::{cube_team, team_max},
        },
    },
    format::{
        Format, Rule,
        element::{Element, Minifloat, integer::Mapping},
        exact::{self, INFINITY},
        rounding::Rounding,
    },
    rules::min_max::{self, Extent},
};

/// The vec4s that a unit has in flight.
const TURNS: usize = 4;

/// The format of `scheme`, if this device's matmul can round its input to that.
pub(in crate::device) fn rounded_format(client: &Client, scheme: &Scheme) -> Option<Format> {
    let format = Layout::new(scheme, &[1, 1]).ok()?.format();
    let is_byte = match format.element {
        Element::Integer(integer) => integer.bits == 8,
        element => element == Element::Float(Minifloat::E4M3),
    };
    let suits = is_byte
        && *scheme.granularity() == Granularity::Axis(0)
        && matches!(format.rule, Rule::Range(Mapping::Symmetric | Mapping::FullRange))
        && matches!(format.rounding, Rounding::Even | Rounding::Quotient)
        && format.scale_type().is_some()
        && format.outer_bits() == 0
        && client.properties().hardware.num_cpu_cores.is_none();
    suits.then_some(format)
}

/// The bits of the largest magnitude among `values` and `peak`. Those of NaN are the largest.
#[cube]
pub(super) fn raised(peak: u32, values: Vec4) -> u32 {
    let mut peak = peak;
    #[unroll]
    for i in 0..4usize {
        peak = peak.max(exact::magnitude(values.extract(i)));
    }
    peak
}

#[cube]
pub(super) fn row_qparams(peak: u32, #[comptime] format: Format) -> ChunkQParams {
    let extent = Extent { below: 0.0f32, above: f32::from_bits(peak.min(INFINITY)), sign: 0u32 };
    ChunkQParams::chosen(min_max::choose(extent, 0u32, format), format)
}

/// `value`, or NaN if the row is not finite. WGSL refuses NaN as a constant.
#[cube]
pub(super) fn unless_spoiled(value: f32, peak: u32) -> f32 {
    select(peak < INFINITY, value, f32::from_bits(peak | 0x40_0000))
}

/// A cube takes a row.
#[cube(launch_unchecked)]
fn round_rows<F: Float, N: Size>(
    input: &Input<F, N>,
    output: &mut [Vector<F, Const<4>>],
    vec4s: usize,
    #[comptime] units: usize,
    #[comptime] format: Format,
    #[define(F)] _dtype: ElemType,
) {
    let (row, unit) = (CUBE_POS.min(input.rows - 1), UNIT_POS_X as usize);
    let (codec, rounds) = (Codec::new(format), vec4s.div_ceil(comptime![TURNS * units]));
    let mut peak = 0u32;
    for round in 0..rounds {
        #[unroll]
        for turn in 0..TURNS {
            peak = raised(peak, input.floats(row, (round * TURNS + turn) * units + unit));
        }
    }
    let peak = team_max::<u32>(peak, units);
    let qparams = row_qparams(peak, format);
    for vec4 in range_stepped(unit, vec4s, units) {
        let mut values = input.floats(row, vec4);
        let codes = codec.encode_nearest(values, &qparams, 0usize);
        #[unroll]
        for i in 0..4usize {
            values.insert(i, unless_spoiled(codec.decode(codes.extract(i), qparams.at(i)), peak));
        }
        output[row * vec4s + vec4] = narrowed::<F, Const<4>>(values);
    }
}

/// The rounded input, in its own type.
pub(super) fn launch(client: &Client, input: &Matrix, format: Format) -> Matrix {
    let (vec4s, dtype) = (input.cols().div_ceil(4), input.tensor.dtype);
    let (units, width) = (cube_team(client).unwrap_or(32), input.width(4));
    let output = new_tensor(client, &[input.rows, 4 * vec4s], dtype);
    let dim = CubeDim::new_1d(units as u32);
    // SAFETY: each cube writes one row of the output, and the input keeps to its edges.
    unsafe {
        round_rows::launch_unchecked(
            client,
            calculate_cube_count_elemwise(client, input.rows * units, dim),
            dim,
            width,
            input.bind(width, 4 * vec4s.next_multiple_of(TURNS * units)),
            bind_tensor(&output),
            vec4s,
            units,
            format,
            dtype,
        );
    }
    Matrix::first_cols(client, output, input.cols())
}
