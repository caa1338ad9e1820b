//! What a browser must do beyond the vectors: load layers from bytes, run them packed, and refuse what
//! it cannot do. Each check panics if it fails.

use std::io::Cursor;

use burn::{
    nn::{
        EmbeddingConfig, Linear, LinearConfig,
        conv::Conv1dConfig,
        transformer::{TransformerEncoderConfig, TransformerEncoderInput},
    },
    prelude::*,
};
use burn_cubequant::{
    Checkpoint, Error, Layout, NameMap, Packed, Stored,
    cubequant::{self, reference, testing},
    llm::{Decoder, Generator, Pretrained},
    prelude::*,
};

use crate::tensors::{scheme, tensor, values};

/// Every width, and each kind of element, scale and zero point.
const SCHEMES: &str = "uint1-g32 int2-g16 uint3-g32 q4_0 uint4-g32 q4_k q5_0 q6_k int7-g32 q8_0 \
                       uint8-channel nf4-g64 mxfp4 e4m3-channel f16";
/// Flex may round these weights' levels to int8.
const ROUNDED_AGAIN: [&str; 3] = ["int7-g32", "nf4-g64", "e4m3-channel"];

fn layer(weight: Packed, device: &Device) -> Result<Linear, Error> {
    let &[outputs, inputs] = weight.layout().shape() else { panic!("it must be a matrix") };
    let mut file = Checkpoint::new();
    file.insert("weight", Stored::Packed(weight))?;
    let empty = LinearConfig::new(inputs, outputs).with_bias(false).init(device);
    Ok(file.load(empty, &NameMap::new())?)
}

/// `forward` and `qforward` against sums in `f64`. With `fuses`, neither may decode the weight.
pub async fn multiply_packed(device: &Device, fuses: bool) {
    // Large enough for Flex to round its input to int8.
    let [outputs, inputs] = [261, 512];
    for name in SCHEMES.split(' ') {
        let layout = Layout::new(&scheme(name), &[outputs, inputs]).unwrap();
        // Scales of `f16` are subnormal in the first row.
        let mut floats = testing::random(1, outputs * inputs);
        floats[..inputs].iter_mut().for_each(|value| *value *= 1e-4);
        let packed = reference::quantize(&floats, &layout, None).unwrap();
        let (weight, layer) = (reference::dequantize(&packed), layer(packed, device).unwrap());
        for rows in [1, 2, 20] {
            // Each block of 32 reaches 127, so int8 holds them exactly.
            let code = |at: usize| if at % 32 == 5 { 127 } else { (at * at % 251) as i32 - 125 };
            let floats = Vec::from_iter((0..rows * inputs).map(|at| code(at) as f32));
            let input = tensor(&floats, [rows, inputs], device);
            let calls = [
                ("forward", 1e-5, layer.forward(input.clone())),
                (
                    "qforward",
                    if ROUNDED_AGAIN.contains(&name) { 4e-3 } else { 1e-5 },
                    layer.qforward(input),
                ),
            ];
            for (call, tolerance, output) in calls {
                let output = values(output).await;
                assert_eq!(output.len(), rows * outputs);
                for (at, actual) in output.into_iter().enumerate() {
                    let pairs = floats[at / outputs * inputs..]
                        .iter()
                        .zip(&weight[at % outputs * inputs..]);
                    let terms = pairs.take(inputs).map(|(&x, &w)| f64::from(x) * f64::from(w));
                    let (sum, size) =
                        terms.fold((0.0, 0.0), |(sum, size), term| (sum + term, size + term.abs()));
                    let is_close = (f64::from(actual) - sum).abs() <= tolerance * size;
                    assert!(
                        is_close,
                        "{call} of {rows} rows at {name}: [{at}] is {actual}, expected {sum}"
                    );
                }
            }
        }
        let usage = layer.packed_usage()["weight"];
        assert_eq!((usage.packed, usage.decoded), if fuses { (6, 0) } else { (3, 3) }, "{name}");
    }
}

/// Stock layers in floats, as a model has beside its packed ones, against the same on Flex.
pub async fn run_floats(device: &Device) {
    let config = TransformerEncoderConfig::new(64, 128, 2, 1);
    let flex = &Device::flex();
    let (encoder, convolution) = (config.init(flex), Conv1dConfig::new(64, 64, 3).init(flex));
    for rows in [3, 40] {
        let floats = testing::random(2, rows * 64);
        let mut outputs = Vec::new();
        for device in [flex, device] {
            let input = tensor(&floats, [1, 64, rows], device);
            let tokens = convolution.clone().to_device(device).forward(input).swap_dims(1, 2);
            let encoder = encoder.clone().to_device(device);
            outputs.push(values(encoder.forward(TransformerEncoderInput::new(tokens))).await);
        }
        testing::compare_within(&outputs[1], &outputs[0], |_| 1e-3).unwrap();
    }
}

/// The first release's file has a calibrated input, whose state must load without a read from the device.
pub async fn load_calibrated_input(device: &Device) {
    let bytes = include_bytes!("../../../tests/fixtures/version-1.safetensors");
    let table = EmbeddingConfig::new(3, 2).init(device);
    let linear = |inputs| LinearConfig::new(inputs, 1).init(device);
    let empty = (table.clone(), table, linear(4), linear(32), linear(2));
    let file = Checkpoint::from_reader(Cursor::new(bytes)).unwrap();
    let model = file.load(empty, &NameMap::new()).unwrap();
    // The input's range is 0 to 255, so 0.6 rounds to 1 and 300 is clipped.
    let output = model.4.qforward(tensor(&[0.6, 300.], [1, 2], device));
    assert_eq!(values(output).await, [127. - 255. + 0.25]);
}

/// Tiny models that llama.cpp converted give transformers' logits, packed and in floats, through each
/// kind of cache.
pub async fn generate_by_architecture(device: &Device) {
    /// The fixtures have this many logits, of about 1.5, for each of these tokens.
    const KEPT: usize = 32;
    let tokens = Vec::from_iter((0..24).map(|index| (index * 37 + 11) % 320));
    macro_rules! fixture {
        ($name:literal, $file:literal) => {{
            let bytes = include_bytes!(concat!("../../../tests/owners/models/", $name, "/", $file));
            Checkpoint::from_reader(Cursor::new(bytes)).unwrap()
        }};
        ($name:literal) => {
            ($name, fixture!($name, "model.gguf"), fixture!($name, "expected.safetensors"))
        };
    }
    for (name, file, expected) in
        [fixture!("llama"), fixture!("qwen3_moe"), fixture!("gemma3_text")]
    {
        let expected = expected.decoder("gguf").unwrap();
        // As `f16`, the weights run packed and are all but exact.
        let packed =
            file.clone().quantize(&Recipe::uniform(Scheme::f16()), &Device::flex()).unwrap();
        let [packed, floats] = [packed, file]
            .map(|file| Pretrained::new(file).unwrap().load(tokens.len(), device).unwrap());
        // A coarser cache could send a token to another expert.
        let runs = [(&packed, "f16", 0.03), (&floats, "f16", 0.03), (&packed, "int8-g8", 0.1)];
        for (model, cache, tolerance) in runs.into_iter().take(if name == "llama" { 3 } else { 2 })
        {
            let decoder = Decoder::new(model.clone()).unwrap();
            let mut generator = Generator::new(decoder, &cache.parse().unwrap()).unwrap();
            for step in [&tokens[..19]].into_iter().chain(tokens[19..].chunks(1)) {
                let logits = generator.logits_async(step).await.unwrap();
                let end = generator.cache.lengths()[0] * KEPT;
                for (actual, wanted) in logits.iter().zip(&*expected.read(end - KEPT..end).unwrap())
                {
                    let is_close = (actual - wanted).abs() <= tolerance;
                    assert!(
                        is_close,
                        "{name} with a cache of {cache}: {actual}, expected {wanted}"
                    );
                }
            }
        }
    }
}

/// For WebGPU with its default limits.
pub fn refuse_on_webgpu(device: &Device) {
    let layout = Layout::new(&scheme("int8-channel"), &[8193, 16384]).unwrap();
    let (codes, params) = (vec![0; layout.code_words()], vec![0; layout.param_words()]);
    let error = layer(Packed::from_words(layout, codes, params).unwrap(), device).unwrap_err();
    let Error::Tensor { name, cause, .. } = &error else { panic!("{error}") };
    let Error::Kernel(cubequant::Error::TooLarge { limit, .. }) = **cause else {
        panic!("{error}")
    };
    assert_eq!((&name[..], limit), ("weight", 128 << 20));

    let floats = LinearConfig::new(32, 32).init(device);
    let error = Error::from(floats.quantize(&Recipe::new(scheme("q4_0"))).unwrap_err());
    assert!(error.to_string().contains("waits for the GPU"), "{error}");
}
