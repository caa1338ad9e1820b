//! The host's own loop for the usual groups. It takes 1,024 values at a time, and leaves some of
//! those tiles to the general loop.

use cubequant::testing;
use rstest::rstest;

use crate::{backend::Backend, data::Input, elementwise::check_on};

const TILE: usize = 1024;

#[rstest]
fn awkward_blocks_among_ordinary_ones_equal_the_reference(
    #[values("int4", "uint4", "int8", "uint8", "int2", "uint2", "uint3")] element: &str,
    #[values(32, 64, 128)] side: usize,
) {
    // Several tasks, of which the last has an odd number of tiles and ends in a short one.
    let shape = [301 * TILE / (3 * side), 3 * side];
    let mut values = testing::random(1, shape[0] * shape[1]);
    let saturating = [-3.5, 11.5, 0.0, f32::NAN].repeat(side / 4);
    let awkward = testing::awkward_rows(side).into_iter().map(|row| row.1);
    for (index, block) in awkward.chain([saturating]).enumerate() {
        // In a tile between two ordinary ones, and in a run of such tiles across two tasks.
        for tile in [2 * index, 120 + index] {
            values[tile * TILE + index * side % TILE..][..side].copy_from_slice(&block);
        }
    }
    check_on(Backend::Host, &Input::new(values, &shape), &format!("{element}-g{side}"));
}

/// From 16 MB the host's stores bypass the cache.
#[test]
fn large_outputs_equal_the_reference() {
    check_on(Backend::Host, &Input::random(2, &[4099, 4096 + 128]), "uint8-g128");
}
