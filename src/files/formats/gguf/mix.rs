//! llama.cpp's mixes of types, by name.

use std::{fmt, str::FromStr};

use crate::{Error, Result};

/// One of llama.cpp's named mixes, such as `q4_k_m`. It gives each tensor of a model the type that
/// `llama-quantize` would.
///
/// The names are `q2_k_s`, `q3_k_s`, `q3_k_m`, `q3_k_l`, `q4_k_s`, `q4_k_m`, `q5_k_s`, `q5_k_m` and
/// `mxfp4_moe`. The mixes `q2_k`, `q6_k`, `q4_0`, `q4_1`, `q5_0`, `q5_1`, `q8_0`, `iq4_nl` and `iq4_xs`
/// share their names with schemes, and `-mix` may be added to tell them from those.
///
/// ```
/// use burn_cubequant::Mix;
///
/// assert_eq!("Q4_K_M".parse::<Mix>()?.to_string(), "q4_k_m");
/// assert_eq!("q4_0".parse::<Mix>()?.to_string(), "q4_0-mix");
/// # Ok::<(), burn_cubequant::Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Mix {
    pub(super) name: &'static str,
    /// The type of most tensors.
    pub(super) base: &'static str,
    /// Its `general.file_type`.
    pub(super) file_type: u32,
    pub(super) is_calibrated: bool,
}

const SUFFIX: &str = "-mix";

pub(super) const MIXES: [Mix; 18] = [
    Mix::new("q2_k", "q2_k", 10),
    Mix::new("q2_k_s", "q2_k", 21),
    Mix::new("q3_k_s", "q3_k", 11),
    Mix::new("q3_k_m", "q3_k", 12),
    Mix::new("q3_k_l", "q3_k", 13),
    Mix::new("q4_k_s", "q4_k", 14),
    Mix::new("q4_k_m", "q4_k", 15),
    Mix::new("q5_k_s", "q5_k", 16),
    Mix::new("q5_k_m", "q5_k", 17),
    Mix::new("q6_k", "q6_k", 18),
    Mix::new("q4_0", "q4_0", 2),
    Mix::new("q4_1", "q4_1", 3),
    Mix::new("q5_0", "q5_0", 8),
    Mix::new("q5_1", "q5_1", 9),
    Mix::new("q8_0", "q8_0", 7),
    Mix::new("iq4_nl", "iq4_nl", 25),
    Mix::new("iq4_xs", "iq4_xs", 30),
    Mix::new("mxfp4_moe", "ggml_mxfp4", 38),
];

impl Mix {
    const fn new(name: &'static str, base: &'static str, file_type: u32) -> Self {
        Self { name, base, file_type, is_calibrated: false }
    }

    /// The types that `llama-quantize` chooses when it has an importance matrix. They differ in the
    /// first `ffn_down` tensors of `q4_0`, `q5_0`, `iq4_nl` and `iq4_xs`.
    ///
    /// ```
    /// let mix = "iq4_xs".parse::<burn_cubequant::Mix>()?;
    /// assert_ne!(mix.calibrated(), mix);
    /// # Ok::<(), burn_cubequant::Error>(())
    /// ```
    #[must_use]
    pub fn calibrated(self) -> Self {
        Self { is_calibrated: true, ..self }
    }
}

impl FromStr for Mix {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.to_lowercase();
        let name = name.strip_suffix(SUFFIX).unwrap_or(&name);
        MIXES.into_iter().find(|mix| mix.name == name).ok_or_else(|| {
            let expected = format!("one of {}", MIXES.map(|mix| mix.to_string()).join(", "));
            Error::malformed("a mix", expected, format!("`{text}`"))
        })
    }
}

impl fmt::Display for Mix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.name, if self.name == self.base { SUFFIX } else { "" })
    }
}
