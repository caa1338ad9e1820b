//! Some bits of some of a block's fields, and the bytes that hold them.
//!
//! Fields lie side by side in `width` bytes. The next `width` of them take the next bits of the
//! same bytes, until those are full:
//!
//! ```text
//!              byte 0     byte 1    ...   byte 15          4 bits, width 16
//! low bits     field 0    field 1         field 15
//! high bits    field 16   field 17        field 31
//! ```

use crate::format::bits::mask;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Part {
    Codes,
    Scales,
    ZeroPoints,
    Outer,
}

/// One block's fields, by [`Part`]: a byte for each, or the bytes of the only one if it is wider.
pub(super) type Fields<'a> = [&'a mut [u8]; 4];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Coding {
    Plain,
    /// Two's complement, where a field is its value plus 128.
    Signed,
    /// Up to five base-3 digits as a fraction of 256, the first one highest.
    Trits,
    /// The sum of every 16 signed codes, as an `i16`. It is written and never read.
    Sums,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Plane {
    part: Part,
    first: usize,
    count: usize,
    /// The lowest bit of a field that it holds.
    low: usize,
    bits: usize,
    byte: usize,
    shift: usize,
    width: usize,
    coding: Coding,
}

impl Plane {
    pub const fn of(part: Part, count: usize, bits: usize) -> Self {
        let coding = Coding::Plain;
        Self { part, first: 0, count, low: 0, bits, byte: 0, shift: 0, width: count, coding }
    }

    pub const fn after(self, first: usize) -> Self {
        Self { first, ..self }
    }

    pub const fn from(self, low: usize) -> Self {
        Self { low, ..self }
    }

    pub const fn at(self, byte: usize) -> Self {
        Self { byte, ..self }
    }

    pub const fn shift(self, shift: usize) -> Self {
        Self { shift, ..self }
    }

    pub const fn width(self, width: usize) -> Self {
        Self { width, ..self }
    }

    pub const fn signed(self) -> Self {
        Self { coding: Coding::Signed, ..self }
    }

    pub const fn trits(self) -> Self {
        Self { coding: Coding::Trits, ..self }
    }

    pub const fn sums(self) -> Self {
        Self { coding: Coding::Sums, ..self }
    }

    /// Calls `run` for each `width` fields, with the first of them, their first byte and their shift.
    #[inline(always)]
    fn for_runs(&self, mut run: impl FnMut(usize, usize, usize)) {
        let (mut first, mut byte, mut used) = (0, self.byte, 0);
        while first < self.count {
            run(first, byte, self.shift + used);
            (first, used) = (first + self.width, used + self.bits);
            if used + self.bits > 8 {
                (byte, used) = (byte + self.width, 0);
            }
        }
    }

    fn flip(&self) -> u8 {
        if self.coding == Coding::Signed { 0x80 } else { 0 }
    }

    /// Adds its bits to fields that lack them.
    #[inline(always)]
    pub fn read(&self, block: &[u8], fields: &mut Fields<'_>) {
        let fields = &mut fields[self.part as usize][self.first..];
        match self.coding {
            Coding::Sums => {}
            Coding::Trits => {
                for (digit, fields) in fields[..self.count].chunks_mut(self.width).enumerate() {
                    for (field, byte) in fields.iter_mut().zip(&block[self.byte..]) {
                        let fraction = u16::from(byte.wrapping_mul(3u8.pow(digit as u32)));
                        *field = ((fraction * 3) >> 8) as u8;
                    }
                }
            }
            _ if self.bits > 8 => copy_wide(&block[self.byte..], fields, self.bits),
            _ => {
                let (flip, mask, low) = (self.flip(), mask(self.bits) as u8, self.low);
                self.for_runs(|first, byte, shift| {
                    let (from, to) = (&block[byte..], &mut fields[first..][..self.width]);
                    add_bits(from, to, |byte| ((byte ^ flip) >> shift & mask) << low);
                });
            }
        }
    }

    /// Adds its bits to a block that lacks them.
    #[inline(always)]
    pub fn write(&self, fields: &Fields<'_>, block: &mut [u8]) {
        let fields = &fields[self.part as usize][self.first..];
        match self.coding {
            Coding::Sums => {
                let sums = block[self.byte..].as_chunks_mut().0;
                for (codes, sum) in fields[..self.count].chunks(16).zip(sums) {
                    *sum = codes.iter().map(|&field| field as i16 - 128).sum::<i16>().to_le_bytes();
                }
            }
            Coding::Trits => {
                for (index, byte) in block[self.byte..][..self.width].iter_mut().enumerate() {
                    let digits = fields[index..self.count].iter().step_by(self.width);
                    let terms = digits.zip([81, 27, 9, 3, 1]).map(|(&a, b)| u32::from(a) * b);
                    *byte = (terms.sum::<u32>() * 256).div_ceil(243) as u8;
                }
            }
            _ if self.bits > 8 => copy_wide(fields, &mut block[self.byte..], self.bits),
            _ => {
                let (flip, mask, low) = (self.flip(), mask(self.bits) as u8, self.low);
                self.for_runs(|first, byte, shift| {
                    let (from, to) = (&fields[first..], &mut block[byte..][..self.width]);
                    add_bits(from, to, |field| ((field >> low & mask) << shift) ^ flip);
                });
            }
        }
    }
}

/// Both lengths are constants, so that neither copy is a call.
#[inline(always)]
fn copy_wide(from: &[u8], to: &mut [u8], bits: usize) {
    match bits {
        16 => to[..2].copy_from_slice(&from[..2]),
        _ => to[..4].copy_from_slice(&from[..4]),
    }
}

/// In pieces of one vector, because a loop this short would otherwise run as its scalar tail.
#[inline(always)]
fn add_bits(from: &[u8], to: &mut [u8], bits: impl Fn(u8) -> u8) {
    let (from_vectors, from_rest) = from[..to.len()].as_chunks::<16>();
    let (to_vectors, to_rest) = to.as_chunks_mut::<16>();
    for (to, &from) in to_vectors.iter_mut().zip(from_vectors) {
        *to = std::array::from_fn(|lane| to[lane] | bits(from[lane]));
    }
    to_rest.iter_mut().zip(from_rest).for_each(|(to, &from)| *to |= bits(from));
}
