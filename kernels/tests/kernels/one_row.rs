//! Sizes at which a GPU holds one input row in shared memory. Each ends inside its last cube.

use cubecl::ir::FloatKind::{self, F16, F32};
use cubequant::{Packed, Params, testing};
use rstest_reuse::apply;

use crate::{
    backend::{Backend, backends},
    data::{Input, Storage, layout},
    matmul::check,
};

const OUTPUTS: usize = 2051;

#[apply(backends)]
fn every_kind_of_format_is_within_budget(backend: Backend) {
    let cases: [(_, _, FloatKind, _); 9] = [
        ("int4-g128", 2100, F16, Storage::Dense),
        // These go through more than one window.
        ("uint4-g32", 9001, F32, Storage::Sliced),
        ("int8-g32", 8224, F32, Storage::Transposed),
        ("int2-g64", 2049, F32, Storage::Dense),
        ("uint1-channel", 3100, F32, Storage::Dense),
        ("int3-g128", 2048, F32, Storage::Dense),
        ("q4_k", 2304, F32, Storage::Dense),
        ("nvfp4", 2112, F32, Storage::Dense),
        ("nf4-g64", 2112, F32, Storage::Dense),
    ];
    let executor = &backend.executors()[0];
    for (scheme, cols, dtype, storage) in cases {
        let dtype = if executor.dtypes().contains(&dtype) { dtype } else { F32 };
        check(executor, &Input::random(1, &[1, cols]).held_as(dtype, storage), scheme, OUTPUTS);
    }
}

/// Each of its outputs takes one chunk of 32 inputs, at the level that is furthest from zero.
fn chunk_by_chunk(bits: u32, chunks: usize) -> Packed {
    let (cols, top) = (32 * chunks, (1 << bits) - 1);
    let codes = (0..OUTPUTS * cols).map(|at| top * i32::from(at % cols / 32 == at / cols % chunks));
    let params = Params::new([0.125]).with_zero_points([0]);
    let layout = layout(&format!("uint{bits}"), &[OUTPUTS, cols]);
    Packed::from_codes(layout, &Vec::from_iter(codes), &params).unwrap()
}

#[apply(backends)]
fn each_chunk_of_the_input_keeps_its_precision(backend: Backend) {
    let mut input = Input::random(2, &[1, 70 * 32]);
    for (chunk, values) in input.values.chunks_mut(32).enumerate() {
        // Equal values just below a power of two give the largest sums in fixed point.
        match chunk % 5 {
            0 => values.fill(1f32.next_down()),
            1 => values.fill(-1f32.next_down()),
            2 => values.fill(0.0),
            _ => {}
        }
        values.iter_mut().for_each(|value| *value *= 2f32.powi(3 * chunk as i32 - 100));
    }
    for weight in [1, 2, 4].map(|bits| chunk_by_chunk(bits, 70)) {
        for executor in backend.executors() {
            let output = executor.matmul(&input, &weight);
            testing::compare_matmul(&output, &input.values, &weight, F32).unwrap();
        }
    }
}

#[apply(backends)]
fn an_input_that_is_not_finite_shows_in_the_outputs(backend: Backend) {
    let weight = chunk_by_chunk(4, 70);
    for executor in backend.executors() {
        for value in [f32::INFINITY, f32::NEG_INFINITY, f32::NAN] {
            let mut input = Input::random(3, &[1, 70 * 32]);
            input.values[45] = value;
            assert!(executor.matmul(&input, &weight).iter().all(|output| !output.is_finite()));
        }
    }
}
