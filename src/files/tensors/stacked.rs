//! One tensor of `[experts, outputs, inputs]` that is made of a matrix for each expert.

use std::sync::Arc;

use cubequant::{Granularity, Layout, Packed, Params, ScaleType, Scheme};

use super::{
    entry::{Data, Entry},
    extras::Extras,
};
use crate::{Error, Result, Role, algorithms::transform::HostTransform, files::disk::Bytes};

/// Stacks tensors of one shape and type along a new first axis, when it is read. Packed ones keep
/// their codes and scales.
pub fn stacked(name: &str, parts: Vec<Entry>) -> Result<Entry> {
    let first = &parts[0];
    for part in &parts {
        check_part(part, first).map_err(|error| error.of_tensor(&part.name))?;
    }
    let shape = [&[parts.len()], &first.shape[..]].concat();
    let regions = parts.iter().flat_map(|part| part.regions.clone()).collect();
    let role = (shape.len() == 3).then_some(Role::Experts);
    let extras = Extras { role, dtype: first.extras.dtype, ..Extras::default() };
    let data = match (first.layout(), first.dtype()) {
        (Some(layout), _) => {
            let layout = stacked_layout(layout, parts.len())
                .map_err(|error| error.of_tensor(&first.name))?;
            let whole = layout.clone();
            let read = Arc::new(move || {
                let packed = |part: &Entry| {
                    let weight = part.weight();
                    part.release();
                    Ok(weight?.packed)
                };
                Ok(joined(parts.iter().map(packed), &whole)?.into())
            });
            Data::Packed { layout, is_reordered: false, transform: HostTransform::default(), read }
        }
        (_, Some(dtype)) if dtype.bitsize().is_multiple_of(8) => {
            let read = Arc::new(move || {
                let mut bytes = Vec::new();
                for part in &parts {
                    bytes.extend_from_slice(&part.bytes()?.1);
                    part.release();
                }
                Ok(Bytes::owned(bytes))
            });
            Data::Plain { dtype, read }
        }
        _ => return Err(first.unreadable().of_tensor(&first.name)),
    };
    Ok(Entry { regions, extras, ..Entry::new(name, &shape, data) })
}

fn check_part(part: &Entry, first: &Entry) -> Result<()> {
    let describe = |entry: &Entry| format!("{} of {:?}", entry.encoding(), entry.shape);
    if describe(part) != describe(first) {
        let expected = format!("{}, as `{}` is", describe(first), first.name);
        return Err(Error::malformed("an expert", expected, describe(part)));
    }
    let Extras { input, output, adapter, .. } = &part.extras;
    let has_more = input.is_some() || output.is_some() || adapter.is_some();
    if has_more || part.is_reordered() || part.transform().is_some() {
        let actual =
            "one with its own order, transform, quantizer or adapter; `dequantize` it first";
        return Err(Error::malformed("an expert", "a plain or a packed weight alone", actual));
    }
    Ok(())
}

/// The matrix with every expert's rows, in which no block spans two experts.
fn stacked_layout(part: &Layout, experts: usize) -> Result<Layout> {
    let refused = || {
        let actual = format!("`{}` of {:?}; `dequantize` it first", part.scheme(), part.shape());
        Error::malformed("an expert", "a matrix whose scales hold for a stack too", actual)
    };
    let (&[rows, cols], scheme) = (part.shape(), part.scheme()) else { return Err(refused()) };
    let scheme = match scheme.granularity() {
        // Its scales are in turn scaled by one float, which a stack has only once. So the stack has
        // their products, which are what decoding multiplies by.
        granularity if scheme.scale_type() == Some(ScaleType::E4M3) => {
            let float = Scheme::float(scheme.float_type().ok_or_else(refused)?);
            float.granularity(granularity.clone()).scale_type(ScaleType::F32).build()?
        }
        Granularity::Tensor | Granularity::Axis(1) if part.param_words() > 0 => {
            scheme.with_granularity(Granularity::Block(part.block().to_vec()))?
        }
        _ => scheme.clone(),
    };
    let whole = Layout::new(&scheme, &[experts * rows, cols])?;
    let is_aligned = whole.block() == part.block() && rows.is_multiple_of(part.block()[0]);
    if is_aligned || part.param_words() == 0 { Ok(whole) } else { Err(refused()) }
}

/// Each row's codes start a word, so they are put end to end. Scales may share words.
pub fn joined(parts: impl Iterator<Item = Result<Packed>>, whole: &Layout) -> Result<Packed> {
    let (mut codes, mut all) = (Vec::with_capacity(whole.code_words()), Params::new(Vec::new()));
    for packed in parts {
        let packed = packed?;
        codes.extend_from_slice(&packed.words().0[..packed.layout().code_words()]);
        let mut params = packed.params();
        if packed.layout().scheme().scale_type() == Some(ScaleType::E4M3) {
            let outer: f32 = params.outer_scales.drain(..).product();
            params.scales.iter_mut().for_each(|scale| *scale *= outer);
        }
        all.scales.extend(params.scales);
        all.zero_points.extend(params.zero_points);
        all.offsets.extend(params.offsets);
        all.outer_scales.extend(params.outer_scales);
        all.outer_offsets.extend(params.outer_offsets);
    }
    // 16-bit floats have no scales.
    let params = if whole.param_words() == 0 { Vec::new() } else { all.pack(whole)? };
    Ok(Packed::from_words(whole.clone(), codes, params)?)
}
