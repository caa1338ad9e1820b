//! Awkward blocks in a tensor that is large enough for several of the host's tasks.

use cubequant::testing;
use rstest::rstest;

use crate::{backend::Backend, data::Input, elementwise::check_on};

const TILE: usize = 1024;

#[rstest]
fn awkward_blocks_among_ordinary_ones_equal_the_reference(
    #[values("int4", "uint4", "int8", "uint3")] element: &str,
    #[values(32, 128)] block_size: usize,
) {
    // Several tasks, of which the last has an odd number of tiles and ends in a short one.
    let shape = [301 * TILE / (3 * block_size), 3 * block_size];
    let mut values = testing::random(1, shape[0] * shape[1]);
    let saturating = [-3.5, 11.5, 0.0, f32::NAN].repeat(block_size / 4);
    let awkward = testing::awkward_rows(block_size).into_iter().map(|row| row.1);
    for (index, block) in awkward.chain([saturating]).enumerate() {
        // In a tile between two ordinary ones, and in a run of such tiles across two tasks.
        for tile in [2 * index, 120 + index] {
            values[tile * TILE + index * block_size % TILE..][..block_size].copy_from_slice(&block);
        }
    }
    check_on(Backend::Host, &Input::new(values, &shape), &format!("{element}-g{block_size}"));
}
