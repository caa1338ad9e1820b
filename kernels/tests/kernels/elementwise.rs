//! Choosing qparams, quantize, dequantize, fake-quant and gather.

use cubecl::ir::FloatKind;
use cubequant::{Layout, Params, reference, testing};
use rand::{RngExt, seq::IndexedRandom};
use rstest::rstest;
use rstest_reuse::apply;

use crate::{
    backend::{Backend, Executor, backends, sample, sweeps},
    data::{Input, STORAGES, assert_same, assert_same_words, layout, rng, rounded},
};

/// Holds every element-wise kernel equal to the reference, down to the padding bits.
pub fn check(executor: &Executor, input: &Input, layout: &Layout, params: Option<&[u32]>) {
    let Input { values, shape, dtype, storage } = input;
    let what = |kernel| format!("{kernel} of {} {shape:?} {dtype:?} {storage:?}", layout.scheme());
    let expected = reference::quantize(values, layout, params).unwrap();
    let (expected_codes, expected_params) = expected.clone().into_words();
    let (codes, stored) = executor.quantize(input, layout, params).into_words();
    assert_same_words(&stored, &expected_params, &what("parameters"));
    assert_same_words(&codes, &expected_codes, &what("codes"));

    let decoded = rounded(reference::dequantize(&expected), *dtype);
    assert_same(&executor.dequantize(&expected, *dtype), &decoded, &what("dequantize"));

    let upstream = Input::random(9, shape).held_as(*dtype, *storage);
    let [faked, passed] = executor.fake_quantize([input, &upstream], layout, params);
    let nan_kept: Vec<_> =
        values.iter().zip(decoded).map(|(&x, y)| if x.is_nan() { x } else { y }).collect();
    assert_same(&faked, &nan_kept, &what("fake-quant"));
    assert_same(
        &passed,
        &reference::gradient(values, &upstream.values, layout, params).unwrap(),
        &what("gradient"),
    );
}

pub fn check_on(backend: Backend, input: &Input, scheme: &str) {
    for executor in backend.executors() {
        check(&executor, input, &layout(scheme, &input.shape), None);
    }
}

#[apply(backends)]
fn every_width_equals_the_reference(backend: Backend) {
    for bits in [1, 2, 3, 4, 5, 6, 7, 8, 16] {
        check_on(backend, &Input::random(bits, &[37, 77]), &format!("uint{bits}-g32"));
        if bits > 1 {
            check_on(backend, &Input::random(bits, &[5, 256]), &format!("int{bits}-g128"));
        }
    }
    for scheme in ["f16", "bf16"] {
        check_on(backend, &Input::random(0, &[9, 35]), scheme);
    }
}

/// The host scans up to 16 at once, so a row has a whole batch, one more block and a short one.
#[test]
fn blocks_that_are_scanned_together_equal_the_reference() {
    for side in [16, 32, 64, 128] {
        let cols = 17 * side + 5;
        let rows = testing::awkward_rows(cols).into_iter().map(|row| row.1);
        let values = Vec::from_iter(rows.chain([testing::random(0, 3 * cols)]).flatten());
        let shape = [values.len() / cols, cols];
        let input = Input::new(values, &shape);
        for scheme in
            [format!("int4-g{side}"), format!("uint4-g{side}"), format!("uint4-g{side}-offset")]
        {
            check_on(Backend::Host, &input, &scheme);
        }
    }
}

/// The host compares bits as integers, in an order for each sign. A NaN would win in just one of them.
#[rstest]
fn a_lone_nan_hides_neither_end_of_its_block(
    #[values(f32::NAN, -f32::NAN)] nan: f32,
    #[values(-9.0, 0.0, 9.0)] centre: f32,
) {
    let mut input = Input::random(6, &[2, 2048]);
    input.values.iter_mut().for_each(|value| *value += centre);
    input.values[1024 + 19 * 32 + 5] = nan;
    for scheme in ["int4-g32", "uint4-g32", "uint3-g16", "q4_0", "uint4-g32-offset"] {
        check_on(Backend::Host, &input, scheme);
    }
}

/// With scales that they did not choose, infinities and NaN meet the host's loops for whole vectors.
#[test]
fn awkward_values_with_ordinary_scales_equal_the_reference() {
    let cols = 141;
    let values = Vec::from_iter(testing::awkward_rows(cols).into_iter().flat_map(|row| row.1));
    let shape = [values.len() / cols, cols];
    let schemes = "int4-g16 uint4-g32 uint3-g64 int2-g32 uint2-g64 uint8-channel int8-full \
        int8-axis1 uint4-axis1 uint16-axis1 nf4-g64 e2m1-g32";
    for scheme in schemes.split_whitespace() {
        let layout = layout(scheme, &shape);
        let params = reference::choose_qparams(&testing::random(0, values.len()), &layout).unwrap();
        for executor in Backend::Host.executors() {
            check(&executor, &Input::new(values.clone(), &shape), &layout, Some(&params));
        }
    }
}

/// The host takes 8,192 columns at a time. Only the second lot has a scale near the least float.
#[test]
fn a_subnormal_value_is_zero_in_a_column_of_any_scale() {
    let mut input = Input::random(5, &[3, 8192 + 37]);
    for (row, value) in input.values.chunks_mut(8192 + 37).zip([1e-38, -1.1e-38, 1.3e-38]) {
        (row[5], row[8200]) = (value * 1e3, value);
    }
    for scheme in ["int8-axis1", "uint4-axis1"] {
        check_on(Backend::Host, &input, scheme);
    }
}

/// From 16 MB the host's stores bypass the cache. Rows of this length start at every alignment.
#[test]
fn a_large_ragged_output_equals_the_reference() {
    for scheme in ["uint4-g32", "nf4-g64", "int2-g128", "uint8-axis1"] {
        check_on(Backend::Host, &Input::random(8, &[1031, 4099]), scheme);
    }
}

#[apply(sweeps)]
fn random_schemes_shapes_strides_and_types_equal_the_reference(backend: Backend, stride: usize) {
    for executor in backend.executors() {
        for seed in sample(0..48, stride) {
            let rng = &mut rng(seed);
            let rank = rng.random_range(1..=5);
            let mut shape: Vec<_> = (1..rank).map(|_| rng.random_range(1..7)).collect();
            shape.push(*[1, 3, 8, 20, 33, 64, 130, 1100].choose(rng).unwrap());
            let sides: Vec<_> =
                shape.iter().map(|&size| rng.random_range(1..=size + 1).to_string()).collect();
            let granularity = match rng.random_range(0..4) {
                0 => String::new(),
                1 => format!("-axis{}", rng.random_range(0..rank)),
                2 if rank > 1 => format!("-{}", sides.join("x")),
                _ => format!("-g{}", [1, 3, 4, 16, 48].choose(rng).unwrap()),
            };
            let scheme = format!(
                "{}{granularity}-{}-{}",
                ["int2", "uint3", "int4", "uint4", "int6", "int8", "uint8", "int16"]
                    .choose(rng)
                    .unwrap(),
                ["symmetric", "full", "noclip", "affine"].choose(rng).unwrap(),
                ["f32", "f16", "bf16"].choose(rng).unwrap(),
            );
            let (dtype, storage) =
                (*executor.dtypes().choose(rng).unwrap(), *STORAGES.choose(rng).unwrap());
            let input = Input::random(seed, &shape).held_as(dtype, storage);
            let layout = layout(&scheme, &shape);
            check(&executor, &input, &layout, None);
            let expected = reference::choose_qparams(&input.values, &layout).unwrap();
            assert_same_words(&executor.choose_qparams(&input, &layout), &expected, &scheme);
        }
    }
}

#[apply(backends)]
fn large_blocks_equal_the_reference(backend: Backend) {
    let input = Input::random(1, &[70, 4200]);
    for scheme in ["uint8", "int8-channel", "uint4-axis1", "int4-64x128", "uint8-g3000"] {
        check_on(backend, &input, scheme);
    }
    check_on(backend, &Input::random(2, &[2100, 1100]), "int4-channel");
    check_on(backend, &Input::random(3, &[3, 70_001]), "int8-channel");
}

#[apply(backends)]
fn ties_and_their_neighbours_round_as_ieee_division_does(backend: Backend) {
    let (rows, cols) = (512, 384);
    for (scheme, reach) in [("int4-channel", 9), ("int8-channel", 130), ("int16-channel", 32_770)] {
        let rng = &mut rng(reach as u64);
        let scales: Vec<f32> =
            (0..rows).map(|_| f32::from_bits(rng.random_range(1 << 23..254 << 23))).collect();
        let mut values = Vec::new();
        for scale in &scales {
            for _ in 0..cols / 3 {
                let tie = (rng.random_range(-reach..reach) as f32 + 0.5) * scale;
                values.extend([tie.next_down(), tie, tie.next_up()]);
            }
        }
        let layout = layout(scheme, &[rows, cols]);
        let params = Params::new(scales).pack(&layout).unwrap();
        for executor in backend.executors() {
            check(&executor, &Input::new(values.clone(), &[rows, cols]), &layout, Some(&params));
        }
    }
}

/// The host divides by a 16-bit scale in two operations. Each row has every tie of one such scale.
#[rstest]
fn ties_of_every_short_scale_round_as_ieee_division_does(
    #[values(("bf16", 128), ("f16", 1024))] (scale_type, count): (&str, usize),
    #[values(("int4", -7, 7), ("int8", -127, 127), ("uint8", 0, 255))] codes: (&str, i32, i32),
) {
    let (element, bottom, top) = codes;
    let scales = Vec::from_iter((0..count).map(|index| 1.0 + index as f32 / count as f32));
    let ties = |&scale: &f32| {
        let ties = (bottom..top).map(move |code| (code as f32 + 0.5) * scale);
        // The last value makes the scale the one that is fitted.
        ties.flat_map(|tie| [tie.next_down(), tie, tie.next_up()]).chain([top as f32 * scale])
    };
    let values = Vec::from_iter(scales.iter().flat_map(ties));
    let shape = [count, values.len() / count];
    let (input, layout) =
        (Input::new(values, &shape), layout(&format!("{element}-channel-{scale_type}"), &shape));
    let params = reference::choose_qparams(&input.values, &layout).unwrap();
    let fitted = reference::quantize(&input.values, &layout, None).unwrap().params();
    assert_eq!(fitted.scales, scales);
    for executor in Backend::Host.executors() {
        check(&executor, &input, &layout, None);
        check(&executor, &input, &layout, Some(&params));
    }
}

/// Both ends are ties that round up, so the top is past the codes of the scale fitted to it.
#[apply(backends)]
fn a_fitted_range_may_still_saturate(backend: Backend) {
    let values = [-3.5, 11.5, 0.0, f32::NAN].repeat(24);
    check_on(backend, &Input::new(values, &[3, 32]), "uint4-g32");
}

#[apply(backends)]
fn fitted_scales_are_exact_at_every_magnitude(backend: Backend) {
    let rng = &mut rng(4);
    let mut values = Vec::new();
    for _ in 0..20_000 {
        let peak = f32::from_bits(rng.random_range(0..0x7f80_0000));
        values.extend([peak, -peak * rng.random_range(0.0..1.0f32), peak / 3.0, 0.0]);
    }
    let input = Input::new(values, &[20_000, 4]);
    for scheme in ["int8-channel", "uint8-channel", "uint3-channel-f16", "int4-channel-noclip-bf16"]
    {
        check_on(backend, &input, scheme);
    }
}

#[apply(backends)]
fn awkward_blocks_stay_finite(backend: Backend) {
    let rows = [
        [0.0; 8],
        [-0.0; 8],
        [3.0; 8],
        [-3.0; 8],
        [1e-30, -2e-30, 0.0, 1e-31, 3e-30, 0.0, 0.0, 0.0],
        [1e-40, -1e-42, 1.2e-38, 0.0, 0.0, 0.0, 0.0, 0.0],
        [f32::MAX, f32::MIN, 3e38, -1e38, 1.0, 0.0, 0.0, 0.0],
        [f32::INFINITY, f32::NEG_INFINITY, 1.0, -1.0, 0.0, 0.0, 0.0, 0.0],
        [f32::NAN, -f32::NAN, 7.0, -1.0, 2.0, 0.0, 0.0, 0.0],
    ];
    let input = Input::new(rows.concat(), &[rows.len(), 8]);
    for scheme in [
        "int2-g8",
        "int4-channel",
        "uint4-g8",
        "uint8-g8-f16",
        "uint1-channel-full",
        "uint16-axis1",
        "f16",
        "bf16",
    ] {
        check_on(backend, &input, scheme);
        let packed =
            reference::quantize(&input.values, &layout(scheme, &input.shape), None).unwrap();
        let decoded = reference::dequantize(&packed);
        assert!(packed.params().scales.iter().all(|scale| scale.is_normal()), "{scheme}");
        assert!(decoded.iter().all(|value| value.is_finite()), "{scheme}");
        assert_eq!(decoded[..16], [0.0; 16], "{scheme}");
        assert_eq!(decoded[64..66], [0.0; 2], "{scheme}");
    }
}

#[test]
fn the_error_is_at_most_half_a_step() {
    let input = Input::random(5, &[40, 64]);
    for scheme in ["int2-g16", "int4-g16", "int8-g16-f16", "int8-g16-noclip", "int16-g16"] {
        let packed =
            reference::quantize(&input.values, &layout(scheme, &input.shape), None).unwrap();
        let scales = packed.params().scales;
        for (index, (x, y)) in input.values.iter().zip(reference::dequantize(&packed)).enumerate() {
            assert!(
                (x - y).abs() <= 0.5 * scales[index / 16] + x.abs() * f32::EPSILON,
                "{scheme} [{index}]"
            );
        }
    }
}

#[apply(backends)]
fn empty_and_scalar_tensors_work(backend: Backend) {
    for shape in [&[0][..], &[0, 8], &[3, 0], &[2, 0, 5]] {
        for scheme in ["uint8", "int4-channel", "int4-g32"] {
            check_on(backend, &Input::random(0, shape), scheme);
        }
    }
    check_on(backend, &Input::new(vec![-2.5], &[]), "int8");
}

/// One element to a unit would need more than the 65,535 cubes of a dispatch axis.
#[apply(backends)]
fn twenty_million_elements_are_all_reached(backend: Backend) {
    let executor = &backend.executors()[0];
    let input = Input::random(6, &[20_000_003]);
    for scheme in ["uint8", "int4-g1"] {
        let layout = layout(scheme, &input.shape);
        let expected = reference::quantize(&input.values, &layout, None).unwrap();
        assert!(executor.quantize(&input, &layout, None) == expected, "{scheme}");
        let decoded = reference::dequantize(&expected);
        assert_same(&executor.dequantize(&expected, FloatKind::F32), &decoded, scheme);
        assert_same(&executor.fake_quantize([&input; 2], &layout, None)[0], &decoded, scheme);
    }
}

#[apply(backends)]
fn gather_gives_the_rows_asked_for(backend: Backend) {
    for (scheme, rows, cols) in
        [("int4-g32", 50, 96), ("uint3-4x8", 50, 1101), ("int8-axis1", 50, 20), ("bf16", 1, 7)]
    {
        let input = Input::random(7, &[rows, cols]);
        let packed =
            reference::quantize(&input.values, &layout(scheme, &input.shape), None).unwrap();
        let decoded = reference::dequantize(&packed);
        let indices = [49, 0, 7, 7, 31].map(|row| row % rows as i32);
        let expected = indices.map(|row| &decoded[row as usize * cols..][..cols]).concat();
        for executor in backend.executors() {
            assert_same(&executor.gather(&packed, &indices), &expected, scheme);
            assert!(executor.gather(&packed, &[]).is_empty());
        }
    }
}
