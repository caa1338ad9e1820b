//! What the rules give, worked out by hand.

use cubequant::{Packed, reference};
use rstest::rstest;

use crate::data::layout;

fn quantize(scheme: &str, values: &[f32]) -> Packed {
    reference::quantize(values, &layout(scheme, &[values.len()]), None).unwrap()
}

/// The mean magnitude is 2, and 0.7 of it is 1.4.
const WEIGHTS: [f32; 6] = [-4.0, 1.25, 0.0, 1.5, -0.25, 5.0];

#[rstest]
#[case("binary", [-2.0, 2.0, 2.0, 2.0, -2.0, 2.0])]
#[case("ternary", [-3.5, 0.0, 0.0, 3.5, 0.0, 3.5])]
#[case("ternary-threshold=1.5", [-4.5, 0.0, 0.0, 0.0, 0.0, 4.5])]
#[case("ternary-threshold=9", [0.0; 6])]
#[case("bitnet", [-2.0, 2.0, 0.0, 2.0, 0.0, 2.0])]
#[case("uint2-offset", [-4.0, 2.0, -1.0, 2.0, -1.0, 5.0])]
#[case("table(-2,0,1,2.5)", [-4.0, 2.0, 0.0, 2.0, 0.0, 5.0])]
#[case("e2m1-e8m0", [-4.0, 1.0, 0.0, 1.5, 0.0, 4.0])]
#[case("e2m1-e8m0-ceil", [-4.0, 1.0, 0.0, 2.0, 0.0, 4.0])]
fn a_block_decodes_to_what_its_rule_says(#[case] scheme: &str, #[case] expected: [f32; 6]) {
    assert_eq!(reference::dequantize(&quantize(scheme, &WEIGHTS)), expected);
}

#[test]
fn an_offset_spends_no_codes_on_reaching_zero() {
    let packed = quantize("uint2-offset", &[100.0, 101.0, 102.0, 103.0]);
    assert_eq!(packed.codes(), [0, 1, 2, 3]);
    assert_eq!((packed.params().scales, packed.params().offsets), (vec![1.0], vec![100.0]));
}

/// From the OCP Microscaling specification: 1 sign bit, then the exponent, then the mantissa.
#[rstest]
#[case("e2m3", 7.5, [0.125, 0.875, 1.0, -7.5], [0o01, 0o07, 0o10, 0o77])]
#[case("e3m2", 28.0, [0.0625, 0.1875, 0.25, -28.0], [0b1, 0b11, 0b100, 0b11_1111])]
fn six_bit_floats_have_the_standard_codes(
    #[case] scheme: &str,
    #[case] largest: f32,
    #[case] values: [f32; 4],
    #[case] codes: [i32; 4],
) {
    let packed = quantize(scheme, &[&values[..], &[largest]].concat());
    assert_eq!((&packed.codes()[..4], packed.params().scales[0]), (&codes[..], 1.0));
}

/// `ends` fix the scale at 1, and `value` lies between two levels `gap` apart.
#[rstest]
#[case("int4", [-7.0, 7.0], 2.3, 1.0)]
#[case("uint4", [0.0, 15.0], 0.01, 1.0)]
#[case("uint2-offset", [5.0, 8.0], 6.75, 1.0)]
#[case("e4m3", [-448.0, 448.0], -17.3, 2.0)]
#[case("e2m1", [-6.0, 6.0], 0.1, 0.5)]
#[case("e2m1", [-6.0, 6.0], 4.4, 2.0)]
#[case("nf4", [-1.0, 1.0], -0.8, 0.31)]
fn stochastic_rounding_is_unbiased(
    #[case] scheme: &str,
    #[case] ends: [f32; 2],
    #[case] value: f32,
    #[case] gap: f64,
) {
    const COUNT: usize = 1 << 18;
    let values = [&ends[..], &vec![value; COUNT]].concat();
    let decoded = [1, 2]
        .map(|seed| reference::dequantize(&quantize(&format!("{scheme}-seed={seed}"), &values)));
    assert_ne!(decoded[0], decoded[1]);
    let bias = |decoded: &[f32]| {
        decoded[2..].iter().map(|&x| f64::from(x - value)).sum::<f64>() / COUNT as f64
    };
    // Four standard errors of the widest choice between two levels.
    let allowed = 2.0 * gap / (COUNT as f64).sqrt();
    for decoded in decoded {
        assert!(decoded[2..].iter().all(|&x| f64::from(x - value).abs() < gap));
        assert!(bias(&decoded).abs() < allowed, "{}", bias(&decoded));
    }
    assert!(bias(&reference::dequantize(&quantize(scheme, &values))).abs() > allowed);
}
