//! The launches of one forward pass, with the buffers that they read and write.

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn_cubecl::{CubeDevice, fusion::FusionCubeRuntime, tensor::CubeTensor};
use burn_fusion::client::GlobalFusionClient;
use cubecl::client::Client;

use super::{
    Walk,
    buffers::{copied, overwrite, resolved, with_buffers},
    walk::after_replay,
};
use crate::burn_shims::{buffer_owners::reads_only_local, capture_mode, fusion_queue::drain};

/// Nothing may be allocated while recording, so these passes fill the pools first. Burn plans the
/// fusion of a pass in the first of them, and only then allocates as it will later.
const WARM_UPS: usize = 2;

pub(super) struct Graph<O> {
    launches: cubecl::client::Graph,
    inputs: Vec<CubeTensor>,
    outputs: Vec<CubeTensor>,
    /// The output of the recorded pass, for its structure.
    output: O,
}

impl<O: Walk> Graph<O> {
    /// Records `forward` on copies of the input's buffers. `None` if the device cannot.
    pub fn record<I: Walk>(
        input: &I,
        buffers: &[CubeTensor],
        forward: &dyn Fn(I) -> O,
    ) -> Option<Self> {
        let first = buffers.first()?;
        let inputs: Vec<_> = buffers.iter().map(copied).collect();
        // While it is held here, no operation reuses its buffers.
        let input = with_buffers(input.clone(), inputs.iter().cloned());
        let pass = || {
            let output = catch_unwind(AssertUnwindSafe(|| resolved(forward(input.clone()))));
            drain(&first.device);
            output.ok()
        };
        let client: &Client = &first.client;
        drain(&first.device);
        let is_cuda = matches!(first.device, CubeDevice::Cuda(_));
        if is_cuda {
            relax_servers(client, &first.device)?;
        }
        client.graph_prepare().ok()?;
        let warm_up =
            || (0..WARM_UPS).all(|_| pass().is_some_and(|(_, buffers)| buffers.is_some()));
        let (is_warm, is_local) = reads_only_local(&first.device, warm_up);
        let is_ready = is_warm && (is_local || !is_cuda);
        let recorded = (is_ready && client.start_capture().is_ok()).then(pass).flatten();
        // This also ends a recording that failed, or never began.
        let launches = client.stop_capture().ok()?;
        // A `KvStep` in the output would keep the positions of the recorded call.
        let (output, outputs) =
            recorded.filter(|(output, _)| after_replay(output.clone()).is_empty())?;
        Some(Self { launches, inputs, outputs: outputs?, output })
    }

    /// `buffers` have the shapes and types that it was recorded with, and the stream is the same.
    pub fn replay(&self, buffers: &[CubeTensor]) -> Option<O> {
        self.inputs.iter().zip(buffers).for_each(|(input, given)| overwrite(input, given));
        // SAFETY: the `Replay` owns the model, `self` the inputs and outputs, and the caller's input
        // any cache. CubeCL keeps every other page that a launch touched for the graph's life. The
        // copies before and after are on the graph's stream, and no one else has their buffers.
        unsafe { self.launches.replay() }.ok()?;
        Some(with_buffers(self.output.clone(), self.outputs.iter().map(copied)))
    }
}

/// Burn's and CubeCL's own threads go on serving other streams while one records.
fn relax_servers(client: &Client, device: &CubeDevice) -> Option<()> {
    let relax = || capture_mode::relax(device);
    GlobalFusionClient::<FusionCubeRuntime>::load(device).run(relax).ok()?;
    client.exclusive(relax).ok()
}
