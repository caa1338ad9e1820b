//! What a model's parameter has beside its values. Our file keeps it in the manifest.

use safetensors::Dtype;
use serde::{Deserialize, Serialize};

use crate::{ActivationQuant, Role};

/// Separates a weight's name from those of its adapter's and its quantizers' tensors.
pub const STATE: &str = ".quantized.";

pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Extras {
    /// The type that a packed weight decodes to.
    #[serde(skip_serializing_if = "is_default")]
    pub dtype: Option<Dtype>,
    /// Whether the file has its first two axes swapped. By default only a `Linear`'s weight does.
    #[serde(skip_serializing_if = "is_default")]
    pub swapped: Option<bool>,
    /// The role that it was declared to have, if it is not the weight of one of Burn's layers.
    #[serde(skip_serializing_if = "is_default")]
    pub role: Option<Role>,
    /// Whether it came from Burn's store, so that only the model can tell the order of its axes.
    #[serde(skip_serializing_if = "is_default")]
    pub from_burn: bool,
    /// Whether Burn's store has its first two axes in the other order.
    #[serde(rename = "turned", skip_serializing_if = "is_default")]
    pub transposed_in_burn: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub input: Option<ActivationQuant>,
    #[serde(skip_serializing_if = "is_default")]
    pub output: Option<ActivationQuant>,
    #[serde(skip_serializing_if = "is_default")]
    pub adapter: Option<Adapter>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Adapter {
    pub rank: usize,
    /// As text, because JSON readers may be a unit off in a float's last place.
    #[serde(with = "exactly")]
    pub scale: f64,
}

mod exactly {
    use serde::{Deserialize, Deserializer, Serializer, de::Error};

    pub fn serialize<S: Serializer>(value: &f64, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(value)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<f64, D::Error> {
        String::deserialize(input)?.parse().map_err(D::Error::custom)
    }
}
