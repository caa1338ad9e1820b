//! The graphs of one function, by the signature of its input.

use std::{any::Any, sync::Weak};

use burn::tensor::{DType, Shape};
use burn_cubecl::CubeDevice;
use burn_fusion::custom::StreamId;
use burn_ir::{FloatOperationIr, NumericOperationIr, OperationIr};

use super::{
    Walk, Walker,
    buffers::{queued, resolved},
    graph::Graph,
    walk::after_replay,
};
use crate::burn_shims::{capture_mode, fusion_queue};

const MOST_GRAPHS: usize = 8;
/// Signatures with no graph cost little to remember.
const MOST_SIGNATURES: usize = 256;
/// A wait for the device on a thread of CubeCL's own can spoil a recording, so it is tried again.
const CUDA_ATTEMPTS: u8 = 3;

/// Inputs that are equal in this give the same launches.
#[derive(PartialEq)]
struct Signature {
    stream: StreamId,
    device: CubeDevice,
    tensors: Vec<(Shape, DType)>,
    constants: Vec<usize>,
}

enum State<O> {
    /// Its next call records it. So a signature that comes only once costs no recording.
    Seen {
        attempts_left: u8,
    },
    Recorded(Graph<O>),
    Plain,
}

struct Entry<O> {
    signature: Signature,
    dependencies: Vec<Weak<dyn Any + Send + Sync>>,
    state: State<O>,
}

pub(super) struct Graphs<O> {
    /// The last that was used comes first.
    entries: Vec<Entry<O>>,
    pub replays: u64,
}

impl<O> Default for Graphs<O> {
    fn default() -> Self {
        Self { entries: Vec::new(), replays: 0 }
    }
}

/// An entry for the input, if its tensors are all on one device that may have graphs.
fn describe<I: Walk, O>(input: I) -> (I, Option<Entry<O>>) {
    let mut found = Vec::new();
    let mut note =
        |mut tensor| {
            found.push(queued(&mut tensor).map(|queued| {
                (queued.client.device().clone(), (queued.shape.clone(), queued.dtype))
            }));
            tensor
        };
    let mut walker = Walker::new(&mut note);
    let input = input.walk(&mut walker);
    let Walker { constants, dependencies, is_plain, .. } = walker;
    let entry = || {
        let (devices, tensors): (Vec<_>, Vec<_>) = found.into_iter().collect::<Option<_>>()?;
        let device = devices.first()?.clone();
        let has_graphs = !matches!(device, CubeDevice::Cpu(_));
        (has_graphs && !is_plain && devices.iter().all(|other| *other == device)).then(|| {
            let attempts_left =
                if matches!(device, CubeDevice::Cuda(_)) { CUDA_ATTEMPTS } else { 1 };
            let signature = Signature { stream: StreamId::current(), device, tensors, constants };
            Entry { signature, dependencies, state: State::Seen { attempts_left } }
        })
    };
    (input, entry())
}

/// Runs `pass`, and tells whether a graph could stand for it.
fn watched<O>(device: &CubeDevice, pass: impl FnOnce() -> O) -> (O, bool) {
    let records_uploads = matches!(device, CubeDevice::Cuda(_));
    let note = move |varies: &mut bool, operation: &OperationIr| {
        *varies |= match operation {
            // A graph would hold the seed.
            OperationIr::Float(_, FloatOperationIr::Random(_))
            | OperationIr::NumericInt(_, NumericOperationIr::IntRandom(_)) => true,
            OperationIr::Init(_) => !records_uploads,
            _ => false,
        }
    };
    let (output, varies) = fusion_queue::observe(device, pass, note);
    (output, !varies)
}

impl<O: Walk> Graphs<O> {
    pub fn run<I: Walk>(&mut self, input: I, forward: &dyn Fn(I) -> O) -> O {
        self.entries.retain(|entry| entry.dependencies.iter().all(|weak| weak.strong_count() > 0));
        let (input, entry) = describe(input);
        let Some(mut entry) = entry else { return forward(input) };
        capture_mode::relax(&entry.signature.device);
        let Some(known) = self.entries.iter().position(|known| known.signature == entry.signature)
        else {
            let (output, is_repeatable) = watched(&entry.signature.device, || forward(input));
            if !is_repeatable {
                entry.state = State::Plain;
            }
            self.entries.truncate(MOST_SIGNATURES - 1);
            self.entries.insert(0, entry);
            return output;
        };
        self.entries[..=known].rotate_right(1);
        if matches!(self.entries[0].state, State::Plain) {
            return forward(input);
        }
        let (input, buffers) = resolved(input);
        let Some(buffers) = buffers else { return forward(input) };
        if let State::Seen { attempts_left } = self.entries[0].state {
            self.make_room();
            self.entries[0].state = match Graph::record(&input, &buffers, forward) {
                Some(graph) => State::Recorded(graph),
                None if attempts_left > 1 => State::Seen { attempts_left: attempts_left - 1 },
                None => State::Plain,
            };
        }
        let State::Recorded(graph) = &self.entries[0].state else { return forward(input) };
        let Some(output) = graph.replay(&buffers) else { return forward(input) };
        self.replays += 1;
        after_replay(input).into_iter().for_each(|note| note());
        output
    }

    /// Forgets the signatures of the oldest graphs. If more signatures take turns than there is room for, a
    /// call then records at most every other time.
    fn make_room(&mut self) {
        let mut graphs = 0;
        self.entries.retain(|entry| {
            let is_recorded = matches!(entry.state, State::Recorded(_));
            graphs += usize::from(is_recorded);
            !is_recorded || graphs < MOST_GRAPHS
        });
    }
}
