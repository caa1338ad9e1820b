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

use crate::{bits::mask, format::SUPER_BLOCK};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Part {
    Codes,
    Scales,
    Origins,
    Outer,
}

/// One block's fields, by [`Part`].
pub(super) type Fields = [[u32; SUPER_BLOCK]; 4];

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

    /// The first byte and the shift of each `width` fields in turn.
    fn places(self) -> impl Iterator<Item = (usize, usize)> {
        let shifts =
            move |byte| (0..8 / self.bits).map(move |i| (byte, self.shift + i * self.bits));
        (self.byte..).step_by(self.width).flat_map(shifts)
    }

    fn flip(self) -> u8 {
        if self.coding == Coding::Signed { 0x80 } else { 0 }
    }

    /// Adds its bits to fields that lack them.
    pub fn read(self, block: &[u8], fields: &mut Fields) {
        let fields = &mut fields[self.part as usize][self.first..][..self.count];
        match self.coding {
            Coding::Sums => {}
            Coding::Trits => {
                for (digit, fields) in fields.chunks_mut(self.width).enumerate() {
                    for (field, byte) in fields.iter_mut().zip(&block[self.byte..]) {
                        *field = (u32::from(byte.wrapping_mul(3u8.pow(digit as u32))) * 3) >> 8;
                    }
                }
            }
            _ if self.bits > 8 => {
                let bytes = block[self.byte..][..self.bits / 8].iter();
                fields[0] = bytes.rfold(0, |field, &byte| field << 8 | u32::from(byte));
            }
            _ => {
                for (fields, (byte, shift)) in fields.chunks_mut(self.width).zip(self.places()) {
                    for (field, byte) in fields.iter_mut().zip(&block[byte..]) {
                        let own = u32::from(byte ^ self.flip()) >> shift & mask(self.bits);
                        *field |= own << self.low;
                    }
                }
            }
        }
    }

    /// Adds its bits to a block that lacks them.
    pub fn write(self, fields: &Fields, block: &mut [u8]) {
        let fields = &fields[self.part as usize][self.first..][..self.count];
        match self.coding {
            Coding::Sums => {
                for (codes, sum) in fields.chunks(16).zip(block[self.byte..].as_chunks_mut().0) {
                    *sum = codes.iter().map(|&field| field as i16 - 128).sum::<i16>().to_le_bytes();
                }
            }
            Coding::Trits => {
                for (index, byte) in block[self.byte..][..self.width].iter_mut().enumerate() {
                    let digits = fields[index..].iter().step_by(self.width);
                    let number: u32 = digits.zip([81, 27, 9, 3, 1]).map(|(a, b)| a * b).sum();
                    *byte = (number * 256).div_ceil(243) as u8;
                }
            }
            _ if self.bits > 8 => {
                let length = self.bits / 8;
                block[self.byte..][..length].copy_from_slice(&fields[0].to_le_bytes()[..length]);
            }
            _ => {
                for (fields, (byte, shift)) in fields.chunks(self.width).zip(self.places()) {
                    for (field, byte) in fields.iter().zip(&mut block[byte..]) {
                        *byte |=
                            ((field >> self.low & mask(self.bits)) << shift) as u8 ^ self.flip();
                    }
                }
            }
        }
    }
}
