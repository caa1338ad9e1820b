//! The gathered matmul, at the shapes of Qwen3-30B-A3B.

use anyhow::{Result, ensure};
use burn::tensor::{DType, Device, Int, Tensor};
use burn_cubequant::prelude::*;
use rand::{SeedableRng, rngs::StdRng, seq::index::sample};

use crate::{
    case::Case,
    timing::{random, rotation, time, values},
};

const EXPERTS: usize = 128;
const CHOSEN: usize = 8;

/// The seconds of a call, and the bytes of the experts that it is expected to read.
pub fn ours(case: &Case, device: &Device) -> Result<(f64, usize)> {
    let [tokens, outputs, inputs] = case.shape[..].try_into()?;
    let input = random([tokens, inputs], case.dtype, device).unsqueeze_dim::<3>(1);
    let packed =
        random([EXPERTS * outputs, inputs], case.dtype, device).quantize_to(&case.scheme)?;
    let share = 1.0 - (1.0 - CHOSEN as f64 / EXPERTS as f64).powi(tokens as i32);
    let (bytes, on_host) = ((share * packed.bytes() as f64) as usize, packed.to_host()?);
    let weights = rotation(packed.bytes(), || PackedTensor::from_host(on_host.clone(), device));
    let weights: Vec<PackedTensor<2>> = weights.into_iter().collect::<Result<_, _>>()?;

    let (rng, mut turns) = (&mut StdRng::seed_from_u64(0), weights.iter().cycle());
    let calls = rotation(bytes, || {
        let ids = (0..tokens).flat_map(|_| sample(rng, EXPERTS, CHOSEN)).map(|id| id as i32);
        let ids = Tensor::<1, Int>::from_data(&Vec::from_iter(ids)[..], device);
        (turns.next().unwrap_or(&packed), ids.reshape([tokens, CHOSEN]))
    });
    let call = |(weight, ids): &(&PackedTensor<2>, Tensor<2, Int>)| {
        weight.matmul_experts(EXPERTS, input.clone(), ids.clone())
    };

    // The last token's last expert, against its decoded rows.
    let id: i32 = calls[0].1.clone().slice([tokens - 1..tokens, CHOSEN - 1..CHOSEN]).into_scalar();
    let first = i64::from(id) * outputs as i64;
    let rows = values(packed.gather(Tensor::arange(first..first + outputs as i64, device))?)?;
    let token = values(input.clone().slice_dim(0, tokens - 1..).squeeze_dim(1))?;
    let actual = values(call(&calls[0])?.flatten(0, 1).slice_dim(0, tokens * CHOSEN - 1..))?;
    let expected = rows.chunks(inputs).map(|row| row.iter().zip(&token).map(|(w, x)| w * x).sum());
    let error = crate::matmul::relative_error(&actual, &Vec::from_iter(expected));
    ensure!(
        error <= if case.dtype == DType::F32 { 1e-3 } else { 6e-3 },
        "the result is {error} off"
    );

    Ok((time(device, &calls, tokens * CHOSEN * outputs * case.dtype.size(), call), bytes))
}
