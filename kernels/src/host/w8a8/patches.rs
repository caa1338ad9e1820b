//! What a layer's kernel covers at each position. A linear layer's has one position.

use std::ops::Range;

use bytemuck::cast_slice;
use pulp::Arch;

use crate::{
    Packed, W8A8Layer, Window,
    format::qparams,
    host::{
        runtime::pool::{self, Disjoint},
        simd::lanes::Vectorize,
    },
};

/// Rows that are copied together where they lie side by side.
const CHUNK: usize = 8;

/// Writes some of a row's codes, less their zero point.
#[inline(always)]
pub(super) fn widen(packed: &Packed<&[u32]>, row: usize, cols: Range<usize>, output: &mut [i16]) {
    let layout = &packed.layout;
    let stored = packed.qparams().stored(layout.first_block(row));
    let bytes = &cast_slice(&packed.codes[row * layout.row_words()..])[cols];
    subtract(bytes, qparams::block_zero_point(stored.zero_point, layout.format()) as i16, output);
}

#[inline(always)]
fn subtract(bytes: &[u8], zero: i16, output: &mut [i16]) {
    output.iter_mut().zip(bytes).for_each(|(value, &code)| *value = i16::from(code) - zero);
}

/// A term of a position is `values[sample * sample_size + group * group_size + position + term]`.
pub(super) struct Patches {
    /// The input with its padding.
    values: Vec<i16>,
    sample_size: usize,
    group_size: usize,
    positions: Vec<usize>,
    terms: Vec<usize>,
    /// Each sample's.
    pub scales: Vec<f32>,
}

/// The offsets of a grid of points, given as a count and a distance for each axis.
fn offsets(axes: impl IntoIterator<Item = (usize, usize)>) -> Vec<usize> {
    axes.into_iter().fold(vec![0], |outer, (count, distance)| {
        outer
            .iter()
            .flat_map(|start| (0..count).map(move |index| start + index * distance))
            .collect()
    })
}

impl Patches {
    pub fn new(arch: Arch, layer: &W8A8Layer, input: &Packed<&[u32]>) -> Self {
        let (axes, channels, layout) = (layer.axes(), layer.channels(), &layer.input);
        let pitches = [axes[1].padded() * axes[2].padded(), axes[2].padded(), 1];
        let plane = layer.along(Window::padded);
        let along = |measure: fn(Window) -> (usize, usize)| {
            axes.map(measure)
                .into_iter()
                .zip(pitches)
                .map(|((count, gap), pitch)| (count, gap * pitch))
        };
        let (lines, length) = match plane == layer.along(|window| window.size) {
            true => (vec![0], layout.cols()),
            false => {
                let corner = axes
                    .iter()
                    .zip(pitches)
                    .map(|(axis, pitch)| axis.padding.0 * pitch)
                    .sum::<usize>();
                let lines = offsets(
                    [(channels, plane)].into_iter().chain(along(|axis| (axis.size, 1)).take(2)),
                );
                (lines.into_iter().map(|line| corner + line).collect(), axes[2].size)
            }
        };
        let (sample_size, reader) = (channels * plane, input.qparams());
        let of_row =
            |row: usize| qparams::decode(reader.stored(layout.first_block(row)), layout.format());
        let mut values = vec![0; layout.rows() * sample_size];
        let shared = Disjoint::new(&mut values);
        pool::for_ranges(layout.rows(), (1 << 16) / sample_size, |samples| {
            for sample in samples {
                // SAFETY: each task has its own samples.
                let values = unsafe { shared.part(sample * sample_size, sample_size) };
                let bytes: &[u8] = cast_slice(&input.codes[sample * layout.row_words()..]);
                let zero = of_row(sample).zero_point as i16;
                arch.vectorize(
                    #[inline(always)]
                    || {
                        for (&line, bytes) in
                            lines.iter().zip(bytes[..layout.cols()].chunks(length.max(1)))
                        {
                            subtract(bytes, zero, &mut values[line..]);
                        }
                    },
                );
            }
        });
        let taps = along(|axis| (axis.kernel, axis.dilation));
        Self {
            values,
            sample_size,
            group_size: sample_size / layer.groups,
            positions: offsets(along(|axis| (axis.outputs(), axis.stride))),
            terms: offsets([(channels / layer.groups, plane)].into_iter().chain(taps)),
            scales: (0..layout.rows()).map(|row| of_row(row).scale).collect(),
        }
    }

    #[inline(always)]
    fn start(&self, row: usize, group: usize) -> usize {
        let (sample, position) = (row / self.positions.len(), row % self.positions.len());
        sample * self.sample_size + group * self.group_size + self.positions[position]
    }

    pub fn row(&self, row: usize, group: usize) -> Vec<i16> {
        let values = &self.values[self.start(row, group)..];
        self.terms.iter().map(|&term| values[term]).collect()
    }

    /// Writes `lanes` words for each pair of terms: a row's two values in each.
    #[inline(always)]
    pub fn gather(&self, rows: Range<usize>, group: usize, lanes: usize, tile: &mut [u32]) {
        // An odd last term stands twice, and the weight has a zero for its second place.
        let pairs = || self.terms.chunks(2).map(|pair| (pair[0], pair[pair.len() - 1]));
        let joined = |low: i16, high: i16| u32::from(low as u16) | u32::from(high as u16) << 16;
        for first in rows.clone().step_by(CHUNK) {
            let (count, lane) = (CHUNK.min(rows.end - first), first - rows.start);
            let starts: [usize; CHUNK] =
                std::array::from_fn(|index| self.start(first + index.min(count - 1), group));
            let lines = pairs().zip(tile.chunks_exact_mut(lanes));
            if starts.windows(2).all(|pair| pair[1] == pair[0] + 1) {
                for ((low, high), words) in lines {
                    let [low, high] =
                        [low, high].map(|term| &self.values[starts[0] + term..][..CHUNK]);
                    let chunk: [u32; CHUNK] =
                        std::array::from_fn(|index| joined(low[index], high[index]));
                    words[lane..][..CHUNK].copy_from_slice(&chunk);
                }
            } else {
                for ((low, high), words) in lines {
                    for (word, start) in words[lane..].iter_mut().zip(starts) {
                        *word = joined(self.values[start + low], self.values[start + high]);
                    }
                }
            }
        }
    }
}
