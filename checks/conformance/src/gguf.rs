//! A GGUF file that its owner's package wrote.

use std::io::Cursor;

use burn::tensor::Device;
use burn_cubequant::{Checkpoint, PackedTensor, Stored};
use serde_json::json;

use crate::tensors::decoded;
use crate::vectors::{Case, Outputs, ReadFile};

pub async fn read(case: &Case, read: ReadFile<'_>, device: &Device) -> Outputs {
    let file =
        Checkpoint::from_reader(Cursor::new(read(case.params["file"].as_str().unwrap()))).unwrap();
    let metadata = file.all_metadata().map(|(key, value)| {
        let item = value.items().and_then(|mut items| items.next());
        let types = [value].into_iter().chain(&item).map(|value| value.type_name().to_uppercase());
        // Through text, as the expected floats came.
        let value: serde_json::Value = json!(value).to_string().parse().unwrap();
        json!({ "key": key, "types": Vec::from_iter(types), "value": value })
    });
    assert_eq!(json!(Vec::from_iter(metadata)), case.params["metadata"]);

    let listed = case.params["tensors"].as_array().unwrap();
    assert_eq!(file.tensors().len(), listed.len());
    let mut outputs = Outputs::default();
    for (info, expected) in file.tensors().zip(listed) {
        assert_eq!(info.encoding.trim_start_matches("ggml_").to_uppercase(), expected["type"]);
        assert_eq!(
            json!(Vec::from_iter(info.shape.iter().rev())),
            expected["dims_innermost_first"]
        );
        let (bytes, values) = match file.read(&info.name).unwrap() {
            Stored::Plain(data) => (data.as_bytes().to_vec(), data.iter::<f32>().collect()),
            Stored::Packed(packed) => {
                let rows = info.shape.iter().rev().skip(1).product();
                let matrix = packed.reshape(&[rows, *info.shape.last().unwrap()]).unwrap();
                let tensor = PackedTensor::<2>::from_host(matrix, device).unwrap();
                (tensor.to_host_async().await.unwrap().to_ggml().unwrap(), decoded(&tensor).await)
            }
            other => panic!("{other:?}"),
        };
        outputs = outputs
            .and(&format!("{}.bytes", info.name), bytes)
            .and(&format!("{}.y", info.name), values);
    }
    outputs
}
