//! Moving the blocks of a [`RepackedType`] into the scheme that holds them, when they are read.

use std::{collections::HashMap, sync::Arc};

use cubequant::{FloatType, Layout, Packed, ScaleType, Scheme};
use rayon::prelude::*;
use safetensors::Dtype;

use super::repacked_types::{NVFP4, RepackedType};
use crate::{
    Error, Result,
    files::{
        disk::Region,
        plain,
        tensors::{Data, Entry, Repacked, Weight},
    },
};

impl RepackedType {
    /// The bytes of a tensor of this shape.
    pub fn bytes(&self, shape: &[usize]) -> Result<usize> {
        if !shape.last().is_some_and(|cols| cols.is_multiple_of(self.block_size)) {
            let expected = format!("rows of whole {} blocks of {}", self.name, self.block_size);
            return Err(Error::malformed("its shape", expected, format!("{shape:?}")));
        }
        Ok(shape.iter().product::<usize>() / self.block_size * self.block_bytes)
    }

    pub fn repacked(&'static self, shape: &[usize], bytes: Region) -> Result<Repacked> {
        let layout = Layout::new(&self.scheme.parse()?, shape)?;
        let whole = layout.clone();
        let read = Arc::new(move || self.repack(&whole, &bytes.read()?));
        Ok(Repacked { layout, read, scale: None })
    }

    fn repack(&self, layout: &Layout, bytes: &[u8]) -> Result<Weight> {
        let (bits, groups) =
            (layout.scheme().bits(), self.block_size / layout.block()[layout.block().len() - 1]);
        let scale_bytes = match layout.scheme().scale_type() {
            Some(ScaleType::F32) => 4,
            Some(ScaleType::F16) => 2,
            _ => 1,
        };
        let (mut codes, mut scales) = (vec![0; layout.code_words()], vec![0; layout.param_words()]);
        let blocks = bytes.par_chunks(self.block_bytes);
        // Eight codes fill `bits` bytes, and rows need no padding.
        let code_bytes = bytemuck::cast_slice_mut::<u32, u8>(&mut codes);
        let outputs = code_bytes.par_chunks_mut(self.block_size * bits / 8).zip(
            bytemuck::cast_slice_mut::<u32, u8>(&mut scales).par_chunks_mut(groups * scale_bytes),
        );
        blocks.zip(outputs).for_each(|(block, (codes, scales))| {
            for (at, out) in codes.chunks_mut(bits).enumerate() {
                let word =
                    (self.codes)(block, at).iter().rev().fold(0, |word, code| word << bits | code);
                out.copy_from_slice(&word.to_le_bytes()[..bits]);
            }
            for (group, out) in scales.chunks_mut(scale_bytes).enumerate() {
                out.copy_from_slice(&(self.scale)(block, group).to_le_bytes()[..scale_bytes]);
            }
        });
        Weight::from(Packed::from_words(layout.clone(), codes, scales)?).checked()
    }
}

/// GGUF keeps NVFP4's scale for a whole matrix in a tensor of its own, `LAYER.scale`. This makes
/// each one a part of its weight.
pub fn join_nvfp4_scales(entries: Vec<Entry>) -> Result<Vec<Entry>> {
    let scale_name = |entry: &Entry| {
        let is_nvfp4 = matches!(entry.data, Data::Unknown { id: NVFP4, .. });
        Some(format!("{}.scale", entry.name.strip_suffix(".weight").filter(|_| is_nvfp4)?))
    };
    let mut scales: HashMap<_, _> =
        entries.iter().filter_map(scale_name).map(|name| (name, None)).collect();
    let mut others = Vec::new();
    for entry in entries {
        match scales.get_mut(&entry.name) {
            Some(Some(_)) => return Err(Error::duplicate(&entry.name)),
            Some(slot) => *slot = Some(entry),
            None => others.push(entry),
        }
    }
    for entry in &mut others {
        let Some(scale) = scale_name(entry).and_then(|name| scales.remove(&name)?) else {
            continue;
        };
        if let Data::Unknown { repacked: Some(repacked), .. } = &mut entry.data {
            *repacked = scaled(repacked, &scale).map_err(|error| error.of_tensor(&scale.name))?;
            entry.regions.extend(scale.regions);
        }
    }
    Ok(others)
}

fn scaled(unscaled: &Repacked, scale: &Entry) -> Result<Repacked> {
    let shape = unscaled.layout.shape();
    let matrices: usize = shape.iter().rev().skip(2).product();
    if scale.elements() != matrices {
        let expected = format!("a scale for each matrix of {shape:?}");
        return Err(Error::malformed("its shape", expected, format!("{:?}", scale.shape)));
    }
    // A scheme has only one outer scale, so those of experts are multiplied into their groups'.
    let scale_type = if matrices == 1 { ScaleType::E4M3 } else { ScaleType::F32 };
    let scheme = Scheme::float(FloatType::E2M1).group(16).scale_type(scale_type).build()?;
    let (layout, outer) = (Layout::new(&scheme, shape)?, scale.decoder()?.all()?.into_owned());
    let (whole, read) = (layout.clone(), unscaled.read.clone());
    let read = Arc::new(move || {
        let (codes, mut params) = read()?.packed.into_words();
        if let [outer] = outer[..] {
            params.push(outer.to_bits());
        } else {
            let scales = plain::floats(Dtype::F8_E4M3, bytemuck::cast_slice(&params))?;
            let each = scales.len() / matrices.max(1);
            let product = |(at, scale): (usize, &f32)| (scale * outer[at / each]).to_bits();
            params = scales.iter().enumerate().map(product).collect();
        }
        Weight::from(Packed::from_words(whole.clone(), codes, params)?).checked()
    });
    Ok(Repacked { layout, read, scale: Some(Arc::new(scale.clone())) })
}
