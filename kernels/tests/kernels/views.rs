//! Reshape, permute and slice give the same values as they would on the decoded tensor.

use cubequant::{Error, Packed, reference};
use rand::{
    RngExt,
    seq::{IndexedRandom, SliceRandom},
};
use rstest::rstest;

use crate::data::{Input, layout, rng};

fn packed(scheme: &str, shape: &[usize]) -> Packed {
    reference::quantize(&Input::random(0, shape).values, &layout(scheme, shape), None).unwrap()
}

fn random_packed(seed: u64) -> Packed {
    let rng = &mut rng(seed);
    let granularity =
        ["", "-channel", "-axis1", "-axis2", "-g2", "-g4", "-g5", "-2x3", "-2x1x12", "-3x6x12"];
    packed(&format!("uint3{}", granularity.choose(rng).unwrap()), &[4, 6, 12])
}

#[test]
fn a_reshape_is_right_or_refused() {
    let shapes: [&[usize]; 9] = [
        &[288],
        &[24, 12],
        &[4, 72],
        &[2, 2, 6, 12],
        &[4, 6, 3, 4],
        &[144, 2],
        &[6, 4, 12],
        &[1, 4, 1, 72],
        &[8, 36],
    ];
    let mut done = 0;
    for seed in 0..40 {
        let packed = random_packed(seed);
        for shape in shapes {
            match packed.reshape(shape) {
                Ok(view) => assert_eq!(
                    reference::dequantize(&view),
                    reference::dequantize(&packed),
                    "{:?}",
                    view.layout()
                ),
                Err(error) => {
                    assert!(matches!(error, Error::View { .. }));
                    continue;
                }
            }
            done += 1;
        }
    }
    assert!((120..360).contains(&done), "{done}");
}

#[rstest]
#[case("int4-g4", &[8], &[4, 2], Some(&[2, 2][..]))]
#[case("int4-g4", &[2, 8], &[16], Some(&[4][..]))]
#[case("int8-channel", &[2, 3, 4], &[2, 12], Some(&[1, 12][..]))]
#[case("int4-g4", &[2, 6], &[12], None)]
#[case("int8-axis1", &[4, 6], &[24], None)]
#[case("int8", &[4, 6], &[25], None)]
fn a_reshape_keeps_blocks_whole(
    #[case] scheme: &str,
    #[case] from: &[usize],
    #[case] to: &[usize],
    #[case] block: Option<&[usize]>,
) {
    let reshaped = layout(scheme, from).reshape(to).ok();
    assert_eq!(reshaped.as_ref().map(|layout| layout.block()), block);
}

#[test]
fn a_permutation_moves_scales_with_their_codes() {
    for seed in 0..40 {
        let packed = random_packed(seed);
        let mut axes = [0, 1, 2];
        axes.shuffle(&mut rng(seed + 100));
        let (shape, strides) =
            (axes.map(|axis| [4, 6, 12][axis]), axes.map(|axis| [72, 12, 1][axis]));
        let decoded = reference::dequantize(&packed);
        let source = |i: usize| {
            i / (shape[1] * shape[2]) * strides[0]
                + i / shape[2] % shape[1] * strides[1]
                + i % shape[2] * strides[2]
        };
        let expected: Vec<_> = (0..288).map(|i| decoded[source(i)]).collect();
        assert_eq!(reference::dequantize(&packed.permute(&axes).unwrap()), expected);
    }
}

#[test]
fn a_slice_is_right_unless_it_shifts_blocks() {
    for seed in 0..400 {
        let packed = random_packed(seed);
        let rng = &mut rng(seed + 1000);
        let ranges = [4, 6, 12].map(|size| {
            let start = rng.random_range(0..=size) / 2 * 2;
            start..rng.random_range(start..=size)
        });
        let shifts = ranges.iter().zip(packed.layout().block()).any(|(range, side)| {
            range.start % side != 0
                && !range.is_empty()
                && (range.end - 1) / side != range.start / side
        });
        let inside = |i: &usize| {
            [i / 72, i / 12 % 6, i % 12].iter().zip(&ranges).all(|(i, range)| range.contains(i))
        };
        let decoded = reference::dequantize(&packed);
        let expected =
            (!shifts).then(|| (0..288).filter(inside).map(|i| decoded[i]).collect::<Vec<_>>());
        assert_eq!(
            packed.slice(&ranges).ok().map(|view| reference::dequantize(&view)),
            expected,
            "{ranges:?}"
        );
    }
}

#[test]
fn strips_quantized_apart_are_the_whole_end_to_end() {
    let (shape, mut cut) = ([70, 300], 0);
    let values = Input::random(0, &shape).values;
    let parts = |packed: &Packed| {
        let (codes, params) = packed.words();
        let [scales, origins, _] = packed.layout().param_parts();
        let (first, outers) = params.split_at(scales + origins);
        [&codes[..], &first[..scales], &first[scales..], outers].map(<[u32]>::to_vec)
    };
    for scheme in cubequant::testing::schemes().iter().map(ToString::to_string) {
        let Some(rows) = layout(&scheme, &shape).strip() else { continue };
        let mut joined = [const { Vec::new() }; 4];
        for strip in values.chunks(rows * 300) {
            let own = layout(&scheme, &[strip.len() / 300, 300]);
            let own = parts(&reference::quantize(strip, &own, None).unwrap());
            joined.iter_mut().zip(own).for_each(|(joined, own)| joined.extend(own));
        }
        assert!(joined == parts(&packed(&scheme, &shape)), "{scheme}");
        cut += 1;
    }
    assert!(cut > 30, "{cut}");
    for scheme in ["int8", "int8-axis1", "nvfp4", "int4-g32-seed=1"] {
        assert_eq!(layout(scheme, &shape).strip(), None);
    }
}

#[test]
fn a_rounder_is_fake_quant_with_the_same_parameters() {
    let values = Input::random(1, &[3, 300]).values;
    for scheme in cubequant::testing::schemes() {
        let packed = packed(&scheme.to_string(), &[3, 300]);
        let round = packed.rounder();
        let actual = values.iter().enumerate().map(|(at, &value)| round(at / 300, at % 300, value));
        let expected = reference::fake_quantize(&values, packed.layout(), Some(packed.words().1));
        assert!(actual.eq(expected.unwrap()), "{scheme}");
    }
}

#[test]
fn views_keep_every_level_of_scales_or_say_why_not() {
    for scheme in ["q4_k", "q6_k", "q5_1", "nvfp4", "uint4-g32-offset"] {
        let packed = packed(scheme, &[2, 3, 512]);
        let decoded = reference::dequantize(&packed);
        assert_eq!(reference::dequantize(&packed.reshape(&[12, 256]).unwrap()), decoded);
        let slice = packed.permute(&[1, 0, 2]).unwrap().slice(&[2..3, 1..2, 256..500]).unwrap();
        assert_eq!(reference::dequantize(&slice), decoded[5 * 512..][256..500], "{scheme}");
    }
    let packed = packed("q4_k", &[4, 512]);
    for refused in
        [packed.reshape(&[16, 128]), packed.permute(&[1, 0]), packed.slice(&[0..4, 32..512])]
    {
        assert!(matches!(refused, Err(Error::View { .. })));
    }
}
