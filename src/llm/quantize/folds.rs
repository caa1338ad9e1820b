//! Scaling each layer's inputs through the norm or the layer before it, which costs nothing at run
//! time.
//!
//! Multiplying a column by `s` divides the cost of its errors by `s²`, and widens the blocks that it
//! is in as `s²` times its mean square does. The product of the two sums is least where `s⁴` is the
//! column's cost over its mean square, so no search is needed.

use burn::tensor::{DType, TensorData};

use super::layer::{Layer, mean};
use crate::{
    Checkpoint, Error, Fold, NameMap, Result, Stored,
    algorithms::{transform::Transform, upload},
    llm::Pretrained,
};

/// Above the 4 of the optimum, so that the scales lean less on one text.
const ROOT: f64 = 6.0;
/// No scale is further from their geometric mean, so that 16-bit block scales keep their precision.
const LARGEST_SCALE: f64 = 8.0;

/// Some layers, and the one before them whose outputs they all read.
struct Link {
    producer: Producer,
    readers: Vec<usize>,
    /// For each of the readers' inputs, the producer's output that it comes from.
    sources: Vec<usize>,
}

enum Producer {
    Layer {
        index: usize,
        bias: Option<String>,
    },
    /// The name of its gains.
    Norm(String),
}

/// Scales `layers`, and gives the norms and biases that change with them. A fold is made only if all
/// its layers are among `layers`.
pub(super) fn fold(
    source: &Pretrained,
    names: &NameMap,
    folds: &[Fold],
    layers: &mut [Layer],
) -> Result<Checkpoint> {
    let mut changed = Checkpoint::new();
    for Link { producer, readers, sources } in links(source, names, folds, layers) {
        let mut scales = best_scales(readers.iter().map(|&at| &layers[at]), &sources)?;
        let device = layers[readers[0]].weight.device();
        match producer {
            Producer::Layer { index, bias } => {
                layers[index].divide_outputs(upload(scales.clone(), [scales.len()], &device));
                if let Some(name) = bias {
                    changed.insert(&name, divided(source, &name, &scales, 0.0)?.stored())?;
                }
            }
            Producer::Norm(name) => {
                let gains = divided(source, &name, &scales, source.norm_offset())?;
                scales = gains.scales.clone();
                changed.insert(&name, gains.stored())?;
            }
        }
        let by_input = sources.iter().map(|&output| scales[output]).collect();
        let scales = Some(upload(by_input, [sources.len()], &device));
        let transform = Transform { scales, rotation: None };
        readers.into_iter().for_each(|at| layers[at].transform_inputs(&transform));
    }
    Ok(changed)
}

fn links(source: &Pretrained, names: &NameMap, folds: &[Fold], layers: &[Layer]) -> Vec<Link> {
    let tensors = &source.weights().0;
    let in_file = |path: String| names.file_name(&path).filter(|name| tensors.find(name).is_some());
    let find = |layer: &str| {
        let name = in_file(format!("{layer}.weight"))?;
        layers.iter().position(|layer| layer.name == name && layer.inputs.experts.is_empty())
    };
    let is_vector = |name: &String| tensors.find(name).is_some_and(|entry| entry.shape.len() == 1);
    let link = |into: &str, readers: &[String], source_of: &dyn Fn(usize) -> usize| {
        let readers: Vec<_> = readers.iter().map(|reader| find(reader)).collect::<Option<_>>()?;
        let producer = match find(into) {
            Some(index) => Producer::Layer { index, bias: in_file(format!("{into}.bias")) },
            // The file calls a layer's weight what it would call a norm's gains.
            None => Producer::Norm(in_file(format!("{into}.gamma")).filter(is_vector)?),
        };
        let sources = (0..layers[*readers.first()?].weight.dims()[1]).map(source_of).collect();
        Some(Link { producer, readers, sources })
    };
    // Several heads share each head of values.
    let config = source.config();
    let (size, sharing) = (config.head_size, config.heads / config.key_heads);
    let values = link("value", &["output".into()], &|at| at / size / sharing * size + at % size);
    let others = folds.iter().filter(|fold| fold.into != "value");
    others.filter_map(|fold| link(&fold.into, &fold.layers, &|at| at)).chain(values).collect()
}

/// What each of the producer's outputs is to be divided by.
fn best_scales<'a>(
    readers: impl Iterator<Item = &'a Layer>,
    sources: &[usize],
) -> Result<Vec<f32>> {
    let count = sources.iter().max().map_or(0, |last| last + 1);
    let mut sums = vec![[0.0; 2]; count];
    for reader in readers {
        let Some([costs, sizes]) = reader.column_costs_and_sizes()? else { continue };
        // Each reader counts by its share of the divergence.
        let (mean_cost, mean_size) = (mean(&costs), mean(&sizes));
        for ((&source, cost), size) in sources.iter().zip(costs).zip(sizes) {
            sums[source][0] += f64::from(cost) * mean_size;
            sums[source][1] += (f64::from(size) + 1e-4 * mean_size) * mean_cost;
        }
    }
    let logarithms = Vec::from_iter(sums.iter().map(|[cost, size]| (cost / size).ln() / ROOT));
    let centre = logarithms.iter().sum::<f64>() / count as f64;
    let scale = |logarithm: f64| match centre.is_finite() {
        true => (logarithm - centre).exp().clamp(LARGEST_SCALE.recip(), LARGEST_SCALE) as f32,
        false => 1.0,
    };
    Ok(logarithms.into_iter().map(scale).collect())
}

struct Divided {
    /// In the type that the file had.
    values: TensorData,
    /// What they were in fact divided by, once rounded to that type.
    scales: Vec<f32>,
}

impl Divided {
    fn stored(self) -> Stored {
        Stored::Plain(self.values)
    }
}

/// Divides a vector of the file, which holds each value less `offset`.
fn divided(source: &Pretrained, name: &str, scales: &[f32], offset: f32) -> Result<Divided> {
    let before = source.weights().decoder(name)?.all()?.into_owned();
    let dtype = match source.weights().read(name)? {
        Stored::Plain(data) => data.dtype(),
        _ => DType::F32,
    };
    let stored = |values: Vec<f32>| TensorData::new(values, [before.len()]).convert_dtype(dtype);
    let wanted = before.iter().zip(scales).map(|(value, scale)| (value + offset) / scale - offset);
    let rounded = stored(wanted.collect()).convert::<f32>().try_to_vec::<f32>();
    let rounded = rounded.map_err(|error| Error::device(format!("{error:?}")))?;
    // A value that the type cannot hold stays as it was.
    let settle = |(&old, new): (&f32, f32)| match (old + offset) / (new + offset) {
        scale if scale.is_normal() => (new, scale),
        _ => (old, 1.0),
    };
    let (values, scales) = before.iter().zip(rounded).map(settle).unzip();
    Ok(Divided { values: stored(values), scales })
}
