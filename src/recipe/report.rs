//! What quantizing a model did to each weight.

use std::{collections::BTreeMap, fmt};

use cubequant::{Granularity, Scheme};
use serde::{Deserialize, Serialize};

use super::{defaults::spared_notes, selection::LayerKind, serialization::scheme_or_none};

/// One weight. Sizes count scales, zero points and padding.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct WeightReport {
    /// The dotted path of the parameter.
    pub name: String,
    /// The other parameters that share it.
    pub tied: Vec<String>,
    /// The layer that holds it.
    pub kind: LayerKind,
    /// `None` if it was left as it was.
    #[serde(with = "scheme_or_none")]
    pub scheme: Option<Scheme>,
    /// How many values it has.
    pub parameters: usize,
    /// Its size before.
    pub float_bytes: usize,
    /// Its size now.
    pub bytes: usize,
    /// `bytes`, in bits for each value.
    pub bits_per_weight: f64,
    /// `‖decoded - original‖ / ‖original‖`.
    pub error: f64,
    /// What was done where the scheme's blocks do not divide the weight.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
    /// Why it got more bits than the recipe's default, if that would have ruined it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spared: Option<String>,
}

/// The weights of a quantized model. It prints as a table.
///
/// ```
/// # use burn::{nn::LinearConfig, prelude::*};
/// # use burn_cubequant::prelude::*;
/// let layer = LinearConfig::new(64, 8).with_bias(false).init(&Device::flex());
/// let (_, report) = layer.quantize(&Recipe::new("int4-g32".parse()?))?;
/// assert_eq!((report.float_bytes(), report.bytes()), (2048, 288));
/// # Ok::<(), burn_cubequant::Error>(())
/// ```
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// Each weight of a linear, embedding or convolution layer; tied ones once.
    pub weights: Vec<WeightReport>,
    /// The size of all other float parameters, such as biases and norms.
    pub other_bytes: usize,
}

pub(crate) fn bits_per_weight(bytes: usize, parameters: usize) -> f64 {
    8.0 * bytes as f64 / parameters.max(1) as f64
}

impl WeightReport {
    pub(crate) fn finish(&mut self, error: f64, more_bytes: usize) {
        (self.error, self.bytes) = (error, self.bytes + more_bytes);
        self.bits_per_weight = bits_per_weight(self.bytes, self.parameters);
    }
}

pub(crate) fn short_block_note(scheme: &Scheme, shape: &[usize]) -> Option<String> {
    let Granularity::Block(blocks) = scheme.granularity() else { return None };
    let axes = ["inputs", "outputs"].into_iter().zip(shape.iter().rev().zip(blocks.iter().rev()));
    let notes: Vec<_> = (axes.filter(|(_, (size, block))| !size.is_multiple_of(**block)))
        .map(|(axis, (size, block))| {
            format!("{size} {axis} in blocks of {block} end in a short block of {}", size % block)
        })
        .collect();
    (!notes.is_empty())
        .then(|| format!("{}, kept in the same scheme with no padding", notes.join(" and ")))
}

fn total<'a>(
    rows: impl IntoIterator<Item = &'a WeightReport>,
    of: fn(&WeightReport) -> usize,
) -> usize {
    rows.into_iter().map(of).sum()
}

impl Report {
    /// The size of the model's parameters before.
    pub fn float_bytes(&self) -> usize {
        total(&self.weights, |row| row.float_bytes) + self.other_bytes
    }

    /// The size of the model's parameters now.
    pub fn bytes(&self) -> usize {
        total(&self.weights, |row| row.bytes) + self.other_bytes
    }

    /// The mean over the weights that were given a scheme, or 0 if none was.
    pub fn bits_per_weight(&self) -> f64 {
        let packed = self.weights.iter().filter(|row| row.scheme.is_some());
        bits_per_weight(total(packed.clone(), |row| row.bytes), total(packed, |row| row.parameters))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let header =
            ["weight", "scheme", "parameters", "bytes before", "bytes after", "bits", "error"];
        let mut lines = vec![header.map(String::from)];
        lines.extend(self.weights.iter().map(|row| {
            [
                [std::slice::from_ref(&row.name), &row.tied].concat().join(" = "),
                scheme_or_none::name(row.scheme.as_ref()),
                row.parameters.to_string(),
                row.float_bytes.to_string(),
                row.bytes.to_string(),
                format!("{:.2}", row.bits_per_weight),
                format!("{:.2}%", 100.0 * row.error),
            ]
        }));
        for (name, before, after) in [
            ("other parameters", self.other_bytes, self.other_bytes),
            ("total", self.float_bytes(), self.bytes()),
        ] {
            lines.push(
                [name, "", "", &before.to_string(), &after.to_string(), "", ""].map(String::from),
            );
        }
        let widths: [usize; 7] = std::array::from_fn(|column| {
            lines.iter().map(|line| line[column].chars().count()).max().unwrap_or(0)
        });
        for line in lines {
            let cells = line.iter().zip(widths).enumerate().map(|(column, (cell, width))| {
                if column < 2 { format!("{cell:<width$}") } else { format!("{cell:>width$}") }
            });
            writeln!(f, "{}", cells.collect::<Vec<_>>().join("  ").trim_end())?;
        }
        let spared = (self.weights.iter())
            .filter_map(|row| Some((&row.name[..], row.scheme.as_ref()?, row.spared.as_deref()?)));
        spared_notes(spared).iter().try_for_each(|note| writeln!(f, "Spared: {note}."))?;
        let mut notes = BTreeMap::<_, usize>::new();
        for note in self.weights.iter().filter_map(|row| row.note.as_ref()) {
            *notes.entry(note).or_default() += 1;
        }
        notes.into_iter().try_for_each(|(note, count)| {
            writeln!(f, "In {count} of {} weights, {note}.", self.weights.len())
        })
    }
}
