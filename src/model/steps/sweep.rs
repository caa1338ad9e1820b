//! Taking all batches through a model side by side, one layer at a time.
//!
//! Each batch runs the user's closure on a thread of its own, which waits inside `qforward` until
//! that layer has been quantized. So a layer sees the errors of all before it, the model runs once
//! for each batch, and only one layer's statistics exist. One thread works at a time.

use std::{
    collections::{HashMap, HashSet},
    panic::resume_unwind,
    sync::mpsc::{Receiver, Sender, channel},
    thread::{self, Scope, ScopedJoinHandle},
};

use burn::{
    module::{Module, ParamId},
    tensor::{DType, Tensor},
};

use super::{
    calibration::Run,
    job::{Job, Layer, Visit},
};
use crate::{
    QuantizeTensor, Result,
    algorithms::statistics::{Needs, Statistics},
    model::tap,
};

/// That of a program's main thread.
const STACK_BYTES: usize = 8 << 20;

/// A weight's id, and the rows that it is about to multiply.
type Call = (ParamId, Tensor<2>);

struct Lane<'scope> {
    thread: Option<ScopedJoinHandle<'scope, ()>>,
    answers: Option<Sender<Option<Tensor<2>>>>,
    /// `None` says that the closure has returned.
    calls: Receiver<Option<Call>>,
    /// Where it waits, unless it has finished.
    call: Option<Call>,
}

impl<'scope> Lane<'scope> {
    /// Runs up to the first call.
    fn start<M: Module + 'scope>(
        scope: &'scope Scope<'scope, '_>,
        (model, run): (M, &'scope Run<'_, M>),
        batch: usize,
    ) -> Result<Self> {
        let ((answers, answered), (caller, calls)) = (channel(), channel());
        let work = move || {
            /// Reports the end, after a panic too.
            struct End(Sender<Option<Call>>);

            impl Drop for End {
                fn drop(&mut self) {
                    _ = self.0.send(None);
                }
            }

            let _end = End(caller.clone());
            tap::install(Box::new(move |id, rows| {
                _ = caller.send(Some((id, rows)));
                answered.recv().ok().flatten()
            }));
            drop(run(&model, batch));
        };
        let thread = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work)?;
        let mut lane = Self { thread: Some(thread), answers: Some(answers), calls, call: None };
        lane.wait();
        Ok(lane)
    }

    fn wait(&mut self) {
        self.call = self.calls.recv().ok().flatten();
        if self.call.is_none() {
            self.join();
        }
    }

    fn join(&mut self) {
        if let Some(Err(panic)) = self.thread.take().map(ScopedJoinHandle::join)
            && !thread::panicking()
        {
            resume_unwind(panic);
        }
    }

    /// Answers each call until one for which `stops` holds.
    fn advance(
        &mut self,
        stops: impl Fn(&ParamId) -> bool,
        mut answer: impl FnMut(Call) -> Option<Tensor<2>>,
    ) {
        while let Some(call) = self.call.take_if(|call| !stops(&call.0)) {
            let product = answer(call);
            self.answers.iter().for_each(|answers| _ = answers.send(product.clone()));
            self.wait();
        }
    }

    fn rows_for(&self, id: ParamId) -> Option<Tensor<2>> {
        let (_, rows) = self.call.as_ref().filter(|call| call.0 == id)?;
        Some(rows.clone().without_autodiff().cast(DType::F32))
    }
}

/// After an error the lanes end one by one, in floats, as all at once might not fit in memory.
impl Drop for Lane<'_> {
    fn drop(&mut self) {
        self.answers = None;
        self.join();
    }
}

fn by_id(layers: &[Layer]) -> HashMap<ParamId, usize> {
    layers.iter().enumerate().filter_map(|(index, layer)| Some((layer.own_id?, index))).collect()
}

/// Those of `layers` that the first batch calls exactly once by `qforward`, in that order.
pub(super) fn order<M: Module>(job: &Job<'_, M>, layers: &[usize]) -> Result<Vec<usize>> {
    let (run, indices, mut called) = (&job.data()?.run, by_id(&job.layers), Vec::new());
    thread::scope(|scope| -> Result<()> {
        let note = |(id, _): Call| {
            called.extend(indices.get(&id).copied());
            None
        };
        Lane::start(scope, (job.model.valid(), run), 0)?.advance(|_| false, note);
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
    (needs, is_transformed): (Needs, bool),
    visit: Visit<'a, '_, M>,
) -> Result<()> {
    if layers.is_empty() {
        return Ok(());
    }
    let (data, indices, model) = (job.data()?, by_id(&job.layers), job.model.valid());
    let ids = Vec::from_iter(layers.iter().filter_map(|&own| Some((own, job.layers[own].own_id?))));
    let mut waiting: HashSet<_> = ids.iter().map(|own| own.1).collect();
    thread::scope(|scope| {
        let start = |count: usize| -> Result<Vec<_>> {
            (0..count).map(|batch| Lane::start(scope, (model.clone(), &data.run), batch)).collect()
        };
        let (mut lanes, mut floats) =
            (start(data.batches)?, start(data.batches * usize::from(needs.drift))?);
        for (index, id) in ids {
            let stops = |id: &ParamId| waiting.contains(id);
            let answer = |(id, rows): Call| product(&job.layers[*indices.get(&id)?], rows);
            let layer = &job.layers[index];
            let own = |rows| if is_transformed { layer.transform.input(rows, 1) } else { rows };
            let device = job.found[layer.name()].device.clone().without_autodiff();
            let mut inputs = Statistics::new(layer.inputs(), needs, &device);
            for (batch, lane) in lanes.iter_mut().enumerate() {
                lane.advance(stops, answer);
                let float_rows = floats.get_mut(batch).and_then(|float| {
                    float.advance(stops, |_| None);
                    float.rows_for(id)
                });
                lane.rows_for(id)
                    .into_iter()
                    .for_each(|rows| inputs.add(own(rows), float_rows.clone().map(own)));
            }
            visit(job, index, &inputs)?;
            waiting.remove(&id);
        }
        Ok(())
    })
}

fn product(layer: &Layer, rows: Tensor<2>) -> Option<Tensor<2>> {
    let packed = layer.packed.as_ref()?;
    layer.transform.input(rows, 1).matmul_packed(packed).ok()
}
