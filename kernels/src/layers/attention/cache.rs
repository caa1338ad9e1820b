//! Where a layer's keys and values are.

use crate::{
    Error, Granularity, Layout, Result, Scheme,
    format::{Scale, rounding::Rounding},
};

/// The positions in a row of the packed tensors, which is what the host decodes at a time.
pub(crate) const TILE_POSITIONS: usize = 16;
const LARGEST_HEAD: usize = 256;

/// The shape and schemes of one layer's cache.
///
/// Keys and values are each a packed tensor that runs over sequences, heads, positions and a head's
/// values, in that order. Blocks lie within one head at one position, so a token is quantized alone.
#[doc(hidden)]
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct KvLayout {
    layouts: [Layout; 2],
    sequences: usize,
    heads: usize,
    capacity: usize,
    head_size: usize,
}

impl KvLayout {
    /// For the schemes of keys and of values, and `[sequences, heads, capacity, head size]`.
    ///
    /// # Errors
    ///
    /// For a shape or a scheme that a cache cannot have.
    pub fn new([keys, values]: [&Scheme; 2], shape: [usize; 4]) -> Result<Self> {
        let [sequences, heads, capacity, head_size] = shape;
        if shape.contains(&0) || head_size > LARGEST_HEAD || !head_size.is_multiple_of(8) {
            let expected = format!(
                "[sequences, heads, capacity, head size] with no 0, and a head size that is a \
                 multiple of 8 up to {LARGEST_HEAD}"
            );
            return Err(Error::shape("cache", expected, &shape));
        }
        crate::tensor::layout::checked_elements(&shape)?;
        let tiles = sequences * heads * capacity.div_ceil(TILE_POSITIONS);
        let layout = |scheme| {
            check_scheme(scheme, head_size)?;
            Layout::new(scheme, &[tiles, TILE_POSITIONS * head_size])
        };
        Ok(Self {
            layouts: [layout(keys)?, layout(values)?],
            sequences,
            heads,
            capacity,
            head_size,
        })
    }

    /// Those of the keys and of the values.
    pub fn layouts(&self) -> &[Layout; 2] {
        &self.layouts
    }

    pub fn sequences(&self) -> usize {
        self.sequences
    }

    pub fn heads(&self) -> usize {
        self.heads
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    pub fn head_size(&self) -> usize {
        self.head_size
    }

    /// The positions that each head has room for, padding included.
    pub(crate) fn slots(&self) -> usize {
        self.capacity.next_multiple_of(TILE_POSITIONS)
    }

    /// How many heads' worth of values come before this one.
    pub fn slot(&self, sequence: usize, head: usize, position: usize) -> usize {
        (sequence * self.heads + head) * self.slots() + position
    }

    /// The largest magnitudes that keys and values can have, after their rotations.
    pub fn limits(&self) -> [f32; 2] {
        self.layouts.each_ref().map(|layout| layout.scheme().largest_value())
    }

    /// The sizes of the Hadamard rotations that keys and values are stored under. They spread a
    /// head's outliers over its blocks. Floats have no blocks, and get a size of 1.
    pub fn hadamard_sizes(&self) -> [usize; 2] {
        self.layouts.each_ref().map(|layout| match layout.format().scale {
            Scale::None => 1,
            _ => 1 << self.head_size.trailing_zeros(),
        })
    }
}

fn check_scheme(scheme: &Scheme, head_size: usize) -> Result<()> {
    let format = scheme.format;
    let divides_head = matches!(scheme.granularity(), Granularity::Block(sizes)
        if matches!(sizes[..], [size] if size >= 8 && size.is_power_of_two() && head_size.is_multiple_of(size)));
    let reason = if format.scale == Scale::None {
        return Ok(());
    } else if !divides_head {
        format!(
            "groups of 8, 16, 32 or another power of two that divides the head size, {head_size}"
        )
    } else if !format.uses_min_max() || format.outer_bits() > 0 {
        "scales that a group's own range gives, with no search, mean or outer scale".into()
    } else if format.rounding == Rounding::Stochastic {
        "rounding that is not stochastic".into()
    } else {
        return Ok(());
    };
    let reason = format!("a cache needs {reason}; try `f16`, `q8_0` or `int8-g8`");
    Err(Error::scheme(scheme.to_string(), reason))
}
