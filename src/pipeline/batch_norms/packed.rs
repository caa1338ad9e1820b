//! Multiplying each row of a packed weight by a gain, through its scales.

use std::collections::HashMap;

use burn::tensor::Tensor;

use crate::{
    PackedTensor, QuantizeTensor, Result, Scales,
    algorithms::total,
    layer::{Edited, Editor, PackedWeight, with_placeholder},
};

/// The most that a row may be off. Scales and offsets in `bf16` stay within it.
const MOST_ERROR: f32 = 0.02;

/// The matrix with its rows multiplied, and the gains that it took. Those are only the magnitudes
/// where codes cannot change their sign. It is `None` if its scales cannot hold them.
pub(super) fn scaled(
    matrix: &PackedTensor<2>,
    gains: &Tensor<1>,
) -> Result<Option<(PackedTensor<2>, Tensor<1>)>> {
    let scheme = matrix.layout().scheme();
    let is_symmetric = !scheme.has_offsets() && !scheme.has_zero_points();
    for gains in is_symmetric.then(|| gains.clone()).into_iter().chain([gains.clone().abs()]) {
        let values = matrix.dequantize()? * gains.clone().unsqueeze_dim(1);
        let Some(packed) = repacked(matrix, values.clone(), gains.clone().abs())? else { break };
        let sizes = |values: Tensor<2>| values.square().sum_dim(1).sqrt();
        let (errors, sizes) = (sizes(packed.dequantize()? - values.clone()), sizes(values));
        // A channel that its norm has switched off may fall below the smallest scale.
        let allowed = sizes.clone() * MOST_ERROR + sizes.max_dim(0) * 1e-6;
        if total((errors - allowed).clamp_min(0.0))? == 0.0 {
            return Ok(Some((packed, gains)));
        }
    }
    Ok(None)
}

/// Packs `values` with the scales of `old`, each row's multiplied by its factor.
fn repacked(
    old: &PackedTensor<2>,
    values: Tensor<2>,
    factors: Tensor<1>,
) -> Result<Option<PackedTensor<2>>> {
    let (layout, scheme) = (old.layout(), old.layout().scheme());
    if layout.param_floats().is_err() {
        return values.quantize_to(scheme).map(Some);
    }
    let &[rows, blocks] = layout.grid() else { return Ok(None) };
    if rows != old.dims()[0] {
        return Ok(None);
    }
    let factors = factors.unsqueeze_dim::<2>(1).expand([rows, blocks]).reshape([rows * blocks]);
    let (scales, zero_points) = old.scales().to_tensors()?;
    let zero_points = zero_points
        .map(|values| if scheme.has_offsets() { values * factors.clone() } else { values });
    let scales = Scales::from_tensors(scheme, old.dims(), scales * factors, zero_points)?;
    values.quantize_with(&scales.rounded()).map(Some)
}

/// Gives layers other packed weights, by name.
pub(super) struct Replace(pub HashMap<String, PackedWeight>);

impl Editor for Replace {
    fn edit<const D: usize>(&mut self, Edited { name, param, state }: Edited<'_, D>) -> Result<()> {
        let Some(weight) = self.0.remove(name) else { return Ok(()) };
        *param = with_placeholder(name, param.clone(), &weight, state.role.swapped);
        (state.parts.packed, state.watch.moves) = (Some(weight), 0);
        Ok(())
    }
}
