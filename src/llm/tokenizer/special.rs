//! What a Hugging Face model says of its tokens outside `tokenizer.json`.

use serde_json::Value;

use crate::{
    Result,
    llm::{Pretrained, fields::Fields},
};

#[derive(Debug, Clone, Default)]
pub(crate) struct SpecialTokens {
    pub bos: Option<String>,
    pub eos: Option<String>,
    /// `None` leaves it to the tokenizer's post-processor.
    pub adds_bos: Option<bool>,
    /// The tokens that end generation.
    pub ends: Vec<u32>,
    pub template: Option<String>,
}

impl Pretrained {
    /// A JSON side file, which is empty if the model lacks it.
    pub(crate) fn side_fields(&self, name: &str) -> Result<Fields> {
        Ok(self.parse_side_file(name, Fields::parse)?.unwrap_or_default())
    }

    pub(crate) fn special_tokens(&self) -> Result<SpecialTokens> {
        let settings = self.side_fields("tokenizer_config.json")?;
        let map = self.side_fields("special_tokens_map.json")?;
        // A token is its text, or an object with that as its `content`.
        let token = |key: &str| {
            let value = settings.0.get(key).filter(|value| !value.is_null()).or(map.0.get(key))?;
            value.as_str().or(value["content"].as_str()).map(String::from)
        };
        let mut ends = Vec::new();
        for name in ["generation_config.json", "config.json"] {
            let ids = match self.side_fields(name)?.0.remove("eos_token_id") {
                Some(Value::Array(ids)) => ids,
                id => Vec::from_iter(id),
            };
            ends.extend(ids.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()));
        }
        let template = match self.side_file("chat_template.jinja")? {
            Some(template) => Some(template),
            None => template(&settings).or(template(&self.side_fields("chat_template.json")?)),
        };
        let adds_bos = settings.get("add_bos_token")?;
        Ok(SpecialTokens {
            bos: token("bos_token"),
            eos: token("eos_token"),
            adds_bos,
            ends,
            template,
        })
    }
}

/// The field is one template, or a list of named ones.
fn template(settings: &Fields) -> Option<String> {
    let template = match settings.0.get("chat_template")? {
        Value::Array(all) => &all.iter().find(|one| one["name"] == "default")?["template"],
        one => one,
    };
    template.as_str().map(String::from)
}
