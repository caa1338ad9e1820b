//! Rendering a chat template, with the settings and functions that transformers gives it.

use minijinja::{Environment, ErrorKind, Value, syntax::SyntaxConfig};

use super::SpecialTokens;
use crate::{Error, Result};

/// A template comes with a model, so one that never ends is stopped after this many steps.
const FUEL: u64 = 20_000_000;

/// One turn of a conversation.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Message {
    /// `system`, `user` or `assistant`.
    pub role: String,
    /// What was said.
    pub content: String,
}

impl Message {
    /// Instructions for the whole conversation.
    pub fn system(content: impl Into<String>) -> Self {
        Self { role: "system".into(), content: content.into() }
    }

    /// What the user says.
    pub fn user(content: impl Into<String>) -> Self {
        Self { role: "user".into(), content: content.into() }
    }

    /// What the model said.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self { role: "assistant".into(), content: content.into() }
    }
}

pub(super) fn render(special: &SpecialTokens, messages: &[Message]) -> Result<String> {
    let Some(template) = &special.template else {
        return Err(Error::malformed("the model", "a chat template", "none, as for a base model"));
    };
    let message = |Message { role, content }: &Message| {
        Value::from_pairs([("role", role.as_str()), ("content", content.as_str())])
    };
    let tokens = [("bos_token", &special.bos), ("eos_token", &special.eos)];
    let tokens =
        tokens.into_iter().filter_map(|(name, text)| Some((name, text.as_deref()?.into())));
    let context = [
        ("messages", Value::from_iter(messages.iter().map(message))),
        ("add_generation_prompt", true.into()),
        ("tools", ().into()),
        ("documents", ().into()),
    ];
    let context = Value::from_pairs(context.into_iter().chain(tokens));
    let source = without_generation_tags(template);
    let rendered = environment().and_then(|environment| environment.render_str(&source, context));
    rendered.map_err(|error| Error::syntax("chat template", error))
}

fn environment() -> Result<Environment<'static>, minijinja::Error> {
    let refusal = |reason: String| minijinja::Error::new(ErrorKind::InvalidOperation, reason);
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment
        .add_function("raise_exception", move |reason: String| Err::<(), _>(refusal(reason)));
    // As in Python, which templates rely on when there are no tools.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_function("strftime_now", move |format: String| {
        let text = jiff::fmt::strtime::format(format, &jiff::ZonedDateTime::now());
        text.map_err(|error| refusal(error.to_string()))
    });
    Ok(environment)
}

/// transformers has a `generation` block, which only marks the assistant's tokens for training.
fn without_generation_tags(template: &str) -> String {
    let tags = [(" generation", " if true"), (" endgeneration", " endif")];
    let mut template = template.to_owned();
    for (start, end) in [("{%", " %}"), ("{%-", " %}"), ("{%", " -%}"), ("{%-", " -%}")] {
        for (old, new) in tags {
            template = template.replace(&[start, old, end].concat(), &[start, new, end].concat());
        }
    }
    template
}
