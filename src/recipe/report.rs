//! What quantizing a model did to each weight.

use std::{collections::BTreeMap, fmt};

use cubequant::{Granularity, Scheme};
use serde::{Deserialize, Serialize};

use super::{
    defaults::spared_notes, selection::LayerKind, serialization::scheme_or_none, table::write_table,
};
use crate::error::listed;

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
    /// What the recipe's steps did for it.
    #[serde(default, skip_serializing_if = "Calibrated::is_empty")]
    pub calibrated: Calibrated,
}

/// How one weight was calibrated. With no steps, it was rounded to nearest.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Calibrated {
    /// The names of the [steps](crate::Step) that it went through, in order.
    pub steps: Vec<String>,
    /// The recipe's other steps, which do not apply to it.
    pub skipped: Vec<String>,
    /// What those steps knew of the calibration data.
    pub source: DataSource,
    /// The experts that no token was routed to, which were rounded to nearest.
    pub unreached_experts: Vec<usize>,
}

/// Where the steps got what they know about a layer's inputs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum DataSource {
    /// They used no data.
    #[default]
    NoData,
    /// From the real inputs, which an explicit call such as `qforward` hands over.
    Inputs,
    /// From the weight's gradient: the inputs' statistics were estimated, or the steps only train.
    Gradients,
}

/// A large parameter that is not a layer's weight, and so stayed in floats.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FloatReport {
    /// The dotted path of the parameter.
    pub name: String,
    /// Its shape.
    pub shape: Vec<usize>,
    /// Its size.
    pub bytes: usize,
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
    /// Each weight of a layer; tied ones once.
    pub weights: Vec<WeightReport>,
    /// The size of all other float parameters, such as biases and norms.
    pub other_bytes: usize,
    /// The large ones among those.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub left_in_floats: Vec<FloatReport>,
}

pub(crate) fn bits_per_weight(bytes: usize, parameters: usize) -> f64 {
    8.0 * bytes as f64 / parameters.max(1) as f64
}

impl Calibrated {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl fmt::Display for Calibrated {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let steps = if self.steps.is_empty() { "nearest".into() } else { self.steps.join(", ") };
        let source = match self.source {
            DataSource::NoData => "no data",
            DataSource::Inputs => "real inputs",
            DataSource::Gradients => "from gradients",
        };
        write!(f, "{steps} ({source})")
    }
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

impl Report {
    fn write_weights(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let has_steps = self.weights.iter().any(|row| !row.calibrated.is_empty());
        let header =
            ["weight", "scheme", "parameters", "bytes before", "bytes after", "bits", "error"];
        let header = header.into_iter().chain(has_steps.then_some("calibration"));
        let mut lines = vec![Vec::from_iter(header.map(String::from))];
        lines.extend(self.weights.iter().map(|row| {
            let mut cells = vec![
                [std::slice::from_ref(&row.name), &row.tied].concat().join(" = "),
                scheme_or_none::name(row.scheme.as_ref()),
                row.parameters.to_string(),
                row.float_bytes.to_string(),
                row.bytes.to_string(),
                format!("{:.2}", row.bits_per_weight),
                format!("{:.2}%", 100.0 * row.error),
            ];
            cells.extend((has_steps && row.scheme.is_some()).then(|| row.calibrated.to_string()));
            cells
        }));
        for (name, before, after) in [
            ("other parameters", self.other_bytes, self.other_bytes),
            ("total", self.float_bytes(), self.bytes()),
        ] {
            let cells = [name, "", "", &before.to_string(), &after.to_string()];
            lines.push(cells.map(String::from).into());
        }
        write_table(f, &lines, |column| !(2..7).contains(&column))
    }

    fn write_calibration_notes(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut skipped = BTreeMap::<_, Vec<_>>::new();
        for WeightReport { name, calibrated, .. } in &self.weights {
            for step in &calibrated.skipped {
                skipped.entry(step).or_default().push(name.clone());
            }
            let experts = Vec::from_iter(calibrated.unreached_experts.iter().map(usize::to_string));
            if !experts.is_empty() {
                let experts = experts.join(", ");
                writeln!(
                    f,
                    "Rounded to nearest, as no token reached them: experts {experts} of `{name}`."
                )?;
            }
        }
        skipped.into_iter().try_for_each(|(step, names)| {
            writeln!(f, "The step `{step}` {}.", listed("does not apply to", &names))
        })
    }

    fn write_floats(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.left_in_floats.is_empty() {
            return Ok(());
        }
        writeln!(f, "Left in floats, as no layer or rule declares them as weights:")?;
        let lines = self.left_in_floats.iter().map(|FloatReport { name, shape, bytes }| {
            vec![format!("  {name}"), format!("{shape:?}"), format!("{bytes} bytes")]
        });
        write_table(f, &Vec::from_iter(lines), |column| column < 2)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_weights(f)?;
        let spared = (self.weights.iter())
            .filter_map(|row| Some((&row.name[..], row.scheme.as_ref()?, row.spared.as_deref()?)));
        spared_notes(spared).iter().try_for_each(|note| writeln!(f, "Spared: {note}."))?;
        let mut notes = BTreeMap::<_, usize>::new();
        for note in self.weights.iter().filter_map(|row| row.note.as_ref()) {
            *notes.entry(note).or_default() += 1;
        }
        for (note, count) in notes {
            writeln!(f, "In {count} of {} weights, {note}.", self.weights.len())?;
        }
        self.write_calibration_notes(f)?;
        self.write_floats(f)
    }
}
