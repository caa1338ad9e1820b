//! The tensors of safetensors files, from which a reader takes those that make one packed tensor.

use std::{collections::HashMap, sync::Arc};

use ::safetensors::Dtype;
use cubequant::{Layout, Packed, ScaleType};

use super::{
    entry::{Data, Entry, Weight},
    plain,
    region::Region,
};
use crate::{Error, Result};

#[derive(Clone)]
pub(super) struct Raw {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Region,
}

pub(super) const SCALE_TYPES: [(Dtype, ScaleType); 3] =
    [(Dtype::F32, ScaleType::F32), (Dtype::F16, ScaleType::F16), (Dtype::BF16, ScaleType::Bf16)];

impl Raw {
    pub fn fault(
        &self,
        what: &str,
        expected: impl Into<String>,
        actual: impl Into<String>,
    ) -> Error {
        Error::malformed(what, expected, actual).of_tensor(&self.name)
    }

    pub fn misshapen(&self, expected: impl Into<String>) -> Error {
        self.fault("its shape", expected, format!("{:?}", self.shape))
    }

    pub fn mistyped(&self, expected: impl Into<String>) -> Error {
        self.fault("its type", expected, plain::name(self.dtype))
    }

    pub fn of_type(self, types: &[Dtype]) -> Result<Self> {
        if types.contains(&self.dtype) {
            return Ok(self);
        }
        Err(self.mistyped(Vec::from_iter(types.iter().map(|&own| plain::name(own))).join(" or ")))
    }

    /// Axes of size 1 may be missing or extra.
    pub fn check_shape(&self, shape: &[usize]) -> Result<()> {
        let is_axis = |size: &&usize| **size != 1;
        let fits = self.shape.iter().filter(is_axis).eq(shape.iter().filter(is_axis));
        if fits { Ok(()) } else { Err(self.misshapen(format!("{shape:?}"))) }
    }

    pub fn matrix(&self) -> Result<[usize; 2]> {
        let sizes = self.shape[..].try_into().ok().filter(|_| !self.bytes.is_empty());
        sizes.ok_or_else(|| self.misshapen("a matrix that is not empty"))
    }

    pub fn scale_type(&self) -> Result<ScaleType> {
        let found = SCALE_TYPES.iter().find(|pair| pair.0 == self.dtype);
        found.map(|pair| pair.1).ok_or_else(|| self.mistyped("f32, f16 or bf16"))
    }

    /// Its bytes, the last word filled with zeros.
    pub fn words(&self) -> Vec<u32> {
        plain::elements(&self.bytes).into_owned()
    }

    pub fn floats(&self) -> Result<Vec<f32>> {
        let values = plain::floats(self.dtype, &self.bytes);
        Ok(values.map_err(|error| error.of_tensor(&self.name))?.into_owned())
    }

    /// Those that are out of the range of `i64` are -1.
    pub fn integers(&self) -> Result<Vec<i64>> {
        let values =
            plain::integers(self.dtype, &self.bytes).ok_or_else(|| self.mistyped("integers"));
        Ok(values?.map(|value| value.try_into().unwrap_or(-1)).collect())
    }
}

pub(super) struct Pool {
    /// In the order of the files. A packed tensor takes the place of its first part.
    slots: Vec<Slot>,
    places: HashMap<String, usize>,
    /// The places of what was taken since the last [`Self::put`].
    taken: Vec<(usize, Region)>,
}

enum Slot {
    Raw(Raw),
    Taken,
    Made(Box<Entry>),
}

impl Pool {
    pub fn new(raws: Vec<Raw>) -> Result<Self> {
        let mut places = HashMap::new();
        for (place, raw) in raws.iter().enumerate() {
            if places.insert(raw.name.clone(), place).is_some() {
                return Err(Error::duplicate(&raw.name));
            }
        }
        Ok(Self { slots: raws.into_iter().map(Slot::Raw).collect(), places, taken: Vec::new() })
    }

    pub fn raws(&self) -> impl Iterator<Item = &Raw> {
        self.slots
            .iter()
            .filter_map(|slot| if let Slot::Raw(raw) = slot { Some(raw) } else { None })
    }

    /// The names of the tensors that were put together.
    pub fn packed(&self) -> impl Iterator<Item = &str> {
        self.slots.iter().filter_map(|slot| match slot {
            Slot::Made(entry) => Some(&entry.name[..]),
            _ => None,
        })
    }

    pub fn get(&self, name: &str) -> Option<&Raw> {
        if let Slot::Raw(raw) = &self.slots[*self.places.get(name)?] { Some(raw) } else { None }
    }

    /// What comes before `suffix` in each name that ends with it.
    pub fn stems(&self, suffix: &str) -> Vec<String> {
        self.raws().filter_map(|raw| Some(raw.name.strip_suffix(suffix)?.into())).collect()
    }

    pub fn take_optional(&mut self, name: &str) -> Option<Raw> {
        let (raw, place) = (self.get(name)?.clone(), self.places[name]);
        self.slots[place] = Slot::Taken;
        self.taken.push((place, raw.bytes.clone()));
        Some(raw)
    }

    /// Leaves out a tensor, if there is one of that name.
    pub fn discard(&mut self, name: &str) {
        if self.get(name).is_some() {
            self.slots[self.places[name]] = Slot::Taken;
        }
    }

    pub fn take(&mut self, name: &str) -> Result<Raw> {
        let missing = || Error::MissingTensor { name: name.into(), nearest: Vec::new() };
        self.take_optional(name).ok_or_else(missing)
    }

    /// Adds the tensor that the parts just taken make. `read` gives its code words and the three
    /// parts of its parameters, and is called only when the tensor is read.
    pub fn put(
        &mut self,
        name: String,
        layout: Layout,
        columns: Option<Vec<u32>>,
        read: impl Fn(&Layout, Option<&[u32]>) -> Result<(Vec<u32>, [Vec<u32>; 3])>
        + Send
        + Sync
        + 'static,
    ) -> &mut Entry {
        let (own, is_reordered) = (layout.clone(), columns.is_some());
        let read = Arc::new(move || {
            let (codes, params) = read(&own, columns.as_deref())?;
            let packed = Packed::from_words(own.clone(), codes, params.concat())?;
            Weight { packed, columns: columns.clone() }.checked()
        });
        let (places, regions): (Vec<_>, _) = self.taken.drain(..).unzip();
        let (shape, transform) = (layout.shape().to_vec(), Default::default());
        let data = Data::Packed { layout, is_reordered, transform, read };
        let slot = &mut self.slots[places[0]];
        *slot = Slot::Made(Box::new(Entry { regions, ..Entry::new(name, &shape, data) }));
        let Slot::Made(entry) = slot else { unreachable!() };
        entry
    }

    pub fn into_entries(self) -> Vec<Entry> {
        let entry = |slot| match slot {
            Slot::Raw(Raw { name, dtype, shape, bytes }) => {
                Some(Entry::plain(name, &shape, dtype, bytes))
            }
            Slot::Taken => None,
            Slot::Made(entry) => Some(*entry),
        };
        self.slots.into_iter().filter_map(entry).collect()
    }
}
