//! A codebook: the code is an index into ascending levels. A tie takes the lower one.

use std::{
    fmt,
    hash::{Hash, Hasher},
    sync::{Mutex, PoisonError},
};

use cubecl::prelude::*;

use crate::{
    format::{bits::mask, exact, rounding::Rounding},
    macros::in_kernels,
};

const MOST_LEVELS: usize = 256;
/// Keeps levels, their sums and their products with a scale clear of the ends of `f32`.
const MAGNITUDES: std::ops::RangeInclusive<f32> = 1e-15..=1e15;

/// The quantiles of a normal distribution, from QLoRA (Dettmers and others, 2023).
pub(crate) static NF4: Table = Table::new(&[
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
]);

/// The levels of ggml's IQ4_NL and IQ4_XS.
pub(crate) static IQ4: Table = Table::new(&[
    -127.0, -104.0, -83.0, -65.0, -49.0, -35.0, -22.0, -10.0, 1.0, 13.0, 25.0, 38.0, 53.0, 69.0,
    89.0, 113.0,
]);

pub(crate) struct Table {
    count: usize,
    /// A level for each code, then the bound above each. The last of both fills the spare codes.
    entries: [f32; 2 * MOST_LEVELS],
}

impl Table {
    const fn new(levels: &[f32]) -> Self {
        let (count, codes) = (levels.len(), levels.len().next_power_of_two());
        let mut entries = [0.0; 2 * MOST_LEVELS];
        let mut code = 0;
        while code < codes {
            let is_last = code + 1 >= count;
            entries[code] = levels[if is_last { count - 1 } else { code }];
            entries[codes + code] =
                if is_last { 3e38 } else { (levels[code] + levels[code + 1]) / 2.0 };
            code += 1;
        }
        Self { count, entries }
    }

    /// Each distinct table is kept for good, as the kernels compiled for it are.
    pub fn of(levels: &[f32]) -> Result<&'static Self, String> {
        static KNOWN: Mutex<Vec<&'static Table>> = Mutex::new(Vec::new());
        if !(2..=MOST_LEVELS).contains(&levels.len()) {
            return Err(format!("expected 2 to {MOST_LEVELS} levels, got {}", levels.len()));
        }
        if let Some(level) = levels.iter().find(|l| **l != 0.0 && !MAGNITUDES.contains(&l.abs())) {
            return Err(format!(
                "expected levels of 0 or of a size in {MAGNITUDES:?}, got {level}"
            ));
        }
        if let Some(pair) = levels.windows(2).find(|pair| pair[0] >= pair[1]) {
            return Err(format!("expected ascending levels, got {} before {}", pair[0], pair[1]));
        }
        let table = Self::new(levels);
        let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
        let found = known.iter().copied().find(|other| **other == table);
        Ok(found.unwrap_or_else(|| *known.push_mut(Box::leak(Box::new(table)))))
    }

    #[inline(always)]
    pub fn count(&self) -> usize {
        self.count
    }

    #[inline(always)]
    pub fn bits(&self) -> usize {
        self.count.next_power_of_two().ilog2() as usize
    }

    #[inline(always)]
    pub fn levels(&self) -> &[f32] {
        &self.entries[..self.count]
    }

    #[inline(always)]
    pub fn entries(&self) -> &[f32] {
        &self.entries[..2 << self.bits()]
    }

    #[inline(always)]
    pub fn bound(&self, code: usize) -> f32 {
        self.entries[(1 << self.bits()) + code]
    }

    /// Half a step past the level at `end`, away from its neighbour at `inner`.
    #[inline(always)]
    fn edge(&self, end: usize, inner: usize) -> f32 {
        self.entries[end] + (self.entries[end] - self.entries[inner]) / 2.0
    }
}

impl PartialEq for Table {
    fn eq(&self, other: &Self) -> bool {
        bytemuck::cast_slice::<_, u32>(self.levels())
            == bytemuck::cast_slice::<_, u32>(other.levels())
    }
}

impl Eq for Table {}

impl Hash for Table {
    fn hash<H: Hasher>(&self, state: &mut H) {
        bytemuck::cast_slice::<_, u32>(self.levels()).hash(state);
    }
}

impl fmt::Debug for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.levels().fmt(f)
    }
}

/// How many bounds `ratio` is above.
#[inline(always)]
fn rank(ratio: f32, entries: &[f32], table: &'static Table) -> u32 {
    match entries.as_array::<32>() {
        // Comparisons vectorize, where a search would gather.
        Some(entries) => entries[16..].iter().map(|&bound| u32::from(ratio > bound)).sum(),
        None => bisect(ratio, entries, table),
    }
}

in_kernels!(rank => bisect);

#[cube]
#[inline(always)]
fn bisect(ratio: f32, entries: &[f32], #[comptime] table: &'static Table) -> u32 {
    let bits = comptime![table.bits()];
    let mut code = 0usize;
    #[unroll]
    for level in 0..bits {
        let half = comptime![1usize << (bits - 1 - level)];
        code +=
            select(ratio > entries[code + comptime![(1usize << bits) + half - 1]], half, 0usize);
    }
    code as u32
}

#[cube]
#[inline(always)]
pub(crate) fn encode(
    ratio: f32,
    noise: f32,
    entries: &[f32],
    #[comptime] table: &'static Table,
    #[comptime] rounding: Rounding,
) -> u32 {
    let last = comptime![table.count() as u32 - 1];
    let mut code = rank(ratio, entries, table).min(last);
    if comptime![rounding == Rounding::Stochastic] {
        let near = entries[code as usize];
        let other = select(ratio > near, (code + 1).min(last), code.max(1u32) - 1);
        let gap = exact::sub(entries[other as usize], near).abs();
        code = select(exact::sub(ratio, near).abs() > exact::mul(noise, gap), other, code);
    }
    code
}

#[cube]
#[inline(always)]
pub(crate) fn saturates(ratio: f32, #[comptime] table: &'static Table) -> bool {
    let high = comptime![table.edge(table.count() - 1, table.count() - 2)];
    exact::within(ratio, comptime![table.edge(0, 1)], high) != ratio
}

#[cube]
#[inline(always)]
pub(crate) fn level(word: u32, entries: &[f32], #[comptime] table: &'static Table) -> f32 {
    entries[(word & comptime![mask(table.bits())]) as usize]
}
