//! Quantize, dequantize and fake-quant.

use anyhow::{Result, ensure};
use burn::tensor::{Device, Tensor};
use burn_cubequant::{Granularity, Layout, Params, Scales, cubequant::reference, prelude::*};

use crate::{
    case::{Case, Op, sampled_rows},
    timing::{random, rotation, select, time, values},
};

fn given(blocks: impl Iterator<Item = usize>) -> Params {
    Params::new(blocks.map(|block| 0.02 + 0.001 * (block % 7) as f32).collect::<Vec<_>>())
}

fn check(case: &Case, input: &Tensor<2>, output: Tensor<2>) -> Result<()> {
    let rows = sampled_rows(case.shape[0]);
    let layout = Layout::new(&case.scheme, &[rows.len(), case.shape[1]])?;
    let params = match case.scheme.granularity() {
        _ if case.op != Op::FakeQuant => None,
        Granularity::Block(_) => None,
        Granularity::Axis(0) => Some(given(rows.iter().copied()).pack(&layout)?),
        _ => Some(given(0..layout.grid()[1]).pack(&layout)?),
    };
    let input = values(select(input.clone(), 0, &rows))?;
    let expected = reference::fake_quantize(&input, &layout, params.as_deref())?;
    ensure!(values(select(output, 0, &rows))? == expected, "the result is not the reference's");
    Ok(())
}

fn inputs(case: &Case, device: &Device) -> (Vec<Tensor<2>>, usize) {
    let (shape, dtype) = ([case.shape[0], case.shape[1]], case.dtype);
    let bytes = shape[0] * shape[1] * dtype.size();
    (rotation(bytes, || random(shape, dtype, device)), bytes)
}

/// The seconds of a call, and the bytes that it must read and write.
pub fn ours(case: &Case, device: &Device) -> Result<(f64, usize)> {
    let (scheme, layout) = (&case.scheme, Layout::new(&case.scheme, &case.shape)?);
    let (inputs, bytes) = inputs(case, device);
    let first = &inputs[0];
    if case.op == Op::FakeQuant {
        let params = given(0..layout.grid().iter().product());
        let scales = Scales::new(scheme, first.dims(), &params, device)?;
        let call = |input: &Tensor<2>| match case.is_grouped() {
            true => input.clone().fake_quantize(scheme),
            false => input.clone().fake_quantize_with(&scales),
        };
        check(case, first, call(first)?)?;
        return Ok((time(device, &inputs, bytes, call), 2 * bytes));
    }
    let quantize = |input: &Tensor<2>| input.clone().quantize_to(scheme);
    check(case, first, quantize(first)?.dequantize()?)?;
    let seconds = if case.op == Op::Quantize {
        time(device, &inputs, layout.bytes(), quantize)
    } else {
        let packed: Vec<_> = inputs.iter().map(quantize).collect::<Result<_, _>>()?;
        time(device, &packed, bytes, PackedTensor::dequantize)
    };
    Ok((seconds, bytes + layout.bytes()))
}

/// Stock Burn has no fake-quant, so there it is quantize and then dequantize.
pub fn stock(case: &Case, device: &Device) -> Option<f64> {
    let scheme = &case.stock_scheme()?;
    let (inputs, bytes) = inputs(case, device);
    let quantize = |input: &Tensor<2>| input.clone().quantize_dynamic(scheme);
    Some(match case.op {
        Op::Quantize => time(device, &inputs, bytes / 4, quantize),
        Op::Dequantize => {
            let packed: Vec<_> = inputs.iter().map(quantize).collect();
            time(device, &packed, bytes, |packed| packed.clone().dequantize())
        }
        _ => time(device, &inputs, bytes, |input| quantize(input).dequantize()),
    })
}
