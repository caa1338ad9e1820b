//! Quantizing some rows of a checkpoint's tensor, on a device or on the host.

use std::ops::Range;

use burn::tensor::{DType, Device, Tensor, TensorData};
use cubequant::{Error::TooLarge, Host, Layout, Packed, Scheme};

use super::Decoder;
use crate::{
    Error, QuantizeTensor, Result,
    ops::check::{Target, is_host},
};

/// Quantizes these indices of the first axis.
pub(super) fn quantize_rows(
    source: &Decoder,
    layout: &Layout,
    rows: Range<usize>,
    device: &Device,
) -> Result<Packed> {
    let (scheme, inner) = (layout.scheme(), source.elements() / layout.shape()[0]);
    let shape = [&[rows.len()], &layout.shape()[1..]].concat();
    let values = source.read(rows.start * inner..rows.end * inner)?;
    // Unlike `all`, this vectorizes.
    if !values.iter().fold(true, |is_finite, value| is_finite & value.is_finite()) {
        return Err(Error::NonFinite);
    }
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
        Some(quantize) => quantize(TensorData::new(values.into_owned(), shape), scheme, device),
        None => Ok(Host::new().quantize(&values, &own, None)?),
    }
}

fn on_device<const D: usize>(data: TensorData, scheme: &Scheme, device: &Device) -> Result<Packed> {
    Tensor::<D>::from_data(data, (device, DType::F32)).quantize_to(scheme)?.to_host()
}
