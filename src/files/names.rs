//! Taking the dotted names of tensors apart.

/// Splits `layer.weight` into `layer` and `weight`.
pub fn split_last(name: &str) -> (&str, &str) {
    name.rsplit_once('.').unwrap_or(("", name))
}

pub fn last_part(name: &str) -> &str {
    split_last(name).1
}

/// `name` with another last part.
pub fn sibling(name: &str, last: &str) -> String {
    format!("{}{last}", &name[..name.len() - last_part(name).len()])
}

/// Whether `word` is in a list of words that spaces separate.
pub fn is_listed(list: &str, word: &str) -> bool {
    list.split_whitespace().any(|listed| listed == word)
}
