//! The gathered matmul, against the plain product with each pair's own expert.

use cubecl::{
    ir::{FloatKind, IntKind},
    prelude::*,
    std::tensor::TensorHandle,
};
use cubequant::{Error, ExpertsLayer, Host, Packed, Params, device, reference, testing};
use rand::RngExt;
use rstest::rstest;
use rstest_reuse::apply;

use crate::{
    backend::{Backend, Executor, backends, read, sample, slow_backends, sweeps, upload},
    data::{Input, Storage, layout, rng},
};

struct Case {
    layer: ExpertsLayer,
    weight: Packed,
    input: Input,
    ids: Vec<i64>,
}

impl Case {
    /// Low ids are the likelier, so that some experts fill several tiles and some get no pair.
    fn new(
        scheme: &str,
        [experts, outputs, inputs]: [usize; 3],
        [tokens, chosen, rows]: [usize; 3],
        dtype: FloatKind,
    ) -> Self {
        let layout = layout(scheme, &[experts * outputs, inputs]);
        let weight = Host::new()
            .quantize(&testing::random(1, experts * outputs * inputs), &layout, None)
            .unwrap();
        let input = Input::random(2, &[tokens, rows, inputs]).held_as(dtype, Storage::Dense);
        let layer = ExpertsLayer::new(&layout, experts, &input.shape, &[tokens, chosen]).unwrap();
        let rng = &mut rng(3);
        let mut ids = Vec::from_iter(
            (0..tokens * chosen).map(|_| (rng.random::<f32>().powi(3) * experts as f32) as i64),
        );
        ids[0] = experts as i64 - 1;
        Self { layer, weight, input, ids }
    }

    fn upload_ids(&self, client: &Client, kind: IntKind) -> TensorHandle {
        let narrow = Vec::from_iter(self.ids.iter().map(|&id| id as u32));
        let words =
            if kind == IntKind::I64 { bytemuck::cast_slice(&self.ids) } else { &narrow[..] };
        let [tokens, chosen, _] = self.layer.output_shape();
        TensorHandle::new_contiguous(
            [tokens, chosen],
            device::upload_words(client, words),
            kind.into(),
        )
    }

    fn multiply(&self, executor: &Executor, kind: IntKind) -> Vec<f32> {
        match executor {
            Executor::Host(host) => host
                .matmul_experts(&self.layer, &self.input.values, &self.ids, &self.weight)
                .unwrap(),
            Executor::Device(client) => {
                let (input, weight) =
                    (upload(client, &self.input), device::upload(client, &self.weight).unwrap());
                let ids = self.upload_ids(client, kind);
                read(
                    client,
                    &device::matmul_experts(client, &self.layer, &input, &ids, &weight).unwrap(),
                )
            }
        }
    }

    /// Each expert's decoded weights, row by row.
    fn decoded(&self) -> Vec<Vec<f32>> {
        let size = self.layer.output_shape()[2] * self.input.shape[2];
        reference::dequantize(&self.weight).chunks(size).map(<[f32]>::to_vec).collect()
    }

    /// `term` gives the two factors of a pair's result at a place. A pair with no expert gives NaN.
    fn check_sums(
        &self,
        actual: &[f32],
        [width, terms]: [usize; 2],
        rounding: f32,
        term: impl Fn(&[f32], [usize; 3]) -> [f32; 2],
    ) {
        let decoded = self.decoded();
        let sums = (0..self.ids.len() * width).map(|at| {
            let Some(expert) = decoded.get(self.ids[at / width] as usize) else {
                return (f32::NAN, 0.0);
            };
            let products = (0..terms)
                .map(|index| term(expert, [at / width, at % width, index]).map(f64::from));
            let (sum, squares) = products.fold((0.0, 0.0), |(sum, squares), [x, w]| {
                (sum + x * w, squares + (x * w).powi(2))
            });
            (sum as f32, rounding * (sum.abs() + 4.0 * f64::sqrt(squares)) as f32)
        });
        let (expected, budgets): (Vec<_>, Vec<_>) = sums.unzip();
        if let Err(error) = testing::compare_within(actual, &expected, |at| budgets[at]) {
            panic!("{:?}, {:?}: {error}", self.layer, self.input.dtype);
        }
    }

    fn rounding(&self, executor: &Executor) -> f32 {
        2f32.powi(match executor.precision(self.input.dtype, self.ids.len()) {
            FloatKind::BF16 => -8,
            FloatKind::F16 | FloatKind::TF32 => -10,
            _ => -15,
        })
    }

    fn check_product(&self, actual: &[f32], rounding: f32) {
        let ([_, chosen, outputs], inputs) = (self.layer.output_shape(), self.input.shape[2]);
        let sharing = chosen / self.input.shape[1];
        self.check_sums(actual, [outputs, inputs], rounding, |expert, [pair, output, col]| {
            [self.input.values[pair / sharing * inputs + col], expert[output * inputs + col]]
        });
    }

    fn check(&self, executor: &Executor) {
        self.check_product(&self.multiply(executor, IntKind::I32), self.rounding(executor));
    }

    fn check_gradient(&self, client: &Client) {
        let (shape, inputs) = (self.layer.output_shape(), self.input.shape[2]);
        let upstream = Input::random(4, &shape).held_as(self.input.dtype, Storage::Dense);
        let (ids, weight) =
            (self.upload_ids(client, IntKind::I32), device::upload(client, &self.weight).unwrap());
        let actual = device::experts_gradient(
            client,
            &self.layer,
            &upload(client, &upstream),
            &ids,
            &weight,
        );
        self.check_sums(
            &read(client, &actual.unwrap()),
            [inputs, shape[2]],
            self.rounding(&Executor::Device(client.clone())),
            |expert, [pair, col, output]| {
                [upstream.values[pair * shape[2] + output], expert[output * inputs + col]]
            },
        );
    }
}

#[apply(backends)]
fn each_pair_meets_its_own_expert(backend: Backend) {
    for executor in backend.executors() {
        for pairs in [[1, 3, 1], [1, 3, 3], [2, 1, 1], [9, 2, 2], [150, 3, 3]] {
            Case::new("uint4-g32", [7, 45, 160], pairs, FloatKind::F32).check(&executor);
        }
    }
}

#[apply(sweeps)]
fn every_format_is_gathered(backend: Backend, stride: usize) {
    // The last ones have blocks that span experts.
    let spanning = ["int4", "int8-axis1", "e4m3-128x128"].map(String::from);
    let schemes =
        Vec::from_iter(testing::schemes().iter().map(ToString::to_string).chain(spanning));
    for executor in backend.executors() {
        let dtypes = executor.dtypes();
        for (index, scheme) in sample(schemes.iter().enumerate(), stride * stride) {
            let pairs = [[1, 2, 1], [23, 2, 2]][index % 2];
            Case::new(scheme, [5, 21, 256], pairs, dtypes[index / 2 % dtypes.len()])
                .check(&executor);
        }
    }
}

/// These reach the tiles for long rows, for warpgroups, and for a split K.
#[apply(slow_backends)]
fn large_experts_are_gathered(backend: Backend) {
    let executor = backend.executors().swap_remove(0);
    for dtype in executor.dtypes().into_iter().take(3) {
        for (shape, pairs) in [
            ([9, 530, 2048], [1, 4, 1]),
            ([12, 130, 256], [200, 2, 1]),
            ([2, 40, 2048], [300, 1, 1]),
        ] {
            Case::new("int4-g128", shape, pairs, dtype).check(&executor);
        }
    }
}

#[rstest]
fn int8_inputs_meet_their_own_expert(#[values(1, 40)] tokens: usize) {
    for host in Host::all_with_int8_inputs() {
        let case = Case::new("q4_k", [5, 70, 512], [tokens, 2, 1], FloatKind::F32);
        case.check_product(&case.multiply(&Executor::Host(host), IntKind::I32), 2f32.powi(-6));
    }
}

#[cfg(any(feature = "wgpu", feature = "cpu", feature = "cuda"))]
#[apply(crate::backend::devices)]
fn the_gradient_is_the_transposed_product_and_a_wrong_id_gives_nan(backend: Backend) {
    let client = backend.client();
    for (pairs, wrong) in [([1, 3, 1], -1), ([60, 2, 1], 7)] {
        let mut case = Case::new("uint4-g32", [7, 45, 162], pairs, FloatKind::F32);
        case.ids[1] = wrong;
        case.check(&Executor::Device(client.clone()));
        case.check_gradient(&client);
        if client.features().supports_type(ElemType::from(IntKind::I64)) {
            case.ids[2] = 1 << 32;
            case.check_product(
                &case.multiply(&Executor::Device(client.clone()), IntKind::I64),
                case.rounding(&Executor::Device(client.clone())),
            );
        }
    }
}

#[test]
fn operands_that_do_not_fit_are_named() {
    let layout = layout("int4", &[6, 2]);
    let refused = |experts, input: &[usize], ids: &[usize]| match ExpertsLayer::new(
        &layout, experts, input, ids,
    ) {
        Err(Error::Shape { tensor, .. }) => tensor,
        other => panic!("{other:?}"),
    };
    assert_eq!(refused(4, &[1, 1, 2], &[1, 2]), "weight");
    assert_eq!(refused(0, &[1, 1, 2], &[1, 2]), "weight");
    assert_eq!(refused(3, &[1, 3, 2], &[1, 2]), "input");
    assert_eq!(refused(3, &[1, 1, 2], &[2]), "ids");

    let layer = ExpertsLayer::new(&layout, 3, &[1, 1, 2], &[1, 2]).unwrap();
    let codes = [1, 2, 3, 4, 5, 6, 7, -1, -2, -3, -4, -5];
    let weight = Packed::from_codes(layout.clone(), &codes, &Params::new([1.0])).unwrap();
    let multiply = |ids: &[i64]| Host::new().matmul_experts(&layer, &[1.0, 10.0], ids, &weight);
    assert_eq!(multiply(&[2, 0]).unwrap(), [-32.0, -54.0, 21.0, 43.0]);
    assert!(matches!(
        multiply(&[0, 3]),
        Err(Error::OutOfRange { tensor: "ids", index: 1, value: 3, .. })
    ));
}
