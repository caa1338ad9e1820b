//! Showing a model's observers some data.

use burn::module::Module;

use crate::{Error, Result, burn_shims::state_access::edit_all, quantizer::Quantizer};

/// A copy whose observers take in what it runs on, and share their state with the model's. Also
/// says of each whether it can move.
pub(crate) fn observing<M: Module>(model: &M) -> (M, Vec<bool>) {
    let mut can_move = Vec::new();
    let observing = edit_all(model.clone(), |_, quantizer: &mut Quantizer| {
        quantizer.is_calibrating = true;
        can_move.extend(quantizer.is_observing());
    });
    (observing.valid(), can_move)
}

pub(crate) fn calibrate<M: Module, B>(
    model: &M,
    batches: impl IntoIterator<Item = B>,
    limit: usize,
    mut run: impl FnMut(&M, B) -> usize,
) -> Result<usize> {
    let (observing, can_move) = observing(model);
    if can_move.contains(&false) && !can_move.contains(&true) {
        let actual = "only ones that are frozen, converted or learning".into();
        return Err(Error::setting("calibration", "an observer that can move", actual));
    }
    let (mut samples, mut batches) = (0usize, batches.into_iter());
    while samples < limit
        && let Some(batch) = batches.next()
    {
        samples = samples.saturating_add(run(&observing, batch));
    }
    if samples == 0 {
        return Err(Error::setting("calibration", "at least one sample", "none".into()));
    }
    check(model, |_| true).map(|_| samples)
}

/// Checks that each chosen quantizer's observer has a range, and counts those not yet settled.
pub(crate) fn check<M: Module>(model: &M, is_chosen: impl Fn(&str) -> bool) -> Result<usize> {
    let mut result = Ok(0);
    edit_all(model.clone(), |name, quantizer: &mut Quantizer| {
        if let (Ok(count), true) = (&result, is_chosen(name)) {
            let count = count + usize::from(!quantizer.is_settled());
            let named = |cause| Error::Quantizer { name: name.into(), cause: Box::new(cause) };
            result = quantizer.check_calibrated().map(|()| count).map_err(named);
        }
    });
    result
}
