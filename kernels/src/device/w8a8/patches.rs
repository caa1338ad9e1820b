//! im2col: copying what a convolution's kernel covers at each position into a row.

use cubecl::{prelude::*, server::Handle};

use super::operands::Matrix;
use crate::{
    Packed, W8A8Layer, Window,
    device::{
        io::params::{BlockAt, ParamSource, bind_source},
        launch::{
            geometry::{Divisor, divisor},
            operand::{bind_words, new_words},
            teams::{Dispatch, Spread, dispatch},
        },
    },
    format::qparams,
};

#[derive(CubeLaunch, CubeType)]
struct Axis {
    outputs: Divisor,
    kernel: Divisor,
    size: usize,
    stride: usize,
    dilation: usize,
    padding: usize,
}

#[derive(CubeLaunch, CubeType)]
struct Patches {
    /// Innermost first.
    axes: Sequence<Axis>,
    row_words: Divisor,
    groups: Divisor,
    block_rows: Divisor,
    group_channels: usize,
    sample_words: usize,
    #[cube(comptime)]
    rank: usize,
}

#[cube(launch_unchecked)]
fn copy_patches(
    input: &[u32],
    params: &ParamSource,
    output: &mut [u32],
    patches: Patches,
    spread: Spread,
) {
    for round in 0..spread.rounds() {
        let index = spread.item_or_last(round, 0usize);
        let (row, word) = patches.row_words.div_mod(index);
        let (place, group) = patches.groups.div_mod(row);
        let mut sample = place;
        let mut starts = Sequence::<usize>::new();
        #[unroll]
        for i in 0..patches.rank {
            let axis = &patches.axes[i];
            let (rest, position) = axis.outputs.div_mod(sample);
            starts.push(position * axis.stride);
            sample = rest;
        }
        let stored =
            params.stored(BlockAt { block: patches.block_rows.div(sample), outer: 0usize });
        let zero = qparams::block_zero_point(stored.zero_point, params.format) as u32;
        let mut codes = 0u32;
        #[unroll]
        for byte in 0..4usize {
            let mut channel = 4 * word + byte;
            let mut offset = 0usize;
            let mut plane = 1usize;
            let mut inside = true;
            #[unroll]
            for i in 0..patches.rank {
                let axis = &patches.axes[i];
                let (rest, tap) = axis.kernel.div_mod(channel);
                let padded = starts[i] + tap * axis.dilation;
                inside = inside && padded >= axis.padding && padded < axis.padding + axis.size;
                offset += (padded.max(axis.padding) - axis.padding) * plane;
                plane *= axis.size;
                channel = rest;
            }
            inside = inside && channel < patches.group_channels;
            let at =
                select(inside, (group * patches.group_channels + channel) * plane + offset, 0usize);
            let code =
                (input[sample * patches.sample_words + at / 4] >> (at % 4 * 8) as u32) & 0xff;
            codes |= select(inside, code, zero) << comptime![8 * byte as u32];
        }
        output[index] = codes;
    }
}

/// How many words all the patches take.
pub(crate) fn words(layer: &W8A8Layer) -> usize {
    layer.input.rows() * layer.positions() * layer.groups * layer.weight.row_words()
}

pub(super) fn launch(client: &Client, layer: &W8A8Layer, input: &Packed<Handle>) -> Matrix {
    let (output, layout) = (new_words(client, words(layer)), &layer.input);
    let axis = |&window: &Window| {
        let Window { size, kernel, stride, dilation, padding } = window;
        AxisLaunch::new(
            divisor(window.outputs()),
            divisor(kernel),
            size,
            stride,
            dilation,
            padding.0,
        )
    };
    let patches = PatchesLaunch::new(
        layer.windows.iter().rev().map(axis).collect(),
        divisor(layer.weight.row_words()),
        divisor(layer.groups),
        divisor(layout.block_rows()),
        layer.channels() / layer.groups,
        layout.row_words(),
        layer.windows.len(),
    );
    let Dispatch { cubes, units, spread } = dispatch(client, words(layer), 1);
    let (codes, params) = (bind_words(&input.codes), bind_source(layout, &input.params, false));
    // SAFETY: the layer was checked against the input, and each unit writes one of the words.
    unsafe {
        copy_patches::launch_unchecked(
            client,
            cubes,
            units,
            codes,
            params,
            bind_words(&output),
            patches,
            spread,
        )
    };
    Matrix {
        words: output,
        rows: words(layer) / layer.weight.row_words(),
        cols: layer.weight.cols(),
    }
}
