//! Quantizing a tensor in chunks of rows, on a device or on the host.

use std::{
    ops::Range,
    sync::{Mutex, PoisonError},
};

use burn::tensor::{DType, Device, Tensor, TensorData};
use cubequant::{Error::TooLarge, Granularity, Host, Layout, Packed, ScaleType, Scheme};
use rayon::prelude::*;

use super::{decoder::Decoder, rounder::Rounder};
use crate::{
    Error, QuantizeTensor, Result,
    ops::check::{self, Target, is_host},
};

/// The values in a chunk on the host, few enough to stay in a core's cache.
const HOST_CHUNK: usize = 1 << 17;
/// The values in a chunk on a GPU: enough to pay for the transfer, and within any GPU's buffer
/// limit.
const DEVICE_CHUNK: usize = 1 << 22;
/// The zero points and scales of this many blocks fill whole words, at any bit width.
const WORD_BLOCKS: usize = 32;

/// Quantizes a tensor chunk by chunk. The chunks' codes and scales, concatenated, are those of the
/// whole tensor. The exception is a scale that all rows share, which every chunk repeats.
pub struct RowChunks<'a> {
    source: &'a Decoder,
    layout: Layout,
    rounder: &'a Rounder,
    height: usize,
    /// Extra rows that hold each column's minimum and maximum. They are prepended to each chunk, so
    /// that it chooses the same shared scales as the whole tensor would.
    extremes: Vec<f32>,
}

impl<'a> RowChunks<'a> {
    /// Chunks have a multiple of `multiple` rows, which is a power of two. If rows share a scale,
    /// this reads the tensor once to find its extremes.
    pub fn new(
        source: &'a Decoder,
        layout: &Layout,
        rounder: &'a Rounder,
        multiple: usize,
    ) -> Result<Self> {
        let layout = as_matrix(layout, source.elements())?;
        let (rows, inner) = (layout.shape()[0], source.elements() / layout.shape()[0]);
        // A search needs all the values that share a scale.
        let block_rows = rows_sharing_extremes(&layout).filter(|_| !rounder.searches(&layout));
        let height = layout
            .strip()
            .or(block_rows.map(|block_rows| block_rows * WORD_BLOCKS))
            .map_or(rows, |least| {
                let values = if is_host(&rounder.device) { HOST_CHUNK } else { DEVICE_CHUNK };
                let unit = least << multiple.ilog2().saturating_sub(least.trailing_zeros());
                unit * (values / inner / unit).max(1)
            });
        let mut extremes = Vec::new();
        if let Some(block_rows) = block_rows.filter(|_| height < rows) {
            extremes = column_extremes(source, inner)?;
            extremes.resize(block_rows.max(2) * inner, 0.0);
        }
        Ok(Self { source, layout, rounder, height, extremes })
    }

    /// Calls `work` with each chunk, its index and whether it is the last.
    pub fn for_each(&self, work: impl Fn(Packed, usize, bool) -> Result<()> + Sync) -> Result<()> {
        let (rows, vanished) = (self.layout.shape()[0], Mutex::new(Vanished::default()));
        for_each_chunk(rows, self.height, is_host(&self.rounder.device), |index, range| {
            work(self.quantize(range.clone(), &vanished)?, index, range.end == rows)
        })?;
        Vanished::check(vanished)
    }

    fn quantize(&self, rows: Range<usize>, vanished: &Mutex<Vanished>) -> Result<Packed> {
        let Self { source, layout, rounder, extremes, .. } = self;
        let inner = source.elements() / layout.shape()[0];
        let values = source.read(rows.start * inner..rows.end * inner)?;
        if extremes.is_empty() {
            return quantize(&values, layout, inner, rounder, vanished);
        }
        let packed =
            quantize(&[&extremes[..], &values[..]].concat(), layout, inner, rounder, vanished)?;
        let mut ranges: Vec<_> = packed.layout().shape().iter().map(|&size| 0..size).collect();
        ranges[0].start = extremes.len() / inner;
        Ok(packed.slice(&ranges)?)
    }
}

/// Whether the scheme has rounded every chunk of a tensor to zeros.
#[derive(Default)]
struct Vanished {
    error: Option<Error>,
    has_survivor: bool,
}

impl Vanished {
    fn check(vanished: Mutex<Self>) -> Result<()> {
        let Self { error, has_survivor } =
            vanished.into_inner().unwrap_or_else(PoisonError::into_inner);
        error.filter(|_| !has_survivor).map_or(Ok(()), Err)
    }
}

/// Treats a stack of matrices as one tall matrix, if its scheme packs both to the same words.
fn as_matrix(layout: &Layout, elements: usize) -> Result<Layout> {
    let is_by_rows = match layout.scheme().granularity() {
        Granularity::Block(block_shape) => block_shape.len() == 1,
        other => *other == Granularity::Tensor,
    };
    match layout.shape() {
        &[_, _, .., cols] if is_by_rows => {
            Ok(Layout::new(layout.scheme(), &[elements / cols, cols])?)
        }
        _ => Ok(layout.clone()),
    }
}

/// The rows in a block, if chunks can share scales by way of the tensor's extremes. `None` if they
/// share no scale, or if the scale depends on more than the extremes.
fn rows_sharing_extremes(layout: &Layout) -> Option<usize> {
    let scheme = layout.scheme();
    // Stochastic rounding depends on a value's index in the whole tensor.
    if layout.strip().is_some() || scheme.to_string().contains("seed=") {
        return None;
    }
    match scheme.granularity() {
        Granularity::Tensor | Granularity::Axis(1..) => {
            scheme.check_range_suffices().ok().map(|()| 1)
        }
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
    for_each_chunk(
        source.elements(),
        source.piece_len().next_multiple_of(cols),
        true,
        |_, range| {
            let (values, mut extremes) = (source.read(range)?, start());
            values.chunks(cols).for_each(|row| widen(&mut extremes, row));
            let mut all = all.lock().unwrap_or_else(PoisonError::into_inner);
            extremes.iter().for_each(|row| widen(&mut all, row));
            Ok(())
        },
    )?;
    Ok(all.into_inner().unwrap_or_else(PoisonError::into_inner).concat())
}

/// Splits `0..count` into chunks of `size`, and calls `work` with the index and the range of each.
pub fn for_each_chunk(
    count: usize,
    size: usize,
    is_parallel: bool,
    work: impl Fn(usize, Range<usize>) -> Result<()> + Sync,
) -> Result<()> {
    let mut chunks = 0..count.div_ceil(size);
    let work = |index: usize| work(index, index * size..count.min((index + 1) * size));
    if is_parallel && chunks.len() > 1 {
        // Unlike halving the range, this goes through the file in order.
        chunks.par_bridge().try_for_each(work)
    } else {
        chunks.try_for_each(work)
    }
}

/// Quantizes a whole tensor at once.
pub fn quantize_whole(source: &Decoder, layout: &Layout, rounder: &Rounder) -> Result<Packed> {
    let (inner, vanished) = (source.elements() / layout.shape()[0], Mutex::default());
    let packed = quantize(&source.read(0..source.elements())?, layout, inner, rounder, &vanished)?;
    Vanished::check(vanished).map(|()| packed)
}

/// `values` are whole rows of the tensor that `layout` describes, of `inner` values each.
fn quantize(
    values: &[f32],
    layout: &Layout,
    inner: usize,
    rounder: &Rounder,
    vanished: &Mutex<Vanished>,
) -> Result<Packed> {
    let (scheme, shape) =
        (layout.scheme(), [&[values.len() / inner], &layout.shape()[1..]].concat());
    let (least, most) = finite_range(values).ok_or(Error::NonFinite)?;
    scheme.check_range(least, most)?;
    let (chunk, device) = (Layout::new(scheme, &shape)?, &rounder.device);
    let fits =
        Target::new(device, &chunk).and_then(|target| target.floats("input", &shape, DType::F32));
    let on_device = match shape.len() {
        _ if is_host(device) || matches!(fits, Err(Error::Kernel(TooLarge { .. }))) => None,
        2 => Some(on_device::<2> as fn(_, _, _) -> _),
        3 => Some(on_device::<3> as _),
        4 => Some(on_device::<4> as _),
        // Every backend gives the same codes.
        _ => None,
    };
    let packed = match on_device {
        _ if rounder.searches(&chunk) => searched(values, &chunk, rounder)?,
        Some(quantize) => quantize(TensorData::new(values.to_vec(), shape), scheme, device)?,
        None => Host::new().quantize(values, &chunk, None)?,
    };
    let is_all_zero = || Ok(Host::new().dequantize(&packed).iter().all(|&value| value == 0.0));
    let underflow = check::underflow(scheme, [least, most], is_all_zero);
    let mut vanished = vanished.lock().unwrap_or_else(PoisonError::into_inner);
    vanished.has_survivor |= underflow.is_ok() && [least, most] != [0.0; 2];
    vanished.error = underflow.err().or(vanished.error.take());
    Ok(packed)
}

fn searched(values: &[f32], layout: &Layout, rounder: &Rounder) -> Result<Packed> {
    let matrix = as_matrix(layout, values.len())?;
    if matrix.shape().len() != 2 {
        let actual = format!("`{}` for shape {:?}", layout.scheme(), layout.shape());
        return Err(Error::setting("steps", "a matrix, or groups along the last axis", actual));
    }
    let packed = rounder.search(values, &matrix)?;
    Ok(if matrix == *layout { packed } else { packed.reshape(layout.shape())? })
}

/// The smallest and the largest value, if all are finite.
fn finite_range(values: &[f32]) -> Option<(f32, f32)> {
    // Min and max vectorize on integers but not on floats, so floats are mapped to integers of the
    // same order, with NaN outside the infinities. The mapping is its own inverse.
    let ordered = |bits: i32| bits ^ ((bits >> 31) & i32::MAX);
    let keys = bytemuck::cast_slice::<f32, i32>(values).iter().map(|&bits| ordered(bits));
    let ends = keys.fold((i32::MAX, i32::MIN), |(low, high), key| (low.min(key), high.max(key)));
    let [least, most] = [ends.0, ends.1].map(|key| f32::from_bits(ordered(key).cast_unsigned()));
    (least.is_finite() && most.is_finite()).then_some((least, most))
}

fn on_device<const D: usize>(data: TensorData, scheme: &Scheme, device: &Device) -> Result<Packed> {
    Tensor::<D>::from_data(data, (device, DType::F32)).quantize_to(scheme)?.to_host()
}
