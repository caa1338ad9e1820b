//! Which inputs of a layer share a scale.

use cubequant::Granularity;

use super::fields::{field, per_block};
use crate::{Layout, Result, files::pool::Raw};

pub(super) struct Groups {
    pub granularity: Granularity,
    /// The inputs sorted by their group, if they are not already.
    pub columns: Option<Vec<u32>>,
}

impl Groups {
    /// Neighbours share a scale. A size below 1 stands for the whole row.
    pub fn of_size(size: i64) -> Self {
        let granularity = match usize::try_from(size) {
            Ok(size @ 1..) => Granularity::Block(vec![size]),
            _ => Granularity::Axis(0),
        };
        Self { granularity, columns: None }
    }

    /// From each input's group. It is `None` for the -1s that stand for no list.
    pub fn listed(list: &Raw, inputs: usize) -> Result<Option<Self>> {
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
            return Err(list.fault("its values", expected, format!("group {group} out of turn")));
        }
        let columns = (!columns.is_sorted()).then_some(columns);
        Ok(Some(Self { columns, ..Self::of_size(if size < inputs { size as i64 } else { -1 }) }))
    }
}

/// The scale words of a matrix, from scales stored as `[groups, outputs]`.
pub(super) fn swapped_scales(layout: &Layout, scales: &Raw) -> Vec<u32> {
    let (outputs, bits) = (layout.shape()[0], scales.dtype.bitsize());
    per_block(layout, bits, |output, group| field(&scales.bytes, group * outputs + output, bits))
}
