//! The one file of weights that a generated model loads.

use std::{path::Path, sync::OnceLock};

use burn::tensor::{Device, TensorData};
use burn_cubequant::{Checkpoint, NameMap, PackedTensor, Role, Stored, Weight};

use crate::{
    Error, Result,
    plan::{Call, Linear, Plan},
    weights::transposed,
};

/// `paths` has the path of each call's field, and `burnpack` the tensors of burn-onnx's own fields.
pub fn gather(plan: &Plan, paths: &[OnceLock<String>], burnpack: &Path) -> Result<Checkpoint> {
    let fields =
        || plan.calls.iter().zip(paths).filter_map(|(call, path)| Some((call, path.get()?)));
    let mut is_stored = vec![false; plan.weights.len()];

    // Only a model can bring input quantizers into a checkpoint. One that began as a model's also
    // keeps its types in loading, as the generated code expects.
    let (mut with_inputs, mut names) = (Vec::new(), NameMap::new());
    for (call, path) in fields() {
        let Call::Linear(linear) = call else { continue };
        let Some(packed) = plan.integer_weight(linear) else { continue };
        let packed = PackedTensor::<2>::from_host(packed.clone(), &Device::flex())?;
        let uint8 = "uint8".parse().map_err(burn_cubequant::Error::from)?;
        let weight = Weight::from_packed(packed, Role::InputsFirst)?.with_inputs(uint8)?;
        names = names.rename(&with_inputs.len().to_string(), path);
        with_inputs.push(burn::nn::Linear { weight: weight.into_param(), bias: None });
        is_stored[linear.layer.weight] = true;
    }
    let mut checkpoint = Checkpoint::from_model(&with_inputs, &names)?;

    for (call, path) in fields() {
        let Some(layer) = call.layer() else { continue };
        // A tied weight is stored once, and its other fields find it by its id.
        if !std::mem::replace(&mut is_stored[layer.weight], true) {
            let is_head = matches!(call, Call::Linear(_)) && plan.is_table(layer.weight);
            let name = format!("{path}{}.weight", if is_head { ".table" } else { "" });
            checkpoint.insert(&name, plan.weights[layer.weight].stored.clone())?;
        }
        if let Call::Linear(Linear { bias: Some(bias), .. }) = call {
            checkpoint.insert(&format!("{path}.bias"), Stored::Plain(bias.clone()))?;
        }
    }
    add_burnpack(&mut checkpoint, burnpack)?;
    Ok(checkpoint)
}

fn add_burnpack(checkpoint: &mut Checkpoint, path: &Path) -> Result<()> {
    let failed = |error: burn_pack::Error| Error::Generator(error.to_string());
    let reader = burn_pack::Reader::from_file(path).map_err(failed)?;
    for tensor in reader.into_tensors().map_err(failed)? {
        let (name, dtype, shape, _, bytes) = tensor.into_parts().map_err(failed)?;
        let data = TensorData::from_bytes(bytes, shape, dtype);
        // Only a `Linear`, as in an LSTM, has such a weight. A checkpoint has its outputs first.
        let is_linear = name.ends_with(".weight") && data.shape().len() == 2;
        checkpoint
            .insert(&name, Stored::Plain(if is_linear { transposed(&data) } else { data }))?;
    }
    Ok(())
}
