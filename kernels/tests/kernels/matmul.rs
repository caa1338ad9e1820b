//! The packed matmul against an `f64` product with the decoded weights.

use cubecl::ir::FloatKind;
use cubequant::{Host, Packed, Params, reference, testing};
use rand::{RngExt, seq::IndexedRandom};
use rstest_reuse::apply;

use crate::{
    backend::{Backend, Executor, backends, sample, slow_backends, sweeps},
    data::{Input, STORAGES, Storage, assert_same, layout, rng},
};

pub fn check(executor: &Executor, input: &Input, scheme: &str, outputs: usize) {
    let cols = *input.shape.last().unwrap();
    check_with(executor, input, scheme, &Input::random(outputs as u64, &[outputs, cols]));
}

fn check_with(executor: &Executor, input: &Input, scheme: &str, weights: &Input) {
    let (Input { values, shape, dtype, storage }, outputs) = (input, weights.shape[0]);
    let weight =
        Host::new().quantize(&weights.values, &layout(scheme, &weights.shape), None).unwrap();
    let precision = executor.precision(*dtype, shape[..shape.len() - 1].iter().product());
    if let Err(error) =
        testing::compare_matmul(&executor.matmul(input, &weight), values, &weight, precision)
    {
        panic!("{scheme}, {outputs} outputs of {shape:?} {dtype:?} {storage:?}: {error}");
    }
}

#[apply(backends)]
fn every_width_is_within_budget_for_one_row_and_for_a_batch(backend: Backend) {
    let schemes = [
        "uint1-g128",
        "int2-g128",
        "uint2-g64",
        "int3-g128",
        "int4-g32",
        "int4-g128",
        "uint4-g64",
        "uint5-channel",
        "int6-g64",
        "int7-g32",
        "int8-g32",
        "uint8-channel",
        "int16-g32",
        "f16",
        "bf16",
    ];
    for executor in backend.executors() {
        for (index, scheme) in schemes.into_iter().enumerate() {
            let dtypes = executor.dtypes();
            for (rows, dtype) in [(1, index), (1, index + 1), (19, index + 2)] {
                let input = Input::random(1, &[rows, 640])
                    .held_as(dtypes[dtype % dtypes.len()], Storage::Dense);
                check(&executor, &input, scheme, 45);
            }
        }
    }
}

#[apply(backends)]
fn every_batch_size_is_within_budget(backend: Backend) {
    for executor in backend.executors() {
        for dtype in executor.dtypes() {
            for rows in [1, 2, 5, 6, 8, 9, 17, 33, 63, 64, 65, 130, 300] {
                check(
                    &executor,
                    &Input::random(2, &[rows, 384]).held_as(dtype, Storage::Dense),
                    "int4-g128",
                    150,
                );
            }
        }
    }
}

#[apply(backends)]
fn long_rows_and_many_outputs_are_within_budget(backend: Backend) {
    for executor in backend.executors() {
        let dtype = *executor.dtypes().get(1).unwrap_or(&FloatKind::F32);
        for (rows, cols, outputs) in
            [(1, 9000, 70), (16, 4224, 40), (1, 256, 9001), (70, 128, 4100), (40, 2200, 300)]
        {
            check(
                &executor,
                &Input::random(3, &[rows, cols]).held_as(dtype, Storage::Dense),
                "uint4-g128",
                outputs,
            );
        }
    }
}

#[apply(sweeps)]
fn random_ragged_shapes_strides_and_blocks_are_within_budget(backend: Backend, stride: usize) {
    for executor in backend.executors() {
        for seed in sample(0..40, stride) {
            let rng = &mut rng(seed);
            let scheme = format!(
                "{}{}",
                ["int2", "uint3", "int4", "uint4", "int8", "uint8"].choose(rng).unwrap(),
                [
                    "", "-channel", "-axis1", "-g4", "-g7", "-g16", "-g32", "-g96", "-g128",
                    "-8x64", "-3x5"
                ]
                .choose(rng)
                .unwrap(),
            );
            let mut shape: Vec<_> =
                (0..rng.random_range(0..3)).map(|_| rng.random_range(1..7)).collect();
            shape.push(*[1, 6, 31, 96, 200, 257, 1100].choose(rng).unwrap());
            let (dtype, storage) =
                (*executor.dtypes().choose(rng).unwrap(), *STORAGES.choose(rng).unwrap());
            check(
                &executor,
                &Input::random(seed, &shape).held_as(dtype, storage),
                &scheme,
                rng.random_range(1..100),
            );
        }
    }
}

#[apply(backends)]
fn sums_do_not_pass_through_a_half_float(backend: Backend) {
    // The unscaled sum, 128 * 7 * 4096, is far past f16; the result is not.
    let params = Params::new([2f32.powi(-10)]);
    let weight = Packed::from_codes(layout("int4", &[3, 128]), &[7; 384], &params).unwrap();
    for executor in backend.executors() {
        for dtype in executor.dtypes() {
            for rows in [1, 63] {
                let input = Input::new(vec![4096.0; rows * 128], &[rows, 128])
                    .held_as(dtype, Storage::Dense);
                assert_same(&executor.matmul(&input, &weight), &vec![3584.0; rows * 3], "sum");
            }
        }
    }
}

/// The weights start at one power of two and the input is at another. Along a row the weights rise
/// or fall by 2^12, each row from its own column.
pub fn check_far_weights(
    executor: &Executor,
    scheme: &str,
    [rows, outputs]: [usize; 2],
    dtype: FloatKind,
    [weight_power, input_power]: [i32; 2],
) {
    let cols = 13 * 128;
    let (mut weights, mut input) =
        (Input::random(6, &[outputs, cols]), Input::random(7, &[rows, cols]));
    for (at, value) in weights.values.iter_mut().enumerate() {
        let (row, height) = (at / cols, ((at + at / cols * 32) % cols / 128) as i32);
        *value *= 2f32.powi(weight_power + if row % 2 == 0 { height } else { 12 - height });
    }
    input.values.iter_mut().for_each(|value| *value *= 2f32.powi(input_power));
    check_with(executor, &input.held_as(dtype, Storage::Dense), scheme, &weights);
}

#[apply(slow_backends)]
fn weights_may_be_far_outside_the_range_of_a_half_float(backend: Backend) {
    for executor in backend.executors() {
        let dtype = *executor.dtypes().get(1).unwrap_or(&FloatKind::F32);
        for (scheme, rows) in [("int4-g128", 5), ("uint4-g32", 40), ("int8-g32", 70), ("mxfp4", 19)]
        {
            for powers in [[6, -12], [-30, 11]] {
                check_far_weights(&executor, scheme, [rows, 70], dtype, powers);
            }
        }
    }
}

/// Loops read whole vectors, so past a row's end they meet the next row.
#[apply(backends)]
fn a_weight_that_is_not_finite_stays_in_its_own_row(backend: Backend) {
    let (cols, outputs) = (37, 21);
    // The codes of 1 and of NaN.
    for (scheme, one, nan) in [("e4m3-overflow", 0x38, 0x7f), ("e5m2-overflow", 0x3c, 0x7e)] {
        let mut codes = vec![one; outputs * cols];
        codes[5 * cols] = nan;
        let layout = layout(scheme, &[outputs, cols]);
        let weight = Packed::from_codes(layout, &codes, &Params::new([1.0])).unwrap();
        for (executor, rows) in
            backend.executors().iter().flat_map(|executor| [(executor, 1), (executor, 7)])
        {
            let input = Input::new(vec![1.0; rows * cols], &[rows, cols]);
            for (at, sum) in executor.matmul(&input, &weight).into_iter().enumerate() {
                let is_right = if at % outputs == 5 { sum.is_nan() } else { sum == 37.0 };
                assert!(is_right, "{scheme}, {rows} rows: {sum} at {at}");
            }
        }
    }
}

#[test]
fn the_host_takes_every_format_at_each_kind_of_batch() {
    for scheme in testing::schemes() {
        for executor in Backend::Host.executors() {
            for (rows, cols) in [(2, 515), (3, 771), (4, 515), (5, 771), (7, 1024)] {
                check(&executor, &Input::random(4, &[rows, cols]), &scheme.to_string(), 35);
            }
        }
    }
}

#[test]
fn the_host_decodes_every_format_transposed() {
    for (scheme, [rows, cols]) in
        testing::schemes().iter().flat_map(|scheme| [(scheme, [131, 300]), (scheme, [3, 1])])
    {
        let layout = layout(&scheme.to_string(), &[rows, cols]);
        let weight = Host::new().quantize(&testing::random(5, rows * cols), &layout, None).unwrap();
        let decoded = reference::dequantize(&weight);
        let expected: Vec<_> =
            (0..rows * cols).map(|at| decoded[at % rows * cols + at / rows]).collect();
        for host in Host::all() {
            let mut output = vec![f32::NAN; rows * cols];
            host.dequantize_transposed_into(&weight, &mut output).unwrap();
            assert_same(&output, &expected, &scheme.to_string());
        }
    }
}

#[apply(backends)]
fn empty_operands_give_empty_or_zero_outputs(backend: Backend) {
    for executor in backend.executors() {
        for (rows, cols, outputs) in [(0, 8, 3), (2, 8, 0), (2, 0, 3)] {
            let values = vec![1.0; outputs * cols];
            let weight =
                reference::quantize(&values, &layout("int4-g32", &[outputs, cols]), None).unwrap();
            let output = executor.matmul(&Input::random(0, &[rows, cols]), &weight);
            assert_eq!(output, vec![0.0; rows * outputs]);
        }
    }
}
