//! Carrying out the stages of one run.

use burn::tensor::{Device, Tensor};

use super::{
    TextMethod, ends, folds,
    layer::{Layer, empty_hessian},
    probe,
    stages::{Pass, Stage, files},
    states::{States, read},
    sweep::{BATCH, side_by_side, sweep},
    weights::Weights,
    work_folder::WorkFolder,
};
use crate::{
    Checkpoint, Result, Stored,
    algorithms::{check_finite, statistics::Statistics},
    llm::{Block, Pretrained},
};

/// A budget's survey reads every so many windows, but no fewer than one batch of them.
const SURVEY_STRIDE: usize = 4;

pub(super) struct Run<'a> {
    /// As its file has it.
    pub source: &'a Pretrained,
    /// The same, decoded to `f32` as it is read.
    pub floats: Pretrained,
    pub windows: Vec<Vec<u32>>,
    pub weights: Weights,
    pub method: TextMethod,
    pub folder: WorkFolder,
    pub device: &'a Device,
}

/// Is told of each batch, by its number of windows.
type OnBatch<'a> = &'a mut dyn FnMut(usize);

impl Run<'_> {
    /// The indices of the windows that a stage reads.
    pub fn windows_of(&self, stage: Stage) -> Vec<usize> {
        let is_survey =
            matches!(stage, Stage::Backward(Pass::Survey, _) | Stage::Ends(Pass::Survey));
        let stride = (self.windows.len() / BATCH).clamp(1, SURVEY_STRIDE);
        (0..self.windows.len()).step_by(if is_survey { stride } else { 1 }).collect()
    }

    pub fn carry_out(&self, stage: Stage, on_batch: OnBatch<'_>) -> Result<()> {
        let windows = &self.windows_of(stage)[..];
        match stage {
            Stage::Embed => self.embed(),
            Stage::Forward(at) => self.forward(at, windows, on_batch),
            Stage::Head => self.head(windows, on_batch),
            Stage::Backward(pass, at) => self.backward(pass, at, windows, on_batch),
            Stage::Ends(pass) => self.ends(pass, windows).map(|()| on_batch(windows.len())),
        }
    }

    /// Deletes what no stage after this one reads.
    pub fn tidy_after(&self, stage: Stage) {
        let (blocks, discard) = (self.blocks(), |name: String| self.folder.discard(&name));
        match stage {
            Stage::Forward(at) if self.method == TextMethod::Gptq => discard(files::hidden(at)),
            Stage::Head => discard(files::hidden(blocks)),
            Stage::Backward(Pass::Survey, at) if at + 1 < blocks => {
                discard(files::gradient(Pass::Survey, at + 1, blocks));
            }
            Stage::Backward(Pass::Round, at) => {
                discard(files::gradient(Pass::Round, at + 1, blocks));
                discard(files::hidden(at));
            }
            _ => {}
        }
    }

    /// Lets the budget choose, once the survey is done.
    pub fn choose_schemes(&mut self) -> Result<()> {
        let costs = (0..=self.blocks()).map(|at| files::result(Pass::Survey, at));
        self.weights.choose(costs.map(|name| self.folder.read(&name)))
    }

    /// Puts all that was packed or folded in the place of the planned tensors.
    pub fn update(&self, planned: &mut Checkpoint) -> Result<()> {
        let mut results = (0..=self.blocks()).map(|at| files::result(Pass::Round, at));
        results.try_for_each(|name| planned.update(&self.folder.read(&name)?))
    }

    fn blocks(&self) -> usize {
        self.source.config().blocks
    }

    fn context(&self) -> usize {
        self.windows[0].len()
    }

    fn states(&self, name: &str) -> Result<States> {
        self.folder.read(name).map(States)
    }

    fn embed(&self) -> Result<()> {
        let (model, mut states) =
            (self.floats.load_ends(self.context(), self.device)?, States::default());
        for (at, window) in self.windows.iter().enumerate() {
            states.insert(at, ends::embed(&model, window)?)?;
        }
        self.folder.save(&files::hidden(0), &states.0)
    }

    fn forward(&self, at: usize, windows: &[usize], on_batch: OnBatch<'_>) -> Result<()> {
        let block = self.floats.load_block(at, self.context(), self.device)?;
        let mut watched = self.weights.watched(&block, &self.source.block_names(at))?;
        watched.retain(|_| self.method == TextMethod::Gptq);
        let inputs = self.states(&files::hidden(at))?;
        let probe = |window| probe::forward(&block, &watched, inputs.get(window, self.device)?);
        let (outputs, layers) = sweep(windows, &watched, self.device, probe, on_batch)?;
        self.saving(&files::hidden(at + 1), outputs, || match self.method {
            TextMethod::Gptq => self.finish_block(Pass::Round, at, block, layers),
            TextMethod::Yaqa => Ok(()),
        })
    }

    /// Saves `states` while `work` runs, as the disk and the device need not wait for each other.
    fn saving(&self, name: &str, states: States, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let (mut saved, folder) = (Ok(()), &self.folder);
        let worked = rayon::in_place_scope(|scope| {
            let saved = &mut saved;
            scope.spawn(move |_| *saved = folder.save(name, &states.0));
            work()
        });
        saved.and(worked)
    }

    fn head(&self, windows: &[usize], on_batch: OnBatch<'_>) -> Result<()> {
        let (model, blocks) = (self.floats.load_ends(self.context(), self.device)?, self.blocks());
        let inputs = self.states(&files::hidden(blocks))?;
        let probe = |window| {
            let hidden = inputs.get(window, self.device)?;
            if self.method == TextMethod::Gptq {
                return Ok((None, ends::head_inputs(&model, hidden)));
            }
            ends::head_gradient(&model, hidden, window).map(|(state, rows)| (Some(state), rows))
        };
        let (mut gradients, mut sums) =
            (States::default(), empty_hessian(self.source.config().width, self.device));
        for batch in windows.chunks(BATCH) {
            let probed = side_by_side(batch, self.device, &probe)?;
            for (&window, (gradient, rows)) in batch.iter().zip(probed) {
                gradient.map_or(Ok(()), |gradient| gradients.insert(window, gradient))?;
                sums.add(rows, None);
            }
            on_batch(batch.len());
        }
        let mut head = Checkpoint::new();
        if let Some(hessian) = sums.hessian {
            head.insert(files::HEAD, Stored::Plain(hessian.into_data()))?;
        }
        self.folder.save(files::HEAD, &head)?;
        self.folder.save(&files::gradient(Pass::Round, blocks, blocks), &gradients.0)
    }

    fn backward(
        &self,
        pass: Pass,
        at: usize,
        windows: &[usize],
        on_batch: OnBatch<'_>,
    ) -> Result<()> {
        let (blocks, device) = (self.blocks(), self.device);
        let block = self.floats.load_block(at, self.context(), device)?;
        let watched = self.weights.watched(&block, &self.source.block_names(at))?;
        let inputs = self.states(&files::hidden(at))?;
        let later = self.states(&files::gradient(pass, at + 1, blocks))?;
        let probe = |window| {
            let (input, gradient) = (inputs.get(window, device)?, later.get(window, device)?);
            probe::backward(&block, &watched, input, gradient)
        };
        let (gradients, layers) = sweep(windows, &watched, device, probe, on_batch)?;
        drop(watched);
        let name = files::gradient(pass, at, blocks);
        self.saving(&name, gradients, || self.finish_block(pass, at, block, layers))
    }

    fn finish_block(
        &self,
        pass: Pass,
        at: usize,
        block: Block,
        mut layers: Vec<Layer>,
    ) -> Result<()> {
        let (names, links) = (self.source.block_names(at), block.folds());
        drop(block);
        let vectors = folds::fold(self.source, &names, &links, &mut layers)?;
        let mut result = self.result(pass, layers, true)?;
        if pass == Pass::Round {
            result.0.extend(vectors.0.entries)?;
        }
        self.folder.save(&files::result(pass, at), &result)
    }

    fn result(&self, pass: Pass, layers: Vec<Layer>, rotates: bool) -> Result<Checkpoint> {
        match pass {
            Pass::Survey => self.weights.costs(layers, rotates, self.device),
            Pass::Round => self.weights.packed(layers, rotates, self.device),
        }
    }

    /// An error in a row of the embedding meets the gradients of the first block's inputs, as one in
    /// a row of the head meets the head's inputs. A tied table has both.
    fn ends(&self, pass: Pass, windows: &[usize]) -> Result<()> {
        let head: Tensor<2> = read(&self.folder.read(files::HEAD)?, files::HEAD, self.device)?;
        let head = head * (windows.len() as f32 / self.windows.len() as f32);
        let embedding = self.embedding_hessian(pass, windows)?;
        let hessians = match self.source.config().is_tied {
            true => [Some(embedding.unwrap_or_else(|| evened(&head)) + head), None],
            false => [embedding, Some(head)],
        };
        let mut result = Checkpoint::new();
        for (name, hessian) in end_names(self.source).into_iter().zip(hessians) {
            let name = name.filter(|name| self.weights.schemes.contains_key(name));
            let Some((name, hessian)) = name.zip(hessian) else { continue };
            let weight = read(self.source.weights(), &name, self.device)?;
            check_finite(weight.clone()).map_err(|error| error.of_tensor(&name))?;
            let inputs = Statistics::of_hessian(hessian, windows.len() * self.context());
            let layer = Layer::new(name, weight, inputs, Vec::new())?;
            result.0.extend(self.result(pass, vec![layer], false)?.0.entries)?;
        }
        self.folder.save(&files::result(pass, self.blocks()), &result)
    }

    fn embedding_hessian(&self, pass: Pass, windows: &[usize]) -> Result<Option<Tensor<2>>> {
        if self.method == TextMethod::Gptq {
            return Ok(None);
        }
        let config = self.source.config();
        let gradients = self.states(&files::gradient(pass, 0, self.blocks()))?;
        let mut sums = empty_hessian(config.width, self.device);
        for &window in windows {
            let rows = gradients.get(window, self.device)?.flatten(0, 1);
            sums.add(rows * config.embedding_scale(), None);
        }
        Ok(sums.hessian)
    }
}

/// A Hessian of the same trace that weighs all directions alike. Without gradients it stands for a tied
/// table's use as an embedding, which rounding for the head alone would harm.
fn evened(hessian: &Tensor<2>) -> Tensor<2> {
    let width = hessian.dims()[0];
    let identity = Tensor::<2>::eye(width, &hessian.device());
    let trace = (hessian.clone() * identity.clone()).sum();
    identity * (trace / width as f32).unsqueeze()
}

/// What the file calls the embedding, and the head unless that is tied.
pub(super) fn end_names(source: &Pretrained) -> [Option<String>; 2] {
    let (names, is_tied) = (source.names(), source.config().is_tied);
    [names.file_name("embedding.weight"), names.file_name("head.weight").filter(|_| !is_tied)]
}
