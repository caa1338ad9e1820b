//! Which inputs of a layer share a scale.

use cubequant::{Granularity, Layout};

use super::codes::{pack_per_block, read_code};
use crate::{Result, files::formats::safetensors::RawTensor};

pub struct Groups {
    pub granularity: Granularity,
    /// The inputs sorted by their group, if they are not already.
    pub columns: Option<Vec<u32>>,
}

impl Groups {
    /// Groups of consecutive inputs. A size below 1 means the whole row.
    pub fn of_size(size: i64) -> Self {
        let granularity = match usize::try_from(size) {
            Ok(size @ 1..) => Granularity::Block(vec![size]),
            _ => Granularity::Axis(0),
        };
        Self { granularity, columns: None }
    }

    /// Groups of the one of `sizes` that gives as many as there are rows of `scales`. If none does,
    /// it is the first, so that the caller's check of the shape fails.
    pub fn fitting(sizes: &[i64], inputs: usize, scales: &RawTensor) -> Result<Self> {
        let within_row =
            |size: i64| usize::try_from(size).ok().filter(|size| (1..inputs).contains(size));
        let count = |size: i64| within_row(size).map_or(1, |size| inputs.div_ceil(size));
        let mut fits =
            sizes.iter().copied().filter(|&size| Some(&count(size)) == scales.shape.first());
        let size = fits.next().or(sizes.first().copied()).unwrap_or(-1);
        match fits.find(|&other| within_row(other) != within_row(size)) {
            Some(other) => {
                let expected = "one in the settings that suits the layer";
                Err(scales.malformed("its group size", expected, format!("{size} and {other}")))
            }
            None => Ok(Self::of_size(size)),
        }
    }

    /// From a `g_idx` tensor, which gives each input's group. `None` if it is all -1, which means
    /// unset.
    pub fn listed(list: &RawTensor, inputs: usize) -> Result<Option<Self>> {
        list.check_shape(&[inputs])?;
        let groups = list.integers()?;
        if groups.iter().all(|&group| group == -1) {
            return Ok(None);
        }
        let mut columns = Vec::from_iter(0..inputs as u32);
        columns.sort_by_key(|&col| groups[col as usize]);
        let size = groups.iter().filter(|&&group| group == 0).count().max(1);
        let misplaced = |(at, &col): (usize, &u32)| {
            Some(groups[col as usize]).filter(|&group| group != (at / size) as i64)
        };
        if let Some(group) = columns.iter().enumerate().find_map(misplaced) {
            let expected = format!("groups from 0 up, of {size} inputs each");
            return Err(list.malformed(
                "its values",
                expected,
                format!("group {group} out of order"),
            ));
        }
        let columns = (!columns.is_sorted()).then_some(columns);
        Ok(Some(Self { columns, ..Self::of_size(if size < inputs { size as i64 } else { -1 }) }))
    }
}

/// The scale words of a matrix, from scales stored as `[groups, outputs]`.
pub fn swapped_scales(layout: &Layout, scales: &RawTensor) -> Result<Vec<u32>> {
    let (outputs, bits) = (layout.shape()[0], scales.dtype.bitsize());
    let bytes = &scales.bytes.read()?[..];
    Ok(pack_per_block(layout, bits, |output, group| {
        read_code(bytes, group * outputs + output, bits)
    }))
}
