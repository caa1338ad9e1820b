//! The shared memory that `wgmma` reads, and asynchronous copies to it.
//!
//! Addresses count *columns* of 16 bytes. An operand is stored as swizzled *panels* that are 8
//! columns wide, and one product reads a *slice* of two columns:
//!
//! ```text
//! [panel][row][column ^ row % 8]
//! ```

use cubecl::prelude::*;

use super::{emit, pointer};
use crate::device::io::registers::UVec4;

#[cube]
pub(crate) fn new_panels(#[comptime] size: usize) -> Shared<[UVec4]> {
    Shared::<[UVec4]>::new_aligned_slice(size, 1024usize)
}

/// The address of a row's column, in panels of `rows` rows.
#[cube]
pub(crate) fn place(row: usize, col: usize, #[comptime] rows: usize) -> usize {
    8 * (col / 8 * rows + row) + ((col % 8) ^ (row % 8))
}

#[cube]
fn address<E: CubePrimitive>(values: &[E], zero: u64, #[comptime] space: &str) -> u64 {
    intrinsic!(|scope| {
        let text = format!("cvta.to.{space}.u64 $0, $1;");
        emit(scope, &text, &[zero.read_value(scope)], &[pointer(scope, values)])[0].into()
    })
}

/// The address of the first panel, in units of 16 bytes.
#[cube]
pub(crate) fn shared_start(panels: &[UVec4]) -> usize {
    address::<UVec4>(panels, 0u64, "shared") as usize / 16
}

/// Where a buffer starts, in bytes.
#[cube]
pub(crate) fn global_start<E: CubePrimitive>(buffer: &[E]) -> u64 {
    address::<E>(buffer, 0u64, "global")
}

#[cube]
fn instruction(#[comptime] text: String) {
    intrinsic!(|scope| {
        emit(scope, &text, &[], &[]);
    })
}

/// Starts to copy 16 bytes. Only the first `bytes` are read, and the rest become zero.
#[cube]
pub(crate) fn start_copy(from: u64, to: usize, bytes: u32) {
    let to = 16 * to as u32;
    intrinsic!(|scope| {
        let operands = [to.read_value(scope), from.read_value(scope), bytes.read_value(scope)];
        emit(scope, "cp.async.cg.shared.global.L2::128B [$0], [$1], 16, $2;", &[], &operands);
    })
}

/// Makes one batch of the copies that this unit has started since the last.
#[cube]
pub(crate) fn end_copies() {
    instruction(comptime!["cp.async.commit_group;".to_owned()]);
}

/// Waits for all but this unit's newest batches.
#[cube]
pub(crate) fn await_copies(#[comptime] newest: usize) {
    instruction(comptime![format!("cp.async.wait_group {newest};")]);
}

/// Lets the tensor cores see, after the next barrier, what this unit has written to panels.
/// It waits for the unit's loads too, so new ones should start after it.
#[cube]
pub(crate) fn publish_panels() {
    instruction(comptime!["fence.proxy.async.shared::cta;".to_owned()]);
}
