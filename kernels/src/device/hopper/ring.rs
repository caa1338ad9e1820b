//! A ring of buffers in shared memory, which the copy engine fills ahead of their use.
//!
//! Each buffer has two barriers. One opens when its copy has landed, and the other when every plane
//! has read it. So planes never wait for each other, unless one is a whole ring ahead.

use cubecl::prelude::*;

use super::{
    emit,
    panels::{new_panels, publish_panels, shared_start},
};

/// How many steps after its use a buffer is refilled. By then all planes have usually left it.
const LAG: usize = 2;

#[derive(CubeType)]
pub(crate) struct Ring {
    /// The address of the first buffer.
    start: usize,
    /// Where the first step's bytes are in global memory. The others follow them.
    source: u64,
    steps: usize,
    /// Of a buffer, in columns of 16 bytes.
    #[cube(comptime)]
    size: usize,
    #[cube(comptime)]
    buffers: usize,
}

#[cube]
impl Ring {
    /// Starts the first copies. A barrier must follow.
    pub fn new(
        source: u64,
        steps: usize,
        #[comptime] size: usize,
        #[comptime] buffers: usize,
        #[comptime] planes: usize,
    ) -> Ring {
        let start = shared_start(&new_panels(comptime![buffers * (size + 1)]));
        let ring = Ring { start, source, steps, size, buffers };
        if UNIT_POS == 0 {
            #[unroll]
            for buffer in 0..buffers {
                init(ring.landed(buffer), 1u32);
                init(ring.landed(buffer) + 8, comptime![planes as u32]);
            }
            publish_panels();
            for step in 0..steps.min(buffers) {
                ring.fill(step);
            }
        }
        ring
    }

    /// The byte address of a step's first barrier. The second is the next 8 bytes.
    fn landed(&self, step: usize) -> u32 {
        16 * (self.start + comptime![self.buffers * self.size] + step % self.buffers) as u32
    }

    fn buffer(&self, step: usize) -> usize {
        self.start + step % self.buffers * self.size
    }

    fn phase(&self, step: usize) -> u32 {
        (step / self.buffers % 2) as u32
    }

    fn fill(&self, step: usize) {
        let bytes = comptime![16 * self.size as u32];
        let from = self.source + step as u64 * comptime![16 * self.size as u64];
        copy(self.landed(step), bytes, 16 * self.buffer(step) as u32, from);
    }

    /// Waits for a step's buffer, and gives its address.
    pub fn acquire(&self, step: usize) -> usize {
        if UNIT_POS == 0 && step >= LAG && step + comptime![self.buffers - LAG] < self.steps {
            wait(self.landed(step - LAG) + 8, self.phase(step - LAG));
            self.fill(step + comptime![self.buffers - LAG]);
        }
        wait(self.landed(step), self.phase(step));
        sync_plane();
        self.buffer(step)
    }

    /// Says that this plane's products with the step's buffer have finished.
    pub fn release(&self, step: usize) {
        if UNIT_POS_X == 0 {
            arrive(self.landed(step) + 8);
        }
    }
}

#[cube]
fn init(barrier: u32, arrivals: u32) {
    intrinsic!(|scope| {
        let operands = [barrier.read_value(scope), arrivals.read_value(scope)];
        emit(scope, "mbarrier.init.shared::cta.b64 [$0], $1;", &[], &operands);
    })
}

#[cube]
fn arrive(barrier: u32) {
    intrinsic!(|scope| {
        emit(scope, "mbarrier.arrive.shared::cta.b64 _, [$0];", &[], &[barrier.read_value(scope)]);
    })
}

#[cube]
fn wait(barrier: u32, phase: u32) {
    intrinsic!(|scope| {
        let text = "{\n.reg .pred is_open;\nagain:\n\
                    mbarrier.try_wait.parity.shared::cta.b64 is_open, [$0], $1;\n\
                    @!is_open bra again;\n}";
        emit(scope, text, &[], &[barrier.read_value(scope), phase.read_value(scope)]);
    })
}

/// Starts a bulk copy, which opens `barrier` when it has landed.
#[cube]
fn copy(barrier: u32, bytes: u32, to: u32, from: u64) {
    intrinsic!(|scope| {
        let text = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;\n\
                    cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$2], [$3], $1, [$0];";
        let words = [barrier, bytes, to].map(|word| word.read_value(scope));
        emit(scope, text, &[], &[&words[..], &[from.read_value(scope)]].concat());
    })
}
