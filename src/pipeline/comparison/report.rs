//! What a comparison found, and how it prints.

use std::fmt;

use serde::Serialize;

use crate::recipe::table::write_table;

/// How far a quantized model's output is from its float model's. It prints as a summary and a table.
///
/// A row is one vector along the output's last axis, such as one token's logits.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Comparison {
    /// How many rows were compared. Padding is not among them.
    pub rows: usize,
    /// For logits, the mean KL divergence from the float model's distribution, in nats.
    pub kl: Option<f64>,
    /// For logits, the share of the rows whose most likely class is the float model's.
    pub top1_agreement: Option<f64>,
    /// For features, the rows' mean cosine similarity.
    pub cosine: Option<f64>,
    /// For features, `‖quantized - float‖ / ‖float‖`.
    pub relative_error: Option<f64>,
    /// The squared error of the features or of the probabilities, as a share of their variance over
    /// the rows. A model that ignores its input has 1 or more, however alike the float rows are.
    /// It is `None` if they hardly vary.
    pub unexplained_variance: Option<f64>,
    /// The ten layers that cost most, from the worst down.
    pub costliest: Vec<LayerCost>,
}

/// What the float model loses when only one layer is quantized.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct LayerCost {
    /// Its weight's name. There are several if they are tied, or were folded together.
    pub weights: Vec<String>,
    /// The first one's scheme, and those of its activations.
    pub scheme: String,
    /// The KL divergence for logits, and the relative error for features.
    pub loss: f64,
}

impl Comparison {
    /// Whether the model has plainly stopped doing what the float one does: a KL divergence over 1,
    /// a top-1 agreement under 50%, a cosine under 0.8, or an unexplained variance or a relative
    /// error over 50%. A model can lose too much for your purpose well before that.
    pub fn is_ruined(&self) -> bool {
        let most = [(self.kl, 1.0), (self.unexplained_variance, 0.5), (self.relative_error, 0.5)];
        let least = [(self.top1_agreement, 0.5), (self.cosine, 0.8)];
        most.iter().any(|(value, most)| value.is_some_and(|value| value > *most))
            || least.iter().any(|(value, least)| value.is_some_and(|value| value < *least))
    }
}

fn percent(share: f64) -> String {
    format!("{:.2}%", 100.0 * share)
}

fn nats(kl: f64) -> String {
    if kl < 1e-3 && kl > 0.0 { format!("{kl:.1e}") } else { format!("{kl:.4}") }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.kl.or(self.relative_error) == Some(f64::INFINITY) {
            writeln!(f, "RUINED: the quantized model's output is not finite.")?;
        } else if self.is_ruined() {
            writeln!(f, "RUINED: the quantized model no longer does what the float one does.")?;
        }
        let noun = if self.rows == 1 { "row" } else { "rows" };
        writeln!(f, "Against the float model, over {} {noun}:", self.rows)?;
        let figures = [
            ("KL divergence", self.kl.map(nats)),
            ("top-1 agreement", self.top1_agreement.map(percent)),
            ("cosine similarity", self.cosine.map(|cosine| format!("{cosine:.5}"))),
            ("relative error", self.relative_error.map(percent)),
            ("unexplained variance", self.unexplained_variance.map(percent)),
        ];
        let lines =
            figures.into_iter().filter_map(|(name, value)| Some(vec![format!("  {name}"), value?]));
        write_table(f, &Vec::from_iter(lines), |column| column == 0)?;
        if self.costliest.is_empty() {
            return Ok(());
        }
        writeln!(f, "The layers that cost most, each quantized alone:")?;
        let (measure, shown): (_, fn(f64) -> String) =
            if self.kl.is_some() { ("KL divergence", nats) } else { ("relative error", percent) };
        let mut lines = vec![Vec::from(["  weight", "scheme", measure].map(String::from))];
        lines.extend(self.costliest.iter().map(|layer| {
            vec![format!("  {}", layer.weights.join(", ")), layer.scheme.clone(), shown(layer.loss)]
        }));
        write_table(f, &lines, |column| column < 2)
    }
}
