//! What is timed.

use std::fmt;

use burn::tensor::{
    DType, Device,
    quantization::{QuantScheme, QuantValue, ScaleDtype},
};
use burn_cubequant::{Granularity, Layout, Scheme};

#[derive(Clone, Copy, PartialEq)]
pub enum Op {
    Quantize,
    Dequantize,
    FakeQuant,
    Matmul,
    Experts,
    Learned,
    IntegerLinear,
}

impl Op {
    pub fn name(self) -> &'static str {
        match self {
            Self::Quantize => "quantize",
            Self::Dequantize => "dequantize",
            Self::FakeQuant => "fake_quant",
            Self::Matmul => "matmul",
            Self::Experts => "experts",
            Self::Learned => "learned",
            Self::IntegerLinear => "w8a8",
        }
    }
}

#[derive(PartialEq)]
pub struct Case {
    pub op: Op,
    pub scheme: Scheme,
    pub dtype: DType,
    /// `[rows, columns]`, or for a matmul `[input rows, outputs, inputs]`.
    pub shape: Vec<usize>,
}

/// What the other formats are measured against.
const INTEGERS: &str = "uint1-g128 int2-g128 int2-g32 int3-g32 int4-g128 int4-g32 int5-g32 \
    int6-g128 int6-g32 int8-channel int8-g32";
const FORMATS: &str = "e4m3-channel e5m2-channel e2m1-g32 mxfp8 mxfp8_e5m2 mxfp6 mxfp6_e3m2 mxfp4 \
    nvfp4 nf4-g64 nf4-g64-e4m3 table(-9,-4,-1,0,1,3,9)-g32 uint4-g32-offset \
    binary-g128 ternary-g128 bitnet-g128 q4_0 q4_1 q5_0 q5_1 q8_0 q2_k q3_k q4_k q5_k q6_k q8_k \
    iq4_nl iq4_xs tq1_0 tq2_0 ggml_mxfp4";
const ROWS: [usize; 6] = [1, 16, 64, 128, 512, 2048];

pub fn all(device: &Device, side: usize) -> Vec<Case> {
    let mut cases = Vec::new();
    let mut add = |op, scheme: &str, dtype, shape: &[usize]| {
        let scheme = scheme.parse().expect("the names below are valid");
        let case = Case { op, scheme, dtype, shape: shape.to_vec() };
        if !cases.contains(&case) {
            cases.push(case);
        }
    };
    let (square, half, wide) = ([side, side], [side / 2, side / 2], [side / 2, side / 4 * 7]);
    let ragged = [side / 2 + 3, side / 2 + 905];
    let grouped = [
        ("int4-g128", square),
        ("int8-g128", square),
        ("int2-g128", square),
        ("uint4-g32", square),
        ("int4-g128", half),
        ("int4-g128", wide),
        ("int4-g128", ragged),
    ];
    for op in [Op::Quantize, Op::Dequantize, Op::FakeQuant] {
        grouped.iter().for_each(|(scheme, shape)| add(op, scheme, DType::F32, shape));
    }
    for scheme in ["int8", "int8-channel", "int8-axis1"] {
        add(Op::FakeQuant, scheme, DType::F32, &square);
    }
    let is_gpu = device.identity().is_some_and(|identity| identity.physical.is_some());
    let short = [DType::BF16, DType::F16].into_iter().find(|&t| is_gpu && device.supports_dtype(t));
    for (scheme, [outputs, inputs]) in grouped {
        for rows in ROWS.into_iter().filter(|&rows| is_gpu || rows <= 512) {
            add(Op::Matmul, scheme, short.unwrap_or(DType::F32), &[rows, outputs, inputs]);
        }
    }
    for dtype in [DType::F16, DType::F32].into_iter().filter(|_| short.is_some()) {
        ROWS.iter().for_each(|&rows| add(Op::Matmul, "int4-g128", dtype, &[rows, side, side]));
    }
    for scheme in ["q4_0", "q4_k", "nf4-g64", "mxfp4"].into_iter().filter(|_| is_gpu) {
        for rows in [64, 512] {
            add(Op::Matmul, scheme, short.unwrap_or(DType::F32), &[rows, side, side]);
        }
    }
    // An expert's gate or up, both joined, and its down.
    for [outputs, inputs] in [[768, 2048], [1536, 2048], [2048, 768]] {
        for (dtype, tokens) in
            short.into_iter().chain([DType::F32]).flat_map(|dtype| [(dtype, 1), (dtype, 512)])
        {
            add(Op::Experts, "q4_0", dtype, &[tokens, outputs, inputs]);
        }
    }
    for scheme in ["uint8-channel", "uint8-axis1", "uint8", "int4-g128"] {
        add(Op::Learned, scheme, DType::F32, &square);
    }
    for (scheme, rows) in ["int8", "uint8", "int8-channel"]
        .into_iter()
        .flat_map(|scheme| [(scheme, 64), (scheme, 512)])
    {
        add(Op::IntegerLinear, scheme, short.unwrap_or(DType::F32), &[rows, side, side]);
    }
    for scheme in INTEGERS.split_whitespace().chain(FORMATS.split_whitespace()) {
        [Op::Quantize, Op::Dequantize]
            .into_iter()
            .for_each(|op| add(op, scheme, DType::F32, &square));
        for rows in [1, 16] {
            add(Op::Matmul, scheme, short.unwrap_or(DType::F32), &[rows, side, side]);
        }
    }
    cases
}

impl Case {
    pub fn is_baseline(&self) -> bool {
        INTEGERS.split_whitespace().any(|name| name == self.scheme.to_string())
    }

    pub fn is_format(&self) -> bool {
        FORMATS.split_whitespace().any(|name| name == self.scheme.to_string())
    }

    /// Of the packed tensor, parameters included.
    pub fn bits_per_weight(&self) -> f64 {
        let shape = &self.shape[self.shape.len() - 2..];
        let bytes = Layout::new(&self.scheme, shape).map_or(0, |layout| layout.bytes());
        8.0 * bytes as f64 / (shape[0] * shape[1]) as f64
    }

    /// Groups have their scales chosen in the same call. The other schemes are given theirs.
    pub fn is_grouped(&self) -> bool {
        matches!(self.scheme.granularity(), Granularity::Block(_))
    }

    pub fn has(&self, words: &str) -> bool {
        let label = self.to_string();
        words.split_whitespace().all(|word| label.split(' ').any(|part| part == word))
    }

    /// The nearest scheme of stock Burn. Its groups run along the last axis, as its packing does.
    pub fn stock_scheme(&self) -> Option<QuantScheme> {
        let value = match self.scheme.bits() {
            _ if self.is_format() => return None,
            2 => QuantValue::Q2S,
            4 => QuantValue::Q4S,
            8 => QuantValue::Q8S,
            _ => return None,
        };
        let scheme = QuantScheme::default().with_value(value);
        match self.scheme.granularity() {
            Granularity::Tensor => Some(scheme.per_tensor(ScaleDtype::F32)),
            Granularity::Block(sides) if self.shape.last()?.is_multiple_of(sides[0]) => {
                Some(scheme.per_block([1, sides[0].try_into().ok()?], ScaleDtype::F32))
            }
            _ => None,
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sizes: Vec<_> = self.shape.iter().map(usize::to_string).collect();
        let (op, dtype) = (self.op.name(), self.dtype.name());
        f.pad(&format!("{op} {} {dtype} {}", self.scheme, sizes.join("x")))
    }
}

/// The rows that are compared with the reference: the first, the last and some between.
pub fn sampled_rows(rows: usize) -> Vec<usize> {
    (0..16).map(|index| index * (rows - 1) / 15).collect()
}
