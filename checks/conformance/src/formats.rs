//! The cases for small floats, NF4 and ggml's blocks, in this crate's terms.

use burn::{prelude::*, tensor::FloatDType};
use burn_cubequant::{Layout, Params, Scales, cubequant::Packed, prelude::*};
use safetensors::Dtype;

use crate::tensors::{decoded, dtypes, from_codes, scheme, tensor, values};
use crate::vectors::{Case, Outputs};

/// The types whose parameters ggml searches for. Ours must do no worse.
const SEARCHED: [&str; 7] = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"];

fn matrix(case: &Case, device: &Device) -> Tensor<2> {
    let (x, cols) = (case.input("x").floats(), *case.input("x").shape.last().unwrap());
    tensor(&x, [x.len() / cols, cols], device)
}

fn element(case: &Case) -> &str {
    case.params["format"].as_str().unwrap().trim_end_matches("fn")
}

async fn quantized(case: &Case, name: &str, device: &Device) -> (Packed, Vec<f32>) {
    let x = matrix(case, device);
    let packed = x.clone().quantize_to(&scheme(name)).unwrap();
    assert_eq!(
        values(x.fake_quantize(&scheme(name)).unwrap()).await,
        decoded(&packed).await,
        "{}",
        case.name
    );
    (packed.to_host_async().await.unwrap(), decoded(&packed).await)
}

pub async fn decode(case: &Case, device: &Device) -> Outputs {
    let codes = case.input("codes").integers();
    let name =
        format!("{}{}", element(case), if element(case) == "e2m1" { "" } else { "-overflow" });
    Outputs::default()
        .and("y", decoded(&from_codes(&name, [codes.len()], &codes, &[1.0], device)).await)
}

pub async fn encode(case: &Case, device: &Device) -> Outputs {
    let name = format!(
        "{}{}",
        element(case),
        if case.params["saturate"] == true { "" } else { "-overflow" }
    );
    let x = matrix(case, device);
    let one = Scales::new(&scheme(&name), x.dims(), &Params::new([1.0]), device).unwrap();
    let packed = x.quantize_with(&one).unwrap();
    Outputs::default()
        .and("codes", packed.to_host_async().await.unwrap().codes())
        .and("y", decoded(&packed).await)
}

/// The scales of 8 bits, as they are stored.
fn with_scale_codes(packed: Packed, y: Vec<f32>) -> Outputs {
    let outputs = Outputs::default().and("codes", packed.codes()).and("y", y);
    let (params, words) = (packed.params(), packed.into_words().1);
    let bytes = bytemuck::cast_slice::<_, u8>(&words)[..params.scales.len()].to_vec();
    outputs.and("scale_codes", bytes).and("tensor_scale", params.outer_scales)
}

pub async fn mx(case: &Case, device: &Device) -> Outputs {
    let name =
        format!("{}-g32-e8m0-{}", element(case), case.params["scale_rounding"].as_str().unwrap());
    let (packed, y) = quantized(case, &name, device).await;
    with_scale_codes(packed, y)
}

pub async fn nvfp4(case: &Case, device: &Device) -> Outputs {
    let name = if case.name.ends_with("two_level") { "nvfp4" } else { "e2m1-g16-plain_e4m3" };
    let (packed, y) = quantized(case, name, device).await;
    with_scale_codes(packed, y)
}

pub async fn nf4(case: &Case, device: &Device) -> Outputs {
    let (packed, y) = quantized(case, "nf4-g64-f32", device).await;
    let dtype = match case.input("x").dtype {
        Dtype::F16 => FloatDType::F16,
        Dtype::BF16 => FloatDType::BF16,
        _ => FloatDType::F32,
    };
    let y = match dtypes(device).contains(&dtype) {
        true => {
            values(
                PackedTensor::<2>::from_host(packed.clone(), device)
                    .unwrap()
                    .dequantize_as(dtype)
                    .unwrap(),
            )
            .await
        }
        false => TensorData::from(&y[..]).convert_dtype(dtype.into()).iter::<f32>().collect(),
    };
    let codebook = decoded(&from_codes("nf4", [16], &Vec::from_iter(0..16), &[1.0], device)).await;
    // bitsandbytes pads with the code of zero.
    let pairs =
        packed.codes().chunks(2).map(|pair| pair[0] << 4 | pair.get(1).unwrap_or(&7)).collect();
    (Outputs::default().and("codebook", codebook).and("absmax", packed.params().scales))
        .and("codes", packed.codes())
        .and::<i32>("packed", pairs)
        .and("y", y)
}

pub async fn ggml_blocks(case: &Case, device: &Device) -> Outputs {
    let kind = case.params["type"].as_str().unwrap();
    let name = if kind == "MXFP4" { "ggml_mxfp4" } else { kind };
    let (ours, our_y) = quantized(case, name, device).await;
    let bytes: Vec<_> =
        case.output("blocks").integers().into_iter().map(|byte| byte as u8).collect();
    let layout = Layout::new(&scheme(name), &case.input("x").shape).unwrap();
    let theirs =
        PackedTensor::<2>::from_host(Packed::from_ggml(layout, &bytes).unwrap(), device).unwrap();
    let outputs = Outputs::default().and("y", decoded(&theirs).await);
    if !SEARCHED.contains(&kind) {
        return outputs.and("blocks", ours.to_ggml().unwrap());
    }
    let x = case.input("x").floats();
    let error = |y: &[f32]| x.iter().zip(y).map(|(x, y)| f64::from(x - y).powi(2)).sum::<f64>();
    let [our_error, their_error] = [&our_y, &case.output("y").floats()].map(|y| error(y));
    assert!(
        our_error <= their_error,
        "{}: the error is {our_error:e}, ggml's {their_error:e}",
        case.name
    );
    outputs.and("blocks", theirs.to_host_async().await.unwrap().to_ggml().unwrap())
}
