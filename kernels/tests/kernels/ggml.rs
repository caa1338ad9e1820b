//! Raw ggml blocks, and the matrix-vector product on them.

use cubequant::{Error, Host, Packed, reference, testing};
use half::f16;
use rstest::rstest;
use rstest_reuse::apply;

use crate::{
    backend::{Backend, backends},
    data::{Input, Storage, layout},
};

/// Rows of 300 columns of code 2, padded with 127, whose sums are wrong.
fn ragged_q8_k(rows: usize) -> Vec<u8> {
    let block = |cols: usize| {
        [&0.5f32.to_le_bytes()[..], &vec![2; cols], &vec![127; 256 - cols], &[0xee; 32]].concat()
    };
    [block(256), block(44)].concat().repeat(rows)
}

#[apply(backends)]
fn q8_k_from_raw_bytes_ignores_padding_and_sums_and_respects_buffers(backend: Backend) {
    let longer = [ragged_q8_k(3), vec![0xff; 7]].concat();
    let weight = Packed::from_ggml(layout("q8_k", &[3, 300]), &longer).unwrap();
    let input = [vec![1.0; 300], vec![f32::NAN; 212]].concat();
    let length = |tensor, expected, actual| Err(Error::length(tensor, expected, actual));
    for executor in backend.executors() {
        let output = executor.matvec_into(&input, &weight, &[-1.0; 5]);
        assert_eq!(output.unwrap(), [300.0, 300.0, 300.0, -1.0, -1.0]);
        assert_eq!(
            executor.matvec_into(&input[..299], &weight, &[0.0; 3]),
            length("input", 300, 299)
        );
        assert_eq!(executor.matvec_into(&input, &weight, &[0.0; 2]), length("output", 3, 2));
    }
}

#[test]
fn q8_k_is_written_with_its_sums_and_padding_of_zeros() {
    let weight = Packed::from_ggml(layout("q8_k", &[1, 300]), &ragged_q8_k(1)).unwrap();
    let bytes = weight.to_ggml().unwrap();
    assert_eq!(bytes[292 + 4..][..256], [&[2; 44][..], &[0; 212]].concat());
    let sums: Vec<i16> = bytemuck::pod_collect_to_vec(&bytes[292 + 260..]);
    assert_eq!(sums, [&[32, 32, 24][..], &[0; 13]].concat());
}

#[rstest]
#[case("q8_k", vec![0; 583], "blocks: expected 584 elements, got 583")]
#[case("q8_0", vec![0x7c; 340], "scales[0]: expected a finite value from -6.5504e4 to 6.5504e4, got NaN")]
#[case("q4_k", [vec![0; 146], vec![0, 0xfc], vec![0; 140]].concat(), "outer_offsets[1]: expected a finite value from -6.5504e4 to 6.5504e4, got -inf")]
#[case("int4-g32", vec![], "scheme `int4-g32`: expected a type that ggml has blocks for")]
fn bad_blocks_are_named(#[case] scheme: &str, #[case] bytes: Vec<u8>, #[case] message: &str) {
    assert_eq!(Packed::from_ggml(layout(scheme, &[300]), &bytes).unwrap_err().to_string(), message);
}

#[test]
fn every_type_comes_back_from_its_blocks() {
    let mut types = 0;
    for scheme in testing::schemes() {
        for shape in [[3, 576], [2, 7], [0, 256], [2, 0]] {
            let layout = layout(&scheme.to_string(), &shape);
            let packed =
                Host::new().quantize(&Input::random(0, &shape).values, &layout, None).unwrap();
            let Ok(bytes) = packed.to_ggml() else { continue };
            assert_eq!(Ok(bytes.len()), layout.ggml_bytes());
            assert!(Packed::from_ggml(layout, &bytes) == Ok(packed), "{scheme} {shape:?}");
            types += usize::from(shape[0] == 3);
        }
    }
    assert_eq!(types, 17);
}

/// Five trits, the first one highest, are stored as `ceil(number * 256 / 243)`.
#[test]
fn tq1_0_packs_five_trits_in_a_byte() {
    let mut values = [-2.0; 256];
    (values[0], values[32], values[128]) = (2.0, 0.0, 2.0);
    (values[161], values[243 + 12]) = (0.0, 2.0);
    let bytes =
        reference::quantize(&values, &layout("tq1_0", &[256]), None).unwrap().to_ggml().unwrap();
    let mut expected = [0; 54];
    let stored = |number: u32| (number * 256).div_ceil(243) as u8;
    (expected[0], expected[33], expected[51]) =
        (stored(2 * 81 + 27 + 2), stored(81), stored(2 * 3));
    expected[52..].copy_from_slice(&f16::from_f32(2.0).to_le_bytes());
    assert_eq!(bytes, expected);
}

/// The sum of a block's inputs, 131,072, is past `f16`.
#[apply(backends)]
fn an_offset_does_not_meet_a_sum_in_half_precision(backend: Backend) {
    let weight =
        reference::quantize(&[2f32.powi(-7); 32], &layout("q4_1", &[1, 32]), None).unwrap();
    for executor in backend.executors() {
        for (rows, dtype) in
            executor.dtypes().into_iter().flat_map(|dtype| [(1, dtype), (9, dtype)])
        {
            let input =
                Input::new(vec![4096.0; rows * 32], &[rows, 32]).held_as(dtype, Storage::Dense);
            assert_eq!(executor.matmul(&input, &weight), vec![1024.0; rows], "{dtype:?}");
        }
    }
}
