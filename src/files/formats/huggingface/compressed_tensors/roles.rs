//! Which of a model's weights transformers can load packed. A file does not give a layer's class,
//! so that is inferred from its name, its shape and the model's type.

use cubequant::Granularity;
use serde_json::Value;

use super::architectures::{INITIALIZES_WEIGHTS, REARRANGES, RENAMES, find_model_type};
use crate::{
    LayerKind,
    files::{names::last_part, tensors::Entry},
};

pub const HEAD: &str = "lm_head";
/// How the name of a vision tower starts: `vision_tower`, `vision_model` or `visual`.
pub const TOWER: &str = "vis";
/// The layers that GPT-2 and its kin make of `Conv1D`, whose weight is `[inputs, outputs]`.
const CONV1D: [&str; 4] = ["c_attn", "c_fc", "c_proj", "q_attn"];

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// A `Linear` that a target can reach.
    Linear,
    /// A projection of one expert. transformers decodes these as it loads, and stacks them.
    Expert,
    /// The output head, when it has a weight of its own.
    Head,
    /// A matrix in a block that may not be a `Linear`, with the reason why it is not packed.
    Doubtful(&'static str),
    /// Any other tensor, and why it is not packed.
    Other(&'static str),
}

pub struct ExportedTensor {
    pub entry: Entry,
    pub role: Role,
    /// Which of the groups it is in, if it is packed.
    pub group: Option<usize>,
}

pub struct Model<'a> {
    /// Whether transformers builds this model from its config, and it has numbered blocks. The
    /// built model's names may differ from the file's.
    pub is_built: bool,
    /// The `model_type` of the model or of a part of it, if it is in the matching list of
    /// `architectures`.
    pub rearranges: Option<&'a str>,
    pub renames: Option<&'a str>,
    pub initializes_weights: Option<&'a str>,
    /// Whether only its vision tower initializes its weights, and is left in floats for that.
    pub spares_tower: bool,
    is_tied: Option<bool>,
    has_conv1d: bool,
    has_experts: bool,
}

impl<'a> Model<'a> {
    pub fn new(config: &'a Value, entries: &[Entry]) -> Self {
        let is_in_block =
            |entry: &Entry| entry.name.strip_suffix(".weight").and_then(block).is_some();
        let is_built = config["model_type"].is_string() && entries.iter().any(is_in_block);
        let find = |list, skipped| find_model_type(list, config, skipped).filter(|_| is_built);
        let initializes_weights = find(INITIALIZES_WEIGHTS, Some("vision_config"));
        // These two widen their inputs, so the longer axis is the outputs.
        let is_conv1d = |entry: &Entry| {
            layer(entry).is_some_and(|name| CONV1D[..2].contains(&last_part(name)))
                && entry.shape[0] < entry.shape[1]
        };
        let is_tied = |part: &Value| part["tie_word_embeddings"].as_bool();
        Self {
            is_built,
            rearranges: find(REARRANGES, None),
            renames: find(RENAMES, None),
            initializes_weights,
            spares_tower: initializes_weights.is_none()
                && find(INITIALIZES_WEIGHTS, None).is_some(),
            is_tied: is_tied(config).or(is_tied(&config["text_config"])),
            has_conv1d: entries.iter().any(is_conv1d),
            has_experts: entries.iter().any(|entry| {
                entry.name.split('.').any(|part| part == "experts" || part.ends_with("moe"))
            }),
        }
    }

    pub fn role(&self, entry: &Entry) -> Role {
        const NO_LINEAR: &str = "transformers takes only linear layers packed";
        let Some(name) = layer(entry) else { return Role::Other(NO_LINEAR) };
        let (start, end) = block(name).unwrap_or(("", name));
        let word = name.rsplit('.').find(|part| !is_number(part)).unwrap_or(name);
        let is_table = entry.layer_kind() == LayerKind::Embedding
            || ["embed", "attention_bias", "codebook"].iter().any(|part| word.contains(part));
        let is_router = |part: &str| part == "gate" || part.contains("router");
        let is_outside = self.is_built && block(name).is_none();
        match () {
            () if last_part(name) == HEAD && self.is_tied == Some(true) => {
                Role::Other("it is tied to the embedding")
            }
            () if is_outside && is_table => Role::Other(NO_LINEAR),
            // Unless the config says otherwise, the model's class may tie it.
            () if is_outside && last_part(name) == HEAD && self.is_tied == Some(false) => {
                Role::Head
            }
            () if is_outside => Role::Other(
                "outside a model's numbered blocks, transformers ties, renames and replaces layers",
            ),
            () if self.spares_tower && start.split('.').any(|part| part.starts_with(TOWER)) => {
                Role::Other("transformers cannot load this vision tower packed")
            }
            () if is_table => Role::Doubtful(NO_LINEAR),
            () if self.has_conv1d && CONV1D.contains(&last_part(name)) => {
                Role::Doubtful("transformers cannot load a `Conv1D` packed")
            }
            () if self.is_built && is_expert(name) => Role::Expert,
            () if self.has_experts && end.split('.').any(is_router) => {
                Role::Doubtful("transformers cannot load a router packed")
            }
            () => Role::Linear,
        }
    }
}

impl Role {
    /// Why transformers would not take a packed tensor that has this role.
    pub fn objection(self, entry: &Entry) -> Option<String> {
        match (self, entry.layout()?.scheme().granularity()) {
            (Self::Doubtful(reason) | Self::Other(reason), _) => Some(reason.into()),
            (_, Granularity::Block(block_shape))
                if block_shape.len() == 1 && !entry.shape[1].is_multiple_of(block_shape[0]) =>
            {
                Some(format!(
                    "groups of {} do not divide {} inputs",
                    block_shape[0], entry.shape[1]
                ))
            }
            _ => None,
        }
    }
}

/// The name of the layer whose weight a matrix is.
pub fn layer(entry: &Entry) -> Option<&str> {
    entry.name.strip_suffix(".weight").filter(|_| entry.shape.len() == 2)
}

/// Splits the name of a layer in a numbered block before the number.
pub fn block(name: &str) -> Option<(&str, &str)> {
    let starts = [0].into_iter().chain(name.match_indices('.').map(|(dot, _)| dot + 1));
    let mut halves = starts.map(|start| name.split_at(start));
    halves.find(|(_, end)| end.split_once('.').is_some_and(|(first, _)| is_number(first)))
}

pub fn is_number(part: &str) -> bool {
    !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit())
}

fn is_expert(name: &str) -> bool {
    let mut pairs = name.split('.').zip(name.split('.').skip(1));
    pairs.any(|(list, index)| list == "experts" && is_number(index))
}
