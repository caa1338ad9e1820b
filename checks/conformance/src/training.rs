//! The cases for learned parameters and for observers.

use burn::prelude::*;
use burn_cubequant::{Mapping, Scales, prelude::*};

use crate::tensors::{tensor, values};
use crate::{
    integers::{RANK, input, scheme, with_params},
    vectors::{Case, Outputs},
};

pub async fn learnable(case: &Case, device: &Device) -> Outputs {
    let device = &device.clone().autodiff();
    let (scheme, factor) =
        (scheme(case, RANK, Mapping::Affine), case.params["grad_factor"].as_f64().unwrap() as f32);
    let (x, upstream) =
        (input::<RANK>(case, "x", device).require_grad(), input::<RANK>(case, "grad_y", device));
    let [scales, zeros] =
        ["scale", "zero_point"].map(|role| input::<1>(case, role, device).require_grad());
    let zero_points = scheme.has_zero_points().then(|| zeros.clone());
    let learned = Scales::from_tensors(&scheme, x.dims(), scales.clone(), zero_points).unwrap();
    let y = x.clone().fake_quantize_with(&learned.with_gradient_factor(factor)).unwrap();
    let grads = (y.clone() * upstream.clone()).sum().backward();
    let passed = x.grad(&grads).unwrap();
    // A narrow range has no zero point to learn. Its gradient would be that of the clipped values.
    let zero_grads = zeros.grad(&grads).unwrap_or_else(|| {
        let clipped = (upstream.inner() - passed.clone())
            .swap_dims(0, case.params["axis"].as_u64().unwrap_or(0) as usize);
        clipped.reshape([scales.dims()[0] as i32, -1]).sum_dim(1).squeeze_dim(1)
            * scales.clone().inner()
            * -factor
    });
    (Outputs::default().and("y", values(y).await).and("grad_x", values(passed).await))
        .and("grad_scale", values(scales.grad(&grads).unwrap()).await)
        .and("grad_zero_point", values(zero_grads).await)
}

async fn observe(case: &Case, observer: Observer, batches: Vec<Tensor<RANK>>) -> Outputs {
    let mapping =
        if case.params["symmetric"] == true { Mapping::FullRange } else { Mapping::Affine };
    let settings = ActivationQuant::observed(scheme(case, RANK, mapping), observer);
    let layer = settings.init_for(batches[0].dims(), &batches[0].device().autodiff()).unwrap();
    let mut outputs = Outputs::default();
    for batch in batches {
        // A pass of training observes as `calibrate` does, and never waits for the device.
        layer.forward(Tensor::from_inner(batch));
        let [min, max] = layer.observed_range().unwrap();
        outputs = with_params(outputs, layer.scales().unwrap().to_params_async().await.unwrap())
            .and("min", values(min).await)
            .and("max", values(max).await);
    }
    outputs
}

pub async fn moving_average(case: &Case, device: &Device) -> Outputs {
    let batches = input::<{ RANK + 1 }>(case, "batches", device)
        .iter_dim(0)
        .map(|batch| batch.squeeze_dim(0));
    observe(
        case,
        Observer::MovingAverage(case.params["averaging_constant"].as_f64().unwrap() as f32),
        batches.collect(),
    )
    .await
}

pub async fn histogram(case: &Case, device: &Device) -> Outputs {
    let pairs = case.input("values").floats().into_iter().zip(case.input("counts").integers());
    let all: Vec<_> = pairs.flat_map(|(value, count)| vec![value; count as usize]).collect();
    observe(case, Observer::Mse, vec![tensor(&all, [1, 1, 1, all.len()], device)]).await
}
