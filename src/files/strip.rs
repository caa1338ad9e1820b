//! Quantizing a checkpoint's tensor a strip of rows at a time, on a device or on the host.

use std::{
    ops::Range,
    sync::{Mutex, PoisonError},
};

use burn::tensor::{DType, Device, Tensor, TensorData};
use cubequant::{Error::TooLarge, Granularity, Host, Layout, Packed, ScaleType, Scheme};
use rayon::prelude::*;

use super::Decoder;
use crate::{
    Error, QuantizeTensor, Result,
    ops::check::{Target, is_host},
};

/// A strip's floats stay in a core's cache.
const HOST_STRIP: usize = 1 << 17;
/// Worth a trip to a GPU, and within the buffers that any has.
const DEVICE_STRIP: usize = 1 << 22;
/// This many blocks fill whole words, with fields of any width.
const WORD_BLOCKS: usize = 32;

/// A tensor in strips. Their codes are the whole's end to end, and so is each part of their
/// parameters, except a part that all rows share: every strip has the whole of that.
pub(super) struct Strips<'a> {
    source: &'a Decoder,
    layout: Layout,
    device: &'a Device,
    height: usize,
    /// Rows with each column's smallest and largest value. Put before a strip, they give it the
    /// scales that the whole tensor shares.
    extremes: Vec<f32>,
}

impl<'a> Strips<'a> {
    /// Strips have a multiple of `multiple` rows, which is a power of two. If they share a scale,
    /// this reads the tensor once.
    pub fn new(
        source: &'a Decoder,
        layout: &Layout,
        device: &'a Device,
        multiple: usize,
    ) -> Result<Self> {
        let layout = as_matrix(layout, source.elements())?;
        let (rows, inner) = (layout.shape()[0], source.elements() / layout.shape()[0]);
        let side = side_if_sharing(&layout);
        let height = layout.strip().or(side.map(|side| side * WORD_BLOCKS)).map_or(rows, |least| {
            let values = if is_host(device) { HOST_STRIP } else { DEVICE_STRIP };
            let unit = least << multiple.ilog2().saturating_sub(least.trailing_zeros());
            unit * (values / inner / unit).max(1)
        });
        let mut extremes = Vec::new();
        if let Some(side) = side.filter(|_| height < rows) {
            extremes = column_extremes(source, inner)?;
            extremes.resize(side.max(2) * inner, 0.0);
        }
        Ok(Self { source, layout, device, height, extremes })
    }

    /// Calls `work` with each strip, its index and whether it is the last.
    pub fn for_each(&self, work: impl Fn(Packed, usize, bool) -> Result<()> + Sync) -> Result<()> {
        let rows = self.layout.shape()[0];
        for_ranges(rows, self.height, is_host(self.device), |index, own| {
            work(self.quantize(own.clone())?, index, own.end == rows)
        })
    }

    fn quantize(&self, rows: Range<usize>) -> Result<Packed> {
        let Self { source, layout, device, extremes, .. } = self;
        if extremes.is_empty() {
            return quantize_rows(source, layout, rows, device);
        }
        let inner = source.elements() / layout.shape()[0];
        let own = source.read(rows.start * inner..rows.end * inner)?;
        let packed = quantize(&[&extremes[..], &own[..]].concat(), layout, inner, device)?;
        let mut ranges: Vec<_> = packed.layout().shape().iter().map(|&size| 0..size).collect();
        ranges[0].start = extremes.len() / inner;
        Ok(packed.slice(&ranges)?)
    }
}

/// A stack of matrices has the words of one tall matrix, unless its blocks tell them apart.
fn as_matrix(layout: &Layout, elements: usize) -> Result<Layout> {
    let is_by_rows = match layout.scheme().granularity() {
        Granularity::Block(sides) => sides.len() == 1,
        other => *other == Granularity::Tensor,
    };
    match layout.shape() {
        &[_, _, .., cols] if is_by_rows => {
            Ok(Layout::new(layout.scheme(), &[elements / cols, cols])?)
        }
        _ => Ok(layout.clone()),
    }
}

/// If strips share nothing but scales that the tensor's extremes decide: the rows that no strip may
/// part.
fn side_if_sharing(layout: &Layout) -> Option<usize> {
    let scheme = layout.scheme();
    // Stochastic rounding goes by a value's place in the whole.
    if layout.strip().is_some() || scheme.to_string().contains("seed=") {
        return None;
    }
    match scheme.granularity() {
        Granularity::Tensor | Granularity::Axis(1..) => scheme.check_fits_range().ok().map(|()| 1),
        _ => (scheme.scale_type() == Some(ScaleType::E4M3)).then(|| layout.block()[0]),
    }
}

/// A row of the smallest values, and one of the largest.
fn column_extremes(source: &Decoder, cols: usize) -> Result<Vec<f32>> {
    let start = || [vec![f32::INFINITY; cols], vec![f32::NEG_INFINITY; cols]];
    let widen = |[lows, highs]: &mut [Vec<f32>; 2], row: &[f32]| {
        for ((low, high), &value) in lows.iter_mut().zip(highs.iter_mut()).zip(row) {
            (*low, *high) = (low.min(value), high.max(value));
        }
    };
    let all = Mutex::new(start());
    for_ranges(source.elements(), source.piece_len().next_multiple_of(cols), true, |_, range| {
        let (values, mut own) = (source.read(range)?, start());
        values.chunks(cols).for_each(|row| widen(&mut own, row));
        let mut all = all.lock().unwrap_or_else(PoisonError::into_inner);
        own.iter().for_each(|row| widen(&mut all, row));
        Ok(())
    })?;
    Ok(all.into_inner().unwrap_or_else(PoisonError::into_inner).concat())
}

/// Calls `work` with the index and the range of each run of `size`, up to `count`.
pub(super) fn for_ranges(
    count: usize,
    size: usize,
    is_parallel: bool,
    work: impl Fn(usize, Range<usize>) -> Result<()> + Sync,
) -> Result<()> {
    let mut runs = 0..count.div_ceil(size);
    let work = |index: usize| work(index, index * size..count.min((index + 1) * size));
    if is_parallel && runs.len() > 1 {
        // Unlike halving the range, this goes through the file in order.
        runs.par_bridge().try_for_each(work)
    } else {
        runs.try_for_each(work)
    }
}

/// Quantizes these indices of the first axis, as a tensor of their own.
pub(super) fn quantize_rows(
    source: &Decoder,
    layout: &Layout,
    rows: Range<usize>,
    device: &Device,
) -> Result<Packed> {
    let inner = source.elements() / layout.shape()[0];
    quantize(&source.read(rows.start * inner..rows.end * inner)?, layout, inner, device)
}

/// `values` are rows like those of `layout`, of `inner` values each.
fn quantize(values: &[f32], layout: &Layout, inner: usize, device: &Device) -> Result<Packed> {
    let (scheme, shape) =
        (layout.scheme(), [&[values.len() / inner], &layout.shape()[1..]].concat());
    let (least, most) = finite_range(values).ok_or(Error::NonFinite)?;
    scheme.check_range(least, most)?;
    let own = Layout::new(scheme, &shape)?;
    let fits = Target::new(device, &own).and_then(|own| own.floats("input", &shape, DType::F32));
    let on_device = match shape.len() {
        _ if is_host(device) || matches!(fits, Err(Error::Kernel(TooLarge { .. }))) => None,
        2 => Some(on_device::<2> as fn(_, _, _) -> _),
        3 => Some(on_device::<3> as _),
        4 => Some(on_device::<4> as _),
        // Every backend gives the same codes.
        _ => None,
    };
    match on_device {
        Some(quantize) => quantize(TensorData::new(values.to_vec(), shape), scheme, device),
        None => Ok(Host::new().quantize(values, &own, None)?),
    }
}

/// The smallest and the largest value, if all are finite.
fn finite_range(values: &[f32]) -> Option<(f32, f32)> {
    // Integers that order as the floats do, with NaN past the infinities. Unlike those of floats,
    // their extremes vectorize. The mapping is its own inverse.
    let ordered = |bits: i32| bits ^ ((bits >> 31) & i32::MAX);
    let keys = bytemuck::cast_slice::<f32, i32>(values).iter().map(|&bits| ordered(bits));
    let ends = keys.fold((i32::MAX, i32::MIN), |(low, high), key| (low.min(key), high.max(key)));
    let [least, most] = [ends.0, ends.1].map(|key| f32::from_bits(ordered(key).cast_unsigned()));
    (least.is_finite() && most.is_finite()).then_some((least, most))
}

fn on_device<const D: usize>(data: TensorData, scheme: &Scheme, device: &Device) -> Result<Packed> {
    Tensor::<D>::from_data(data, (device, DType::F32)).quantize_to(scheme)?.to_host()
}
