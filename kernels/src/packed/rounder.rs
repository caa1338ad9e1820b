//! Rounding values one at a time, for algorithms in which each choice depends on those before.

use super::Packed;
use crate::{element, noise, step};

impl<B: AsRef<[u32]>> Packed<B> {
    /// Gives `round(row, column, value)`: what fake-quant with this tensor's parameters makes of
    /// `value` at that place. Rows are counted over all axes but the last.
    ///
    /// # Panics
    ///
    /// `round` may, for a place outside the tensor.
    #[doc(hidden)]
    pub fn rounder(&self) -> impl Fn(usize, usize, f32) -> f32 + Sync + use<B> {
        let (layout, reader) = (&self.layout, self.steps());
        let (format, key) = (layout.format(), layout.scheme().noise_key());
        let stored = (0..layout.blocks()).map(|block| reader.stored(block));
        let steps: Vec<_> =
            stored.map(|own| (step::aim(own, format), step::step(own, format))).collect();
        let firsts: Vec<_> = (0..layout.rows()).map(|row| layout.first_block(row)).collect();
        let (cols, side, table) = (layout.cols(), layout.block_cols(), format.element.table());
        move |row, col, value| {
            let (aim, step) = steps[firsts[row] + col / side];
            let noise = noise::uniform(key, (row * cols + col) as u32);
            let field = element::encode(value, aim, noise, table, format);
            element::unless_nan(value, element::decode(field, step, table, format))
        }
    }
}
