//! Trains a small CNN on Fashion-MNIST with Burn's `Learner`, in floats and through quantization.

mod data;
mod download;
mod model;

use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use burn::{
    data::{
        dataloader::{DataLoaderBuilder, batcher::Batcher},
        dataset::InMemDataset,
    },
    optim::{AdamConfig, lr_scheduler::cosine::CosineAnnealingLrSchedulerConfig},
    prelude::*,
    train::{Learner, SupervisedTraining},
};
use burn_cubequant::{BackendKind, prelude::*};
use clap::{Parser, value_parser};
use example_support::progress::Quiet;
use serde_json::json;

use crate::{
    data::{Item, Stack},
    model::Cnn,
};

const BATCH: usize = 128;
const CALIBRATION_IMAGES: usize = 2048;

/// Trains in floats, then goes on both in floats and through quantization, and compares.
#[derive(Parser)]
struct Options {
    /// The bits of every layer's weights and inputs, except the image's 8.
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u8).range(2..=8))]
    bits: u8,
    /// For the first weights and the order of the images.
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// The epochs of each stage.
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u16).range(1..))]
    epochs: u16,
    /// A folder with the four IDX files [default: Debian's copy, or a download].
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,
    /// Score the twelfth of the training images that is held out, and leave the test images alone.
    #[arg(long)]
    validate: bool,
    /// flex, wgpu, cuda or cpu [default: a real GPU if there is one, else flex].
    #[arg(long)]
    backend: Option<BackendKind>,
    /// End with a line of JSON.
    #[arg(long)]
    json: bool,
}

struct Job {
    options: Options,
    device: Device,
    train: Vec<Item>,
    held_out: Vec<Item>,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let device = options.backend.unwrap_or_else(BackendKind::best).device()?;
    let mut train = data::load(options.data.as_deref(), "train")?;
    ensure!(train.len() >= 12, "expected 12 or more training images, got {}", train.len());
    let held_out = train.split_off(train.len() - train.len() / 12);
    let scored = if options.validate {
        held_out.clone()
    } else {
        data::load(options.data.as_deref(), "t10k")?
    };
    let job = Job { options, device, train, held_out };

    let bits = job.options.bits;
    let activations = ActivationQuant::observed(Scheme::unsigned(bits).build()?, Observer::Mse);
    let recipe = Recipe::uniform(Scheme::unsigned(bits).axis(0).build()?)
        .learn(Learned::Clipping)
        .inputs("*", activations.learn(Learned::Clipping))
        .inputs("first", ActivationQuant::observed("uint8".parse()?, Observer::MinMax));
    let images = job.batches(&job.train).take(CALIBRATION_IMAGES / BATCH).map(|batch| batch.images);
    let calibration = Calibration::new(images, Cnn::forward);

    job.device.seed(job.options.seed);
    let start = job.train(Cnn::new(&job.device), "float", 3e-3, 0)?;
    let float = job.train(start.clone(), "float, more", 1.5e-3, 1)?;
    let (ptq, _) = float.clone().quantize_calibrated(&recipe, &calibration)?;

    let prepared = start.prepare_qat(&recipe)?;
    prepared.calibrate(&calibration)?;
    let qat = job.train(prepared, "QAT", 1.5e-3, 1)?;
    let (converted, report) = qat.clone().convert()?;
    println!("{report}");

    let labels = Stack.batch(scored.clone(), &job.device).labels;
    let [float, ptq, qat, converted] =
        [float, ptq, qat, converted].map(|model| job.predict(&model, &scored));
    let equal = |left: &Tensor<1, Int>, right: &Tensor<1, Int>| {
        left.clone().equal(right.clone()).int().sum().try_into_scalar::<f64>()
    };
    let differing = scored.len() - equal(&qat, &converted)? as usize;
    let mut figures = json!({ "bits": bits, "seed": job.options.seed, "images": scored.len(), "converted_differs_on": differing });
    for (name, predictions) in
        [("float", float), ("ptq", ptq), ("qat", qat), ("converted", converted)]
    {
        let accuracy = 100.0 * equal(&predictions, &labels)? / scored.len() as f64;
        println!("{name:<10}{accuracy:>6.2}%");
        figures[format!("{name}_accuracy")] = accuracy.into();
    }
    println!(
        "The converted model differs from the prepared one on {differing} of {} images.",
        scored.len()
    );
    if job.options.json {
        println!("{figures}");
    }
    Ok(())
}

impl Job {
    fn batches(&self, items: &[Item]) -> impl Iterator<Item = data::Batch> {
        items.chunks(BATCH).map(|items| Stack.batch(items.to_vec(), &self.device))
    }

    /// Runs of one `stage` see the images in the same order.
    fn train(&self, model: Cnn, label: &str, rate: f64, stage: u64) -> Result<Cnn> {
        let loader = |items: &[Item]| {
            let builder = DataLoaderBuilder::new(Stack)
                .batch_size(BATCH)
                .shuffle(self.options.seed ^ stage << 32);
            builder.build(InMemDataset::new(items.to_vec()))
        };
        let (epochs, folder) = (self.options.epochs.into(), tempfile::tempdir()?);
        let rates =
            CosineAnnealingLrSchedulerConfig::new(rate, epochs * self.train.len().div_ceil(BATCH));
        let learner = Learner::new(
            model.train(),
            AdamConfig::new().init(),
            rates.init().map_err(|error| anyhow!(error))?,
        );
        let result =
            SupervisedTraining::new(folder.path(), loader(&self.train), loader(&self.held_out))
                .num_epochs(epochs)
                .label(label)
                .renderer(Box::new(Quiet::default()))
                .with_application_logger(None)
                .launch(learner);
        result.error.map_or(Ok(result.model.valid()), |error| Err(anyhow!("{label}: {error}")))
    }

    fn predict(&self, model: &Cnn, items: &[Item]) -> Tensor<1, Int> {
        let classes =
            self.batches(items).map(|batch| model.forward(batch.images).argmax(1).squeeze_dim(1));
        Tensor::cat(classes.collect(), 0)
    }
}
