//! Seeded inputs, and comparisons.

use cubecl::ir::FloatKind;
use cubequant::{Layout, testing};
use half::{bf16, f16};
use rand::{SeedableRng, rngs::StdRng};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Storage {
    Dense,
    /// Rows with a gap after them, but still aligned.
    Pitched,
    /// Gaps between elements and between rows.
    Sliced,
    /// The first axis is the fastest.
    Transposed,
}

pub const STORAGES: [Storage; 4] =
    [Storage::Dense, Storage::Pitched, Storage::Sliced, Storage::Transposed];

/// Row-major values, and how a device is to hold them.
pub struct Input {
    pub values: Vec<f32>,
    pub shape: Vec<usize>,
    pub dtype: FloatKind,
    pub storage: Storage,
}

impl Input {
    pub fn new(values: Vec<f32>, shape: &[usize]) -> Self {
        Self { values, shape: shape.to_vec(), dtype: FloatKind::F32, storage: Storage::Dense }
    }

    pub fn random(seed: u64, shape: &[usize]) -> Self {
        Self::new(testing::random(seed, shape.iter().product()), shape)
    }

    pub fn held_as(self, dtype: FloatKind, storage: Storage) -> Self {
        Self { values: rounded(self.values, dtype), dtype, storage, ..self }
    }
}

pub fn rng(seed: u64) -> StdRng {
    StdRng::seed_from_u64(seed)
}

pub fn layout(scheme: &str, shape: &[usize]) -> Layout {
    Layout::new(&scheme.parse().unwrap(), shape).unwrap()
}

pub fn rounded(values: Vec<f32>, dtype: FloatKind) -> Vec<f32> {
    let round = |value| match dtype {
        FloatKind::F16 => f16::from_f32(value).to_f32(),
        FloatKind::BF16 => bf16::from_f32(value).to_f32(),
        _ => value,
    };
    values.into_iter().map(round).collect()
}

#[track_caller]
pub fn assert_same(actual: &[f32], expected: &[f32], what: &str) {
    if let Err(error) = testing::compare(actual, expected) {
        panic!("{what}: {error}");
    }
}

#[track_caller]
pub fn assert_same_words(actual: &[u32], expected: &[u32], what: &str) {
    assert_eq!(actual.len(), expected.len(), "{what}");
    for (index, (a, e)) in actual.iter().zip(expected).enumerate() {
        assert!(a == e, "{what}: word {index} is {a:08x}, expected {e:08x}");
    }
}
