//! Bad input gives a typed error, and the caller's buffers are respected.

use cubequant::{Error, Host, Layout, Packed, Params};
use rstest::rstest;

use crate::data::layout;

#[rstest]
fn a_scale_must_be_finite_and_positive(
    #[values(0.0, -1.0, f32::NAN, f32::INFINITY, 1e-45)] scale: f32,
) {
    let error = Params::new([1.0, scale]).pack(&layout("int8-channel", &[2, 4])).unwrap_err();
    assert!(matches!(error, Error::Scale { index: 1, .. }), "{error}");
}

#[rstest]
#[case("int8-f16", Params::new([1e5]), "scales[0]: expected a finite value from 5.9604645e-8 to 6.5504e4, got 1e5")]
#[case("int8-channel", Params::new([1.0]), "scales: expected 2 elements, got 1")]
#[case("uint4", Params::new([1.0]).with_zero_points([1, 2]), "zero_points: expected 1 elements, got 2")]
#[case("uint4", Params::new([1.0]).with_zero_points([16]), "zero_points[0]: expected a value from 0 to 15, got 16")]
#[case("int4", Params::new([1.0]).with_zero_points([1]), "zero_points[0]: expected a value from 0 to 0, got 1")]
#[case("uint4-offset", Params::new([1.0]), "offsets: expected 1 elements, got 0")]
#[case("nvfp4", Params::new([1.0; 2]), "outer_scales: expected 1 elements, got 0")]
#[case("nvfp4", Params::new([449.0; 2]), "scales[0]: expected a finite value from 0e0 to 4.48e2, got 4.49e2")]
fn bad_parameters_are_named(#[case] scheme: &str, #[case] params: Params, #[case] message: &str) {
    assert_eq!(params.pack(&layout(scheme, &[2, 4])).unwrap_err().to_string(), message);
}

#[rstest]
#[case("int4", &[0, -8], "codes[1]: expected a value from -7 to 7, got -8")]
#[case("int4", &[i32::MAX, 0], "codes[0]: expected a value from -7 to 7, got 2147483647")]
#[case("f16", &[0x7c00, 0], "codes[0]: expected a value from 0 to 31743, got 31744")]
#[case("int4", &[0], "codes: expected 2 elements, got 1")]
fn bad_codes_are_named(#[case] scheme: &str, #[case] codes: &[i32], #[case] message: &str) {
    let error = Packed::from_codes(layout(scheme, &[2]), codes, &Params::new([1.0])).unwrap_err();
    assert_eq!(error.to_string(), message);
}

#[rstest]
fn a_scheme_needs_its_axes(
    #[values("int8-axis2", "int8-2x2x2", "int8-axis18446744073709551615")] scheme: &str,
) {
    let error = Layout::new(&scheme.parse().unwrap(), &[4, 4]).unwrap_err();
    assert!(matches!(error, Error::Axis { .. }) && error.to_string().contains("[4, 4]"), "{error}");
}

#[rstest]
fn a_range_does_not_give_every_scheme_its_scales(
    #[values("binary", "q8_0", "nvfp4")] scheme: &str,
) {
    let error = cubequant::reference::params_from_range(&[0.0], &[1.0], &layout(scheme, &[16]))
        .unwrap_err();
    assert!(error.to_string().contains("need a block's values"), "{error}");
}

#[test]
fn an_absurd_shape_is_refused() {
    let error = Layout::new(&"int8".parse().unwrap(), &[usize::MAX, usize::MAX, 3]).unwrap_err();
    assert!(matches!(error, Error::TooLarge { .. }));
}

#[test]
fn the_host_checks_every_slice() {
    let (host, layout) = (Host::new(), layout("uint4-g4", &[2, 8]));
    let length = |tensor, expected, actual| Some(Error::length(tensor, expected, actual));
    let packed = host.quantize(&[1.0; 16], &layout, None).unwrap();
    assert_eq!(host.quantize(&[1.0; 15], &layout, None).err(), length("input", 16, 15));
    assert_eq!(host.quantize(&[1.0; 16], &layout, Some(&[0])).err(), length("parameters", 3, 1));
    assert_eq!(host.dequantize_into(&packed, &mut [0.0; 17]).err(), length("output", 16, 17));
    assert_eq!(host.matmul(&[0.0; 9], 1, &packed).err(), length("input", 8, 9));
    assert_eq!(Packed::from_words(layout, vec![0], vec![0; 3]).err(), length("code words", 2, 1));
    let error = host.gather(&packed, &[2]).unwrap_err();
    assert_eq!(error.to_string(), "indices[0]: expected a value from 0 to 1, got 2");
}

#[cfg(any(feature = "wgpu", feature = "cpu", feature = "cuda"))]
mod on_devices {
    use cubecl::{
        ir::{FloatKind, IntKind},
        std::tensor::TensorHandle,
    };
    use cubequant::{Error, device, reference};
    use rstest_reuse::apply;

    use crate::{
        backend::{Backend, GAP, devices, read, upload},
        data::{Input, Storage, assert_same, layout},
    };

    #[apply(devices)]
    fn operands_are_checked_before_a_launch(backend: Backend) {
        let (client, layout) = (&backend.client(), &layout("uint4-g4", &[2, 8]));
        let input = upload(client, &Input::random(0, &[2, 8]));
        let other = upload(client, &Input::random(0, &[8, 2]));
        let packed = device::quantize(client, &input, layout, None).unwrap();

        let error = device::dequantize_into(client, &packed, &other).unwrap_err();
        assert_eq!(error.to_string(), "output: expected shape [2, 8], got [8, 2]");
        assert!(matches!(
            device::matmul(client, &other, &packed),
            Err(Error::Shape { tensor: "input", .. })
        ));
        let integers = device::dequantize(client, &packed, IntKind::I32.into());
        assert!(matches!(integers, Err(Error::UnsupportedType { tensor: "output", .. })));
        let by_floats = device::gather(client, &packed, &input, FloatKind::F32.into());
        assert!(matches!(by_floats, Err(Error::UnsupportedType { tensor: "indices", .. })));
        let short = device::fake_quantize(client, &input, layout, Some(&client.empty(4)));
        assert!(matches!(short, Err(Error::Length { tensor: "parameters", expected: 3, .. })));
        let past_its_buffer =
            TensorHandle::new(input.handle.clone(), [2, 8], [1 << 20, 1], input.dtype);
        assert!(matches!(
            device::choose_qparams(client, &past_its_buffer, layout),
            Err(Error::Length { tensor: "input", .. })
        ));
        let huge = device::check_layout(client, &crate::data::layout("int2", &[1 << 16, 1 << 16]));
        assert!(matches!(huge, Err(Error::TooLarge { .. })));
    }

    #[apply(devices)]
    fn dequantize_into_leaves_the_gaps_alone(backend: Backend) {
        let (client, input) = (&backend.client(), Input::random(0, &[3, 4]));
        let packed = reference::quantize(&input.values, &layout("int4-g2", &[3, 4]), None).unwrap();
        let output = upload(client, &input.held_as(FloatKind::F32, Storage::Pitched));
        device::dequantize_into(client, &device::upload(client, &packed).unwrap(), &output)
            .unwrap();

        let buffer =
            read(client, &TensorHandle::new_contiguous([3, 12], output.handle, output.dtype));
        let rows = reference::dequantize(&packed);
        let expected: Vec<_> = rows.chunks(4).flat_map(|row| [row, &[GAP; 8]].concat()).collect();
        assert_same(&buffer, &expected, "buffer");
    }

    #[apply(devices)]
    fn a_row_out_of_range_gathers_as_nan(backend: Backend) {
        let packed =
            reference::quantize(&[7.0, 7.0, -7.0, 1.0], &layout("int4", &[2, 2]), None).unwrap();
        let rows = backend.executors()[0].gather(&packed, &[-1, 1, 2]);
        assert_same(&rows, &[f32::NAN, f32::NAN, -7.0, 1.0, f32::NAN, f32::NAN], "rows");
    }
}
