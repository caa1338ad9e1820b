//! Quantizing whole models: plan, prepare, calibrate and pack.

mod batch_norms;
mod budget;
pub(crate) mod calibration;
mod comparison;
mod observers;
mod pack;
mod plan;
mod prepare;

use std::collections::BTreeMap;

use burn::{
    module::{DisplaySettings, Lora, Module, ModuleDisplay},
    tensor::Device,
};

#[cfg(feature = "llm")]
pub(crate) use self::budget::{GROUPS, ggml_schemes, usual_schemes};
pub use self::{
    batch_norms::NormReport,
    budget::Budget,
    calibration::{BlockCall, Calibration, StepProgress},
    comparison::{Comparison, LayerCost},
};
use self::{
    pack::{pack, settled},
    plan::{Goal, Plan},
};
use crate::{
    Error, Recipe, Rejected, Report, Result, Usage,
    burn_shims::state_access::edit_all,
    layer::{LayerState, adapters, float_params, merge_adapters, move_packed},
    quantizer::Quantizer,
};

/// Quantization as methods of every Burn module.
pub trait QuantizeModule: Module {
    /// Packs the weights of the model's `Linear`, `Embedding` and convolution layers, and any that
    /// are declared with a [`Role`](crate::Role), and frees their floats one by one.
    /// The result has the same type and the same `forward`.
    ///
    /// ```
    /// # use burn::{nn::LinearConfig, prelude::*};
    /// # use burn_cubequant::prelude::*;
    /// let layer = LinearConfig::new(64, 8).init(&Device::flex());
    /// let (layer, report) = layer.quantize(&Recipe::new("int4-g32".parse()?))?;
    /// assert_eq!(report.bits_per_weight(), 4.5);
    /// # Ok::<(), burn_cubequant::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// The whole model is checked before anything is changed, and comes back in the error:
    /// [`Error::UnmatchedRule`], or
    /// [`Error::Weight`] for a weight that is not finite, is packed already,
    /// is tied to one with another scheme, or does not suit its scheme or device; and
    /// [`Error::Setting`] for a step's options, a repeated step, or folds with no step that scales.
    /// A recipe with observers, or with a [`Step`](crate::Step) that needs data, is for
    /// [`quantize_calibrated`](Self::quantize_calibrated), and is an error here.
    fn quantize(self, recipe: &Recipe) -> Result<(Self, Report), Rejected<Self>> {
        quantize(self, recipe, None)
    }

    /// [`quantize`](Self::quantize), with data for the recipe's [steps](crate::Step) and observers.
    ///
    /// # Errors
    ///
    /// Those of `quantize`, and [`Error::Setting`] for no batches, over 2,048, or a fold that
    /// changes the output. [`Error::Unreached`] and [`Error::NonFiniteActivations`] come inside an
    /// [`Error::Weight`] where one layer is at fault. [`Error::Quantizer`] is for an observer that
    /// no batch reached, and [`Error::Io`] for a thread or a stack that cannot be had.
    ///
    /// # Panics
    ///
    /// If the calibration's closure does, or gives another shape for the same batch.
    fn quantize_calibrated(
        self,
        recipe: &Recipe,
        calibration: &Calibration<'_, Self>,
    ) -> Result<(Self, Report), Rejected<Self>> {
        quantize(self, recipe, Some(calibration))
    }

    /// Measures what this quantized or prepared model has lost against `float`, on the batches of
    /// `data`, and which layers cost most. Use other batches than those that it was calibrated on.
    ///
    /// It runs both models on each batch, and then the float model about once for each quantized
    /// layer, and up to 80 times more.
    ///
    /// ```
    /// # use burn::{nn::{Linear, LinearConfig}, prelude::*, tensor::Distribution};
    /// # use burn_cubequant::prelude::*;
    /// let float = LinearConfig::new(64, 8).init(&Device::flex());
    /// let (layer, _) = float.clone().quantize(&Recipe::new("int8-channel".parse()?))?;
    /// let batch = Tensor::<2>::random([100, 64], Distribution::Normal(0.0, 1.0), &Device::flex());
    /// let comparison = layer.compare(&float, &Calibration::new([batch], Linear::qforward))?;
    /// println!("{comparison}");
    /// assert!(comparison.kl < Some(1e-3) && !comparison.is_ruined());
    /// # Ok::<(), burn_cubequant::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Setting`] for no batches, over 2,048, masks that do not fit, or logits of one class;
    /// [`Error::Weight`] for a weight that `float` lacks; and [`Error::NonFiniteActivations`] if the
    /// float model's output is not finite. A quantized model's that is not finite is ruined.
    fn compare(&self, float: &Self, data: &Calibration<'_, Self>) -> Result<Comparison> {
        comparison::compare(self, float, data)
    }

    /// Folds each `BatchNorm` into the convolution or `Linear` before it, float or packed. The pairs
    /// are found by running the model on the first batch, and the result is checked on all of them,
    /// so one small batch is usually enough. The model comes back in evaluation mode.
    ///
    /// A folded norm stays in the model, which therefore saves and loads as before. Its `qforward`
    /// does nothing, or adds the bias if its layer has none.
    ///
    /// ```
    /// # use burn::{nn::{BatchNorm, BatchNormConfig, conv::*}, prelude::*};
    /// # use burn_cubequant::prelude::*;
    /// let device = Device::flex();
    /// let model = (Conv2dConfig::new([3, 8], [3, 3]).init(&device), BatchNormConfig::new(8).init(&device));
    /// let run = |(conv, norm): &(Conv2d, BatchNorm), images| norm.qforward(conv.qforward(images));
    /// let data = Calibration::new([Tensor::<4>::ones([1, 3, 8, 8], &device)], run);
    /// let (model, report) = model.fold_batch_norms(&data)?;
    /// assert_eq!(report.folded["1"], "0.weight");
    /// # Ok::<(), burn_cubequant::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Weight`] for a prepared model, which needs [`convert`](Self::convert) first;
    /// [`Error::Setting`] for no batches, or one whose output the folds change; and
    /// [`Error::NonFiniteActivations`]. A norm that cannot fold is no error, and the report names it.
    fn fold_batch_norms(
        self,
        data: &Calibration<'_, Self>,
    ) -> Result<(Self, NormReport), Rejected<Self>> {
        batch_norms::fold(&self, data).map_err(|error| Rejected::new(error, self))
    }

    /// Readies the model for training through quantization. Its weights stay floats, and are
    /// fake-quantized each time they are read; `qforward` does the same to activations.
    ///
    /// ```
    /// # use burn::{nn::LinearConfig, prelude::*};
    /// # use burn_cubequant::prelude::*;
    /// let layer = LinearConfig::new(64, 8).init(&Device::flex());
    /// let prepared = layer.prepare_qat(&Recipe::new("int4-g32".parse()?))?; // train it as any model
    /// let (packed, _report) = prepared.convert()?;
    /// # Ok::<(), burn_cubequant::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// Those of [`quantize`](Self::quantize), a weight with no values, and a recipe with steps.
    /// Reading a prepared weight panics if it is later given a type or a backend without our kernels.
    fn prepare_qat(self, recipe: &Recipe) -> Result<Self, Rejected<Self>> {
        match recipe
            .check_no_steps("a recipe for training")
            .and_then(|()| prepare::layer_states(&self, recipe, true))
        {
            Ok((states, _)) => Ok(states.attach(self)),
            Err(error) => Err(Rejected::new(error, self)),
        }
    }

    /// Runs the model in evaluation mode while its observers, [`FakeQuant`](crate::FakeQuant) layers
    /// among them, take in the activations.
    ///
    /// # Errors
    ///
    /// [`Error::Setting`] for no batches, over 2,048, or if no observer can move, and
    /// [`Error::Quantizer`] for an observer that no finite batch reached.
    fn calibrate(&self, calibration: &Calibration<'_, Self>) -> Result<()> {
        let can_move = observers::observe(self, calibration)?;
        if !can_move.is_empty() && !can_move.contains(&true) {
            let actual = "only ones that are frozen, converted or learning".into();
            return Err(Error::setting("calibration", "an observer that can move", actual));
        }
        observers::check(self, |_| true).map(drop)
    }

    /// Packs the weights of a prepared model to the very values that fake-quant gives them. Its
    /// activation quantizers keep the scales that they have, and are switched on for good.
    ///
    /// # Errors
    ///
    /// The model comes back unchanged in an [`Error::Weight`] for a weight
    /// that is not finite or has lost its quantizer, or an [`Error::Quantizer`] for an observer with
    /// no range. One with nothing to convert is an [`Error::Setting`].
    fn convert(self) -> Result<(Self, Report), Rejected<Self>> {
        let expected = "a model from `prepare_qat`";
        let plan = observers::check(&self, |_| true).and_then(|quantizers| match quantizers {
            0 => Err(Error::setting("convert", expected, "nothing to convert".into())),
            _ => {
                let params = float_params(&self);
                prepare::check_none_lost(&params).and_then(|()| Plan::new(&params, Goal::Convert))
            }
        });
        match plan {
            Ok(plan) => pack(self, plan).map(|(model, report)| (settled(model), report)),
            Err(error) => Err(Rejected::new(error, self)),
        }
    }

    /// Switches all fake-quant on or off. Observers go on observing.
    #[must_use]
    fn set_fake_quant(self, enabled: bool) -> Self {
        edit_all(self, |_, quantizer: &mut Quantizer| quantizer.is_enabled = enabled)
    }

    /// Stops all observers, or lets them go on.
    #[must_use]
    fn set_observers_frozen(self, frozen: bool) -> Self {
        edit_all(self, |_, quantizer: &mut Quantizer| quantizer.is_frozen = frozen)
    }

    /// Chooses how the packed weights multiply on Flex, in `qforward` and in fused layers.
    ///
    /// By default a layer of 65,536 weights or more rounds its input to int8, with a scale for each
    /// 32 values, and multiplies in integers. With `true` it multiplies in floats, as the other
    /// backends and training always do, which is slower. The choice is not saved with the model.
    ///
    /// ```
    /// # use burn::{nn::LinearConfig, prelude::*};
    /// # use burn_cubequant::prelude::*;
    /// let layer = LinearConfig::new(256, 256).init(&Device::flex());
    /// let (layer, _) = layer.quantize(&Recipe::new("q4_0".parse()?))?;
    /// let layer = layer.set_exact_matmul(true);
    /// # Ok::<(), burn_cubequant::Error>(())
    /// ```
    #[must_use]
    fn set_exact_matmul(self, exact: bool) -> Self {
        edit_all(self, |_, state: &mut LayerState| {
            state.parts.packed.iter_mut().for_each(|weight| weight.is_exact = exact);
        })
    }

    /// QLoRA: gives each packed `Linear` in the group of `lora` a trainable adapter, and freezes
    /// every other parameter. No dense weight of those layers is kept for the backward pass.
    ///
    /// ```
    /// # use burn::{module::Lora, nn::LinearConfig, prelude::*};
    /// # use burn_cubequant::prelude::*;
    /// let layer = LinearConfig::new(64, 8).init(&Device::flex());
    /// let (base, _) = layer.quantize(&Recipe::new("nf4-g64".parse()?))?;
    /// let adapted = base.add_adapters(&Lora::new(4, 8.0))?; // train it as any model
    /// let merged = adapted.merge_adapters()?;
    /// # Ok::<(), burn_cubequant::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Setting`] if there is no such layer, if one has an adapter,
    /// or for a rank of 0.
    ///
    /// # Panics
    ///
    /// Where Burn's `apply_lora` would.
    fn add_adapters(self, lora: &Lora) -> Result<Self, Rejected<Self>> {
        adapters::add(self, lora)
    }

    /// Adds each adapter to its weight. Rounding to the old scheme would often undo what was learned,
    /// so each weight gets the narrowest of that scheme, 8 bits, 16 bits and floats whose squared
    /// error is under 5% of the adapter's squared change.
    ///
    /// # Errors
    ///
    /// [`Error::Weight`] for an adapter that is not finite.
    fn merge_adapters(self) -> Result<Self, Rejected<Self>> {
        merge_adapters(self, false).map(|(model, _)| model)
    }

    /// [`merge_adapters`](Self::merge_adapters) into the schemes that the weights have, whatever that
    /// loses. It gives each one's squared error over its adapter's squared change: at 1 or more,
    /// the merge has undone the training.
    ///
    /// # Errors
    ///
    /// Those of `merge_adapters`.
    fn merge_adapters_lossy(self) -> Result<(Self, BTreeMap<String, f64>), Rejected<Self>> {
        merge_adapters(self, true)
    }

    /// How each packed weight has been used, by name. Tied weights count together, under the first
    /// name, and so do a model's clones. Work that is still queued is not counted yet.
    fn packed_usage(&self) -> BTreeMap<String, Usage> {
        let mut by_token = BTreeMap::new();
        for param in float_params(self) {
            if let Some(weight) = param.packed().map(|packed| packed.registered.clone()) {
                by_token.entry(weight.token).or_insert((param.name, weight.usage()));
            }
        }
        by_token.into_values().collect()
    }

    /// The model as Burn prints it, and then a line with the schemes of each quantized layer.
    /// Burn's own `Display` of a layer does not show them.
    ///
    /// ```
    /// # use burn::{nn::LinearConfig, prelude::*};
    /// # use burn_cubequant::prelude::*;
    /// let layer = LinearConfig::new(64, 8).init(&Device::flex());
    /// let (layer, _) = layer.quantize(&Recipe::new("uint4-g32".parse()?))?;
    /// assert!(layer.display().ends_with("\nweight: uint4-g32"));
    /// # Ok::<(), burn_cubequant::Error>(())
    /// ```
    fn display(&self) -> String
    where
        Self: ModuleDisplay,
    {
        let layers = (float_params(self).into_iter()).filter_map(|param| {
            Some(format!("\n{}: {}", param.name, param.state?.parts.summary()))
        });
        self.format(DisplaySettings::default()) + &layers.collect::<String>()
    }

    /// Burn's `to_device` for a quantized model. That one takes the memory of the float weights when
    /// it moves from Flex, and cannot move to Flex.
    ///
    /// # Panics
    ///
    /// Where that would, and if the device has none of our kernels or cannot hold a packed weight.
    #[must_use]
    fn move_to(self, device: &Device) -> Self {
        move_packed(self, device).to_device(device)
    }
}

impl<M: Module> QuantizeModule for M {}

fn quantize<M: Module>(
    model: M,
    recipe: &Recipe,
    calibration: Option<&Calibration<'_, M>>,
) -> Result<(M, Report), Rejected<M>> {
    let prepared =
        prepare::layer_states(&model, recipe, false).and_then(|(mut states, mut plan)| {
            let folded =
                calibration::run(model.clone(), recipe, calibration, &mut states, &mut plan)?;
            let prepared = states.attach(folded);
            calibration.map(|data| observers::observe(&prepared, data)).transpose()?;
            let is_from_recipe = |name: &str| {
                name.split_once(".quantized.")
                    .is_some_and(|(weight, _)| plan.holders.contains_key(weight))
            };
            observers::check(&prepared, is_from_recipe).map(|_| (prepared, plan))
        });
    match prepared {
        Ok((prepared, plan)) => {
            // This copy would keep every float weight alive while they are packed.
            drop(model);
            pack(prepared, plan)
        }
        Err(error) => Err(Rejected::new(error, model)),
    }
}
