//! ggml's types that are no scheme of ours, and the scheme that holds each one's values exactly.
//!
//! The IQ1, IQ2 and IQ3 types choose 4 or 8 values at a time from a grid. Each value is still a
//! scale times one of a few levels, so a codebook holds it, in more bits.

use half::f16;

/// The points of the grids, which the ggml authors chose and published under the MIT licence. Each
/// is a `u16` with the index of a level for each value, low bits first.
/// `tests/owners/makers/ggml_grids.py` writes the file.
const GRIDS: &[u8; 2 * 4608] = include_bytes!("iq_grids.bin");
/// Where each grid starts, in points.
const IQ2_XXS: u32 = 0;
const IQ2_XS: u32 = 256;
const IQ2_S: u32 = 768;
const IQ3_XXS: u32 = 1792;
const IQ3_S: u32 = 2048;
const IQ1: u32 = 2560;

pub const NVFP4: u32 = 40;

pub struct RepackedType {
    pub id: u32,
    pub name: &'static str,
    pub block_size: usize,
    pub block_bytes: usize,
    pub scheme: &'static str,
    /// The scheme's code for the scale of a block's group of this index.
    pub scale: fn(block: &[u8], group: usize) -> u32,
    /// The scheme's codes for a block's values from `8 * at` on.
    pub codes: fn(block: &[u8], at: usize) -> [u32; 8],
}

pub const TYPES: [RepackedType; 10] = [
    RepackedType {
        id: 16,
        name: "iq2_xxs",
        block_size: 256,
        block_bytes: 66,
        scheme: "table(-43,-25,-8,8,25,43)-g32-f32",
        scale: |block, group| {
            odd_multiple(first_half(block) / 8.0, field(block, 9 + 8 * group, 4, 4))
        },
        codes: |block, at| {
            let group = 2 + 8 * (at / 4);
            let signs = with_parity(field(block, group + 4, 7 * (at % 4), 7));
            iq2(IQ2_XXS + field(block, group + at % 4, 0, 8), signs)
        },
    },
    RepackedType {
        id: 17,
        name: "iq2_xs",
        block_size: 256,
        block_bytes: 74,
        scheme: "table(-43,-25,-8,8,25,43)-g16-f32",
        scale: |block, group| odd_multiple(first_half(block) / 8.0, field(block, 66, 4 * group, 4)),
        codes: |block, at| {
            iq2(
                IQ2_XS + field(block, 2 + 2 * at, 0, 9),
                with_parity(field(block, 2 + 2 * at, 9, 7)),
            )
        },
    },
    RepackedType {
        id: 22,
        name: "iq2_s",
        block_size: 256,
        block_bytes: 82,
        scheme: "table(-43,-25,-8,8,25,43)-g16-f32",
        scale: |block, group| odd_multiple(first_half(block) / 8.0, field(block, 74, 4 * group, 4)),
        codes: |block, at| {
            let point = field(block, 2 + at, 0, 8) | field(block, 66, 2 * at, 2) << 8;
            iq2(IQ2_S + point, field(block, 34 + at, 0, 8))
        },
    },
    RepackedType {
        id: 18,
        name: "iq3_xxs",
        block_size: 256,
        block_bytes: 98,
        scheme: "table(-62,-52,-44,-36,-28,-20,-12,-4,4,12,20,28,36,44,52,62)-g32-f32",
        scale: |block, group| {
            odd_multiple(first_half(block) / 4.0, field(block, 69 + 4 * group, 4, 4))
        },
        codes: |block, at| {
            let signs = with_parity(field(block, 66 + 4 * (at / 4), 7 * (at % 4), 7));
            iq3([2 * at, 2 * at + 1].map(|at| IQ3_XXS + field(block, 2 + at, 0, 8)), signs)
        },
    },
    RepackedType {
        id: 21,
        name: "iq3_s",
        block_size: 256,
        block_bytes: 110,
        scheme: "table(-15,-13,-11,-9,-7,-5,-3,-1,1,3,5,7,9,11,13,15)-g32-f32",
        scale: |block, group| odd_multiple(first_half(block), field(block, 106, 4 * group, 4)),
        codes: |block, at| {
            let point = |at| IQ3_S + (field(block, 2 + at, 0, 8) | field(block, 66, at, 1) << 8);
            iq3([2 * at, 2 * at + 1].map(point), field(block, 74 + at, 0, 8))
        },
    },
    RepackedType {
        id: 19,
        name: "iq1_s",
        block_size: 256,
        block_bytes: 50,
        scheme: "table(-9,-7,-1,1,7,9)-g32-f32",
        scale: |block, group| {
            odd_multiple(first_half(block) / 8.0, field(block, 34 + 2 * group, 12, 3))
        },
        codes: |block, at| {
            let high = 34 + 2 * (at / 4);
            let point = field(block, 2 + at, 0, 8) | field(block, high, 3 * (at % 4), 3) << 8;
            iq1(point, field(block, high, 15, 1))
        },
    },
    RepackedType {
        id: 29,
        name: "iq1_m",
        block_size: 256,
        block_bytes: 56,
        scheme: "table(-9,-7,-1,1,7,9)-g16-f32",
        scale: |block, group| {
            // The block's own scale is spread over the top nibbles of four words.
            let bits: u32 =
                (0..4).map(|word| field(block, 48 + 2 * word, 12, 4) << (4 * word)).sum();
            let multiple = field(block, 48 + 2 * (group / 4), 3 * (group % 4), 3);
            odd_multiple(f16::from_bits(bits as u16).to_f32() / 8.0, multiple)
        },
        codes: |block, at| {
            let point = field(block, at, 0, 8) | field(block, 32, 4 * at, 3) << 8;
            iq1(point, field(block, 32, 4 * at + 3, 1))
        },
    },
    RepackedType {
        id: NVFP4,
        name: "ggml_nvfp4",
        block_size: 64,
        block_bytes: 36,
        scheme: "e2m1-g16-plain_e4m3",
        // ggml ignores the sign, and takes NaN for zero.
        scale: |block, group| if block[group] == 0x7f { 0 } else { field(block, group, 0, 7) },
        codes: |block, at| eight(|place| field(block, 4 + 8 * (at / 2) + place, 4 * (at % 2), 4)),
    },
    RepackedType {
        id: 41,
        name: "q1_0",
        block_size: 128,
        block_bytes: 18,
        scheme: "binary-g128-f16",
        scale: |block, _| field(block, 0, 0, 16),
        codes: |block, at| eight(|place| field(block, 2 + at, place, 1)),
    },
    RepackedType {
        id: 42,
        name: "q2_0",
        block_size: 64,
        block_bytes: 18,
        scheme: "table(-1,0,1,2)-g64-f16",
        scale: |block, _| field(block, 0, 0, 16),
        codes: |block, at| eight(|place| field(block, 2 + 2 * at, 2 * place, 2)),
    },
];

/// `count` bits, of 16 at most, that start `skip` bits after a byte's lowest.
#[inline]
fn field(bytes: &[u8], byte: usize, skip: usize, count: usize) -> u32 {
    let spanned = &bytes[byte + skip / 8..byte + (skip + count).div_ceil(8)];
    let word = spanned.iter().rev().fold(0, |word, &byte| word << 8 | u32::from(byte));
    word >> (skip % 8) & ((1 << count) - 1)
}

fn eight(code: impl Fn(usize) -> u32) -> [u32; 8] {
    std::array::from_fn(code)
}

/// The `f16` that a block starts with.
fn first_half(block: &[u8]) -> f32 {
    f16::from_le_bytes([block[0], block[1]]).to_f32()
}

fn odd_multiple(scale: f32, multiple: u32) -> u32 {
    (scale * (2 * multiple + 1) as f32).to_bits()
}

/// The eighth sign makes the number of negative values even.
fn with_parity(signs: u32) -> u32 {
    signs | (signs.count_ones() & 1) << 7
}

/// The index of a point's level at this place.
#[inline]
fn level(point: u32, place: usize, bits: usize) -> u32 {
    field(GRIDS, 2 * point as usize, bits * place, bits)
}

/// The code in a table that has each of `magnitudes` levels with both signs.
fn signed(magnitude: u32, magnitudes: u32, is_negative: u32) -> u32 {
    if is_negative & 1 == 1 { magnitudes - 1 - magnitude } else { magnitudes + magnitude }
}

fn iq2(point: u32, signs: u32) -> [u32; 8] {
    eight(|place| signed(level(point, place, 2), 3, signs >> place))
}

fn iq3(points: [u32; 2], signs: u32) -> [u32; 8] {
    eight(|place| signed(level(points[place / 4], place % 4, 3), 8, signs >> place))
}

/// -1, 0 and 1, all moved up or down by an eighth.
fn iq1(point: u32, is_lowered: u32) -> [u32; 8] {
    eight(|place| 2 * level(IQ1 + point, place, 2) + 1 - is_lowered)
}
