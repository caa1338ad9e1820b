//! Learned fake-quant with its backward pass, and the W8A8 linear layer.

use anyhow::{Result, ensure};
use burn::{
    module::Param,
    nn::Linear,
    tensor::{Device, Tensor},
};
use burn_cubequant::{
    Granularity, Layout, Scales,
    cubequant::{Host, W8A8Layer, reference, testing},
    prelude::*,
};

use crate::{
    case::{Case, sampled_rows},
    timing::{random, rotation, select, time, values},
};

/// The seconds of both passes, and their bytes: the input is read twice, and the output and its
/// gradient are written. Burn starts a backward pass by writing ones, which are read too.
pub fn learned(case: &Case, device: &Device) -> Result<(f64, usize)> {
    let (shape, scheme) = ([case.shape[0], case.shape[1]], &case.scheme);
    let (layout, bytes) = (Layout::new(scheme, &shape)?, shape[0] * shape[1] * case.dtype.size());
    let inputs = rotation(bytes, || random(shape, case.dtype, device));
    let (scales, zero_points) = (inputs[0].clone() * 0.5f32).fit_scales(scheme)?.to_tensors()?;
    // Joined once, as a quantizer holds them, so that the timed call has only the kernels.
    let scales = Tensor::cat([scales].into_iter().chain(zero_points).collect(), 0);
    let call = |input: &Tensor<2>| -> Result<_> {
        let input = Tensor::from_inner(input.clone()).require_grad();
        let scales = Tensor::from_inner(scales.clone()).require_grad();
        let learned = Scales::from_tensors(scheme, shape, scales.clone(), None)?;
        let output = input.clone().fake_quantize_with(&learned.with_gradient_factor(1.0))?;
        let grads = output.backward();
        Ok((output, input.grad(&grads), scales.grad(&grads)))
    };

    let (_, passed, sums) = call(&inputs[0])?;
    let params = reference::params_from_floats(&values(scales.clone().unsqueeze())?, &layout)?;
    let (input, ones) = (values(inputs[0].clone())?, vec![1.0; shape[0] * shape[1]]);
    let expected = Host::new().learned_gradients(&input, &ones, &layout, &params, 1.0)?;
    ensure!(
        passed.map(values).transpose()?.as_ref() == Some(&expected[0]),
        "the input's gradient is not the host's"
    );
    let sums = sums.map(|sums| values(sums.unsqueeze())).transpose()?.unwrap_or_default();
    let terms = layout.block().iter().product::<usize>() as f32;
    testing::compare_within(&sums, &expected[1], |_| 1e-4 * terms)?;
    Ok((time(device, &inputs, 2 * bytes, call), 6 * bytes))
}

/// From a float input to a float output, with a bias. The case's scheme is the input's: calibrated
/// if it has one scale, and else chosen for each token.
pub fn linear(case: &Case, device: &Device) -> Result<(f64, usize)> {
    let [rows, outputs, inputs] = [0, 1, 2].map(|axis| case.shape[axis]);
    let (input, weight) =
        (random([rows, inputs], case.dtype, device), random([outputs, inputs], case.dtype, device));
    let (bias, weights) =
        (random([1, outputs], case.dtype, device), "int8-channel".parse::<Scheme>()?);
    let activations = match case.scheme.granularity() {
        Granularity::Tensor => ActivationQuant::observed(case.scheme.clone(), Observer::MinMax),
        _ => ActivationQuant::dynamic(case.scheme.clone()),
    };
    let recipe = Recipe::new(weights.clone()).inputs("*", activations);
    let call = |layer: &Linear| layer.qforward(input.clone());
    let calibration = Calibration::new([()], |layer: &Linear, ()| call(layer));
    let layers = rotation(outputs * inputs, || {
        let (weight, bias) = (weight.clone().transpose(), bias.clone().squeeze_dim(0));
        let layer =
            Linear { weight: Param::from_tensor(weight), bias: Some(Param::from_tensor(bias)) };
        layer.quantize_calibrated(&recipe, &calibration).map(|(layer, _)| layer)
    });
    let layers: Vec<_> = layers.into_iter().collect::<Result<_, _>>()?;

    let sample = sampled_rows(outputs);
    let pack = |values: Vec<f32>, scheme| {
        reference::quantize(&values, &Layout::new(scheme, &[values.len() / inputs, inputs])?, None)
    };
    let operands = [
        pack(values(input.clone())?, &case.scheme)?,
        pack(values(select(weight.clone(), 0, &sample))?, &weights)?,
    ];
    let layer = W8A8Layer::linear(operands[0].layout(), operands[1].layout())?;
    let expected =
        reference::w8a8(&layer, operands.each_ref(), &values(select(bias.clone(), 1, &sample))?)?;
    let actual = values(select(call(&layers[0]), 1, &sample))?;
    testing::compare_within(&actual, &expected, |index| expected[index].abs() / 256.0)?;
    ensure!(layers[0].packed_usage()["weight"].integer == 1, "the layer did not run in integers");
    let floats = |cols: usize| rows * cols * case.dtype.size();
    Ok((
        time(device, &layers, floats(outputs), call),
        outputs * inputs + floats(inputs) + floats(outputs),
    ))
}
