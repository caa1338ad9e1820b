//! Keeping NaN and infinities visible, and away from the scales of other values.

use burn::tensor::{Bool, Tensor};

use crate::{burn_shims::readback::ReadBack, ops::check::is_host};

/// Where `values` are not finite. It is `None` if that is known to be nowhere, as it is on the host,
/// where looking costs no wait.
pub(crate) fn non_finite<const D: usize>(values: &Tensor<D>) -> Option<Tensor<D, Bool>> {
    let plain = values.clone().without_autodiff();
    let is_finite = || plain.clone().sum().read_scalar().is_ok_and(f32::is_finite);
    let is_clean = plain.dims().contains(&0) || (is_host(&plain.device()) && is_finite());
    (!is_clean).then(|| values.clone().is_finite().bool_not())
}
