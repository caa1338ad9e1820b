//! Mean magnitudes, for blocks that many units share.
//!
//! Up to three launches add to each block's counters: its largest magnitude, a [`Tally`] of all its
//! magnitudes, and a tally of those above the threshold.

use cubecl::{ir::UIntKind, prelude::*, std::tensor::TensorHandle};

use super::{
    parts::{Division, Parts},
    scan::Tally,
};
use crate::{
    Layout,
    device::{
        io::words::keep_writable,
        io::{
            floats::clear,
            params::{ParamSink, ParamSinkLaunch},
        },
        launch::{
            geometry::{Geometry, geometry},
            operand::{bind_tensor, new_tensor},
            teams::{Dispatch, Spread, dispatch},
        },
    },
    format::{Format, Rule},
    rules::mean,
};

const PEAK: usize = 0;
const WHOLE: usize = 1;
const KEPT: usize = 4;
const WORDS: usize = 7;

#[cube]
fn mean_at(tallies: &[Atomic<u32>], block: usize, #[comptime] slot: usize) -> f32 {
    let at = block * WORDS + slot;
    let tally = Tally {
        high: tallies[at].load(),
        low: tallies[at + 1].load(),
        count: tallies[at + 2].load(),
    };
    tally.mean(tallies[block * WORDS].load())
}

#[cube(launch_unchecked)]
fn tally_parts<F: Float, N: Size>(
    input: &[Vector<F, N>],
    tallies: &mut [Atomic<u32>],
    geometry: Geometry,
    spread: Spread,
    parts: Parts,
    #[comptime] slot: usize,
    #[comptime] format: Format,
    #[define(F)] _dtype: ElemType,
) {
    for round in 0..spread.rounds() {
        let unit = spread.item(round, 0usize);
        if unit < spread.count {
            let (block, _) = parts.of_unit(unit);
            let at = block * WORDS + slot;
            if comptime![slot == PEAK] {
                tallies[at]
                    .fetch_max(parts.extremes::<F, N>(input, &geometry, unit, format).peak(1usize));
            } else {
                let peak = tallies[block * WORDS].load();
                let mut least = 0u32;
                if comptime![slot == KEPT] {
                    least = mean::threshold(mean_at(&*tallies, block, WHOLE), format).to_bits() + 1;
                }
                let mut tally = Tally::new();
                for batch in 0..parts.batches {
                    tally.include(&parts.load::<F, N>(input, &geometry, unit, batch), peak, least);
                }
                let low = tallies[at + 1].fetch_add(tally.low) + tally.low;
                let high = tally.high + select(low < tally.low, 1u32, 0u32);
                if high > 0 {
                    tallies[at].fetch_add(high);
                }
                tallies[at + 2].fetch_add(tally.count);
            }
        }
    }
}

#[cube(launch_unchecked)]
fn choose_from_tallies(
    tallies: &mut [Atomic<u32>],
    params: &mut ParamSink,
    spread: Spread,
    #[comptime] format: Format,
) {
    keep_writable(tallies);
    for round in 0..spread.rounds() {
        let block = spread.item(round, 0usize);
        if block < params.blocks {
            let threshold = mean::threshold(mean_at(&*tallies, block, WHOLE), format);
            let scale = mean_at(
                &*tallies,
                block,
                comptime![if format.rule == Rule::Mean { WHOLE } else { KEPT }],
            );
            let choice = mean::choose(scale, threshold, format);
            params.write_with_inverse(block, choice.stored, choice.inverse, format);
        }
    }
}

pub(super) fn launch(
    client: &Client,
    input: &TensorHandle,
    layout: &Layout,
    division: &Division,
    sink: ParamSinkLaunch,
) {
    let (format, blocks) = (layout.format(), layout.blocks());
    let tallies = new_tensor(client, &[blocks, WORDS], ElemType::UInt(UIntKind::U32));
    clear(client, &tallies);
    let slots =
        [(PEAK, true), (WHOLE, format.needs_whole_mean()), (KEPT, format.rule != Rule::Mean)];
    for (slot, _) in slots.into_iter().filter(|slot| slot.1) {
        let Dispatch { cubes, units, spread } = dispatch(client, blocks * division.count, 1);
        // SAFETY: the input was checked against the layout, and each block has its tallies.
        unsafe {
            tally_parts::launch_unchecked(
                client,
                cubes,
                units,
                division.width,
                bind_tensor(input),
                bind_tensor(&tallies),
                geometry(layout, input.strides(), 4),
                spread,
                division.bind(layout),
                slot,
                format,
                input.dtype,
            );
        }
    }
    let Dispatch { cubes, units, spread } = dispatch(client, blocks, 1);
    // SAFETY: the sink's blocks are the layout's.
    unsafe {
        choose_from_tallies::launch_unchecked(
            client,
            cubes,
            units,
            bind_tensor(&tallies),
            sink,
            spread,
            format,
        )
    };
}
