//! Learned parameters, their gradients, and histograms.

use cubecl::ir::FloatKind;
use cubequant::{HISTOGRAM_BINS, Host, Layout, Params, device, reference, testing};
use rstest::rstest;
use rstest_reuse::apply;

use crate::{
    backend::{Backend, Executor, backends, read, sample, sweeps, upload},
    data::{Input, STORAGES, assert_same, layout},
};

fn vector(values: &[f32]) -> Input {
    Input::new(values.to_vec(), &[values.len()])
}

impl Executor {
    fn learned_gradients(
        &self,
        [input, upstream]: [&Input; 2],
        layout: &Layout,
        params: &[u32],
    ) -> [Vec<f32>; 2] {
        match self {
            Self::Host(host) => host
                .learned_gradients(&input.values, &upstream.values, layout, params, 0.5)
                .unwrap(),
            Self::Device(client) => {
                let ([input, upstream], params) = (
                    [input, upstream].map(|own| upload(client, own)),
                    device::upload_words(client, params),
                );
                device::learned_gradients(client, &input, &upstream, layout, &params, 0.5)
                    .unwrap()
                    .map(|own| read(client, &own))
            }
        }
    }
}

fn check_gradients(executor: &Executor, scheme: &str, shape: &[usize], turn: usize) {
    let (layout, dtypes) = (layout(scheme, shape), executor.dtypes());
    let dtype = dtypes[turn % dtypes.len()];
    let [input, upstream] = [1, 2]
        .map(|seed| Input::random(seed, shape).held_as(dtype, STORAGES[turn / seed as usize % 4]));
    // Fitted to smaller values, so that some are clipped.
    let params = reference::choose_qparams(
        &input.values.iter().map(|x| 0.6 * x).collect::<Vec<_>>(),
        &layout,
    )
    .unwrap();
    let expected =
        reference::learned_gradients(&input.values, &upstream.values, &layout, &params, 0.5)
            .unwrap();
    let [passed, floats] = executor.learned_gradients([&input, &upstream], &layout, &params);
    assert_same(&passed, &expected[0], scheme);
    let terms = layout.block().iter().product::<usize>() as f32;
    let budget = |_| 1e-6 * terms * layout.scheme().levels().end().max(8.0);
    testing::compare_within(&floats, &expected[1], budget)
        .unwrap_or_else(|error| panic!("{scheme} {shape:?}: {error}"));
}

#[apply(backends)]
fn learned_gradients_equal_the_reference_at_any_granularity(backend: Backend) {
    let cases: [(&str, &[usize]); 12] = [
        ("uint4", &[700, 400]),
        ("int8-channel", &[5, 2100]),
        ("uint4-axis1", &[300, 37]),
        ("int3-axis1", &[3, 5, 7, 6]),
        ("uint2-g32-offset", &[9, 100]),
        ("uint4-32x1", &[70, 64]),
        ("int4-g6", &[4, 40]),
        ("uint8-3x8", &[2, 7, 20]),
        ("int4-channel", &[7, 1]),
        ("int8-g1", &[5]),
        ("uint4", &[0, 3]),
        ("uint4-g32", &[2, 0]),
    ];
    for executor in backend.executors() {
        for (turn, (scheme, shape)) in cases.into_iter().enumerate() {
            check_gradients(&executor, scheme, shape, turn);
        }
    }
}

fn scaled_schemes() -> impl Iterator<Item = String> {
    let schemes = testing::schemes().into_iter().map(|scheme| scheme.to_string());
    schemes.filter(|name| layout(name, &[1, 1]).param_floats().is_ok())
}

#[apply(sweeps)]
fn every_format_has_learned_gradients(backend: Backend, stride: usize) {
    for executor in backend.executors() {
        sample(scaled_schemes(), stride)
            .for_each(|scheme| check_gradients(&executor, &scheme, &[3, 320], 0));
    }
}

#[test]
fn fitted_parameters_come_back_from_their_floats() {
    for scheme in scaled_schemes() {
        let (layout, input) = (layout(&scheme, &[3, 320]), testing::random(0, 960));
        let floats = reference::params_to_floats(
            &reference::choose_qparams(&input, &layout).unwrap(),
            &layout,
        )
        .unwrap();
        let again = reference::params_to_floats(
            &reference::params_from_floats(&floats, &layout).unwrap(),
            &layout,
        )
        .unwrap();
        // A search need not give the largest scale the last multiple, and this does.
        let is_searched = scheme.contains("_k") || scheme == "iq4_xs";
        let peak = floats.iter().fold(0f32, |peak, own| peak.max(own.abs()));
        let budget =
            |index: usize| if is_searched { peak / 15.0 } else { 2e-7 * floats[index].abs() };
        testing::compare_within(&again, &floats, budget)
            .unwrap_or_else(|error| panic!("{scheme}: {error}"));
    }
}

#[rstest]
#[case("uint4-g2", [1.003, -1.0, 2.5, 99.0], [1.0, f32::MIN_POSITIVE, 2.0, 15.0])]
#[case("int4-g2-affine-f16", [1e9, f32::NAN, -20.0, -3.4], [65_504.0, 2f32.powi(-24), -8.0, -3.0])]
#[case("uint4-g2-offset", [0.5, 0.25, -1.003, 3.0], [0.5, 0.25, -1.0, 3.0])]
fn floats_round_to_what_the_scheme_can_store(
    #[case] scheme: &str,
    #[case] floats: [f32; 4],
    #[case] stored: [f32; 4],
) {
    let layout = layout(scheme, &[4]);
    let params = reference::params_from_floats(&floats, &layout).unwrap();
    assert_eq!(reference::params_to_floats(&params, &layout).unwrap(), stored);
}

#[cfg(any(feature = "wgpu", feature = "cpu", feature = "cuda"))]
#[apply(crate::backend::devices)]
fn any_floats_round_as_the_reference_rounds_them(backend: Backend) {
    let client = &backend.client();
    let awkward = testing::awkward_rows(5).into_iter().flat_map(|row| row.1);
    let all: Vec<_> = testing::random(3, 17).into_iter().chain(awkward).collect();
    for scheme in scaled_schemes() {
        let layout = layout(&scheme, &[5, 320]);
        let floats: Vec<_> =
            all.iter().copied().cycle().take(layout.param_floats().unwrap()).collect();
        let params =
            device::params_from_floats(client, &upload(client, &vector(&floats)), &layout).unwrap();
        let expected = reference::params_from_floats(&floats, &layout).unwrap();
        let words: Vec<u32> =
            bytemuck::pod_collect_to_vec(&client.read_one(params.clone()).unwrap());
        crate::data::assert_same_words(&words[..expected.len()], &expected, &scheme);
        let back = read(client, &device::params_to_floats(client, &params, &layout).unwrap());
        assert_same(&back, &reference::params_to_floats(&expected, &layout).unwrap(), &scheme);
    }
}

#[apply(backends)]
fn a_histogram_counts_each_finite_value_once(backend: Backend) {
    let odd = [f32::NAN, f32::INFINITY, -9.0, 1e30];
    let values: Vec<_> = (0..100 * HISTOGRAM_BINS)
        .map(|index| (index % HISTOGRAM_BINS) as f32 / 2.0 + 0.25)
        .chain(odd)
        .collect();
    let mut expected = vec![100; HISTOGRAM_BINS];
    (expected[0], expected[HISTOGRAM_BINS - 1]) = (101, 101);
    for executor in backend.executors() {
        let counts: Vec<u32> = match &executor {
            Executor::Host(host) => host.histogram(&values, [0.0, 1024.0]),
            Executor::Device(client) => {
                let input = upload(client, &vector(&values).held_as(FloatKind::F32, STORAGES[2]));
                let counts =
                    device::histogram(client, &input, &upload(client, &vector(&[0.0, 1024.0])))
                        .unwrap();
                bytemuck::pod_collect_to_vec(&client.read_one(counts.handle).unwrap())
            }
        };
        assert_eq!(counts, expected);
    }
}

#[apply(backends)]
fn ranges_are_each_blocks_ends(backend: Backend) {
    let mut values: Vec<_> =
        (0..300_000).map(|index| (index + 5) as f32 * [1.0, -1.0, f32::NAN][index % 3]).collect();
    values[3] = f32::INFINITY;
    let (input, layout) = (Input::new(values, &[100_000, 3]), layout("int8-axis1", &[100_000, 3]));
    for executor in backend.executors() {
        let ends = match &executor {
            Executor::Host(host) => host.ranges(&input.values, &layout).unwrap(),
            Executor::Device(client) => {
                read(client, &device::ranges(client, &upload(client, &input), &layout).unwrap())
            }
        };
        assert_eq!([ends[0], ends[1], ends[3], ends[4]], [5.0, -300_003.0, f32::INFINITY, -6.0]);
        assert!(ends[2] > ends[5]);
    }
}

#[apply(backends)]
fn a_range_gives_its_scale_and_zero_point(backend: Backend) {
    let (layout, ends) = (layout("uint8-channel-f32", &[2, 4]), [[-10.0, -0.25], [500.0, 63.5]]);
    for executor in backend.executors() {
        let words = match &executor {
            Executor::Host(_) => reference::params_from_range(&ends[0], &ends[1], &layout).unwrap(),
            Executor::Device(client) => {
                let [min, max] = ends.map(|end| upload(client, &vector(&end)));
                let words = device::params_from_range(client, &min, &max, &layout).unwrap();
                bytemuck::pod_collect_to_vec(&client.read_one(words).unwrap())
            }
        };
        // They span 255 steps of 2 and of a quarter.
        let params = Params::unpack(&layout, &words[..layout.param_words()]).unwrap();
        assert_eq!((params.scales, params.zero_points), (vec![2.0, 0.25], vec![5, 1]));
    }
}

#[test]
fn the_hosts_learned_gradients_do_not_depend_on_its_threads() {
    let shape = [2100, 4096];
    let layout = layout("uint4", &shape);
    let [input, upstream] = [1, 2].map(|seed| testing::random(seed, shape[0] * shape[1]));
    let params = Host::new().choose_qparams(&input, &layout).unwrap();
    let [alone, together] = [1, 4].map(|threads| {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
        pool.install(|| Host::new().learned_gradients(&input, &upstream, &layout, &params, 1.0))
    });
    assert_eq!(alone.unwrap()[1], together.unwrap()[1]);
}
