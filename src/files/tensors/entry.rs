//! One tensor of a checkpoint: what it is, and where its values come from.

use std::sync::Arc;

use burn::tensor::TensorData;
use cubequant::{Layout, Packed};
use safetensors::Dtype;

use super::{
    chunks::quantize_whole,
    decoder::{Decoder, Encoded, dequantize},
    extras::Extras,
    rounder::Rounder,
    stored::{Stored, TensorInfo, Weight},
};
use crate::{
    Error, LayerKind, Result,
    algorithms::transform::HostTransform,
    files::{
        disk::{Bytes, Region},
        names::last_part,
        plain,
    },
};

/// A shorter last axis is taken for a convolution's kernel: each of its rows would need a scale.
pub const LEAST_ROW: usize = 32;

pub type Lazy<T> = Arc<dyn Fn() -> Result<T> + Send + Sync>;

#[derive(Clone)]
pub enum Data {
    Plain {
        dtype: Dtype,
        read: Lazy<Bytes>,
    },
    Packed {
        layout: Layout,
        is_reordered: bool,
        transform: HostTransform,
        read: Lazy<Weight>,
    },
    /// ggml's blocks.
    Blocks {
        layout: Layout,
        bytes: Region,
    },
    /// A ggml type that is no scheme. Its values can be read only if it is `repacked`.
    Unknown {
        id: u32,
        type_name: String,
        bytes: Region,
        repacked: Option<Repacked>,
    },
    /// Another tensor, to be quantized when it is read.
    Quantized {
        source: Arc<Entry>,
        layout: Layout,
        rounder: Rounder,
    },
    /// Another tensor, to be decoded to this float type.
    Decoded {
        source: Arc<Entry>,
        dtype: Dtype,
    },
}

/// The values of ggml's blocks in a scheme that holds them exactly.
#[derive(Clone)]
pub struct Repacked {
    pub layout: Layout,
    pub read: Lazy<Weight>,
    /// A second tensor of the GGUF file, which is multiplied in.
    pub scale: Option<Arc<Entry>>,
}

#[derive(Clone)]
pub struct Entry {
    pub name: String,
    pub shape: Vec<usize>,
    pub data: Data,
    pub tied_to: Option<String>,
    pub extras: Extras,
    /// The parts of files that hold it.
    pub regions: Vec<Region>,
}

impl Entry {
    pub fn new(name: impl Into<String>, shape: &[usize], data: Data) -> Self {
        let (name, shape, extras) = (name.into(), shape.to_vec(), Extras::default());
        Self { name, shape, data, tied_to: None, extras, regions: Vec::new() }
    }

    pub fn plain(
        name: impl Into<String>,
        shape: &[usize],
        dtype: Dtype,
        bytes: impl Into<Region>,
    ) -> Self {
        let region = bytes.into();
        let regions = vec![region.clone()];
        let read = Arc::new(move || region.read());
        Self { regions, ..Self::new(name, shape, Data::Plain { dtype, read }) }
    }

    pub fn stored(name: &str, stored: Stored) -> Result<Self> {
        let mut transform = HostTransform::default();
        let (packed, columns) = match stored {
            Stored::Plain(data) => {
                let (shape, dtype) = (data.shape().to_vec(), plain::from_burn(data.dtype())?);
                return Ok(Self::plain(name, &shape, dtype, Bytes::owned(plain::bytes_of(data))));
            }
            Stored::Packed(packed) => (packed, None),
            Stored::Reordered { packed, columns } => (packed, Some(columns)),
            Stored::Transformed { packed, scales, rotation } => {
                transform = HostTransform { scales, rotation }.checked(packed.layout().shape())?;
                (packed, None)
            }
        };
        let Weight { packed, columns } = Weight { packed, columns }.checked()?;
        let (layout, is_reordered) = (packed.layout().clone(), columns.is_some());
        let read =
            Arc::new(move || Ok(Weight { packed: packed.clone(), columns: columns.clone() }));
        let shape = layout.shape().to_vec();
        Ok(Self::new(name, &shape, Data::Packed { layout, is_reordered, transform, read }))
    }

    /// Another name for the same data.
    pub fn tied(&self, name: impl Into<String>) -> Self {
        Self { name: name.into(), tied_to: Some(self.owner().into()), ..self.clone() }
    }

    /// A tensor of the same name and shape, which is computed from this one when it is read.
    pub fn derived(&self, data: impl FnOnce(Arc<Self>) -> Data) -> Self {
        Self { data: data(Arc::new(self.clone())), regions: Vec::new(), ..self.clone() }
    }

    /// The same tensor, to be decoded to a float type when it is read.
    pub fn decoded(&self, dtype: Dtype) -> Self {
        self.derived(|source| Data::Decoded { source, dtype })
    }

    /// The tensors that GGUF has for it: itself, and its scale if that is stored apart.
    pub fn with_ggml_scale(&self) -> impl Iterator<Item = &Self> {
        let scale = match &self.data {
            Data::Unknown { repacked: Some(repacked), .. } => repacked.scale.as_deref(),
            _ => None,
        };
        [self].into_iter().chain(scale)
    }

    /// The floats of a tensor that is yet to be quantized.
    pub fn unquantized(&self) -> Option<&Self> {
        if let Data::Quantized { source, .. } = &self.data { Some(source) } else { None }
    }

    /// The kind of layer that it belongs to: by its role, or else its name and its number of axes.
    pub fn layer_kind(&self) -> LayerKind {
        if let Some(role) = self.extras.role.and_then(|role| role.of_rank(self.shape.len())) {
            return role.kind;
        }
        let name = self.name.to_lowercase();
        let layer = last_part(name.strip_suffix(".weight").unwrap_or(&name));
        let is_table = layer.contains("emb") || ["wte", "wpe", "shared"].contains(&layer);
        let is_experts = name.contains("experts") || layer.ends_with("_exps");
        match self.shape[..] {
            [_, _, inputs] if is_experts && inputs >= LEAST_ROW => LayerKind::Experts,
            [_, _, _, ..] => LayerKind::Conv,
            _ if is_table => LayerKind::Embedding,
            _ => LayerKind::Linear,
        }
    }

    /// The name under which its data is stored.
    pub fn owner(&self) -> &str {
        self.tied_to.as_ref().unwrap_or(&self.name)
    }

    pub fn check_shape(&self, expected: &[usize]) -> Result<()> {
        let [expected, actual] = [expected, &self.shape].map(|shape| format!("{shape:?}"));
        match expected == actual {
            true => Ok(()),
            false => Err(Error::malformed("its shape", expected, actual).of_tensor(&self.name)),
        }
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn dtype(&self) -> Option<Dtype> {
        match self.data {
            Data::Plain { dtype, .. } | Data::Decoded { dtype, .. } => Some(dtype),
            _ => None,
        }
    }

    pub fn layout(&self) -> Option<&Layout> {
        match &self.data {
            Data::Packed { layout, .. }
            | Data::Blocks { layout, .. }
            | Data::Unknown { repacked: Some(Repacked { layout, .. }), .. }
            | Data::Quantized { layout, .. } => Some(layout),
            _ => None,
        }
    }

    pub fn is_reordered(&self) -> bool {
        matches!(self.data, Data::Packed { is_reordered: true, .. })
    }

    pub fn transform(&self) -> Option<&HostTransform> {
        let Data::Packed { transform, .. } = &self.data else { return None };
        (*transform != HostTransform::default()).then_some(transform)
    }

    pub fn encoding(&self) -> String {
        match (&self.data, self.layout(), self.dtype()) {
            (Data::Unknown { type_name, .. }, ..) => type_name.clone(),
            (_, Some(layout), _) => layout.scheme().to_string(),
            (.., dtype) => dtype.map(plain::name).unwrap_or_default(),
        }
    }

    pub fn info(&self) -> TensorInfo {
        let bytes = match (self.layout(), self.dtype()) {
            _ if self.tied_to.is_some() => 0,
            (Some(layout), _) if self.regions.is_empty() => {
                let scales = self.transform().and_then(|transform| transform.scales.as_ref());
                layout.bytes() + scales.map_or(0, |scales| 4 * scales.len())
            }
            (_, Some(dtype)) => plain::size(dtype, self.elements()),
            _ => self.regions.iter().map(|region| region.size() as usize).sum(),
        };
        TensorInfo {
            name: self.name.clone(),
            shape: self.shape.clone(),
            scheme: self.layout().map(|layout| layout.scheme().clone()),
            encoding: self.encoding(),
            bytes,
            tied_to: self.tied_to.clone(),
        }
    }

    /// The error for a tensor whose type cannot be read or converted.
    pub fn unreadable(&self) -> Error {
        let found = match self.data {
            Data::Unknown { id, .. } => format!("ggml type {id} ({})", self.encoding()),
            _ => format!("`{}`", self.encoding()),
        };
        Error::UnknownType { found }
    }

    /// The codes and scales of a packed tensor.
    pub fn weight(&self) -> Result<Weight> {
        match &self.data {
            Data::Packed { read, .. }
            | Data::Unknown { repacked: Some(Repacked { read, .. }), .. } => read(),
            Data::Blocks { layout, bytes } => {
                Ok(Packed::from_ggml(layout.clone(), &bytes.read()?)?.into())
            }
            Data::Quantized { source, layout, rounder } => {
                Ok(quantize_whole(&source.decoder()?, layout, rounder)?.into())
            }
            _ => Err(self.unreadable()),
        }
    }

    /// The type and bytes of a plain tensor.
    pub fn bytes(&self) -> Result<(Dtype, Bytes)> {
        match &self.data {
            Data::Plain { dtype, read } => Ok((*dtype, read()?)),
            Data::Decoded { source, dtype } => {
                let bytes = plain::from_floats(*dtype, &source.decoder()?.all()?)?;
                Ok((*dtype, Bytes::owned(bytes)))
            }
            _ => Err(self.unreadable()),
        }
    }

    pub fn decoder(&self) -> Result<Decoder> {
        if let Data::Decoded { source, dtype: Dtype::F32 } = &self.data {
            return source.decoder();
        }
        let source = match self.layout() {
            Some(_) if self.elements() == 0 => Encoded::Plain(Dtype::F32, Bytes::owned(Vec::new())),
            Some(layout) if layout.shape().len() > 1 => {
                Encoded::Packed(self.weight()?, self.transform().cloned().unwrap_or_default())
            }
            Some(_) => {
                let values = dequantize(&self.weight()?.packed)?;
                Encoded::Plain(Dtype::F32, Bytes::owned(plain::from_floats(Dtype::F32, &values)?))
            }
            None => {
                let (dtype, bytes) = self.bytes()?;
                plain::floats(dtype, &[])?;
                Encoded::Plain(dtype, bytes)
            }
        };
        let (name, regions) = (self.name.clone(), self.regions.clone());
        Ok(Decoder { name, source, elements: self.elements(), regions })
    }

    /// Its values, in the stored type if Burn has that, and else in `f32`.
    pub fn values(&self) -> Result<TensorData> {
        let is_decoded = matches!(self.data, Data::Decoded { dtype: Dtype::F32, .. });
        if self.dtype().and_then(plain::to_burn).is_some() && !is_decoded {
            let (dtype, bytes) = self.bytes()?;
            return plain::data(dtype, &bytes, &self.shape).ok_or_else(|| self.unreadable());
        }
        Ok(TensorData::new(self.decoder()?.all()?.into_owned(), self.shape.clone()))
    }

    pub fn read(&self) -> Result<Stored> {
        if self.layout().is_none() {
            return self.values().map(Stored::Plain);
        }
        let Weight { packed, columns } = self.weight()?;
        Ok(match (columns, self.transform().cloned()) {
            (Some(columns), _) => Stored::Reordered { packed, columns },
            (_, Some(HostTransform { scales, rotation })) => {
                Stored::Transformed { packed, scales, rotation }
            }
            _ => Stored::Packed(packed),
        })
    }

    /// Lets the system drop its mapped pages. Call it once the tensor has been read.
    pub fn release(&self) {
        self.regions.iter().for_each(Region::release);
        if let Data::Quantized { source, .. } | Data::Decoded { source, .. } = &self.data {
            source.release();
        }
    }
}
