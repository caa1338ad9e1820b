//! Every format, in every kernel, against the reference.

use cubecl::ir::FloatKind;
use cubequant::{Host, Packed, Params, reference, testing};
use rand::{RngExt, seq::IndexedRandom};
use rstest_reuse::apply;

use crate::{
    backend::{Backend, backends, sample, slow_backends, sweeps},
    data::{Input, STORAGES, Storage, assert_same, assert_same_words, layout, rng, rounded},
    elementwise::{check, check_on},
    matmul,
};

fn names() -> impl Iterator<Item = String> {
    testing::schemes().into_iter().map(String::from)
}

/// An element with a granularity and options that it takes.
fn random_scheme(seed: u64) -> String {
    let rng = &mut rng(seed);
    let (wide, bytes) = (["f32", "f16", "bf16"], ["f32", "f16", "e4m3", "plain_e4m3"]);
    let powers = ["f16", "e4m3", "e8m0", "e8m0-ceil", "e8m0-rceil"];
    let elements: [(&str, &[&str]); 13] = [
        ("e4m3", &powers),
        ("e5m2", &powers),
        ("e2m3", &["e8m0-even", "bf16"]),
        ("e2m1", &powers),
        ("int8", &powers),
        ("nf4", &bytes),
        ("table(-3,-1,0.5,1,2)", &bytes),
        ("uint3-offset", &wide),
        ("uint8-offset", &wide),
        ("binary", &wide),
        ("bitnet", &wide),
        ("ternary", &wide),
        ("ternary-threshold=0.4", &wide),
    ];
    let (element, scales) = elements[seed as usize % elements.len()];
    let granularity =
        ["", "-channel", "-axis1", "-g3", "-g16", "-g64", "-3x8"].choose(rng).unwrap();
    let is_stochastic = rng.random_bool(0.3) && !element.starts_with("ternary");
    let seed = if is_stochastic { format!("-seed={seed}") } else { String::new() };
    format!("{element}{granularity}-{}{seed}", scales.choose(rng).unwrap())
}

fn random_input(seed: u64, dtypes: &[FloatKind]) -> Input {
    let rng = &mut rng(seed + 1000);
    let mut shape: Vec<_> = (0..rng.random_range(1..3)).map(|_| rng.random_range(1..7)).collect();
    shape.push(*[5, 48, 96, 257, 576, 1100].choose(rng).unwrap());
    Input::random(seed, &shape)
        .held_as(*dtypes.choose(rng).unwrap(), *STORAGES.choose(rng).unwrap())
}

#[apply(sweeps)]
fn every_format_equals_the_reference_and_stays_finite_on_awkward_rows(
    backend: Backend,
    stride: usize,
) {
    let rows = testing::awkward_rows(576).into_iter().map(|row| row.1);
    let values: Vec<_> = rows.chain([testing::random(0, 9 * 576)]).flatten().collect();
    let input = Input::new(values.clone(), &[values.len() / 576, 576]);
    for scheme in sample(names(), stride) {
        check_on(backend, &input, &scheme);
        check_on(backend, &Input::random(1, &input.shape), &scheme);
        let packed = reference::quantize(&values, &layout(&scheme, &input.shape), None).unwrap();
        let decoded = reference::dequantize(&packed);
        assert!(decoded.iter().all(|value| value.is_finite()), "{scheme}");
        assert_eq!(decoded[..2 * 576], [0.0; 2 * 576], "{scheme}");
        for executor in backend.executors() {
            let expected = [&decoded[14 * 576..][..576], &decoded[4 * 576..][..576]].concat();
            assert_same(&executor.gather(&packed, &[14, 4]), &expected, &scheme);
        }
    }
}

#[apply(slow_backends)]
fn random_options_shapes_strides_and_types_equal_the_reference(
    backend: Backend,
    #[values(0, 1, 2, 3)] quarter: usize,
) {
    let standard = names().filter(|name| name.contains('_'));
    let schemes: Vec<_> = (0..39).map(random_scheme).chain(standard).collect();
    for executor in backend.executors() {
        for (seed, scheme) in (0..).zip(&schemes).skip(quarter).step_by(4) {
            let input = random_input(seed, &executor.dtypes());
            let layout = layout(scheme, &input.shape);
            let fitted = reference::choose_qparams(&input.values, &layout).unwrap();
            assert_same_words(&executor.choose_qparams(&input, &layout), &fitted, scheme);
            check(&executor, &input, &layout, (seed % 3 == 0).then_some(&fitted));
        }
    }
}

#[apply(backends)]
fn blocks_that_many_units_share_equal_the_reference(backend: Backend) {
    let mut input = Input::random(2, &[70, 4201]);
    input.values.iter_mut().for_each(|value| *value += 5.0);
    input.values[..4201].fill(f32::NAN);
    for scheme in [
        "binary",
        "ternary",
        "ternary-axis1",
        "bitnet-64x128",
        "uint8-offset",
        "uint4-axis1-offset",
        "nvfp4",
    ] {
        check_on(backend, &input, scheme);
    }
}

/// Values of few bits put the search on exact ties, where one fused operation would show.
#[apply(backends)]
fn the_search_breaks_ties_alike(backend: Backend) {
    let values = rounded(testing::random(4, 1 << 20), FloatKind::BF16);
    for scheme in ["q3_k", "q4_k"] {
        let (input, layout) =
            (Input::new(values.clone(), &[1024, 1024]), layout(scheme, &[1024, 1024]));
        let expected = reference::choose_qparams(&values, &layout).unwrap();
        for executor in backend.executors() {
            assert_same_words(&executor.choose_qparams(&input, &layout), &expected, scheme);
        }
    }
}

#[apply(backends)]
fn empty_tensors_work_in_every_format(backend: Backend) {
    for scheme in names() {
        for shape in [[0, 8], [3, 0]] {
            check_on(backend, &Input::random(0, &shape), &scheme);
        }
    }
}

#[apply(backends)]
fn every_code_of_every_element_round_trips(backend: Backend) {
    let float = |sign: i32, top: i32| (0..=top).chain(sign..=sign + top).collect::<Vec<_>>();
    let levels: Vec<_> = (0..200).map(|level| (level * level - 900).to_string()).collect();
    let table = format!("table({})", levels.join(","));
    let mut elements = vec![
        ("f16".into(), float(0x8000, 0x7bff)),
        // Subnormal inputs count as zero.
        (
            "bf16".into(),
            float(0x8000, 0x7f7f).into_iter().filter(|code| code & 0x7f80 > 0).collect(),
        ),
        ("e5m2".into(), float(0x80, 0x7b)),
        ("e4m3".into(), float(0x80, 0x7e)),
        ("e3m2".into(), float(0x20, 0x1f)),
        ("e2m3".into(), float(0x20, 0x1f)),
        ("e2m1".into(), float(8, 7)),
        ("nf4".into(), (0..16).collect()),
        (table, (0..200).collect()),
        ("binary".into(), vec![0, 1]),
        ("ternary".into(), vec![-1, 0, 1]),
        ("iq4_nl".into(), (0..16).collect()),
        ("tq2_0".into(), vec![-1, 0, 1]),
    ];
    elements
        .extend((1..=8).chain([16]).map(|bits| (format!("uint{bits}"), (0..1 << bits).collect())));
    for (scheme, codes) in elements {
        let layout = layout(&scheme, &[codes.len()]);
        let packed = Packed::from_codes(layout.clone(), &codes, &Params::new([1.0])).unwrap();
        let params = packed.clone().into_words().1;
        for executor in backend.executors() {
            let values = executor.dequantize(&packed, FloatKind::F32);
            let again =
                executor.quantize(&Input::new(values, layout.shape()), &layout, Some(&params));
            assert!(again.codes() == codes, "{scheme}");
        }
    }
}

#[apply(sweeps)]
fn every_format_multiplies_one_row_and_a_batch_within_budget(backend: Backend, stride: usize) {
    for executor in backend.executors() {
        let dtypes = executor.dtypes();
        for (index, scheme) in sample(names().enumerate(), stride) {
            let shapes = [([1 + index % 2, 576], index), ([1, 2368], 2), ([19, 576], index / 2)];
            for (shape, dtype) in shapes {
                let input =
                    Input::random(1, &shape).held_as(dtypes[dtype % dtypes.len()], Storage::Dense);
                matmul::check(&executor, &input, &scheme, 45);
            }
        }
    }
}

/// Enough rows of enough columns for the tiles that large matrices get.
#[apply(backends)]
fn large_matrices_multiply_within_budget(backend: Backend) {
    let executor = &backend.executors()[0];
    let input = Input::random(5, &[1, 2048])
        .held_as(*executor.dtypes().get(1).unwrap_or(&FloatKind::F32), Storage::Dense);
    for scheme in ["nf4-g64", "uint2-g16-offset-f16", "uint3-g16"] {
        matmul::check(executor, &input, scheme, 6400);
    }
}

#[apply(slow_backends)]
fn random_options_and_ragged_shapes_multiply_within_budget(backend: Backend) {
    let standard = names().filter(|name| name.contains("_k") || name == "nvfp4");
    let schemes: Vec<_> = (100..126).map(random_scheme).chain(standard).collect();
    for executor in backend.executors() {
        for (seed, scheme) in (200..).zip(&schemes) {
            matmul::check(&executor, &random_input(seed, &executor.dtypes()), scheme, 37);
        }
    }
}

#[test]
fn parameters_pack_as_they_unpack() {
    for scheme in names() {
        let layout = layout(&scheme, &[3, 576]);
        let packed = Host::new().quantize(&testing::random(3, 3 * 576), &layout, None).unwrap();
        assert!(
            Packed::from_codes(layout, &packed.codes(), &packed.params()) == Ok(packed),
            "{scheme}"
        );
    }
}

#[test]
fn the_comparisons_can_fail() {
    let weight = Packed::from_codes(layout("int4", &[1, 2]), &[1, 2], &Params::new([1.0])).unwrap();
    let compare =
        |actual: f32, dtype| testing::compare_matmul(&[actual], &[1.0, 1.0], &weight, dtype);
    assert!(compare(3.0, FloatKind::F32).is_ok() && compare(3.01, FloatKind::BF16).is_ok());
    assert!(compare(3.0001, FloatKind::F32).is_err() && compare(3.02, FloatKind::BF16).is_err());
    let message = testing::compare(&[1.0, f32::NAN], &[1.0, 2.0]).unwrap_err().to_string();
    assert_eq!(message, "actual[1]: expected 2e0 within 0e0, got NaN");
}
