//! A layer of codes in bytes, beside scales that are laid out as ours are. FP8, MXFP4, ModelOpt and
//! auto-round all store one so, under different names.

use cubequant::{FloatType, Granularity, Layout, Mapping, ScaleType, Scheme};
use safetensors::Dtype;

use super::codes::{pack_codes, read_code};
use crate::{
    Result,
    algorithms::transform::HostTransform,
    files::{
        formats::safetensors::{PackedHeader, RawTensor, TensorSet, Words},
        plain,
    },
};

#[derive(Clone, Copy, PartialEq)]
pub enum Element {
    /// Two of `E2M1` share a byte, low nibble first.
    Float(FloatType),
    Int8,
    /// A byte has one column of two rows, the even row in its low nibble.
    Int4,
}

impl Element {
    /// What a tensor's type usually stands for.
    pub fn of(codes: &RawTensor) -> Result<Self> {
        match codes.dtype {
            Dtype::F8_E4M3 => Ok(Self::Float(FloatType::E4M3)),
            Dtype::F8_E5M2 => Ok(Self::Float(FloatType::E5M2)),
            Dtype::U8 | Dtype::F4 => Ok(Self::Float(FloatType::E2M1)),
            Dtype::I8 => Ok(Self::Int8),
            _ => Err(codes.wrong_type("codes of 8 or 4 bits, as it has scales")),
        }
    }
}

/// One scale by which NVFP4's others are scaled.
pub enum OuterScale {
    Factor(RawTensor),
    Divisor(RawTensor),
}

pub struct ScaledLayer {
    pub name: String,
    pub element: Element,
    pub codes: RawTensor,
    pub scales: RawTensor,
    pub outer_scale: Option<OuterScale>,
    /// What the layer's inputs are divided by.
    pub input_scales: Option<Vec<f32>>,
}

impl ScaledLayer {
    pub fn take(tensor_set: &mut TensorSet, codes: &str, scales: &str) -> Result<Self> {
        let (codes, scales) = (tensor_set.take(codes)?, tensor_set.take(scales)?);
        let (name, element) = (codes.name.clone(), Element::of(&codes)?);
        Ok(Self { name, element, codes, scales, outer_scale: None, input_scales: None })
    }

    /// Adds it with the first of `candidates` that gives the shape of its scales.
    pub fn insert(mut self, tensor_set: &mut TensorSet, candidates: &[Granularity]) -> Result<()> {
        let layout = self.layout(candidates)?;
        let transform = HostTransform { scales: self.input_scales.take(), rotation: None };
        let transform = transform.checked(layout.shape())?;
        let header = PackedHeader { transform, ..PackedHeader::new(self.name.clone(), layout) };
        tensor_set.insert_packed(header, move |layout, _| {
            let outer_scales = match &self.outer_scale {
                Some(OuterScale::Factor(raw)) => vec![raw.floats()?[0].to_bits()],
                Some(OuterScale::Divisor(raw)) => vec![raw.floats()?[0].recip().to_bits()],
                None => Vec::new(),
            };
            let (codes, scales) = (self.code_words(layout)?, self.scales.words()?);
            Ok(Words { codes, scales, outer_scales, ..Words::default() })
        });
        Ok(())
    }

    fn shape(&self) -> Result<Vec<usize>> {
        let mut shape = self.codes.shape.clone();
        let ([.., rows, cols], false) = (&mut shape[..], self.codes.bytes.size() == 0) else {
            return Err(self.codes.wrong_shape("matrices that are not empty"));
        };
        match self.element {
            Element::Float(FloatType::E2M1) if self.codes.dtype != Dtype::F4 => *cols *= 2,
            Element::Float(FloatType::E2M1) if *cols % 2 == 1 => {
                return Err(self.codes.wrong_shape("rows of whole bytes"));
            }
            Element::Int4 => *rows *= 2,
            _ => {}
        }
        Ok(shape)
    }

    fn scale_type(&self) -> Result<ScaleType> {
        match (self.scales.dtype, &self.outer_scale) {
            (Dtype::F8_E4M3, Some(OuterScale::Factor(raw) | OuterScale::Divisor(raw))) => {
                raw.scale_type()?;
                raw.check_shape(&[1]).map(|()| ScaleType::E4M3)
            }
            (_, Some(_)) => Err(self.scales.wrong_type("f8_e4m3 beside a scale for the tensor")),
            (Dtype::U8 | Dtype::F8_E8M0, None) => Ok(ScaleType::E8M0),
            _ => self.scales.scale_type(),
        }
    }

    fn layout(&self, candidates: &[Granularity]) -> Result<Layout> {
        let (shape, scale_type) = (self.shape()?, self.scale_type()?);
        let scheme = match self.element {
            Element::Float(float) => Scheme::float(float),
            Element::Int8 => Scheme::signed(8).mapping(Mapping::FullRange),
            Element::Int4 => Scheme::signed(4).mapping(Mapping::FullRange),
        };
        let mut grids = Vec::new();
        for granularity in candidates {
            let scheme = scheme.clone().granularity(granularity.clone()).scale_type(scale_type);
            let layout = Layout::new(&scheme.build()?, &shape)?;
            // A row of scales must not pass for a column of them.
            let fits = match self.scales.shape.len() == shape.len() {
                true => self.scales.shape == layout.grid(),
                false => self.scales.check_shape(layout.grid()).is_ok(),
            };
            if fits {
                return Ok(layout);
            }
            grids.push(format!("{:?}", layout.grid()));
        }
        grids.dedup();
        Err(self.scales.wrong_shape(grids.join(" or ")))
    }

    fn code_words(&self, layout: &Layout) -> Result<Vec<u32>> {
        let (cols, bits) = (layout.shape()[layout.shape().len() - 1], layout.scheme().bits());
        let bytes = &self.codes.bytes.read()?[..];
        // Our signed codes have half of their range added.
        Ok(match self.element {
            Element::Float(_) if (cols * bits).is_multiple_of(32) => {
                plain::elements(bytes).into_owned()
            }
            Element::Float(_) => {
                pack_codes(layout, None, |row, col| read_code(bytes, row * cols + col, bits))
            }
            Element::Int8 => {
                pack_codes(layout, None, |row, col| u32::from(bytes[row * cols + col] ^ 128))
            }
            Element::Int4 => pack_codes(layout, None, |row, col| {
                u32::from(bytes[row / 2 * cols + col] >> (row % 2 * 4) & 15 ^ 8)
            }),
        })
    }
}

pub fn group(size: usize) -> Granularity {
    Granularity::Block(vec![size])
}
