//! Catching the mappers of Burn's own that would skip a quantized layer in silence.
//!
//! Burn puts a parameter's reparameterization back after any mapper, and does not tell it what the
//! mapper did. So the layer shows each mapper a dummy parameter, and looks at what becomes of that.

use std::sync::{
    Arc,
    atomic::{AtomicU8, Ordering::Relaxed},
};

use burn::{
    module::{ModuleMapper, Param, ParamId},
    tensor::{DType, Device, Tensor},
};

const PROBE: &str = "probe";

/// Tells when the next mapper is an optimizer, which is not to be probed: a forward pass has read
/// the weight, and a visitor has then collected the gradients.
#[derive(Debug, Clone, Default)]
pub(crate) struct TrainingStep(Arc<AtomicU8>);

impl TrainingStep {
    const FORWARD: u8 = 1;
    const VISITED: u8 = 2;

    pub fn note_forward(&self) {
        self.0.fetch_max(Self::FORWARD, Relaxed);
    }

    pub fn note_visit(&self) {
        _ = self.0.compare_exchange(Self::FORWARD, Self::VISITED, Relaxed, Relaxed);
    }

    pub fn take_is_due(&self) -> bool {
        self.0.swap(0, Relaxed) == Self::VISITED
    }
}

/// The weight whose reparameterization the mapper has entered.
pub(crate) struct MapperProbe<'a> {
    pub name: &'a str,
    pub id: ParamId,
    pub device: Device,
    /// The name of that reparameterization.
    pub state_name: &'static str,
    pub takes_lora: bool,
}

impl MapperProbe<'_> {
    /// # Panics
    ///
    /// For `apply_lora`, `apply_qlora` and `quantize_weights`.
    pub fn check(self, mapper: &mut impl ModuleMapper) {
        let Self { name, id, device, .. } = self;
        mapper.enter_module(PROBE, PROBE);
        let vector = mapper.map_float(probe(ParamId::new(), [256], &device));
        mapper.exit_module(PROBE, PROBE);
        let is_frozen =
            !vector.is_initialized() && device.is_autodiff() && !vector.is_require_grad();
        assert!(
            !matches!(vector.dtype(), DType::QFloat(_)),
            "weight `{name}` is quantized already, so Burn's `quantize_weights` cannot take it; give \
             every layer its scheme in one `Recipe` for `quantize`, or `materialize` the model first"
        );
        // LoRA freezes every parameter that it meets. Whether it adapts one depends on the weight's
        // path and id, so the second probe has those.
        if is_frozen && self.takes_lora {
            mapper.exit_module(self.state_name, "Reparameterization");
            let matrix = mapper.map_float(probe(id, [1, 1], &device));
            mapper.enter_module(self.state_name, "Reparameterization");
            assert!(
                matrix.adapter().is_none(),
                "weight `{name}` is quantized, so Burn's `apply_lora` cannot give it an adapter; call \
                 `add_adapters` on a packed model, or leave the weight out of the LoRA's group"
            );
        }
    }
}

fn probe<const D: usize>(id: ParamId, shape: [usize; D], device: &Device) -> Param<Tensor<D>> {
    let init = move |device: &Device, trains| Tensor::ones(shape, device).set_require_grad(trains);
    Param::uninitialized(id, init, device.clone(), true, shape.into())
}
