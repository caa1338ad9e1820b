//! The type that a mix gives each tensor. The rules are those of llama.cpp's `llama-quant.cpp`.

use std::collections::HashMap;

use cubequant::Scheme;

use super::{llama_cpp, mix::Mix, types};
use crate::{
    Recipe, Result,
    files::{
        metadata::Keys,
        tensors::{Contents, Entry},
    },
};

const HEAD: &str = "output.weight";
const VALUES: [&str; 4] =
    ["attn_v.weight", "attn_qkv.weight", "attn_qkv_gate.weight", "attn_kv_b.weight"];
/// Mixtral's count. llama.cpp spends more bits on the attention of such a model.
const MIXTRAL_EXPERTS: usize = 8;

/// What a mix asks of a model, beside its tensors.
pub struct MixModel {
    /// Its `general.architecture`.
    pub architecture: String,
    pub blocks: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub experts: usize,
}

/// Where a tensor is among those of its kind.
#[derive(Clone, Copy)]
struct Place {
    index: usize,
    count: usize,
}

impl Place {
    fn is_in_first(self, share: usize) -> bool {
        self.index < self.count / share
    }

    /// The first and the last eighth, and every third between them.
    fn gets_more_bits(self) -> bool {
        let Self { index, count } = self;
        self.is_in_first(8) || index >= 7 * count / 8 || (index - count / 8) % 3 == 2
    }
}

impl MixModel {
    pub fn of_gguf(architecture: String, keys: &Keys) -> Self {
        // Some architectures have a number for each block, and the first counts.
        let number = |key: &str| {
            let value = keys.get(&format!("{architecture}.{key}"))?;
            let first = || value.items()?.next()?.as_integer();
            usize::try_from(value.as_integer().or_else(first)?).ok()
        };
        let heads = number("attention.head_count").unwrap_or(0);
        Self {
            blocks: number("block_count").unwrap_or(0).min(u32::MAX as usize),
            heads,
            key_heads: number("attention.head_count_kv").unwrap_or(heads),
            experts: number("expert_count").unwrap_or(0),
            architecture,
        }
    }

    fn shares_keys_widely(&self) -> bool {
        self.heads.checked_div(self.key_heads).is_some_and(|sharing| sharing >= 4)
    }

    /// Whether llama.cpp takes it for a model of 70 billion weights.
    fn is_70b(&self) -> bool {
        match &self.architecture[..] {
            "llama" => {
                self.blocks == 80 && self.heads != self.key_heads && self.experts != MIXTRAL_EXPERTS
            }
            "qwen2" | "deci" | "olmo" => self.blocks == 80,
            "jais2" => self.blocks == 68,
            _ => false,
        }
    }

    fn is_falcon(&self) -> bool {
        self.architecture == "falcon"
    }
}

impl Mix {
    /// A recipe for `contents`. `tensors` are those of the model, each with its name in GGUF.
    pub(crate) fn recipe(
        self,
        model: &MixModel,
        contents: &Contents,
        tensors: &[(&str, &Entry)],
    ) -> Result<Recipe> {
        let types = self.types(model, tensors)?;
        let by_owner =
            tensors.iter().filter_map(|(name, entry)| Some((entry.owner(), types.get(name)?)));
        let by_owner: HashMap<_, _> = by_owner.collect();
        let mut weights =
            Vec::from_iter(contents.entries.iter().filter(|entry| entry.shape.len() > 1));
        // A name as a pattern also matches longer names that contain it, so their rules come later.
        weights.sort_by_key(|entry| entry.name.split('.').count());
        Ok(weights.into_iter().fold(Recipe::uniform(self.base.parse()?), |recipe, entry| {
            let rule = recipe.rule_for(&entry.name, entry.layer_kind());
            match by_owner.get(entry.owner()).copied() {
                wanted if wanted == rule.unwrap_or_else(|| recipe.default_scheme()).as_ref() => {
                    recipe
                }
                Some(scheme) => recipe.with(&entry.name[..], scheme.clone()),
                None => recipe.skip(&entry.name[..]),
            }
        }))
    }

    /// The scheme of each tensor that is quantized, by its name in GGUF.
    pub(super) fn types<'a>(
        self,
        model: &MixModel,
        tensors: &[(&'a str, &Entry)],
    ) -> Result<HashMap<&'a str, Scheme>> {
        let is_value = |name: &str| VALUES.iter().any(|part| name.contains(part));
        let is_tied = tensors.iter().all(|(name, _)| *name != HEAD);
        let count = tensors.iter().filter(|(name, _)| is_value(name)).count();
        let (mut value, mut down) =
            (Place { index: 0, count }, Place { index: 0, count: model.blocks });
        let mut tensors = tensors.to_vec();
        tensors.retain(|(name, entry)| llama_cpp::may_quantize(name, entry, &model.architecture));
        tensors.sort_by_key(|&(name, _)| (block_of(name), name));
        let choose = |(name, entry): (&'a str, &Entry)| {
            let inputs = entry.shape[entry.shape.len() - 1];
            let is_table = name.ends_with("token_embd.weight");
            let chosen = match () {
                () if llama_cpp::needs_8_bits(name, &model.architecture) => "q8_0",
                () if name == HEAD || is_table && is_tied => self.of_head(model, inputs)?,
                () if self.name == "mxfp4_moe" => {
                    if name.contains("_exps.") || name.contains("_chexps.") {
                        self.base
                    } else {
                        "q8_0"
                    }
                }
                () if is_value(name) => {
                    let chosen = self.of_value(model, value);
                    value.index += 1;
                    chosen
                }
                () if name.contains("attn_k.weight") && model.experts == MIXTRAL_EXPERTS => "q8_0",
                () if name.contains("attn_output.weight") => self.of_attention_output(model),
                () if name.contains("ffn_down") => {
                    let block = block_of(name).filter(|_| model.experts > 1);
                    let place = Place { index: block.unwrap_or(down.index), ..down };
                    down.index += 1;
                    self.of_down(model, place)
                }
                () => self.base,
            };
            let scheme = types::with_whole_blocks(&chosen.parse()?, inputs);
            Ok((name, scheme.unwrap_or_else(Scheme::f16)))
        };
        tensors.into_iter().map(choose).collect()
    }

    fn of_head(self, model: &MixModel, inputs: usize) -> Result<&'static str> {
        let is_ragged = !inputs.is_multiple_of(types::block_size(&self.base.parse()?));
        let has_8_bits =
            is_ragged || model.is_falcon() || matches!(self.name, "q8_0" | "mxfp4_moe");
        Ok(if has_8_bits { "q8_0" } else { "q6_k" })
    }

    fn of_value(self, model: &MixModel, place: Place) -> &'static str {
        let chosen = match self.name {
            _ if model.experts == MIXTRAL_EXPERTS => "q8_0",
            "q2_k" | "q2_k_s" if model.shares_keys_widely() => "q4_k",
            "q2_k" => "q3_k",
            "q3_k_m" if place.index < 2 => "q5_k",
            "q3_k_m" => "q4_k",
            "q3_k_l" => "q5_k",
            "iq4_nl" | "iq4_xs" if model.shares_keys_widely() => "q5_k",
            "q4_k_m" | "q5_k_m" if place.gets_more_bits() => "q6_k",
            "q4_k_s" if place.index < 4 => "q5_k",
            _ => self.base,
        };
        if model.is_70b() && matches!(chosen, "q3_k" | "q4_k") { "q5_k" } else { chosen }
    }

    fn of_attention_output(self, model: &MixModel) -> &'static str {
        match (self.name, model.experts == MIXTRAL_EXPERTS) {
            ("q3_k_l", _) if model.is_falcon() => "q4_k",
            _ if model.is_falcon() => self.base,
            ("q2_k" | "q3_k_s" | "q3_k_m" | "q4_k_s" | "q4_k_m" | "iq4_nl" | "iq4_xs", true) => {
                "q5_k"
            }
            ("q2_k", false) => "q3_k",
            ("q3_k_m", false) => "q4_k",
            ("q3_k_l", false) => "q5_k",
            _ => self.base,
        }
    }

    fn of_down(self, model: &MixModel, place: Place) -> &'static str {
        let (is_falcon, is_early) = (model.is_falcon(), place.is_in_first(8));
        match self.name {
            "q2_k" => "q3_k",
            "q2_k_s" if is_early => "q4_k",
            "q3_k_m" if place.is_in_first(16) => "q5_k",
            "q3_k_m" if !is_falcon || place.gets_more_bits() => "q4_k",
            "q3_k_l" if is_falcon => "q4_k",
            "q3_k_l" => "q5_k",
            "q4_k_m" if is_falcon && !place.is_in_first(16) && place.gets_more_bits() => "q5_k",
            "q4_k_m" | "q5_k_m" if place.gets_more_bits() => "q6_k",
            "q4_k_s" if is_early && !is_falcon => "q5_k",
            "iq4_nl" | "iq4_xs" if is_early && !self.is_calibrated => "q5_k",
            "q4_0" if is_early && self.is_calibrated => "q4_1",
            "q5_0" if is_early && self.is_calibrated => "q5_1",
            _ => self.base,
        }
    }
}

fn block_of(name: &str) -> Option<usize> {
    name.strip_prefix("blk.")?.split('.').next()?.parse().ok()
}
