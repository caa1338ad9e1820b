//! Scheme names, sizes, and packing the caller's own codes.

use cubequant::{
    FloatType, Mapping, Packed, Params, PowerRounding, ScaleType, Scheme, reference, testing,
};
use rstest::rstest;

use crate::data::layout;

#[rstest]
#[case("int8", Scheme::signed(8))]
#[case("uint1", Scheme::unsigned(1))]
#[case("int16-channel", Scheme::signed(16).axis(0))]
#[case("uint4-axis2", Scheme::unsigned(4).axis(2))]
#[case("int4-g32", Scheme::signed(4).group(32).scale_type(ScaleType::Bf16))]
#[case("int3-16x32-f16", Scheme::signed(3).block([16, 32]).scale_type(ScaleType::F16))]
#[case("int8-affine", Scheme::signed(8).mapping(Mapping::Affine))]
#[case("uint8-g4-full-f32-min=1e-7", Scheme::unsigned(8).group(4).mapping(Mapping::FullRange).scale_type(ScaleType::F32).min_scale(1e-7))]
#[case("uint4-g32-offset-seed=7", Scheme::unsigned(4).group(32).mapping(Mapping::Offset).stochastic(7))]
#[case("e5m2-channel-overflow", Scheme::float(FloatType::E5M2).axis(0).overflow())]
#[case("e4m3-g16-e8m0", Scheme::float(FloatType::E4M3).group(16).scale_type(ScaleType::E8M0))]
#[case("mxfp6-rceil", Scheme::float(FloatType::E2M3).group(32).scale_type(ScaleType::E8M0).power_rounding(PowerRounding::RatioCeil))]
#[case("nvfp4", Scheme::float(FloatType::E2M1).group(16).scale_type(ScaleType::E4M3))]
#[case("nf4-g64-e4m3", Scheme::nf4().group(64).scale_type(ScaleType::E4M3))]
#[case("table(-1,-0.001,2.5)-g8", Scheme::codebook(&[-1.0, -1e-3, 2.5]).unwrap().group(8))]
#[case("binary-channel", Scheme::binary().axis(0))]
#[case("ternary-threshold=5e-2-min=1e-3", Scheme::ternary().threshold(0.05).min_scale(1e-3))]
#[case("bitnet", Scheme::bitnet())]
fn names_round_trip(#[case] name: &str, #[case] builder: cubequant::SchemeBuilder) {
    let scheme = builder.build().unwrap();
    assert_eq!(scheme.to_string(), name);
    assert_eq!(format!(" {}\r\n", name.to_uppercase()).parse(), Ok(scheme.clone()));
    assert_eq!(serde_json::to_value(&scheme).unwrap(), name);
    assert_eq!(serde_json::from_value::<Scheme>(name.into()).unwrap(), scheme);
}

#[test]
fn every_format_has_its_own_name() {
    let schemes = testing::schemes();
    for (index, scheme) in schemes.iter().enumerate() {
        assert_eq!(scheme.to_string().to_uppercase().parse().as_ref(), Ok(scheme));
        assert!(!schemes[..index].contains(scheme), "{scheme}");
    }
}

#[rstest]
#[case("", "expected a known name")]
#[case("int4_g128", "the nearest is `int4-g128`")]
#[case("W4A16", "the nearest is `int4-g128`")]
#[case("fp8", "the nearest is `e4m3-channel`")]
#[case("fp16", "the nearest is `f16`")]
#[case("q4_k_m", "the nearest is `q4_k`")]
#[case("unit4-g32", "the nearest is `uint4`")]
#[case("int4-gs64", "the nearest is `g64`")]
#[case("int8-chanel", "the nearest is `channel`")]
#[case("float4", "got `float4`")]
#[case("int0", "1 to 8 or 16 bits, got 0")]
#[case("int9", "1 to 8 or 16 bits, got 9")]
#[case("int1", "one bit")]
#[case("int4-g0", "block sizes of 1 or more")]
#[case("int4-32", "got `32`")]
#[case("int4-g32-channel", "one granularity")]
#[case("int4-min=0", "finite, positive")]
#[case("int4-min=x", "got `x`")]
#[case("q4_k-g32", "no options after `q4_k`")]
#[case("mxfp4-g16", "one granularity")]
#[case("int4-offset", "unsigned codes")]
#[case("nf4-affine", "only integers")]
#[case("uint4-g32-e8m0", "symmetric integers")]
#[case("e2m1-overflow", "only `e4m3` and `e5m2`")]
#[case("e2m1-ceil", "only `e8m0`")]
#[case("ternary-threshold=-1", "got -1")]
#[case("ternary-seed=1", "not stochastic")]
#[case("table(1)", "2 to 256 levels, got 1")]
#[case("table(1,0)", "ascending")]
#[case("table(0,nan)", "got NaN")]
fn a_bad_name_says_what_was_expected(#[case] name: &str, #[case] reason: &str) {
    let message = name.parse::<Scheme>().unwrap_err().to_string();
    assert!(message.contains(reason) && message.len() < 120, "{message}");
}

/// Each limit is the largest scale times the largest level.
#[rstest]
#[case("f16", 65504.)]
#[case("int4-g32-f16", 65504. * 7.)]
#[case("uint4-g32-f16", 65504. * 15.)]
#[case("uint4-g32-offset-f16", 65504.)]
#[case("e2m1-g16-plain_e4m3", 448. * 6.)]
#[case("nf4-g64-f16", 65504.)]
#[case("q4_0", 65504. * 8.)]
#[case("q6_k", 65504. * 128. * 32.)]
fn a_value_past_the_largest_scale_is_refused(#[case] name: &str, #[case] limit: f32) {
    let scheme: Scheme = name.parse().unwrap();
    for (least, most) in [(0., limit), (-limit, 0.)] {
        assert_eq!(scheme.check_range(least, most), Ok(()));
        let message = scheme.check_range(1.1 * least, 1.1 * most).unwrap_err().to_string();
        assert!(message.contains(&format!("`{name}` can hold")), "{message}");
    }
}

#[test]
fn a_value_that_is_not_refused_comes_back() {
    for scheme in testing::schemes() {
        let layout = cubequant::Layout::new(&scheme, &[1, 256]).unwrap();
        for value in (1..13).flat_map(|power| [1., -1.].map(|sign| sign * 9f32.powi(power))) {
            if scheme.check_range(value, value).is_ok() {
                let decoded = reference::fake_quantize(&[value; 256], &layout, None).unwrap();
                let mean = decoded.iter().sum::<f32>() / 256.;
                // One side of a scheme of one bit, or of a lopsided codebook, is short at any size.
                let small = reference::fake_quantize(&[value.signum(); 256], &layout, None);
                let kept = small.unwrap().iter().sum::<f32>().abs() / 256.;
                assert!(mean / value >= 0.45 * kept, "{scheme}: {value} gave {mean}");
            }
        }
    }
}

#[rstest]
#[case("int4", &[3, 5], 12 + 4)]
#[case("int8", &[4, 8], 32 + 4)]
#[case("int4-g32", &[64, 64], 64 * 64 * 9 / 16)]
#[case("uint3-g32", &[32, 32], 32 * 12 + 32 * 2 + 12)]
#[case("bf16", &[2, 4], 16)]
#[case("mxfp4", &[4, 32], 4 * 17)]
#[case("nvfp4", &[2, 32], 4 * 9 + 4)]
#[case("nf4-g64", &[2, 64], 2 * 34)]
#[case("binary-g128", &[2, 128], 2 * 18)]
#[case("q4_k", &[2, 256], 2 * 144)]
#[case("q6_k", &[2, 256], 2 * 210)]
#[case("q4_k", &[8, 576], 8 * (2 * 144 + 32 + 3 + 4))]
fn sizes_count_padding_scales_and_zero_points(
    #[case] scheme: &str,
    #[case] shape: &[usize],
    #[case] bytes: usize,
) {
    assert_eq!(layout(scheme, shape).bytes(), bytes);
}

#[test]
fn fields_fill_words_from_the_low_bits_and_straddle() {
    let codes = [1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 7];
    let params = Params::new([0.5]).with_zero_points([3]);
    let packed = Packed::from_codes(layout("uint3", &[11]), &codes, &params).unwrap();
    assert_eq!(packed.codes(), codes);
    assert_eq!(packed.params(), params);
    assert_eq!(reference::dequantize(&packed)[..3], [-1.0, -0.5, 0.0]);
    assert_eq!(packed.into_words(), (vec![0o32_107_654_321, 1], vec![0.5f32.to_bits(), 3]));
}

#[test]
fn signed_codes_are_stored_with_an_offset() {
    let packed =
        Packed::from_codes(layout("int4-full", &[4]), &[-8, 0, 3, 7], &Params::new([1.0])).unwrap();
    assert_eq!(packed.into_words().0, [0xfb80]);
}
