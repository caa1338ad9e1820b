//! The host's matmul with its input rounded to int8, on each instruction set.

use cubecl::ir::FloatKind::F32;
use cubequant::{Host, Packed, Params, reference, testing};
use rstest::rstest;

use crate::data::layout;

const BLOCK: usize = 32;
/// Schemes whose levels int8 holds, in blocks that the integer kernels take.
const EXACT: &str = "uint1-g128 uint1-g32 int2-g64 uint2-g16 int3-g64 uint3-g16 int4-g32 uint4-g32 \
    uint4-g32-offset int4-g128 int4 uint4-channel int4-8x64 uint5-g32 int6-g64 uint6-g16 int8-g32 \
    uint8-channel uint8-g32-offset binary-g128 ternary-g128 bitnet mxfp4 nvfp4 q4_0 q4_1 q5_0 q5_1 \
    q8_0 q2_k q3_k q4_k q5_k q6_k q8_k iq4_nl iq4_xs tq1_0 tq2_0";

fn hosts() -> Vec<Host> {
    let hosts = Host::all_with_int8_inputs();
    assert!(!hosts.is_empty(), "the tests need AVX2, or Arm's dot product");
    hosts
}

fn weight(scheme: &str, shape: [usize; 2]) -> Packed {
    let values = testing::random(1, shape[0] * shape[1]);
    Host::new().quantize(&values, &layout(scheme, &shape), None).unwrap()
}

fn peak(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |peak, value| peak.max(value.abs()))
}

/// Each value is within 0.4 steps of a whole number of its block's step, so that no tie decides its
/// code. Returns the values, and those whole numbers of steps.
fn input_and_rounded(rows: usize, cols: usize) -> (Vec<f32>, Vec<f32>) {
    let (mut input, mut rounded) = (testing::random(2, rows * cols), Vec::new());
    for (index, block) in input.chunks_mut(cols).flat_map(|row| row.chunks_mut(BLOCK)).enumerate() {
        let (peak, step) = (peak(block), 2f32.powi(index as i32 % 3 - 8));
        for value in block {
            let steps = *value / peak * 127.0;
            rounded.push(steps.round() * step);
            *value = (steps.round() + 0.8 * (steps - steps.round())) * step;
        }
    }
    (input, rounded)
}

/// With each scheme and on each host, `input` gives the exact product of `rounded`.
fn check(schemes: &str, [rows, cols, outputs]: [usize; 3], input: &[f32], rounded: &[f32]) {
    for scheme in schemes.split_whitespace() {
        let weight = weight(scheme, [outputs, cols]);
        for host in hosts() {
            let output = host.matmul(input, rows, &weight).unwrap();
            if let Err(error) = testing::compare_matmul(&output, rounded, &weight, F32) {
                panic!("{scheme} on {host:?}: {error}");
            }
        }
    }
}

#[rstest]
fn the_product_is_that_of_the_rounded_input(
    #[values([1, 1100, 45], [2, 576, 70], [3, 37, 5], [5, 1100, 45], [13, 544, 131])] shape: [usize;
        3],
) {
    let (input, rounded) = input_and_rounded(shape[0], shape[1]);
    check(EXACT, shape, &input, &rounded);
}

/// A quarter of a step is lost in a block's first rounding, and is the peak of its remainder.
#[rstest]
fn a_block_with_an_outlier_keeps_its_small_values(#[values(1, 3, 13)] rows: usize) {
    let (cols, outputs) = (1100, 45);
    let mut input = input_and_rounded(rows, cols).1;
    let blocks = input.chunks_mut(cols).flat_map(|row| row.chunks_mut(BLOCK));
    for (index, block) in blocks.enumerate().filter(|(index, _)| [0, 1, 10].contains(&(index % 12)))
    {
        for (at, value) in block.iter_mut().enumerate() {
            *value = (at % 3) as f32 + ((index + 37 * at) % 255) as f32 / 512.0 - 127.0 / 512.0;
        }
        block[..2].copy_from_slice(&[-127.0, 127.0 / 512.0]);
    }
    check(EXACT, [rows, cols, outputs], &input, &input);
}

#[rstest]
fn many_rows_and_many_outputs_are_all_multiplied(
    #[values([601, 96, 40], [1, 160, 9001], [7, 64, 4100], [1, 40_000, 9])] shape: [usize; 3],
) {
    let (input, rounded) = input_and_rounded(shape[0], shape[1]);
    check("uint4-g32", shape, &input, &rounded);
}

/// Where it rounds a weight too, that moves it by up to 1/254 of the largest of its block.
#[rstest]
fn every_format_is_within_the_stated_error(#[values(1, 17)] rows: usize) {
    let (cols, outputs) = (200, 35);
    let input = input_and_rounded(rows, cols).1;
    let others =
        ["int7-g32", "uint4-g20", "int4-axis1", "int16-g32"].map(|name| name.parse().unwrap());
    for scheme in testing::schemes().into_iter().chain(others) {
        let weight = weight(&scheme.to_string(), [outputs, cols]);
        let (decoded, expected) =
            (reference::dequantize(&weight), reference::matmul(&input, rows, &weight).unwrap());
        // Errors of either sign add as their squares do, and this is five times their deviation.
        let budget = |at: usize| {
            let error = peak(&decoded[at % outputs * cols..][..cols]) / 254.0;
            let squares: f32 = input[at / outputs * cols..][..cols].iter().map(|x| x * x).sum();
            5.0 * error * (squares / 3.0).sqrt()
        };
        for host in hosts() {
            let output = host.matmul(&input, rows, &weight).unwrap();
            if let Err(error) = testing::compare_within(&output, &expected, budget) {
                panic!("{scheme} on {host:?}: {error}");
            }
        }
    }
}

/// AVX2 sums in 16 bits, and saturates.
#[rstest]
fn the_largest_products_do_not_saturate(
    #[values(1, 2, 3, 4, 5, 6, 8)] bits: u32,
    #[values(1, 6)] rows: usize,
) {
    let (cols, top) = (256, (1 << bits) - 1);
    let params = Params::new([1.0]).with_zero_points([1]);
    let codes = [vec![top; cols], vec![0; cols]].concat();
    let weight =
        Packed::from_codes(layout(&format!("uint{bits}"), &[2, cols]), &codes, &params).unwrap();
    for (host, value) in hosts().into_iter().flat_map(|host| [(host, 127.0), (host, -127.0)]) {
        let expected = [top - 1, -1].map(|level| level as f32 * value * cols as f32).repeat(rows);
        assert_eq!(
            host.matmul(&vec![value; rows * cols], rows, &weight).unwrap(),
            expected,
            "{host:?}"
        );
    }
}

/// Codes with an offset do not lie about zero, so their sums would pass 16 bits.
#[rstest]
fn the_largest_products_with_offsets_do_not_wrap(
    #[values(4, 5, 6)] bits: u32,
    #[values(1, 6)] rows: usize,
) {
    let top = ((1 << bits) - 1) as f32;
    let values = [[top; 31].as_slice(), &[0.0]].concat().repeat(4);
    let layout = layout(&format!("uint{bits}-g32-offset"), &[1, values.len()]);
    let weight = Host::new().quantize(&values, &layout, None).unwrap();
    for (host, value) in hosts().into_iter().flat_map(|host| [(host, 127.0), (host, -127.0)]) {
        let output = host.matmul(&vec![value; rows * values.len()], rows, &weight).unwrap();
        assert_eq!(output, vec![4.0 * 31.0 * top * value; rows], "{host:?}");
    }
}

#[rstest]
fn a_value_that_is_not_finite_spoils_its_own_row_alone(
    #[values(f32::NAN, f32::INFINITY, f32::NEG_INFINITY)] value: f32,
    #[values(2, 7)] rows: usize,
) {
    let (cols, outputs) = (100, 9);
    let (mut input, weight) = (testing::random(3, rows * cols), weight("q4_0", [outputs, cols]));
    input[cols + 45] = value;
    for host in hosts() {
        for (at, output) in host.matmul(&input, rows, &weight).unwrap().into_iter().enumerate() {
            assert_eq!(output.is_finite(), at / outputs != 1, "{host:?} at {at}");
        }
    }
}

#[rstest]
fn inputs_of_any_size_keep_their_precision(
    #[values(-100, 100)] power: i32,
    #[values(1, 6)] rows: usize,
) {
    let input = input_and_rounded(rows, 96).1;
    let mut input: Vec<_> = input.into_iter().map(|value| value * 2f32.powi(power)).collect();
    input[BLOCK..2 * BLOCK].fill(0.0);
    check("uint4-g32", [rows, 96, 9], &input, &input);
}
