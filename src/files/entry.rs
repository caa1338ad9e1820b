//! One tensor of a checkpoint: what it is, and where its values come from.

use std::sync::Arc;

use ::safetensors::Dtype;
use burn::tensor::{Device, TensorData};
use cubequant::{Layout, Packed, Scheme};

use super::{
    decoder::Decoder, gguf, manifest::Extras, plain, region::Region, strip::quantize_rows,
};
use crate::{Error, Result, algorithms::transform::HostTransform};

/// What a checkpoint says of a tensor, without reading it.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct TensorInfo {
    /// A quantized layer of a Hugging Face checkpoint is one tensor, `LAYER.weight`.
    pub name: String,
    /// Its row-major shape. A linear layer's is `[outputs, inputs]`.
    pub shape: Vec<usize>,
    /// `None` unless it is packed.
    pub scheme: Option<Scheme>,
    /// The name of its scheme, or else of its type, such as `bf16` or `i64`.
    pub encoding: String,
    /// What it takes in its file, scales included. A tied tensor takes nothing.
    pub bytes: usize,
    /// The tensor whose data it shares.
    pub tied_to: Option<String>,
}

/// A tensor on the host, as it is stored.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Stored {
    /// Floats, integers or booleans.
    Plain(TensorData),
    /// Codes and scales, for [`PackedTensor::from_host`](crate::PackedTensor::from_host). A model's
    /// convolution is a matrix with a row for each output.
    Packed(Packed),
    /// A matrix whose column `j` is column `columns[j]` of the tensor, as GPTQ's act-order leaves it.
    Reordered {
        /// The columns, sorted by their group.
        packed: Packed,
        /// Where each belongs.
        columns: Vec<u32>,
    },
    /// A matrix for inputs that are first divided by `scales`, and then multiplied in blocks by
    /// Sylvester's Hadamard matrix over the root of its side.
    Transformed {
        /// The weight in that basis.
        packed: Packed,
        /// One for each column.
        scales: Option<Vec<f32>>,
        /// The side of a block.
        rotation: Option<usize>,
    },
}

pub(super) struct Weight {
    pub packed: Packed,
    pub columns: Option<Vec<u32>>,
}

impl From<Packed> for Weight {
    fn from(packed: Packed) -> Self {
        Self { packed, columns: None }
    }
}

impl Weight {
    /// Checks one that came from outside.
    pub fn checked(self) -> Result<Self> {
        self.packed.check_finite()?;
        if let Some(columns) = &self.columns {
            let mut sorted = columns.clone();
            sorted.sort_unstable();
            let shape = self.packed.layout().shape();
            if shape.len() != 2 || !sorted.into_iter().map(|col| col as usize).eq(0..shape[1]) {
                let expected = format!("each column of a matrix of shape {shape:?} once");
                return Err(Error::malformed("its order", expected, "another list"));
            }
        }
        Ok(self)
    }
}

pub(super) type Lazy<T> = Arc<dyn Fn() -> Result<T> + Send + Sync>;

#[derive(Clone)]
pub(super) enum Data {
    Plain {
        dtype: Dtype,
        read: Lazy<Region>,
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
    /// A ggml type that is not implemented.
    Unknown {
        id: u32,
        bytes: Region,
    },
    /// Another tensor, to be quantized when it is read.
    Quantized {
        source: Arc<Entry>,
        layout: Layout,
        device: Device,
    },
    /// Another tensor, to be decoded to this float type.
    Decoded {
        source: Arc<Entry>,
        dtype: Dtype,
    },
}

#[derive(Clone)]
pub(super) struct Entry {
    pub name: String,
    pub shape: Vec<usize>,
    pub data: Data,
    pub tied_to: Option<String>,
    pub extras: Extras,
    /// Its bytes in files.
    pub regions: Vec<Region>,
}

impl Entry {
    pub fn new(name: impl Into<String>, shape: &[usize], data: Data) -> Self {
        let (name, shape, extras) = (name.into(), shape.to_vec(), Extras::default());
        Self { name, shape, data, tied_to: None, extras, regions: Vec::new() }
    }

    pub fn plain(name: impl Into<String>, shape: &[usize], dtype: Dtype, bytes: Region) -> Self {
        let regions = vec![bytes.clone()];
        let read = Arc::new(move || Ok(bytes.clone()));
        Self { regions, ..Self::new(name, shape, Data::Plain { dtype, read }) }
    }

    pub fn stored(name: &str, stored: Stored) -> Result<Self> {
        let mut transform = HostTransform::default();
        let (packed, columns) = match stored {
            Stored::Plain(data) => {
                let (shape, dtype) = (data.shape().to_vec(), plain::from_burn(data.dtype())?);
                return Ok(Self::plain(name, &shape, dtype, Region::owned(plain::bytes_of(data))));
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
        Ok(Self::new(
            name,
            layout.shape(),
            Data::Packed { layout: layout.clone(), is_reordered, transform, read },
        ))
    }

    /// Another name for the same data.
    pub fn tied(&self, name: impl Into<String>) -> Self {
        Self { name: name.into(), tied_to: Some(self.owner().into()), ..self.clone() }
    }

    /// The same tensor, made from this one when it is read.
    pub fn derived(&self, data: impl FnOnce(Arc<Self>) -> Data) -> Self {
        Self { data: data(Arc::new(self.clone())), regions: Vec::new(), ..self.clone() }
    }

    /// The name under which its data is stored.
    pub fn owner(&self) -> &str {
        self.tied_to.as_ref().unwrap_or(&self.name)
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
            (Data::Unknown { id, .. }, ..) => gguf::types::name(*id),
            (_, Some(layout), _) => layout.scheme().to_string(),
            (.., dtype) => dtype.map(plain::name).unwrap_or_default(),
        }
    }

    pub fn info(&self) -> TensorInfo {
        let bytes = match (self.layout(), self.dtype()) {
            _ if self.tied_to.is_some() => 0,
            (Some(layout), _) if self.regions.is_empty() => {
                let scales = self.transform().and_then(|own| own.scales.as_ref());
                layout.bytes() + scales.map_or(0, |own| 4 * own.len())
            }
            (_, Some(dtype)) => plain::size(dtype, self.elements()),
            _ => self.regions.iter().map(|region| region.len()).sum(),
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

    /// The error for reading it, or for asking it to be what it is not.
    pub fn unreadable(&self) -> Error {
        let found = match self.data {
            Data::Unknown { id, .. } => format!("ggml type {id} ({})", self.encoding()),
            _ => format!("`{}`", self.encoding()),
        };
        Error::UnknownType { found }
    }

    /// The codes and scales of one that has a layout.
    pub fn weight(&self) -> Result<Weight> {
        match &self.data {
            Data::Packed { read, .. } => read(),
            Data::Blocks { layout, bytes } => Ok(Packed::from_ggml(layout.clone(), bytes)?.into()),
            Data::Quantized { source, layout, device } => {
                let rows = 0..layout.shape()[0];
                Ok(quantize_rows(&Decoder::new(source)?, layout, rows, device)?.into())
            }
            _ => Err(self.unreadable()),
        }
    }

    /// The type and bytes of one that has a type.
    pub fn bytes(&self) -> Result<(Dtype, Region)> {
        match &self.data {
            Data::Plain { dtype, read } => Ok((*dtype, read()?)),
            Data::Decoded { source, dtype } => {
                let bytes = plain::from_floats(*dtype, &Decoder::new(source)?.all()?)?;
                Ok((*dtype, Region::owned(bytes)))
            }
            _ => Err(self.unreadable()),
        }
    }

    /// In its own type if Burn has that, and else in `f32`.
    pub fn values(&self) -> Result<TensorData> {
        if self.dtype().and_then(plain::to_burn).is_some() {
            let (dtype, bytes) = self.bytes()?;
            return plain::data(dtype, &bytes, &self.shape).ok_or_else(|| self.unreadable());
        }
        Ok(TensorData::new(Decoder::new(self)?.all()?.into_owned(), self.shape.clone()))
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

    /// Call it once the tensor has been read.
    pub fn release(&self) {
        self.regions.iter().for_each(Region::release);
        if let Data::Quantized { source, .. } | Data::Decoded { source, .. } = &self.data {
            source.release();
        }
    }
}
