//! Taking all batches through a model side by side, one layer at a time.
//!
//! Each batch runs the user's closure in a lane of its own, which waits inside `qforward` until
//! that layer has been quantized. So a layer sees the errors of all before it, the model runs once
//! for each batch, and only one layer's statistics exist.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    thread,
};

use burn::{
    module::{Module, ParamId},
    tensor::{DType, Device, Tensor},
};

use super::{
    job::{Job, Layer, Visit},
    lanes::{ABREAST, Carriers, Lane, advance},
    run::{Run, kept_rows},
};
use crate::{
    Error, QuantizeTensor, Result,
    algorithms::{
        select_rows,
        statistics::{Needs, Statistics},
    },
    burn_shims::input_capture::Call,
    burn_shims::readback::ReadBack,
    quantizer::Padding,
};

fn start<'scope, M: Module + 'scope>(
    carriers: &mut Carriers<'scope>,
    model: M,
    run: &'scope Run<'_, M>,
    batch: usize,
) -> Result<Lane<'scope>> {
    carriers.start(move || drop((run.forward)(&model, batch)))
}

/// The lane's call, if it waits at this layer.
fn call_of<'a>(lane: &'a Lane<'_>, layer: &Layer) -> Option<&'a Call> {
    lane.call.as_ref().filter(|call| Some(call.weight) == layer.linear_id && suits(call, layer))
}

/// A weight may also be multiplied the other way round.
fn suits(call: &Call, layer: &Layer) -> bool {
    call.swapped == layer.holders[0].swapped && call.chosen.is_some() == layer.experts.is_some()
}

/// Statistics along the wrong axis would do more harm than rounding to nearest. A tied weight may have
/// a role for each way round.
fn refuse_crossed_call(layer: &Layer) -> Result<()> {
    let [holder] = &layer.holders[..] else { return Ok(()) };
    let (expected, actual) = match holder.swapped {
        true => ("`qmatmul`, as its role is `InputsFirst`", "only `qmatmul_transposed`"),
        false => ("`qmatmul_transposed`, as its role is `OutputsFirst`", "only `qmatmul`"),
    };
    Err(Error::setting("its call", expected, actual.into()).of_weight(layer.name()))
}

fn all_rows(call: &Call) -> Tensor<2> {
    call.rows.clone().without_autodiff().cast(DType::F32)
}

/// The indices of a call's rows that are not padding.
fn kept(call: &Call, padding: Option<&Padding>) -> Result<Vec<usize>> {
    let Some(padding) = padding else { return Ok((0..call.rows.dims()[0]).collect()) };
    kept_rows(padding, &call.shape).ok_or_else(|| {
        let actual = format!("{:?} for a mask of {:?}", call.shape, padding.shape);
        Error::setting("mask_pad", "a mask that fits the inputs, as the first one does", actual)
    })
}

fn by_id(layers: &[Layer]) -> HashMap<ParamId, usize> {
    layers.iter().enumerate().filter_map(|(index, layer)| Some((layer.linear_id?, index))).collect()
}

/// Those of `layers` that the first batch calls exactly once by an explicit call, in that order.
/// Its mask must fit their inputs: the padding of any others shows only in gradients.
pub(crate) fn order<M: Module>(job: &Job<'_, M>, layers: &[usize]) -> Result<Vec<usize>> {
    let (run, indices, mut called) = (&job.data()?.run, by_id(&job.layers), Vec::new());
    let mut has_its_role = BTreeMap::<usize, bool>::new();
    thread::scope(|scope| -> Result<()> {
        let note = |call: Call| {
            called.extend(indices.get(&call.weight).map(|&layer| {
                let is_suited = suits(&call, &job.layers[layer]);
                *has_its_role.entry(layer).or_default() |= is_suited;
                (layer, is_suited && kept(&call, run.padding.first()).is_ok())
            }));
            None
        };
        let lane = start(&mut Carriers::new(scope)?, job.model.valid(), run, 0)?;
        advance(&mut [lane], |_| false, note);
        Ok(())
    })?;
    let mut crossed = has_its_role.into_iter().filter(|(_, is_suited)| !is_suited);
    crossed.try_for_each(|(layer, _)| refuse_crossed_call(&job.layers[layer]))?;
    let mut counts = vec![0; job.layers.len()];
    called.iter().for_each(|&(layer, _)| counts[layer] += 1);
    let wanted: HashSet<_> = layers.iter().collect();
    called.retain(|(layer, is_usable)| *is_usable && counts[*layer] == 1 && wanted.contains(layer));
    Ok(called.into_iter().map(|(layer, _)| layer).collect())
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
            let answer = |call: Call| product(&job.layers[*indices.get(&call.weight)?], call);
            lanes.chunks_mut(ABREAST).for_each(|lanes| advance(lanes, stops, answer));
            floats.chunks_mut(ABREAST).for_each(|lanes| advance(lanes, stops, |_| None));
            let (layer, cols) = (&job.layers[index], job.layers[index].inputs());
            let device = job.params[layer.name()].device.clone().without_autodiff();
            let calls = lanes.iter().enumerate().chain(floats.iter().enumerate());
            let calls = calls.map(|(batch, lane)| {
                let padding = data.run.padding.get(batch);
                call_of(lane, layer).map(|call| Ok((call, kept(call, padding)?))).transpose()
            });
            let calls = calls.collect::<Result<Vec<_>>>();
            let calls = calls.map_err(|error| error.of_weight(layer.name()))?;
            if let Some(experts) = layer.experts {
                let calls = calls[..lanes.len()].iter().flatten();
                let inputs = Statistics::new(cols, needs, &device)
                    .of_experts(gather_by_expert(calls, experts, needs)?);
                visit(job, index, &inputs)?;
            } else {
                let rows = Vec::from_iter(
                    calls
                        .into_iter()
                        .map(|call| call.map(|(call, kept)| select_rows(all_rows(call), &kept))),
                );
                // A query, a key and a value have the same inputs.
                let inputs = match last.take() {
                    Some((before, inputs)) if are_equal(&before, &rows)? => inputs,
                    _ => {
                        let (packed, floats) = rows.split_at(lanes.len());
                        gather(packed, floats, cols, needs, &device)
                    }
                };
                visit(job, index, &inputs)?;
                let next = ids.get(place + 1).map(|&(next, _)| &job.layers[next]);
                let next = next.filter(|next| next.inputs() == cols && next.experts.is_none());
                last = next.map(|_| (rows, inputs));
            }
            waiting.remove(&id);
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
                a.clone().equal(b.clone()).all().read_scalar()?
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

/// Each expert's statistics, from the rows that are routed to it. Each call comes with its rows that
/// are not padding.
fn gather_by_expert<'a>(
    calls: impl Iterator<Item = &'a (&'a Call, Vec<usize>)>,
    experts: usize,
    needs: Needs,
) -> Result<Vec<Option<Statistics>>> {
    let (mut routed, mut rows, mut first) = (vec![Vec::new(); experts], Vec::new(), 0);
    for (call, kept) in calls {
        let Some(chosen) = call.chosen.clone() else { continue };
        let chosen = chosen.read_vec::<i64>()?;
        // A row goes to all its token's experts, or each of those has its own.
        let choices = chosen.len() / call.rows.dims()[0];
        for &row in kept {
            let experts = chosen[row * choices..][..choices].iter();
            for expert in experts.filter_map(|&expert| usize::try_from(expert).ok()) {
                routed.get_mut(expert).into_iter().for_each(|rows| rows.push(first + row));
            }
        }
        first += call.rows.dims()[0];
        rows.push(all_rows(call));
    }
    let rows = (!rows.is_empty()).then(|| Tensor::cat(rows, 0));
    let of_expert = |routed: &Vec<usize>| {
        let rows = select_rows(rows.clone().filter(|_| !routed.is_empty())?, routed);
        let mut inputs = Statistics::new(rows.dims()[1], needs, &rows.device());
        inputs.add(rows, None);
        Some(inputs.shrunk_if_few())
    };
    Ok(routed.iter().map(of_expert).collect())
}

fn product(layer: &Layer, call: Call) -> Option<Tensor<2>> {
    let packed = layer.packed.as_ref().filter(|_| suits(&call, layer))?;
    let rows = layer.transform.input(call.rows, 1);
    let Some((chosen, experts)) = call.chosen.zip(layer.experts) else {
        return rows.matmul_packed(packed).ok();
    };
    let input = rows.reshape([call.shape[0], call.shape[1], call.shape[2]]);
    Some(packed.multiply_experts(experts, input, chosen, false).ok()?.flatten(0, 1))
}
