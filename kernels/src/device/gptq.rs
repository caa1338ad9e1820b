//! The two steps of GPTQ that go column by column, each on one panel of `f32`. Matmuls do the rest.

use cubecl::{ir::FloatKind, prelude::*, server::Handle, std::tensor::TensorHandle};

use super::{
    io::view::{PackedView, view},
    launch::{
        operand::{bind_tensor, check_indices, check_operand, check_type, dense, new_output},
        teams::{Dispatch, Spread, dispatch_in},
    },
};
use crate::{Error, Packed, Result};

/// The most columns of a panel.
const WIDEST: usize = 128;
/// The terms of a sum that a unit loads at once. Few units run, so nothing else hides their latency.
const BATCH: usize = 16;

/// The rows of `L⁻ᵀ` follow from those of the identity as the rows of `L` do from the matrix's, so
/// they are taken as further rows. A column of all of them is a row of `output`.
#[cube(launch_unchecked)]
fn factor_columns(
    matrix: &[f32],
    output: &mut [f32],
    size: usize,
    damping: f32,
    #[comptime] units: usize,
) {
    let rows = 2 * size;
    for col in 0..size {
        let mut row = UNIT_POS as usize;
        while row < rows {
            let identity = select(row == size + col, 1.0f32, 0.0f32);
            let mut left = select(row < size, matrix[row.min(size - 1) * size + col], identity);
            let mut pivot = matrix[col * size + col];
            for batch in 0..col.div_ceil(BATCH) {
                #[unroll]
                for i in 0..BATCH {
                    let start = (batch * BATCH + i).min(col - 1) * rows;
                    let factor = select(batch * BATCH + i < col, output[start + col], 0.0f32);
                    left -= output[start + row] * factor;
                    pivot -= factor * factor;
                }
            }
            let root = (pivot + damping).max(0.5f32 * damping).sqrt();
            let diagonal = select(pivot > -0.5f32 * damping, root, 0.0f32);
            let beside = select(row < col, 0.0f32, left / root);
            output[col * rows + row] = select(row == col, diagonal, beside);
            row += units;
        }
        if comptime![units > 1] {
            sync_storage();
        }
    }
}

/// A unit takes a row, from its last column to its first.
#[cube(launch_unchecked)]
fn round_rows<I: Int>(
    grid: &PackedView,
    columns: &[I],
    upper: &[f32],
    values: &[f32],
    terms: &[f32],
    output: &mut [f32],
    spread: Spread,
    first_row: usize,
    rows: usize,
    width: usize,
    #[define(I)] _dtype: ElemType,
) {
    let codec = grid.codec();
    let mut made = Array::<f32>::new(WIDEST);
    for round in 0..spread.rounds() {
        let row = spread.item_or_last(round, 0usize);
        for at in 0..WIDEST {
            made[at] = 0.0f32;
        }
        for done in 0..width {
            // Mesa's software device runs a loop's loads once more after its end.
            let at = width - 1 - done.min(width - 1);
            let col = usize::cast_from(columns[at]).min(grid.cols() - 1);
            let (value, mut term) = (values[row * width + at], terms[row * width + at]);
            for batch in (at + 1) / BATCH..width.div_ceil(BATCH) {
                #[unroll]
                for i in 0..BATCH {
                    let later = batch * BATCH + i;
                    term += made[later] * upper[at * width + later.min(width - 1)];
                }
            }
            let target = value + term / upper[at * width + at];
            let code = grid.encode(&codec, first_row + row, col, target);
            made[at] = value - grid.decode(&codec, first_row + row, col, code);
            output[row * width + at] = target;
            output[(rows + row) * width + at] = made[at];
        }
    }
}

fn checked(
    client: &Client,
    name: &'static str,
    tensor: &TensorHandle,
    [rows, width]: [usize; 2],
) -> Result<TensorHandle> {
    if rows == 0 || !(1..=WIDEST).contains(&width) {
        let expected = format!("rows of 1 to {WIDEST} columns");
        return Err(Error::shape(name, expected, tensor.shape()));
    }
    check_type(name, tensor, FloatKind::F32.into())?;
    check_operand(client, name, tensor, &[rows, width]).map(|()| dense(client, tensor))
}

/// `[Lᵀ, L⁻¹]`, side by side, where `L · Lᵀ` is `matrix + damping · I`. A pivot from which rounding
/// took away half of the damping is given as 0.
#[doc(hidden)]
pub fn factor_panel(client: &Client, matrix: &TensorHandle, damping: f32) -> Result<TensorHandle> {
    let (size, hardware) = (matrix.shape().last().copied(), &client.properties().hardware);
    let size = size.unwrap_or(0);
    let matrix = checked(client, "panel", matrix, [size, size])?;
    let output = new_output(client, &[size, 2 * size], matrix.dtype)?;
    // A barrier is slow on the CPU runtime.
    let units = hardware.num_cpu_cores.map_or(hardware.max_units_per_cube.min(256), |_| 1);
    // SAFETY: both tensors are dense, and of the sizes that the kernel's loops keep to.
    unsafe {
        factor_columns::launch_unchecked(
            client,
            CubeCount::new_single(),
            CubeDim::new_1d(units),
            bind_tensor(&matrix),
            bind_tensor(&output),
            size,
            damping,
            units as usize,
        );
    }
    Ok(output)
}

/// Rounds `values` by the qparams that `grid` has at `columns`, from `first_row` on. `upper` is the
/// panel's `Lᵀ`, and `terms` are the later panels' errors times `L`. Gives the values that were
/// rounded in their place, and below them the errors.
#[doc(hidden)]
pub fn round_panel(
    client: &Client,
    grid: &Packed<Handle>,
    first_row: usize,
    columns: &TensorHandle,
    [upper, values, terms]: [&TensorHandle; 3],
) -> Result<TensorHandle> {
    let (rows, width) = (values.shape().first().copied(), columns.shape().num_elements());
    let rows = rows.unwrap_or(0).min(grid.layout.rows().saturating_sub(first_row));
    let shape = [if grid.layout.cols() == 0 { 0 } else { rows }, width];
    check_indices(client, "columns", columns, &[width])?;
    let (columns, upper) = (dense(client, columns), checked(client, "factor", upper, [width; 2])?);
    let values = checked(client, "panel", values, shape)?;
    let terms = checked(client, "terms", terms, shape)?;
    // One buffer for both, as WebGPU binds no more than eight.
    let output = new_output(client, &[2 * rows, width], values.dtype)?;
    let Dispatch { cubes, units, spread } = dispatch_in(client, rows, 1, 64);
    // SAFETY: the tensors are dense and were checked, and the kernel clamps the columns.
    unsafe {
        round_rows::launch_unchecked(
            client,
            cubes,
            units,
            view(client, grid)?,
            bind_tensor(&columns),
            bind_tensor(&upper),
            bind_tensor(&values),
            bind_tensor(&terms),
            bind_tensor(&output),
            spread,
            first_row,
            rows,
            width,
            columns.dtype,
        );
    }
    Ok(output)
}
