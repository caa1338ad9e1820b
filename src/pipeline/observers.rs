//! Running a model's observers on calibration data.

use burn::module::Module;

use super::Calibration;
use crate::{Error, Result, burn_shims::state_access::edit_all, quantizer::Quantizer};

/// Runs the batches if any observer can move. Returns, for each observer, whether it can.
pub(super) fn observe<M: Module>(model: &M, calibration: &Calibration<'_, M>) -> Result<Vec<bool>> {
    calibration.check()?;
    let mut can_move = Vec::new();
    // The copy's observers share their state with the model's.
    let observing = edit_all(model.clone(), |_, quantizer: &mut Quantizer| {
        quantizer.is_calibrating = true;
        can_move.extend(quantizer.is_observing());
    });
    if can_move.contains(&true) {
        calibration.run_observers(&observing.valid())?;
    }
    Ok(can_move)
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
