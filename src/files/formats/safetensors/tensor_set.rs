//! The tensors of safetensors files, from which a reader takes the parts of each packed tensor.

use std::{collections::HashMap, sync::Arc};

use cubequant::{Layout, Packed, ScaleType};
use safetensors::Dtype;

use crate::{
    Error, Result,
    algorithms::transform::HostTransform,
    files::{
        disk::Region,
        plain,
        tensors::{Data, Entry, Weight},
    },
};

/// A tensor as the file has it, which may be one part of a packed tensor.
#[derive(Clone)]
pub struct RawTensor {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Region,
}

pub const SCALE_TYPES: [(Dtype, ScaleType); 3] =
    [(Dtype::F32, ScaleType::F32), (Dtype::F16, ScaleType::F16), (Dtype::BF16, ScaleType::Bf16)];

impl RawTensor {
    pub fn malformed(
        &self,
        what: &str,
        expected: impl Into<String>,
        actual: impl Into<String>,
    ) -> Error {
        Error::malformed(what, expected, actual).of_tensor(&self.name)
    }

    pub fn wrong_shape(&self, expected: impl Into<String>) -> Error {
        self.malformed("its shape", expected, format!("{:?}", self.shape))
    }

    pub fn wrong_type(&self, expected: impl Into<String>) -> Error {
        self.malformed("its type", expected, plain::name(self.dtype))
    }

    pub fn of_type(self, types: &[Dtype]) -> Result<Self> {
        if types.contains(&self.dtype) {
            return Ok(self);
        }
        let names = Vec::from_iter(types.iter().copied().map(plain::name));
        Err(self.wrong_type(names.join(" or ")))
    }

    /// Axes of size 1 may be missing or extra.
    pub fn check_shape(&self, shape: &[usize]) -> Result<()> {
        let is_axis = |size: &&usize| **size != 1;
        let fits = self.shape.iter().filter(is_axis).eq(shape.iter().filter(is_axis));
        if fits { Ok(()) } else { Err(self.wrong_shape(format!("{shape:?}"))) }
    }

    pub fn matrix(&self) -> Result<[usize; 2]> {
        let sizes = self.shape[..].try_into().ok().filter(|_| self.bytes.size() > 0);
        sizes.ok_or_else(|| self.wrong_shape("a matrix that is not empty"))
    }

    pub fn scale_type(&self) -> Result<ScaleType> {
        let found = SCALE_TYPES.iter().find(|pair| pair.0 == self.dtype);
        found.map(|pair| pair.1).ok_or_else(|| self.wrong_type("f32, f16 or bf16"))
    }

    /// Its bytes as words, the last padded with zeros.
    pub fn words(&self) -> Result<Vec<u32>> {
        Ok(plain::elements(&self.bytes.read()?).into_owned())
    }

    pub fn floats(&self) -> Result<Vec<f32>> {
        let bytes = self.bytes.read()?;
        let values = plain::floats(self.dtype, &bytes);
        Ok(values.map_err(|error| error.of_tensor(&self.name))?.into_owned())
    }

    /// A value outside the range of `i64` reads as -1.
    pub fn integers(&self) -> Result<Vec<i64>> {
        let bytes = self.bytes.read()?;
        let values = plain::integers(self.dtype, &bytes).ok_or_else(|| self.wrong_type("integers"));
        Ok(values?.map(|value| value.try_into().unwrap_or(-1)).collect())
    }
}

/// What is known of a packed tensor before it is read.
pub struct PackedHeader {
    pub name: String,
    pub shape: Vec<usize>,
    pub layout: Layout,
    /// The order of its columns, if they are sorted by group.
    pub columns: Option<Vec<u32>>,
    pub transform: HostTransform,
}

impl PackedHeader {
    pub fn new(name: String, layout: Layout) -> Self {
        let (shape, transform) = (layout.shape().to_vec(), HostTransform::default());
        Self { name, shape, layout, columns: None, transform }
    }
}

/// The words of a packed tensor, as [`Layout`] documents them. A part that it lacks is empty.
#[derive(Default)]
pub struct Words {
    pub codes: Vec<u32>,
    pub scales: Vec<u32>,
    /// Or its offsets.
    pub zero_points: Vec<u32>,
    pub outer_scales: Vec<u32>,
}

pub struct TensorSet {
    /// In the order of the files. A packed tensor takes the place of its first part.
    slots: Vec<Slot>,
    indices: HashMap<String, usize>,
    /// The index and the bytes of each part taken since the last [`Self::insert_packed`].
    taken: Vec<(usize, Region)>,
}

enum Slot {
    Raw(RawTensor),
    Taken,
    Packed(Box<Entry>),
}

impl TensorSet {
    pub fn new(tensors: Vec<RawTensor>) -> Result<Self> {
        let mut indices = HashMap::new();
        for (index, raw) in tensors.iter().enumerate() {
            if indices.insert(raw.name.clone(), index).is_some() {
                return Err(Error::duplicate(&raw.name));
            }
        }
        Ok(Self { slots: tensors.into_iter().map(Slot::Raw).collect(), indices, taken: Vec::new() })
    }

    pub fn raw_tensors(&self) -> impl Iterator<Item = &RawTensor> {
        self.slots
            .iter()
            .filter_map(|slot| if let Slot::Raw(raw) = slot { Some(raw) } else { None })
    }

    /// The names of the tensors that were put together.
    pub fn packed(&self) -> impl Iterator<Item = &str> {
        self.slots.iter().filter_map(|slot| match slot {
            Slot::Packed(entry) => Some(&entry.name[..]),
            _ => None,
        })
    }

    pub fn get(&self, name: &str) -> Option<&RawTensor> {
        if let Slot::Raw(raw) = &self.slots[*self.indices.get(name)?] { Some(raw) } else { None }
    }

    /// The names that end with `suffix`, without it.
    pub fn stems(&self, suffix: &str) -> Vec<String> {
        self.raw_tensors().filter_map(|raw| Some(raw.name.strip_suffix(suffix)?.into())).collect()
    }

    /// Calls `join` with the name of each layer that has a tensor with this suffix.
    pub fn for_each_layer(
        &mut self,
        suffix: &str,
        join: impl Fn(&mut Self, &str) -> Result<()>,
    ) -> Result<()> {
        self.stems(suffix).iter().try_for_each(|layer| {
            join(self, layer).map_err(|error| error.of_tensor(&format!("{layer}{suffix}")))
        })
    }

    pub fn take_optional(&mut self, name: &str) -> Option<RawTensor> {
        let (raw, index) = (self.get(name)?.clone(), self.indices[name]);
        self.slots[index] = Slot::Taken;
        self.taken.push((index, raw.bytes.clone()));
        Some(raw)
    }

    /// Leaves out a tensor, if there is one of that name.
    pub fn discard(&mut self, name: &str) {
        if self.get(name).is_some() {
            self.slots[self.indices[name]] = Slot::Taken;
        }
    }

    pub fn take(&mut self, name: &str) -> Result<RawTensor> {
        let missing = || Error::MissingTensor { name: name.into(), nearest: Vec::new() };
        self.take_optional(name).ok_or_else(missing)
    }

    /// Adds the packed tensor made of the parts that were just taken. `read` gets its layout and
    /// its order of columns, and is called only when the tensor is read.
    pub fn insert_packed(
        &mut self,
        tensor: PackedHeader,
        read: impl Fn(&Layout, Option<&[u32]>) -> Result<Words> + Send + Sync + 'static,
    ) {
        let PackedHeader { name, shape, layout, columns, transform } = tensor;
        let (read_layout, is_reordered) = (layout.clone(), columns.is_some());
        let read = Arc::new(move || {
            let Words { codes, scales, zero_points, outer_scales } =
                read(&read_layout, columns.as_deref())?;
            let params = [scales, zero_points, outer_scales].concat();
            let packed = Packed::from_words(read_layout.clone(), codes, params)?;
            Weight { packed, columns: columns.clone() }.checked()
        });
        let (indices, regions): (Vec<_>, _) = self.taken.drain(..).unzip();
        let data = Data::Packed { layout, is_reordered, transform, read };
        let entry = Entry { regions, ..Entry::new(name, &shape, data) };
        self.slots[indices[0]] = Slot::Packed(Box::new(entry));
    }

    pub fn into_entries(self) -> Vec<Entry> {
        let entry = |slot| match slot {
            Slot::Raw(RawTensor { name, dtype, shape, bytes }) => {
                Some(Entry::plain(name, &shape, dtype, bytes))
            }
            Slot::Taken => None,
            Slot::Packed(entry) => Some(*entry),
        };
        self.slots.into_iter().filter_map(entry).collect()
    }
}
