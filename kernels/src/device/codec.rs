//! Encoding and decoding in a kernel.

use cubecl::prelude::*;

use super::{
    floats::Run,
    geometry::Geometry,
    words::{Fields, Quad},
};
use crate::{
    element::{self, Integer, integer},
    exact::{self, INFINITY, MAGNITUDE},
    fit::Choice,
    format::{Format, Rounding},
    step::{self, Step},
};

/// The steps and aims of a run's columns.
#[derive(CubeType, Clone)]
#[expand(derive(Clone))]
pub(super) struct RunSteps {
    pub steps: Sequence<Step>,
    pub aims: Sequence<Step>,
    /// Whether one serves all.
    #[cube(comptime)]
    pub uniform: bool,
}

#[cube]
impl RunSteps {
    pub fn chosen(choice: Choice, #[comptime] format: Format) -> RunSteps {
        let mut steps = Sequence::new();
        let mut aims = Sequence::new();
        steps.push(step::step(choice.stored, format));
        aims.push(choice.aim);
        RunSteps { steps, aims, uniform: true }
    }

    pub fn step(&self, #[comptime] col: usize) -> Step {
        self.steps[comptime![if self.uniform { 0 } else { col }]]
    }

    pub fn aim(&self, #[comptime] col: usize) -> Step {
        self.aims[comptime![if self.uniform { 0 } else { col }]]
    }
}

/// What a cube needs to encode and decode one scheme. [`PackedView::codec`](super::PackedView::codec)
/// makes it.
#[derive(CubeType)]
pub struct Codec {
    pub(super) table: Shared<[f32]>,
    #[cube(comptime)]
    pub(super) format: Format,
}

#[cube]
impl Codec {
    pub(super) fn new(#[comptime] format: Format) -> Codec {
        let entries = comptime![format.element.table()];
        let mut table = Shared::<[f32]>::new_slice(comptime![entries.len().max(1)]);
        if comptime![!entries.is_empty()] {
            // A barrier is slow on the CPU runtime, so there every unit writes the same values.
            let hardware = cubecl::frontend::comptime::hardware_properties();
            let on_cpu = comptime![hardware.num_cpu_cores.is_some()];
            let writer = if on_cpu { UNIT_POS } else { 0u32.runtime() };
            if UNIT_POS == writer {
                #[unroll]
                for i in 0..comptime![entries.len()] {
                    table[i] = f32::from_bits(comptime![entries[i].to_bits()].runtime());
                }
            }
            if comptime![!on_cpu] {
                sync_cube();
            }
        }
        Codec { table, format }
    }

    pub(super) fn decode(&self, field: u32, step: Step) -> f32 {
        element::decode(field, step, &self.table, self.format)
    }

    pub(super) fn encode_quad(
        &self,
        geometry: &Geometry,
        run: &Run,
        steps: &RunSteps,
        #[comptime] quad: usize,
    ) -> Fields {
        let (values, format) = (run.quads[quad], comptime![self.format]);
        let mut fields = Fields::empty();
        if comptime![format.rounding == Rounding::Quotient] {
            let kind = comptime![format.integer().unwrap()];
            let unclamped = quotients(values, steps, quad, kind);
            #[unroll]
            for i in 0..4usize {
                fields.insert(i, integer::field(unclamped.extract(i), kind));
            }
        } else {
            #[unroll]
            for i in 0..4usize {
                let col = comptime![4 * quad + i];
                let noise = self.noise(geometry, run.place.row, run.place.col + col);
                fields.insert(
                    i,
                    element::encode(values.extract(i), steps.aim(col), noise, &self.table, format),
                );
            }
        }
        fields
    }

    pub(super) fn round_trip(
        &self,
        geometry: &Geometry,
        run: &Run,
        steps: &RunSteps,
        #[comptime] quad: usize,
    ) -> Quad {
        let (values, fields) = (run.quads[quad], self.encode_quad(geometry, run, steps, quad));
        let mut results = Quad::empty();
        #[unroll]
        for i in 0..4usize {
            let decoded = self.decode(fields.extract(i), steps.step(comptime![4 * quad + i]));
            results.insert(i, element::unless_nan(values.extract(i), decoded));
        }
        results
    }

    /// Whether each value is beyond the codes.
    pub(super) fn saturation(
        &self,
        geometry: &Geometry,
        run: &Run,
        steps: &RunSteps,
        #[comptime] quad: usize,
    ) -> Vector<bool, Const<4>> {
        let (values, format) = (run.quads[quad], comptime![self.format]);
        let mut results = Vector::<bool, Const<4>>::empty();
        if comptime![format.rounding == Rounding::Quotient] {
            let kind = comptime![format.integer().unwrap()];
            let unclamped = quotients(values, steps, quad, kind);
            #[unroll]
            for i in 0..4usize {
                results.insert(i, integer::saturates(unclamped.extract(i), kind));
            }
        } else {
            #[unroll]
            for i in 0..4usize {
                let col = comptime![4 * quad + i];
                let noise = self.noise(geometry, run.place.row, run.place.col + col);
                let saturates =
                    element::saturates(values.extract(i), steps.aim(col), noise, format);
                results.insert(i, saturates);
            }
        }
        results
    }

    pub(super) fn noise(&self, geometry: &Geometry, row: usize, col: usize) -> f32 {
        if comptime![self.format.rounding == Rounding::Stochastic] {
            geometry.noise(row, col)
        } else {
            f32::new(0.0f32)
        }
    }
}

/// [`exact::whole_quotient`] plus the zero field, wherever it matters to a code.
///
/// A product with the reciprocal is within 2^-21 of the quotient, so it rounds the same way unless
/// it is that close to a tie. Only those rare quads pay for exact division.
#[cube]
fn quotients(
    values: Quad,
    steps: &RunSteps,
    #[comptime] quad: usize,
    #[comptime] integer: Integer,
) -> Quad {
    let mut scales = Quad::empty();
    let mut zeros = Quad::empty();
    #[unroll]
    for i in 0..4usize {
        let aim = steps.aim(comptime![4 * quad + i]);
        scales.insert(i, aim.scale);
        zeros.insert(i, aim.origin);
    }
    let ratio = values * (Quad::new(1.0f32) / scales);
    let mut levels = ratio.round();
    let distance = (ratio - levels).abs();
    let magnitudes = Fields::reinterpret(values) & Fields::new(MAGNITUDE);
    // Outside 2^-120 to 2^120 a scale's reciprocal, or a flushed input, spoils the product.
    let scale_offsets = Fields::reinterpret(scales) - Fields::new(7u32 << 23);

    let clear_of_tie = comptime![0.5f32 - 2f32.powi(integer.bits as i32 - 20)];
    if largest(distance) > clear_of_tie
        || largest(magnitudes) >= INFINITY
        || largest(scale_offsets) > 240u32 << 23
    {
        #[unroll]
        for i in 0..4usize {
            levels.insert(i, exact::whole_quotient(values.extract(i), scales.extract(i)));
        }
    }
    levels + zeros
}

#[cube]
fn largest<T: Numeric>(values: Vector<T, Const<4>>) -> T {
    let first = max(values.extract(0usize), values.extract(1usize));
    max(first, max(values.extract(2usize), values.extract(3usize)))
}
