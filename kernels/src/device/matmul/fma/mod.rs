//! The matmul without matrix units, for any format on any device.
//!
//! A team of units takes a few weight rows and a few input rows. Its lanes walk along the columns
//! side by side, a run each in a pass, decoding each weight once for all of those input rows.

mod direct;
mod resident;
mod staged;
mod sums;

use cubecl::{
    calculate_cube_count_elemwise, prelude::*, server::Handle, std::tensor::TensorHandle,
};

use self::{direct::matmul_direct, staged::matmul_staged};
use super::{
    Matrix,
    weight::{self, RunShape},
};
use crate::{
    Packed,
    device::{
        geometry::divisor,
        operand::bind_tensor,
        spread::{Dispatch, dispatch, widest_team},
    },
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Tile {
    lanes: usize,
    weight_rows: usize,
    input_rows: usize,
    /// Whether each segment of a run has one step, which is then applied to its sum.
    uniform: bool,
}

pub(super) fn launch(
    client: &Client,
    input: &Matrix,
    weight: &Packed<Handle>,
    output: &TensorHandle,
) {
    let layout = &weight.layout;
    let format = layout.format();
    let hardware = &client.properties().hardware;
    // Longer runs share a scale among more weights, but unroll into more code for each input row.
    let longest = (128 / format.bits()).min(if input.rows <= 2 { 32 } else { 16 });
    let lengths = [32, 16, 8].into_iter().filter(|run| (format.run()..=longest).contains(run));
    let found = lengths.chain([format.run()]).find_map(|run| RunShape::new(layout, run));
    if let Some(plan) = found.and_then(|run| resident::Plan::new(client, input, layout, run)) {
        return resident::launch(client, input, weight, output, plan);
    }
    let shape = found.unwrap_or(RunShape { cols: format.run(), segments: 1 });
    let (run, uniform) = (shape.cols, found.is_some());
    let input_rows = input.rows.next_power_of_two().min(if run > 16 { 2 } else { 8 });
    let weight_rows = if uniform { 4 } else { 1 };
    // Eight lanes already read whole memory sectors. More are for filling the device.
    let (lanes, units) = match input.rows {
        ..=2 => (32, 256),
        3..=8 => (16, 128),
        _ => (8, 128),
    };
    let lanes = widest_team(client).min(lanes);
    let tile = Tile { lanes, weight_rows, input_rows, uniform };

    let (input_tiles, teams) =
        (input.rows.div_ceil(input_rows), layout.rows().div_ceil(weight_rows));
    let passes = layout.cols().div_ceil(lanes * run);
    let (width, words) = (input.width(4), shape.word_width(weight));
    let types = [output.dtype, shape.scale_unit(client, format)];
    let (bound, tiles) = (bind_tensor(output), divisor(input_tiles));
    if hardware.num_cpu_cores.is_none() {
        let units = units.min(hardware.max_units_per_cube as usize);
        let count = input_tiles * (teams * lanes).next_multiple_of(units);
        let dim = CubeDim::new_1d(units as u32);
        let cubes = calculate_cube_count_elemwise(client, count, dim);
        let (input, weight) =
            (input.bind(width, passes * lanes * run), weight::bind(client, weight, shape));
        // SAFETY: the operands were checked against the layout, and the kernel clamps to their edges.
        unsafe {
            matmul_staged::launch_unchecked(
                client, cubes, dim, width, words, input, weight, bound, tiles, passes, units, tile,
                types,
            );
        }
    } else {
        let Dispatch { cubes, units, spread } = dispatch(client, input_tiles * teams, 1);
        let (input, weight) =
            (input.bind(width, passes * run), weight::bind(client, weight, shape));
        // SAFETY: as above.
        unsafe {
            matmul_direct::launch_unchecked(
                client, cubes, units, width, words, input, weight, bound, spread, tiles, passes,
                tile, types,
            );
        }
    }
}
