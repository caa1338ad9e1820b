//! A matmul with its norm, bias, activation, gate and residual, against the same steps in `f64`.

use cubecl::ir::FloatKind;
use cubequant::{Activation, Error, Fused, Packed, Result, device, reference, testing};
use rstest_reuse::apply;

use crate::{
    backend::{Backend, Executor, backends, read, upload},
    data::{Input, Storage, layout},
};

const EPSILON: f32 = 0.01;

fn activated(x: f64, activation: Option<Activation>) -> f64 {
    // The normal distribution's mass from 0 to x, by the midpoint rule.
    let mass = || {
        let density = |at: f64| (-at * at / 2.0).exp() / std::f64::consts::TAU.sqrt();
        (0..400).map(|step| density(x * (f64::from(step) + 0.5) / 400.0) * x / 400.0).sum::<f64>()
    };
    let cubic = (2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3));
    match activation {
        None => x,
        Some(Activation::Relu) => x.max(0.0),
        Some(Activation::Silu) => x / (1.0 + (-x).exp()),
        Some(Activation::Gelu) => x * (0.5 + mass()),
        Some(_) => 0.5 * x * (1.0 + cubic.tanh()),
    }
}

fn run(
    executor: &Executor,
    input: &Input,
    weight: &Packed,
    fused: Fused<&Input>,
) -> Result<Vec<f32>> {
    match executor {
        Executor::Host(host) => host.fused_matmul(
            &input.values,
            input.shape[0],
            weight,
            &fused.map(|given| &given.values[..]),
        ),
        Executor::Device(client) => {
            let (weight, fused) =
                (device::upload(client, weight)?, fused.map(|given| upload(client, given)));
            Ok(read(
                client,
                &device::fused_matmul(client, &upload(client, input), &weight, &fused)?,
            ))
        }
    }
}

/// `shape` is the input's rows, then the weight's rows and columns.
fn check(backend: Backend, scheme: &str, shape: [usize; 3], dtype: FloatKind, steps: &Fused<()>) {
    for executor in backend.executors().iter().filter(|executor| executor.dtypes().contains(&dtype))
    {
        check_on(executor, scheme, shape, dtype, steps);
    }
}

fn check_on(
    executor: &Executor,
    scheme: &str,
    shape: [usize; 3],
    dtype: FloatKind,
    steps: &Fused<()>,
) {
    let [rows, weight_rows, cols] = shape;
    let outputs = if steps.is_gated { weight_rows / 2 } else { weight_rows };
    let size = (cols as f32).sqrt().recip();
    let weights: Vec<_> =
        testing::random(0, weight_rows * cols).iter().map(|w| 2.0 * size * w).collect();
    let weight =
        reference::quantize(&weights, &layout(scheme, &[weight_rows, cols]), None).unwrap();
    let random =
        |seed, shape: &[usize]| Input::random(seed, shape).held_as(dtype, Storage::Pitched);
    let (input, gain) = (random(1, &[rows, cols]), random(2, &[cols]));
    let (bias, residual) = (random(3, &[weight_rows]), random(4, &[rows, outputs]));
    let fused = Fused {
        norm: steps.norm.map(|_| (&gain, EPSILON)),
        bias: steps.bias.map(|()| &bias),
        activation: steps.activation,
        is_gated: steps.is_gated,
        residual: steps.residual.map(|()| &residual),
    };
    let actual = run(executor, &input, &weight, fused).unwrap();
    assert_eq!(actual.len(), rows * outputs);

    let decoded = reference::dequantize(&weight);
    let budget = match executor.precision(dtype, rows) {
        FloatKind::BF16 => 2e-2,
        FloatKind::F16 | FloatKind::TF32 => 2.5e-3,
        _ => 1e-4,
    };
    for (row, values) in input.values.chunks(cols).enumerate() {
        let mut values: Vec<f64> = values.iter().map(|&x| x.into()).collect();
        if steps.norm.is_some() {
            let rms = (values.iter().map(|x| x * x).sum::<f64>() / cols as f64
                + f64::from(EPSILON))
            .sqrt();
            values.iter_mut().zip(&gain.values).for_each(|(x, &gain)| *x *= f64::from(gain) / rms);
        }
        let sum = |col: usize| {
            let products =
                values.iter().zip(&decoded[col * cols..]).map(|(x, &w)| x * f64::from(w));
            products.sum::<f64>() + steps.bias.map_or(0.0, |()| bias.values[col].into())
        };
        // A large case is checked at the ends and along the way.
        for col in (0..outputs).step_by(outputs.div_ceil(40) | 1).chain([outputs - 1]) {
            let at = row * outputs + col;
            let up = if steps.is_gated { sum(outputs + col) } else { 1.0 };
            let added = steps.residual.map_or(0.0, |()| residual.values[at].into());
            let expected = activated(sum(col), steps.activation) * up + added;
            // An error in either sum is multiplied by the other.
            let size = (1.0 + sum(col).abs()) * (1.0 + up.abs()) + added.abs();
            let is_close = (f64::from(actual[at]) - expected).abs() <= budget * size;
            assert!(
                is_close,
                "{scheme} {shape:?} {dtype:?} {steps:?} [{at}]: {}, expected {expected}",
                actual[at]
            );
        }
    }
}

fn everything() -> Fused<()> {
    let (norm, activation) = (Some(((), EPSILON)), Some(Activation::Silu));
    Fused { norm, bias: Some(()), activation, is_gated: true, residual: Some(()) }
}

#[apply(backends)]
fn each_step_works_alone(backend: Backend) {
    let none = Fused::default;
    let activations = [Activation::Relu, Activation::Gelu, Activation::GeluTanh];
    let others = [
        Fused { norm: Some(((), EPSILON)), ..none() },
        Fused { bias: Some(()), ..none() },
        Fused { residual: Some(()), ..none() },
    ];
    for steps in activations
        .map(|activation| Fused { activation: Some(activation), ..none() })
        .iter()
        .chain(&others)
    {
        check(backend, "q4_0", [1, 21, 96], FloatKind::F32, steps);
    }
}

#[apply(backends)]
fn all_steps_work_together_at_any_shape(backend: Backend) {
    for (scheme, shape) in [
        ("q4_0", [1, 42, 576]),
        ("uint3-g20", [1, 6, 77]),
        ("uint3-g20", [3, 6, 77]),
        ("uint4-g32", [5, 70, 4100]),
        ("int4-g128", [1, 2050, 2176]),
    ] {
        check(backend, scheme, shape, FloatKind::F32, &everything());
    }
}

/// These reach each of a GPU's tiles, and the cubes that divide a row's columns.
#[rstest::rstest]
#[cfg_attr(feature = "wgpu", ignore = "slow in software", case::wgpu(Backend::Wgpu))]
#[cfg_attr(feature = "cuda", ignore = "needs an NVIDIA GPU", case::cuda(Backend::Cuda))]
#[cfg(any(feature = "wgpu", feature = "cuda"))]
fn large_matmuls_take_all_steps(#[case] backend: Backend) {
    for shape in [[1, 4100, 4096], [16, 4100, 1024], [64, 260, 4096], [300, 8200, 512]] {
        check(backend, "q4_0", shape, FloatKind::BF16, &everything());
        check(backend, "q4_0", shape, FloatKind::F16, &Fused { is_gated: false, ..everything() });
    }
}

#[apply(backends)]
fn an_operand_of_the_wrong_shape_is_named(backend: Backend) {
    let weight = reference::quantize(&[1.0; 96], &layout("q8_0", &[3, 32]), None).unwrap();
    let wrong = &Input::random(0, &[5]);
    for (name, fused) in [
        ("norm's gain", Fused { norm: Some((wrong, 0.0)), ..Fused::default() }),
        ("bias", Fused { bias: Some(wrong), ..Fused::default() }),
        ("residual", Fused { residual: Some(wrong), ..Fused::default() }),
        ("weight", Fused { is_gated: true, ..Fused::default() }),
    ] {
        let result = run(&backend.executors()[0], &Input::random(1, &[1, 32]), &weight, fused);
        let (Error::Shape { tensor, .. } | Error::Length { tensor, .. }) = result.unwrap_err()
        else {
            panic!("expected an error about the shape of the {name}");
        };
        assert_eq!(tensor, name);
    }
}
