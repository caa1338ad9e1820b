//! What a file calls a model's parameters.

/// Turns the dotted path of a model's parameter into its name in a file.
///
/// A pattern matches consecutive whole parts of the path, and `*` matches any one part.
///
/// ```
/// use burn_cubequant::NameMap;
///
/// let names = NameMap::new().rename("layers.*.query", "blk.*.attn_q").rename("", "text");
/// assert_eq!(names.file_name("layers.3.query.weight").unwrap(), "text.blk.3.attn_q.weight");
/// ```
#[derive(Debug, Clone, Default, PartialEq)]
#[must_use]
pub struct NameMap {
    renames: Vec<(String, String)>,
    skipped: Vec<String>,
    pub(super) allows_unused: bool,
}

impl NameMap {
    /// The file has the model's own names.
    pub fn new() -> Self {
        Self::default()
    }

    /// Replaces the first match of `pattern`, in the name that the rules before have made. Each `*`
    /// of `replacement` is the next part that a `*` matched. An empty pattern adds a prefix.
    pub fn rename(mut self, pattern: &str, replacement: &str) -> Self {
        self.renames.push((pattern.into(), replacement.into()));
        self
    }

    /// [`rename`](Self::rename) for each pair, in order.
    pub fn renames(self, pairs: &[(&str, &str)]) -> Self {
        pairs.iter().fold(self, |names, pair| names.rename(pair.0, pair.1))
    }

    /// Neither loads nor saves the parameters whose own path matches. They keep their initial
    /// values, which are random for a bias: set one that a file lacks to `None` instead.
    pub fn skip(mut self, pattern: &str) -> Self {
        self.skipped.push(pattern.into());
        self
    }

    /// Lets a file have tensors that the model has no parameter for.
    pub fn allow_unused(self) -> Self {
        Self { allows_unused: true, ..self }
    }

    /// `None` for a parameter that is skipped.
    pub fn file_name(&self, path: &str) -> Option<String> {
        let mut name = parts(path);
        if self.skipped.iter().any(|pattern| find(&name, &parts(pattern)).is_some()) {
            return None;
        }
        for (pattern, replacement) in &self.renames {
            let pattern = parts(pattern);
            let Some(start) = find(&name, &pattern) else { continue };
            let pairs = name[start..].iter().zip(&pattern);
            let mut matched = pairs.filter(|(_, wanted)| **wanted == "*").map(|(part, _)| *part);
            let filled = |part| if part == "*" { matched.next().unwrap_or(part) } else { part };
            let replacement: Vec<_> = parts(replacement).into_iter().map(filled).collect();
            name.splice(start..start + pattern.len(), replacement);
        }
        Some(name.join("."))
    }
}

fn parts(name: &str) -> Vec<&str> {
    name.split('.').filter(|part| !part.is_empty()).collect()
}

fn find(name: &[&str], pattern: &[&str]) -> Option<usize> {
    let fits = |start: &usize| name[*start..].iter().zip(pattern).all(|(a, b)| a == b || *b == "*");
    (0..=name.len().checked_sub(pattern.len())?).find(fits)
}
