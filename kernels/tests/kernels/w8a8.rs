//! Linear layers and convolutions on two packed operands.

use cubecl::ir::FloatKind;
use cubequant::{Packed, Params, W8A8Layer, Window, device, reference, testing};
use rstest::rstest;
use rstest_reuse::apply;

use crate::{
    backend::{Backend, Executor, backends, read, slow_backends, upload},
    data::{Input, assert_same, layout, rounded},
};

const PAIRS: [[&str; 2]; 4] = [
    ["uint8", "int8-channel"],
    ["int8-channel", "int8"],
    ["uint8-channel", "uint8-channel"],
    ["int8-full", "int8-channel-affine"],
];

fn run(
    executor: &Executor,
    layer: &W8A8Layer,
    operands: [&Packed; 2],
    bias: &[f32],
    dtype: FloatKind,
) -> Vec<f32> {
    match executor {
        Executor::Host(host) => host.w8a8(layer, operands, bias).unwrap(),
        Executor::Device(client) => {
            let operands = operands.map(|packed| device::upload(client, packed).unwrap());
            let bias = (!bias.is_empty())
                .then(|| upload(client, &Input::new(bias.to_vec(), &[bias.len()])));
            read(
                client,
                &device::w8a8(client, layer, operands.each_ref(), bias.as_ref(), dtype.into())
                    .unwrap(),
            )
        }
    }
}

pub fn check(
    backend: Backend,
    turn: usize,
    shapes: [[usize; 2]; 2],
    windows: &[Window],
    groups: usize,
) {
    let [input, weight] = [0, 1].map(|side| {
        let values = testing::random(side as u64, shapes[side].iter().product())
            .into_iter()
            .map(|x| x + 0.7);
        reference::quantize(
            &values.collect::<Vec<_>>(),
            &layout(PAIRS[turn % 4][side], &shapes[side]),
            None,
        )
        .unwrap()
    });
    let layer = W8A8Layer::convolution(input.layout(), weight.layout(), windows, groups).unwrap();
    let bias = testing::random(2, if turn % 3 == 1 { 0 } else { shapes[1][0] });
    let expected = reference::w8a8(&layer, [&input, &weight], &bias).unwrap();
    for executor in backend.executors() {
        let dtype = executor.dtypes()[turn / 2 % executor.dtypes().len()];
        let actual = run(&executor, &layer, [&input, &weight], &bias, dtype);
        assert_same(&actual, &rounded(expected.clone(), dtype), &format!("{layer:?}"));
    }
}

#[apply(backends)]
fn linear_layers_equal_the_reference(backend: Backend, #[values(0, 1)] half: usize) {
    let sizes = [
        [1, 33, 2],
        [3, 70, 1024],
        [19, 45, 1101],
        [70, 130, 64],
        [130, 1, 37],
        [16, 256, 2048],
        [64, 12, 130],
        [9, 7, 4100],
        [0, 5, 8],
        [5, 0, 8],
    ];
    for (turn, [rows, outputs, inputs]) in sizes.into_iter().enumerate().skip(half).step_by(2) {
        check(backend, turn, [[rows, inputs], [outputs, inputs]], &[], 1);
    }
}

/// Enough outputs for the tiles that large layers get.
#[apply(slow_backends)]
fn a_large_layer_equals_the_reference(backend: Backend) {
    check(backend, 0, [[1030, 140], [3100, 140]], &[], 1);
}

#[apply(backends)]
fn convolutions_equal_the_reference(backend: Backend) {
    let same = |size| Window::new(size, 3).padding(1, 1);
    check(backend, 0, [[2, 5 * 9 * 20], [13, 5 * 9]], &[same(9), same(20)], 1);
    check(
        backend,
        2,
        [[3, 6 * 31], [8, 3 * 4]],
        &[Window::new(31, 4).stride(3).dilation(2).padding(0, 5)],
        2,
    );
    check(backend, 1, [[2, 3 * 6 * 7], [3, 9]], &[same(6).stride(2), same(7)], 3);
    check(
        backend,
        3,
        [[1, 2 * 4 * 5 * 6], [7, 2 * 18]],
        &[same(4), Window::new(5, 2).stride(2), same(6).dilation(2)],
        1,
    );
    check(backend, 0, [[1, 8 * 4], [5, 8]], &[Window::new(2, 1), Window::new(2, 1).stride(2)], 1);
}

#[apply(backends)]
fn the_longest_sum_does_not_overflow(backend: Backend) {
    const TERMS: usize = i32::MAX as usize / (255 * 255);
    let ends = |code, zero| {
        let params = Params::new([1.0]).with_zero_points([zero]);
        Packed::from_codes(layout("uint8", &[1, TERMS]), &[code; TERMS], &params).unwrap()
    };
    let (input, weight) = (ends(255, 0), ends(0, 255));
    let layer = W8A8Layer::linear(input.layout(), weight.layout()).unwrap();
    for executor in backend.executors() {
        assert_eq!(
            run(&executor, &layer, [&input, &weight], &[], FloatKind::F32),
            [-((255 * 255 * TERMS) as f32)]
        );
    }
}

#[rstest]
#[case("int4", [2, 8], [3, 8], None, "scheme `int4`: an integer matmul takes 8-bit integers")]
#[case("int8-g4", [2, 8], [3, 8], None, "scheme `int8-g4`: an integer matmul takes")]
#[case("int8", [2, 7], [3, 8], None, "input: expected shape [rows, 8] for a weight of shape [3, 8], got [2, 7]")]
#[case("uint8", [1, 40_000], [1, 40_000], None, "weight: the limit is 33025 inputs for a sum in 32 bits, got 40000")]
#[case("int8", [1, 2], [3, 3], Some(Window::new(2, 3)), "weight: expected shape [outputs, inputs] with inputs, that suits")]
#[case("int8", [1, 4], [3, 3], Some(Window::new(4, 3).stride(0)), "weight: expected shape")]
#[case("int8", [1, 4], [3, 3], Some(Window::new(4, 3).padding(usize::MAX, 1)), "shape: the limit is")]
fn a_layer_that_cannot_be_is_refused(
    #[case] scheme: &str,
    #[case] input: [usize; 2],
    #[case] weight: [usize; 2],
    #[case] window: Option<Window>,
    #[case] message: &str,
) {
    let layer = W8A8Layer::convolution(
        &layout(scheme, &input),
        &layout(scheme, &weight),
        window.as_slice(),
        1,
    );
    let error = layer.unwrap_err().to_string();
    assert!(error.starts_with(message), "{error}");
}
