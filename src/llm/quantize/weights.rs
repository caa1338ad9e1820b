//! The weights that a run packs, and what it makes of each block's.

use std::collections::{BTreeMap, HashMap};

use burn::tensor::{Device, TensorData};
use cubequant::Scheme;
use rayon::prelude::*;

use super::{budget::Choices, layer::Layer, probe::Watched, sweep::layers_a_thread};
use crate::{
    Checkpoint, Error, Hadamard, LayerKind, NameMap, OutputFormat, Result, Stored,
    algorithms::{check_finite, dense, transform::Transform},
    layer::float_params,
    llm::{Block, Export},
};

/// Under this many bits, a rotation gains more than its time at each token is worth.
const ROTATED_UNDER: f64 = 4.0;

pub(super) struct Weights {
    /// Of each that has scales to choose, by its name in the file.
    pub schemes: BTreeMap<String, Scheme>,
    pub budget: Option<(f64, Choices)>,
    /// Only our own file can have inputs transformed at run time.
    can_rotate: bool,
}

impl Weights {
    pub fn new(export: &Export, planned: &Checkpoint) -> Result<Self> {
        let mut schemes = BTreeMap::new();
        for entry in planned.0.entries.iter().filter(|entry| entry.tied_to.is_none()) {
            let Some(layout) = entry.layout() else { continue };
            if entry.unquantized().is_none() {
                let actual = format!("`{}`; dequantize the model first", entry.encoding());
                let error = Error::setting("calibration", "a model in floats", actual);
                return Err(error.of_tensor(&entry.name));
            }
            if layout.param_floats().is_ok() {
                schemes.insert(entry.name.clone(), layout.scheme().clone());
            }
        }
        if schemes.is_empty() {
            let actual = "only floats, which need none".into();
            return Err(Error::setting("calibration", "a scheme with scales", actual));
        }
        Ok(Self { schemes, budget: None, can_rotate: export.format() == OutputFormat::Safetensors })
    }

    pub fn watched(&self, block: &Block, names: &NameMap) -> Result<Vec<Watched>> {
        let mut watched = Vec::new();
        for param in float_params(block) {
            let name = names.file_name(&param.name).filter(|name| self.schemes.contains_key(name));
            let Some((name, role)) = name.zip(param.role) else { continue };
            let weight = dense(param.matrix(role.swapped));
            check_finite(weight.clone()).map_err(|error| error.of_tensor(&name))?;
            let experts = (role.kind == LayerKind::Experts).then(|| param.shape[0]);
            watched.push(Watched { id: param.id, name, weight, experts });
        }
        Ok(watched)
    }

    /// Each layer's cost at each of the budget's schemes.
    pub fn costs(&self, layers: Vec<Layer>, rotates: bool, device: &Device) -> Result<Checkpoint> {
        self.each(layers, rotates, device, |layer, _| {
            let schemes = self.budget.iter().flat_map(|(_, choices)| choices.schemes(&layer.name));
            let costs = layer.costs(&Vec::from_iter(schemes))?;
            let costs = Vec::from_iter(costs.into_iter().map(|cost| cost as f32));
            let count = costs.len();
            Ok(Stored::Plain(TensorData::new(costs, [count])))
        })
    }

    /// Gives each weight the scheme that the budget chooses by these files of [`costs`](Self::costs).
    pub fn choose(&mut self, files: impl Iterator<Item = Result<Checkpoint>>) -> Result<()> {
        let Some((_, choices)) = &self.budget else { return Ok(()) };
        let mut costs = HashMap::new();
        for file in files {
            let file = file?;
            for tensor in file.tensors() {
                let values = file.decoder(&tensor.name)?.all()?.into_owned();
                costs.insert(tensor.name, values);
            }
        }
        self.schemes.extend(choices.choose(&costs)?);
        Ok(())
    }

    pub fn packed(&self, layers: Vec<Layer>, rotates: bool, device: &Device) -> Result<Checkpoint> {
        self.each(layers, rotates, device, |layer, rotation| {
            let (scheme, [rows, cols]) = (&self.schemes[&layer.name], layer.weight.dims());
            let packed = layer.round(scheme)?;
            Ok(match (rotation, layer.inputs.experts.len()) {
                (Some(_), _) => Stored::Transformed { packed, scales: None, rotation },
                (None, 0) => Stored::Packed(packed),
                (None, experts) => {
                    Stored::Packed(packed.reshape(&[experts, rows / experts, cols])?)
                }
            })
        })
    }

    /// `work` gets each layer after any rotation, and the block size of that.
    fn each(
        &self,
        layers: Vec<Layer>,
        rotates: bool,
        device: &Device,
        work: impl Fn(&Layer, Option<usize>) -> Result<Stored> + Sync,
    ) -> Result<Checkpoint> {
        let layers = layers.into_par_iter().with_min_len(layers_a_thread(device));
        let made = layers.map(|mut layer| {
            let rotation = self.rotation(&layer).filter(|_| rotates);
            if let Some(size) = rotation {
                layer.transform_inputs(&Transform::rotating(size, device));
            }
            let made = work(&layer, rotation).map_err(|error| error.of_tensor(&layer.name))?;
            Ok((layer.name, made))
        });
        let mut all = Checkpoint::new();
        for (name, tensor) in made.collect::<Result<Vec<_>>>()? {
            all.insert(&name, tensor)?;
        }
        Ok(all)
    }

    fn rotation(&self, layer: &Layer) -> Option<usize> {
        let own = || self.schemes[&layer.name].bits() as f64;
        let bits = self.budget.as_ref().map_or_else(own, |&(bits, _)| bits);
        let pays = self.can_rotate && bits < ROTATED_UNDER && layer.inputs.experts.is_empty();
        Hadamard::default().block_size_for(layer.weight.dims()[1]).filter(|_| pays)
    }
}
