//! What is timed.

use std::fmt;

use burn::tensor::{
    DType, Device,
    quantization::{QuantScheme, QuantValue, ScaleDtype},
};
use burn_cubequant::{Granularity, Scheme};

#[derive(Clone, Copy, PartialEq)]
pub enum Op {
    Quantize,
    Dequantize,
    FakeQuant,
    Matmul,
}

impl Op {
    pub fn name(self) -> &'static str {
        match self {
            Self::Quantize => "quantize",
            Self::Dequantize => "dequantize",
            Self::FakeQuant => "fake_quant",
            Self::Matmul => "matmul",
        }
    }
}

pub struct Case {
    pub op: Op,
    pub scheme: Scheme,
    pub dtype: DType,
    /// `[rows, columns]`, or for a matmul `[input rows, outputs, inputs]`.
    pub shape: Vec<usize>,
}

const ROWS: [usize; 4] = [1, 16, 64, 512];

pub fn all(device: &Device, side: usize) -> Vec<Case> {
    let mut cases = Vec::new();
    let mut add = |op, scheme: &str, dtype, shape: &[usize]| {
        let scheme = scheme.parse().expect("the names below are valid");
        cases.push(Case { op, scheme, dtype, shape: shape.to_vec() });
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
        for rows in ROWS {
            add(Op::Matmul, scheme, short.unwrap_or(DType::F32), &[rows, outputs, inputs]);
        }
    }
    for dtype in [DType::F16, DType::F32].into_iter().filter(|_| short == Some(DType::BF16)) {
        ROWS.iter().for_each(|&rows| add(Op::Matmul, "int4-g128", dtype, &[rows, side, side]));
    }
    cases
}

impl Case {
    /// Groups have their scales chosen in the same call. The other schemes are given theirs.
    pub fn is_grouped(&self) -> bool {
        matches!(self.scheme.granularity(), Granularity::Block(_))
    }

    pub fn has(&self, words: &str) -> bool {
        let label = self.to_string();
        words.split_whitespace().all(|word| label.split(' ').any(|own| own == word))
    }

    /// The nearest scheme of stock Burn. Its groups run along the last axis, as its packing does.
    pub fn stock_scheme(&self) -> Option<QuantScheme> {
        let value = match self.scheme.bits() {
            2 => QuantValue::Q2S,
            4 => QuantValue::Q4S,
            _ => QuantValue::Q8S,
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
