//! The first stage of the search. It tries several grids of levels on one block, refines each by least
//! squares, and keeps the best. Kernels try them in turn; the host tries all at once, one in each lane.

use cubecl::prelude::*;

use crate::{
    format::{
        Format,
        element::Element,
        exact::{self, add, mul, quotient, sub, within},
    },
    macros::in_kernels,
};

/// The most grids that are tried, and the most values in a block.
const MOST: usize = 32;

/// The grids that are tried for a format. Widths are in levels.
struct Trials {
    /// How many are anchored at each end of the block.
    per_end: usize,
    /// How much narrower than the codes' range the first is.
    narrower: f32,
    /// How much wider each is than the one before.
    widening: f32,
}

#[inline(always)]
fn trials(format: Format) -> Trials {
    let (per_end, narrower, widening) = match (format.element, format.has_offset()) {
        (Element::Table(_), _) => (10, 14.0, 4.0),
        (_, true) => (12, 1.0, 0.2),
        _ if format.bits() == 3 => (8, 0.6, 0.25),
        _ => (16, 3.2, 0.25),
    };
    Trials { per_end, narrower, widening }
}

/// A block's values less `base` reach this far, and have this sum if the format has offsets.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(crate) struct Centered {
    pub base: f32,
    pub reach: f32,
    pub sum: f32,
}

/// A value's level is the nearest to `(value - base) * inverse - slide`.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
struct Grid {
    inverse: f32,
    slide: f32,
}

/// By how much a scale and a shift of the base lower the squared error.
#[derive(CubeType, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub(crate) struct Refined {
    improvement: f32,
    pub scale: f32,
    pub shift: f32,
}

#[cube]
#[inline(always)]
pub(super) fn nearest_level(ratio: f32, #[comptime] format: Format) -> f32 {
    let (bottom, top) = (comptime![format.element.ends().0], comptime![format.element.ends().1]);
    match comptime![format.element] {
        Element::Table(table) => {
            let mut level = exact::constant(bottom);
            #[unroll]
            for code in 1..comptime![table.count()] {
                let is_past = ratio > comptime![table.bound(code - 1)];
                level = select(is_past, comptime![table.levels()[code]], level);
            }
            level
        }
        _ => exact::nearest(within(ratio, bottom, top)),
    }
}

/// The turns of a loop that kernels must not unroll. LLVM would, into megabytes of code.
#[inline(always)]
pub(super) fn rolled(turns: usize) -> usize {
    turns
}

in_kernels!(rolled => hidden);

/// No compiler knows that the quotient is zero.
#[cube]
pub(crate) fn hidden(#[comptime] turns: usize) -> usize {
    turns + (CUBE_POS_X / CUBE_COUNT_X) as usize
}

/// Adds up a block's 16 or 32 terms from `start`, by halves. As whole arrays, they stay in registers.
#[inline(always)]
pub(super) fn total(terms: &mut [f32], start: usize, block_size: usize) -> f32 {
    #[inline(always)]
    fn halved<const N: usize>(terms: &[f32]) -> [f32; N] {
        let mut sums = [0.0; N];
        for (at, sum) in sums.iter_mut().enumerate() {
            *sum = terms[at] + terms[at + N];
        }
        sums
    }
    let terms = &terms[start..][..block_size];
    let eight: [f32; 8] =
        if block_size == 32 { halved(&halved::<16>(terms)) } else { halved(terms) };
    halved::<1>(&halved::<2>(&halved::<4>(&eight)))[0]
}

in_kernels!(total => total_in_place);

#[cube]
pub(crate) fn total_in_place(
    terms: &mut [f32],
    #[comptime] start: usize,
    #[comptime] block_size: usize,
) -> f32 {
    #[unroll]
    for level in 0..comptime![block_size.ilog2() as usize] {
        let half = comptime![block_size >> (level + 1)];
        #[unroll]
        for i in 0..half {
            let at = comptime![start + i];
            terms[at] = add(terms[at], terms[comptime![at + half]]);
        }
    }
    terms[start]
}

#[cube]
#[inline(always)]
fn grid(trial: u32, reach: f32, #[comptime] format: Format) -> Grid {
    let (bottom, top) = (comptime![format.element.ends().0], comptime![format.element.ends().1]);
    let trials = comptime![trials(format)];
    let wider =
        sub(mul((trial / 2) as f32, comptime![trials.widening]), comptime![trials.narrower]);
    let mut end = add(top, wider);
    let mut slide = 0.0f32;
    if comptime![format.has_offset()] {
        slide = select(trial & 1 == 0, 0.0f32, wider);
    } else {
        end = select(trial & 1 == 0, sub(bottom, wider), end);
    }
    Grid { inverse: quotient(end, reach), slide }
}

/// From the sums of each value times its level, of the levels' squares, and of the levels.
#[cube]
#[inline(always)]
fn refine(
    products: f32,
    squares: f32,
    levels: f32,
    block: Centered,
    #[comptime] format: Format,
) -> Refined {
    let count = comptime![format.search_block_size() as f32];
    let mut shift = 0.0f32;
    let mut shifted = products;
    if comptime![format.has_offset()] {
        let spread = count * squares - levels * levels;
        let free = quotient(sub(mul(squares, block.sum), mul(levels, products)), spread);
        // A stored offset is never positive.
        shift = select((spread > 0.0f32) & (free < -block.base), free, -block.base);
        shifted = sub(products, mul(shift, levels));
    }
    let scale = quotient(shifted, squares);
    let improvement = add(mul(scale, shifted), mul(shift, sub(block.sum * 2.0f32, shift * count)));
    Refined { improvement, scale, shift }
}

/// For the block at `start`. `terms` is for kernels to work in.
#[inline(always)]
pub(super) fn best_grid(
    values: &[f32],
    start: usize,
    block: Centered,
    _: &mut [f32],
    format: Format,
) -> Refined {
    let block_size = format.search_block_size();
    let [mut inverses, mut slides, mut squares, mut levels] = [[0.0; MOST]; 4];
    for lane in 0..MOST {
        Grid { inverse: inverses[lane], slide: slides[lane] } =
            grid(lane as u32, block.reach, format);
    }
    let mut products = [[0.0; MOST]; MOST];
    for (products, &value) in products.iter_mut().zip(&values[start..][..block_size]) {
        let value = value - block.base;
        for lane in 0..MOST {
            let level = nearest_level(value * inverses[lane] - slides[lane], format);
            // The last two are sums of integers, and so exact in any order.
            products[lane] = value * level;
            squares[lane] += level * level;
            levels[lane] += level;
        }
    }
    for half in (0..block_size.ilog2()).rev().map(|level| 1 << level) {
        let (low, high) = products.split_at_mut(half);
        low.as_flattened_mut().iter_mut().zip(high.as_flattened()).for_each(|(a, b)| *a += b);
    }
    let [mut improvements, mut scales, mut shifts] = [[0.0; MOST]; 3];
    for lane in 0..MOST {
        Refined { improvement: improvements[lane], scale: scales[lane], shift: shifts[lane] } =
            refine(products[0][lane], squares[lane], levels[lane], block, format);
    }
    let improvements = &improvements[..2 * trials(format).per_end];
    let improvement =
        improvements.iter().fold(0.0, |best, &other| if other > best { other } else { best });
    match improvements.iter().position(|&other| other == improvement && other > 0.0) {
        Some(lane) => Refined { improvement, scale: scales[lane], shift: shifts[lane] },
        None => Refined { improvement, scale: 0.0, shift: 0.0 },
    }
}

in_kernels!(best_grid => best_in_turn);

#[cube]
pub(crate) fn best_in_turn(
    values: &[f32],
    start: usize,
    block: Centered,
    terms: &mut [f32],
    #[comptime] format: Format,
) -> Refined {
    let block_size = comptime![format.search_block_size()];
    let mut improvement = 0.0f32;
    let mut scale = 0.0f32;
    let mut shift = 0.0f32;
    for trial in 0..rolled(comptime![2 * trials(format).per_end]) as u32 {
        let tried = grid(trial, block.reach, format);
        #[unroll]
        for i in 0..block_size {
            let value = sub(values[start + i], block.base);
            let level = nearest_level(sub(mul(value, tried.inverse), tried.slide), format);
            terms[i] = mul(value, level);
            terms[comptime![block_size + i]] = level * level;
            terms[comptime![2 * block_size + i]] = level;
        }
        let products = total(terms, 0usize, block_size);
        let squares = total(terms, block_size, block_size);
        let mut levels = 0.0f32;
        if comptime![format.has_offset()] {
            levels = total(terms, comptime![2 * block_size], block_size);
        }
        let fit = refine(products, squares, levels, block, format);
        if fit.improvement > improvement {
            improvement = fit.improvement;
            scale = fit.scale;
            shift = fit.shift;
        }
    }
    Refined { improvement, scale, shift }
}
