//! Telling the cache what to keep.

use cubecl::prelude::*;

use super::{emit, global_start, pointer, registers, values};
use crate::device::io::words::Codes;

/// Starts to bring the whole chunks among these words into the cache.
#[cube]
pub(crate) fn prefetch(words: &[u32], start: usize, end: usize) {
    let buffer = global_start::<u32>(words);
    let from = (buffer + 4 * start as u64).div_ceil(16) * 16;
    let to = (buffer + 4 * end as u64) / 16 * 16;
    if from < to {
        prefetch_bytes(from, (to - from) as u32);
    }
}

#[cube]
fn prefetch_bytes(from: u64, count: u32) {
    intrinsic!(|scope| {
        let operands = [from.read_value(scope), count.read_value(scope)];
        emit(scope, "cp.async.bulk.prefetch.L2.global [$0], $1;", &[], &operands);
    })
}

/// Stores a vector of 8 or 16 bytes as the first that the cache should give up.
#[cube]
pub(crate) fn store_once<F: Float, N: Size>(
    output: &mut [Vector<F, N>],
    index: usize,
    vector: Vector<F, N>,
) {
    let mut words = Sequence::<u32>::new();
    let size = F::size().comptime();
    #[unroll]
    for i in 0..size {
        words.push(if comptime![size == 4] {
            Codes::reinterpret(vector).extract(i)
        } else {
            Vector::<u32, Const<2>>::reinterpret(vector).extract(i)
        });
    }
    intrinsic!(|scope| {
        let text = format!(
            "{{ .reg .u64 at; cvta.to.global.u64 at, $0; mad.wide.u32 at, $1, {}, at; \
             st.global.cs.v{size}.b32 [at], {}; }}",
            4 * size,
            registers(2, size),
        );
        let place = vec![pointer(scope, output), index.read_value(scope)];
        emit(scope, &text, &[], &[place, values(scope, &words)].concat());
    })
}
