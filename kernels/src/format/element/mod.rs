//! What one code of a packed tensor means.
//!
//! Each kind of element has one file, whose functions run both on the host and in kernels.

pub(crate) mod integer;
pub(crate) mod minifloat;
pub(crate) mod sign;
pub(crate) mod table;

pub(crate) use self::{integer::Integer, minifloat::Minifloat, table::Table};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Element {
    Integer(Integer),
    Float(Minifloat),
    Table(&'static Table),
    /// -1 or 1.
    Sign,
}

impl Element {
    #[inline(always)]
    pub fn bits(self) -> usize {
        match self {
            Self::Integer(integer) => integer.bits as usize,
            Self::Float(float) => float.bits(),
            Self::Table(table) => table.bits(),
            Self::Sign => 1,
        }
    }

    /// What a codebook looks up, and for other elements nothing.
    #[inline(always)]
    pub fn table(self) -> &'static [f32] {
        match self {
            Self::Table(table) => table.entries(),
            _ => &[],
        }
    }

    /// The lowest and the highest level, where the zero is the implied one.
    #[inline(always)]
    pub fn ends(self) -> (f32, f32) {
        match self {
            Self::Integer(Integer { bottom, middle, top, .. }) => {
                (bottom as f32 - middle as f32, top as f32 - middle as f32)
            }
            Self::Float(float) => (-float.max(), float.max()),
            Self::Table(table) => (table.levels()[0], table.levels()[table.count() - 1]),
            Self::Sign => (-1.0, 1.0),
        }
    }

    /// The largest magnitude of a level.
    #[inline(always)]
    pub fn reach(self) -> f32 {
        self.ends().1.max(-self.ends().0)
    }

    /// Whether encoding may give a code that is not finite.
    pub fn overflows(self) -> bool {
        matches!(self, Self::Float(float) if float.overflows)
    }

    /// What is added to a user's code to give its code.
    pub fn code_offset(self) -> i32 {
        match self {
            Self::Integer(integer) if integer.signed => integer.middle as i32,
            _ => 0,
        }
    }

    /// The range of valid codes that `code` is in, or should be.
    pub fn code_range(self, code: i32) -> (i64, i64) {
        let (low, high) = match self {
            Self::Integer(integer) => (integer.bottom, integer.top),
            Self::Float(float) => float.signed_code_range(code),
            Self::Table(table) => (0, table.count() as u32 - 1),
            Self::Sign => (0, 1),
        };
        let offset = i64::from(self.code_offset());
        (i64::from(low) - offset, i64::from(high) - offset)
    }
}
