//! Counting values into bins.

use cubecl::{frontend::comptime::hardware_properties, prelude::*, std::tensor::TensorHandle};

use crate::{
    HISTOGRAM_BINS,
    device::launch::{
        operand::{bind_tensor, bind_words},
        teams::{Dispatch, Spread, dispatch},
    },
    rules::histogram,
};

/// Enough values for each unit to pay for clearing and merging the cube's bins in shared memory.
const BATCH: usize = 64;

#[cube]
fn count<F: Float>(input: &[F], range: &[f32], counts: &mut [Atomic<u32>], spread: &Spread) {
    let (low, density) = (range[0usize], histogram::bins_per_half(range[0usize], range[1usize]));
    for round in 0..spread.rounds() {
        #[unroll]
        for i in 0..spread.batch {
            let value = f32::cast_from(input[spread.item_or_last(round, i)]);
            if spread.item(round, i) < spread.count && histogram::counts(value) {
                counts[histogram::bin(value, low, density)].fetch_add(1u32);
            }
        }
    }
}

#[cube(launch_unchecked)]
fn count_values<F: Float>(
    input: &[F],
    range: &[f32],
    counts: &mut [Atomic<u32>],
    spread: Spread,
    #[define(F)] _dtype: ElemType,
) {
    let hardware = hardware_properties();
    if comptime![hardware.num_cpu_cores.is_some()] {
        count(input, range, counts, &spread);
    } else {
        let mut cube_counts = Shared::<[Atomic<u32>]>::new_slice(HISTOGRAM_BINS);
        let (unit, units) = (UNIT_POS_X as usize, CUBE_DIM_X as usize);
        for bin in range_stepped(unit, HISTOGRAM_BINS, units) {
            cube_counts[bin].store(0u32);
        }
        sync_cube();
        count(input, range, &mut cube_counts, &spread);
        sync_cube();
        for bin in range_stepped(unit, HISTOGRAM_BINS, units) {
            let found = cube_counts[bin].load();
            if found > 0 {
                counts[bin].fetch_add(found);
            }
        }
    }
}

/// Adds to `counts`. All three are dense, and the input is not empty.
pub(crate) fn launch(
    client: &Client,
    input: &TensorHandle,
    range: &TensorHandle,
    counts: &TensorHandle,
) {
    let Dispatch { cubes, units, spread } = dispatch(client, input.shape().num_elements(), BATCH);
    let (values, range, counts) =
        (bind_tensor(input), bind_tensor(range), bind_words(&counts.handle));
    // SAFETY: the range has two values, and there is a count for each bin.
    unsafe {
        count_values::launch_unchecked(
            client,
            cubes,
            units,
            values,
            range,
            counts,
            spread,
            input.dtype,
        )
    };
}
