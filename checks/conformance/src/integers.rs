//! The cases for integer schemes, in this crate's terms.

use burn::prelude::*;
use burn_cubequant::{Granularity, Mapping, Params, ScaleType, Scales, prelude::*};

use crate::tensors::{decoded, tensor, values};
use crate::vectors::{Case, Outputs};

/// Every tensor gets trailing axes of size 1 up to this rank, except where its own rank is tested.
pub const RANK: usize = 4;

macro_rules! by_rank {
    ($function:ident, $case:expr, $device:expr) => {
        match $case.input("x").shape.len() {
            0 | 1 => $function::<1>($case, $device).await,
            2 => $function::<2>($case, $device).await,
            3 => $function::<3>($case, $device).await,
            _ => $function::<RANK>($case, $device).await,
        }
    };
}

fn padded<const D: usize>(shape: &[usize]) -> [usize; D] {
    std::array::from_fn(|axis| shape.get(axis).copied().unwrap_or(1))
}

pub fn input<const D: usize>(case: &Case, role: &str, device: &Device) -> Tensor<D> {
    tensor(&case.input(role).floats(), padded(&case.input(role).shape), device)
}

fn axis(case: &Case, rank: usize) -> Option<usize> {
    case.params["axis"].as_i64().map(|axis| axis.rem_euclid(rank as i64) as usize)
}

/// A narrow range, such as -7 to 7, has no code for its lowest field.
fn is_narrow(case: &Case) -> bool {
    case.params["dtype"].as_str().unwrap().ends_with("_narrow")
}

pub fn scheme(case: &Case, rank: usize, mapping: Mapping) -> Scheme {
    let params = &case.params;
    let (low, high) = (params["qmin"].as_i64().unwrap(), params["qmax"].as_i64().unwrap());
    let bits = ((high - low).ilog2() + 1) as u8;
    let granularity =
        match (axis(case, rank), params["block_size"].as_u64(), params.get("block_shape")) {
            (_, _, Some(block)) => {
                Granularity::Block(serde_json::from_value(block.clone()).unwrap())
            }
            (Some(axis), Some(size), _) => Granularity::Block(
                (0..rank).map(|other| if other == axis { size as usize } else { 1 }).collect(),
            ),
            (Some(axis), ..) => Granularity::Axis(axis),
            (None, ..) => Granularity::Tensor,
        };
    let builder = if low < 0 { Scheme::signed(bits) } else { Scheme::unsigned(bits) };
    let builder = match params["eps"].as_f64() {
        Some(floor) => builder.min_scale(floor as f32),
        None => builder,
    };
    let mapping = if is_narrow(case) { Mapping::Symmetric } else { mapping };
    builder.granularity(granularity).mapping(mapping).scale_type(ScaleType::F32).build().unwrap()
}

fn given<const D: usize>(case: &Case, x: &Tensor<D>) -> Scales {
    let params = Params::new(case.input("scale").floats())
        .with_zero_points(case.input("zero_point").integers());
    Scales::new(&scheme(case, D, Mapping::Affine), x.dims(), &params, &x.device()).unwrap()
}

pub fn with_params(outputs: Outputs, params: Params) -> Outputs {
    outputs.and("scale", params.scales).and("zero_point", params.zero_points)
}

async fn outputs<const D: usize>(packed: PackedTensor<D>, faked: Tensor<D>) -> Outputs {
    assert_eq!(
        values(faked).await,
        decoded(&packed).await,
        "fake-quant differs from dequantize(quantize)"
    );
    let host = packed.to_host_async().await.unwrap();
    with_params(Outputs::default(), host.params())
        .and("codes", host.codes())
        .and("y", decoded(&packed).await)
}

pub async fn quantize_linear(case: &Case, device: &Device) -> Outputs {
    async fn run<const D: usize>(case: &Case, device: &Device) -> Outputs {
        let x = input::<D>(case, "x", device);
        let scales = given(case, &x);
        outputs(x.clone().quantize_with(&scales).unwrap(), x.fake_quantize_with(&scales).unwrap())
            .await
    }
    by_rank!(run, case, device)
}

pub async fn dynamic(case: &Case, device: &Device) -> Outputs {
    async fn run<const D: usize>(case: &Case, device: &Device) -> Outputs {
        let (x, scheme) = (input::<D>(case, "x", device), scheme(case, D, Mapping::Affine));
        outputs(x.clone().quantize_to(&scheme).unwrap(), x.fake_quantize(&scheme).unwrap()).await
    }
    by_rank!(run, case, device)
}

pub async fn fake_quant(case: &Case, device: &Device) -> Outputs {
    async fn run<const D: usize>(case: &Case, device: &Device) -> Outputs {
        let x = input::<D>(case, "x", device).require_grad();
        let y = x.clone().fake_quantize_with(&given(case, &x)).unwrap();
        let grads = (y.clone() * input(case, "grad_y", device)).sum().backward();
        Outputs::default()
            .and("y", values(y).await)
            .and("grad_x", values(x.grad(&grads).unwrap()).await)
    }
    by_rank!(run, case, &device.clone().autodiff())
}

/// After each batch, the parameters are those of all batches so far: from their range, and also
/// fitted to their values. The range itself is Burn's.
pub async fn min_max(case: &Case, device: &Device) -> Outputs {
    let batches = input::<{ RANK + 1 }>(case, "batches", device);
    let axis = axis(case, case.input("batches").shape.len() - 1);
    let mapping =
        if case.params["symmetric"] == true { Mapping::FullRange } else { Mapping::Affine };
    let scheme = scheme(case, RANK, mapping);
    let mut outputs = Outputs::default();
    for count in 1..=batches.dims()[0] {
        // The batches go last, so that the axis keeps its number.
        let seen = batches.clone().slice(0..count).permute([1, 2, 3, 4, 0]);
        let channels = axis.map_or(1, |axis| seen.dims()[axis]);
        let by_channel =
            seen.clone().swap_dims(0, axis.unwrap_or(0)).reshape([channels as i32, -1]);
        let (min, max) = (by_channel.clone().min_dim(1), by_channel.max_dim(1));
        let params = Scales::from_range(&scheme, seen.dims(), min.clone(), max.clone())
            .unwrap()
            .to_params_async()
            .await
            .unwrap();
        assert_eq!(seen.fit_scales(&scheme).unwrap().to_params_async().await.unwrap(), params);
        outputs = with_params(outputs, params)
            .and("min", values(min).await)
            .and("max", values(max).await);
    }
    outputs
}

pub async fn group(case: &Case, device: &Device) -> Outputs {
    let mapping = match case.params["mapping"].as_str().unwrap() {
        "ASYMMETRIC" => Mapping::Affine,
        "SYMMETRIC" => Mapping::FullRange,
        "SYMMETRIC_NO_CLIPPING_ERR" => Mapping::NoClipping,
        other => panic!("unknown mapping {other}"),
    };
    let scales = input::<2>(case, "x", device).fit_scales(&scheme(case, 2, mapping)).unwrap();
    with_params(Outputs::default(), scales.to_params_async().await.unwrap())
}
