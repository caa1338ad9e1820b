//! The tensor operations, against the scalar reference and Burn's dense ones.

use burn::{
    prelude::*,
    tensor::{IntDType, module::linear},
};
use burn_cubequant::{Layout, Scales, cubequant::reference, prelude::*};
use rstest_reuse::apply;

use crate::common::{
    assert_close, backends, decoded, device, dtypes, random, scheme, tensor, tuning_backends,
    values,
};

#[apply(backends)]
fn every_type_and_view_gives_the_reference_codes(backend: &str) {
    let device = &device(backend);
    for (dtype, name) in
        dtypes(device).into_iter().zip(["uint4-g8", "int3-2x5", "int8-axis1", "uint16"])
    {
        let whole = random(0, [3, 10, 20], device).cast(dtype);
        let views = [
            whole.clone(),
            whole.clone().permute([2, 0, 1]),
            whole.clone().slice(s![1.., 2..7, 3..]),
            whole.clone().flip([1]),
            whole.slice(s![.., 4..5, ..]).expand([3, 6, 20]),
        ];
        for view in views {
            let layout = Layout::new(&scheme(name), &view.dims()).unwrap();
            let expected = reference::quantize(&values(view.clone()), &layout, None).unwrap();
            let packed = view.clone().quantize_to(&scheme(name)).unwrap();
            assert_eq!(packed.to_host().unwrap(), expected, "{name} {dtype:?}");
            let faked = view.clone().fake_quantize(&scheme(name)).unwrap();
            assert_eq!(
                (faked.dtype(), packed.dequantize().unwrap().dtype()),
                (view.dtype(), view.dtype())
            );
            assert_eq!(values(faked), decoded(&packed), "{name} {dtype:?}");
        }
    }
}

#[apply(backends)]
fn scales_serve_another_batch_size(backend: &str) {
    let device = &device(backend);
    let (min, max) = (tensor(&[-7., 0.], [2], device), tensor(&[1., 14.], [2], device));
    let from_range = Scales::from_range(&scheme("int4-axis1"), [1, 2], min, max).unwrap();
    let fitted = tensor(&[-7., 14.], [1, 2], device).fit_scales(&scheme("int4-axis1")).unwrap();
    for scales in [from_range, fitted] {
        assert_eq!(scales.to_params().unwrap().scales, [1., 2.]);
        let input = tensor(&[2.2, 9., 9., 2.2, -9., -99.], [3, 2], device);
        assert_eq!(values(input.fake_quantize_with(&scales).unwrap()), [2., 8., 7., 2., -7., -14.]);
    }
}

#[apply(tuning_backends)]
fn the_matmul_takes_any_rank_and_a_transposed_weight(backend: &str) {
    let device = &device(backend);
    let weight = random(1, [24, 40], device).quantize_to(&scheme("uint4-g16")).unwrap();
    for weight in [weight.clone(), weight.transpose()] {
        let (dense, inputs) = (weight.dequantize().unwrap().transpose(), weight.dims()[1]);
        let vector = random(2, [inputs], device);
        assert_close(
            vector.clone().matmul_packed(&weight).unwrap(),
            linear(vector, dense.clone(), None),
        );
        let batch = random(3, [2, 3, 5, inputs], device).swap_dims(0, 2);
        assert_close(batch.clone().matmul_packed(&weight).unwrap(), linear(batch, dense, None));
    }
}

#[apply(backends)]
fn gather_equals_select_on_the_decoded_matrix(backend: &str) {
    let device = &device(backend);
    let table = random(4, [30, 21], device).quantize_to(&scheme("int6-g8")).unwrap();
    for table in [table.clone(), table.transpose()] {
        for dtype in
            [IntDType::I32, IntDType::I64].into_iter().filter(|&dtype| device.supports_dtype(dtype))
        {
            let rows = Tensor::<1, Int>::from_data([20, 0, 7, 7], device).cast(dtype);
            let expected = table.dequantize().unwrap().select(0, rows.clone());
            assert_eq!(values(table.gather(rows).unwrap()), values(expected));
        }
    }
}

#[apply(backends)]
fn views_of_a_transposed_tensor_follow_the_decoded_one(backend: &str) {
    let packed = random(5, [4, 32], &device(backend)).quantize_to(&scheme("int4-g8")).unwrap();
    assert_eq!(decoded(&packed.clone().reshape([2, 8, 8]).unwrap()), decoded(&packed));
    let packed = packed.transpose();
    assert_eq!(packed.to_host().unwrap().layout().block(), [8, 1]);
    assert_eq!(decoded(&packed.clone().reshape([4, 8, 4]).unwrap()), decoded(&packed));
    let expected = packed.dequantize().unwrap().slice([8..20, 1..3]);
    assert_eq!(decoded(&packed.slice([8..20, 1..3]).unwrap()), values(expected));
}

#[cfg(feature = "flex")]
#[apply(backends)]
fn a_packed_tensor_moves_between_backends(backend: &str) {
    let (there, flex) = (&device(backend), &device("flex"));
    let packed = random(6, [9, 33], flex).quantize_to(&scheme("uint3-g16")).unwrap();
    let moved = packed.clone().to_device(there).unwrap();
    assert_eq!((&moved.device(), decoded(&moved)), (there, decoded(&packed)));
    assert_eq!(moved.to_device(flex).unwrap().to_host().unwrap(), packed.to_host().unwrap());
}

#[apply(backends)]
fn empty_tensors_pass_through(backend: &str) {
    let device = &device(backend);
    let empty = Tensor::<2>::zeros([0, 8], device);
    let packed = empty.clone().quantize_to(&scheme("uint4-g4")).unwrap();
    assert_eq!((packed.dims(), packed.bytes(), decoded(&packed)), ([0, 8], 0, vec![]));
    assert!(values(empty.clone().fake_quantize(&scheme("int8")).unwrap()).is_empty());
    let weight = random(7, [3, 8], device).quantize_to(&scheme("int8")).unwrap();
    let output = empty.matmul_packed(&weight).unwrap();
    assert_eq!((output.dims(), values(output)), ([0, 3], vec![]));
}

#[cfg(feature = "autodiff")]
#[apply(tuning_backends)]
fn gradients_equal_those_of_the_dense_matmul(backend: &str) {
    let device = &device(backend).autodiff();
    let weight = random(8, [12, 32], device).quantize_to(&scheme("int4-g16")).unwrap();
    let gradient = |forward: &dyn Fn(Tensor<3>) -> Tensor<3>| {
        let input = random(9, [2, 3, 32], device).require_grad();
        input
            .grad(&(forward(input.clone()) * random(10, [2, 3, 12], device)).sum().backward())
            .unwrap()
    };
    // Fitted scales clip nothing, so fake-quant passes the whole gradient.
    let packed =
        gradient(&|x| x.fake_quantize(&scheme("int8-g8")).unwrap().matmul_packed(&weight).unwrap());
    assert_close(packed, gradient(&|x| linear(x, weight.dequantize().unwrap().transpose(), None)));
}

/// CUDA pads such rows, in Burn's tensors and in ours.
#[apply(backends)]
fn long_ragged_rows_pass_through_burns_operations(backend: &str) {
    let (input, scheme) = (random(9, [2, 3, 77], &device(backend)), &scheme("uint4-g16"));
    let layout = Layout::new(scheme, &input.dims()).unwrap();
    let expected = reference::fake_quantize(&values(input.clone()), &layout, None).unwrap();
    let decoded = input.clone().quantize_to(scheme).unwrap().dequantize().unwrap();
    for output in [decoded, input.fake_quantize(scheme).unwrap()] {
        assert_eq!(values(output.clone()), expected);
        assert_eq!(values(-(-output).reshape([77, 6])), expected);
    }
}
