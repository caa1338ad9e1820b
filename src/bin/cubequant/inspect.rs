//! `inspect`, which reads headers and no values.

use anyhow::Result;
use burn_cubequant::{Checkpoint, TensorInfo};
use serde_json::json;

use crate::print;

fn bits_per_weight(bytes: usize, elements: usize) -> f64 {
    8.0 * bytes as f64 / elements.max(1) as f64
}

fn elements(tensor: &TensorInfo) -> usize {
    tensor.shape.iter().product()
}

pub fn run(file: &Checkpoint, as_json: bool) -> Result<()> {
    let bytes = file.tensors().map(|tensor| tensor.bytes).sum();
    if as_json {
        let tensors = file.tensors().map(|tensor| {
            json!({
                "name": tensor.name,
                "shape": tensor.shape,
                "scheme": tensor.encoding,
                "bytes": tensor.bytes,
                "bits_per_weight": bits_per_weight(tensor.bytes, elements(&tensor)),
                "tied_to": tensor.tied_to,
            })
        });
        let (tensors, metadata) =
            (Vec::from_iter(tensors), std::collections::BTreeMap::from_iter(file.all_metadata()));
        return print::json(
            &json!({ "tensors": tensors, "bytes": bytes, "recipe": file.recipe(), "metadata": metadata }),
        );
    }
    let rows = file.tensors().map(|tensor| {
        let bits = format!("{:.2}", bits_per_weight(tensor.bytes, elements(&tensor)));
        let name =
            tensor.tied_to.iter().fold(tensor.name, |name, owner| format!("{name} = {owner}"));
        [name, format!("{:?}", tensor.shape), tensor.encoding, tensor.bytes.to_string(), bits]
    });
    print::table(["tensor", "shape", "scheme", "bytes", "bits"], 3, rows)?;
    let stored = file.tensors().filter(|tensor| tensor.tied_to.is_none());
    let values = stored.map(|tensor| elements(&tensor)).fold(0, usize::saturating_add);
    let (count, bits) = (file.tensors().len(), bits_per_weight(bytes, values));
    Ok(print::line(&format!(
        "{count} tensors, {values} values, {bytes} bytes, {bits:.2} bits a value"
    ))?)
}
