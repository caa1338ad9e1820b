//! Taking all batches through a model side by side, one layer at a time.
//!
//! Each batch runs the user's closure in a lane of its own, which waits inside `qforward` until
//! that layer has been quantized. So a layer sees the errors of all before it, the model runs once
//! for each batch, and only one layer's statistics exist.

use std::{
    collections::{HashMap, HashSet},
    thread,
};

use burn::{
    module::{Module, ParamId},
    tensor::{DType, Device, Tensor},
};

use super::{
    data::Run,
    job::{Job, Layer, Visit},
    lanes::{ABREAST, Call, Carriers, Lane, advance},
};
use crate::{
    Error, QuantizeTensor, Result,
    algorithms::statistics::{Needs, Statistics},
};

fn start<'scope, M: Module + 'scope>(
    carriers: &mut Carriers<'scope>,
    model: M,
    run: &'scope Run<'_, M>,
    batch: usize,
) -> Result<Lane<'scope>> {
    carriers.start(move || drop(run(&model, batch)))
}

fn rows_for(lane: &Lane<'_>, id: ParamId) -> Option<Tensor<2>> {
    let call = lane.call.as_ref().filter(|call| call.weight == id)?;
    Some(call.rows.clone().without_autodiff().cast(DType::F32))
}

fn by_id(layers: &[Layer]) -> HashMap<ParamId, usize> {
    layers.iter().enumerate().filter_map(|(index, layer)| Some((layer.linear_id?, index))).collect()
}

/// Those of `layers` that the first batch calls exactly once by `qforward`, in that order.
pub(crate) fn order<M: Module>(job: &Job<'_, M>, layers: &[usize]) -> Result<Vec<usize>> {
    let (run, indices, mut called) = (&job.data()?.run, by_id(&job.layers), Vec::new());
    thread::scope(|scope| -> Result<()> {
        let note = |call: Call| {
            called.extend(indices.get(&call.weight).copied());
            None
        };
        let lane = start(&mut Carriers::new(scope)?, job.model.valid(), run, 0)?;
        advance(&mut [lane], |_| false, note);
        Ok(())
    })?;
    let mut counts = vec![0; job.layers.len()];
    called.iter().for_each(|&layer| counts[layer] += 1);
    let wanted: HashSet<_> = layers.iter().collect();
    Ok(called.into_iter().filter(|layer| counts[*layer] == 1 && wanted.contains(layer)).collect())
}

/// `layers` come from [`order`].
pub(super) fn for_inputs<'a, M: Module>(
    job: &mut Job<'a, M>,
    layers: &[usize],
    needs: Needs,
    visit: Visit<'a, '_, M>,
) -> Result<()> {
    if layers.is_empty() {
        return Ok(());
    }
    let (data, indices, model) = (job.data()?, by_id(&job.layers), job.model.valid());
    let ids = Vec::from_iter(
        layers.iter().filter_map(|&index| Some((index, job.layers[index].linear_id?))),
    );
    let mut waiting: HashSet<_> = ids.iter().map(|&(_, id)| id).collect();
    thread::scope(|scope| {
        let mut carriers = Carriers::new(scope)?;
        let mut start = |count: usize, run| -> Result<Vec<_>> {
            (0..count).map(|batch| start(&mut carriers, model.clone(), run, batch)).collect()
        };
        let mut lanes = start(data.batches, &data.run)?;
        let mut floats = start(data.batches * usize::from(needs.drift), data.run_floats())?;
        let mut last = None::<(Vec<_>, _)>;
        for (place, &(index, id)) in ids.iter().enumerate() {
            let stops = |id: &ParamId| waiting.contains(id);
            let answer = |call: Call| product(&job.layers[*indices.get(&call.weight)?], call.rows);
            lanes.chunks_mut(ABREAST).for_each(|lanes| advance(lanes, stops, answer));
            floats.chunks_mut(ABREAST).for_each(|lanes| advance(lanes, stops, |_| None));
            let rows = Vec::from_iter(lanes.iter().chain(&floats).map(|lane| rows_for(lane, id)));
            let (layer, cols) = (&job.layers[index], job.layers[index].inputs());
            // A query, a key and a value have the same inputs.
            let inputs = match last.take() {
                Some((before, inputs)) if are_equal(&before, &rows)? => inputs,
                _ => {
                    let device = job.params[layer.name()].device.clone().without_autodiff();
                    let (packed, floats) = rows.split_at(lanes.len());
                    gather(packed, floats, cols, needs, &device)
                }
            };
            visit(job, index, &inputs)?;
            waiting.remove(&id);
            let next = ids.get(place + 1).filter(|&&(next, _)| job.layers[next].inputs() == cols);
            last = next.map(|_| (rows, inputs));
        }
        Ok(())
    })
}

/// For each lane, the rows that it has for a layer, unless it does not call that.
type Rows = [Option<Tensor<2>>];

fn are_equal(these: &Rows, those: &Rows) -> Result<bool> {
    for pair in these.iter().zip(those) {
        let is_equal = match pair {
            (Some(a), Some(b)) if a.dims() == b.dims() && a.device() == b.device() => {
                a.clone().equal(b.clone()).all().try_into_scalar().map_err(Error::device)?
            }
            (a, b) => a.is_none() && b.is_none(),
        };
        if !is_equal {
            return Ok(false);
        }
    }
    Ok(true)
}

fn gather(rows: &Rows, floats: &Rows, cols: usize, needs: Needs, device: &Device) -> Statistics {
    let pairs = rows.iter().enumerate().filter_map(|(batch, rows)| {
        let rows = rows.clone()?;
        let floats =
            floats.get(batch).cloned().flatten().filter(|floats| floats.dims() == rows.dims());
        Some((floats.unwrap_or(rows.clone()), rows))
    });
    let mut inputs = Statistics::new(cols, needs, device);
    for pairs in Vec::from_iter(pairs).chunks(ABREAST) {
        let (floats, rows) = pairs.iter().cloned().unzip();
        inputs.add(Tensor::cat(rows, 0), needs.drift.then(|| Tensor::cat(floats, 0)));
    }
    inputs
}

fn product(layer: &Layer, rows: Tensor<2>) -> Option<Tensor<2>> {
    let packed = layer.packed.as_ref()?;
    layer.transform.input(rows, 1).matmul_packed(packed).ok()
}
