//! The packed matmul.

use anyhow::{Result, ensure};
use burn::tensor::{DType, Device, Tensor};
use burn_cubequant::{Layout, cubequant::reference, prelude::*};

use crate::{
    case::{Case, sampled_rows},
    timing::{random, rotation, select, time, values},
};

/// An input, and a weight of `[outputs, inputs]`.
fn operands(case: &Case, device: &Device) -> [Tensor<2>; 2] {
    [0, 1].map(|axis| random([case.shape[axis], case.shape[2]], case.dtype, device))
}

fn output_bytes(case: &Case) -> usize {
    case.shape[0] * case.shape[1] * case.dtype.size()
}

pub fn relative_error(actual: &[f32], expected: &[f32]) -> f32 {
    let noise: f32 = actual.iter().zip(expected).map(|(a, e)| (a - e).powi(2)).sum();
    (noise / expected.iter().map(|e| e * e).sum::<f32>()).sqrt()
}

fn check(case: &Case, input: &Tensor<2>, weight: &Tensor<2>, output: Tensor<2>) -> Result<()> {
    let rows = sampled_rows(case.shape[1]);
    let layout = Layout::new(&case.scheme, &[rows.len(), case.shape[2]])?;
    let weight = reference::quantize(&values(select(weight.clone(), 0, &rows))?, &layout, None)?;
    let expected = reference::matmul(&values(input.clone())?, case.shape[0], &weight)?;
    let actual = values(select(output, 1, &rows))?;
    let error = relative_error(&actual, &expected);
    let budget = match (case.dtype, case.shape[0]) {
        (DType::F32, ..=16) => 1e-4,
        // Hopper has the precision of TF32 here.
        (DType::F32, _) => 5e-4,
        _ => 4e-3,
    };
    ensure!(error <= budget, "the result is {error} from the reference's");
    Ok(())
}

/// The seconds of a call, and the bytes that it must read and write.
pub fn ours(case: &Case, device: &Device) -> Result<(f64, usize)> {
    let [input, weight] = operands(case, device);
    let bytes = Layout::new(&case.scheme, &case.shape[1..])?.bytes();
    let packed = weight.clone().quantize_to(&case.scheme)?.to_host()?;
    let weights = rotation(bytes, || PackedTensor::from_host(packed.clone(), device));
    let weights: Vec<_> = weights.into_iter().collect::<Result<_, _>>()?;
    let call = |weight: &PackedTensor<2>| input.clone().matmul_packed(weight);
    check(case, &input, &weight, call(&weights[0])?)?;
    let input_bytes = case.shape[0] * case.shape[2] * case.dtype.size();
    let seconds = time(device, &weights, output_bytes(case), call);
    Ok((seconds, bytes + input_bytes + output_bytes(case)))
}

/// The faster of the two layouts that Burn's `Linear` can have, for weights of `bits` a value.
fn stock(
    case: &Case,
    device: &Device,
    copy_rate: f64,
    bits: usize,
    hold: impl Fn(Tensor<2>) -> Tensor<2>,
) -> Option<f64> {
    let (outputs, inputs) = (case.shape[1], case.shape[2]);
    let (input, bytes) =
        (random([case.shape[0], inputs], case.dtype, device), outputs * inputs * bits / 8);
    let seconds = [false, true].map(|by_outputs| {
        let weights = rotation(bytes, || match by_outputs {
            true => hold(random([outputs, inputs], case.dtype, device)).transpose(),
            false => hold(random([inputs, outputs], case.dtype, device)),
        });
        time(device, &weights, output_bytes(case), |weight| input.clone().matmul(weight.clone()))
    });
    // A matmul that Burn cannot launch ends sooner than its weight could be read.
    let has_run = |seconds: &f64| *seconds > bytes as f64 / copy_rate / 2.0;
    seconds.into_iter().filter(has_run).reduce(f64::min)
}

pub fn stock_dense(case: &Case, device: &Device, copy_rate: f64) -> Option<f64> {
    stock(case, device, copy_rate, 8 * case.dtype.size(), |weight| weight)
}

pub fn stock_quantized(case: &Case, device: &Device, copy_rate: f64) -> Option<f64> {
    let scheme = case.stock_scheme()?;
    stock(case, device, copy_rate, case.scheme.bits(), |weight| weight.quantize_dynamic(&scheme))
}
