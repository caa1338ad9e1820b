//! Recording a model's forward as a graph of launches, and running that in its place.

#[cfg(feature = "cube")]
mod buffers;
#[cfg(feature = "cube")]
mod graph;
#[cfg(feature = "cube")]
mod graphs;
mod walk;

use std::fmt;

use burn::module::Module;

pub use self::walk::Replayable;
pub(crate) use self::walk::{Walk, Walker};

/// A model's forward, replayed on a GPU without the host's cost for each operation.
///
/// The first call with some shapes of input is a plain one. The second records the launches, and
/// later ones replay them on the new input. Each call gives tensors of its own. On Flex and on
/// CubeCL's CPU runtime every call is plain.
///
/// It owns the model, in evaluation mode, and its function can capture nothing. So nothing that a
/// graph reads can change behind it. It keeps the 8 graphs that it used last, each with the memory
/// of one forward pass.
///
/// ```
/// use burn::{nn::transformer::*, prelude::*};
/// use burn_cubequant::{BackendKind, Replay};
///
/// let device = BackendKind::best().device()?;
/// let model = TransformerEncoderConfig::new(64, 256, 4, 2).init(&device);
/// let mut forward = Replay::new(model, |model, x| model.forward(TransformerEncoderInput::new(x)));
/// for _ in 0..3 {
///     assert_eq!(forward.run(Tensor::ones([1, 8, 64], &device)).dims(), [1, 8, 64]);
/// }
/// # Ok::<(), burn_cubequant::Error>(())
/// ```
///
/// A forward that a graph cannot stand for stays a plain call: one that draws random numbers, reads
/// a tensor back, takes tensors with autodiff, or on wgpu uploads data, as `arange` does. On CUDA
/// so does one whose model or cache another thread made.
/// [`replays`](Self::replays) tells. The function must depend on its arguments alone, and not on a
/// static or a clock, as it is called more than once to record and not at all to replay.
pub struct Replay<M, I, O> {
    model: M,
    forward: fn(&M, I) -> O,
    #[cfg(feature = "cube")]
    graphs: graphs::Graphs<O>,
}

impl<M: Module, I: Replayable, O: Replayable> Replay<M, I, O> {
    /// Wraps `forward`, which is given the model and each call's input.
    pub fn new(model: M, forward: fn(&M, I) -> O) -> Self {
        Self {
            // This also parts its running statistics from those of its clones.
            model: model.valid(),
            forward,
            #[cfg(feature = "cube")]
            graphs: graphs::Graphs::default(),
        }
    }

    /// What the function gives for this input.
    ///
    /// # Panics
    ///
    /// Where the function would.
    pub fn run(&mut self, input: I) -> O {
        let forward = |input| (self.forward)(&self.model, input);
        cfg_select! {
            feature = "cube" => self.graphs.run(input, &forward),
            _ => forward(input),
        }
    }

    /// A copy of the model, which shares its weights' memory. Changing it changes nothing here.
    pub fn model(&self) -> M {
        self.model.valid()
    }

    /// Takes another model, and drops the graphs of the last.
    pub fn set_model(&mut self, model: M) {
        *self = Self::new(model, self.forward);
    }

    /// How many calls a graph has served since it got its model.
    pub fn replays(&self) -> u64 {
        cfg_select! {
            feature = "cube" => self.graphs.replays,
            _ => 0,
        }
    }
}

impl<M, I, O> fmt::Debug for Replay<M, I, O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replay").finish_non_exhaustive()
    }
}
