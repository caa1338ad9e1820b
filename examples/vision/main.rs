//! Calibrates ResNet-18 to 8-bit weights and activations, and runs it beside the float model.

mod images;
mod resnet;

use std::{path::PathBuf, time::Instant};

use anyhow::{Result, ensure};
use burn_cubequant::{BackendKind, Checkpoint, Usage, prelude::*};
use clap::Parser;
use serde_json::json;

use crate::resnet::ResNet;

const BATCH: usize = 8;

/// Reports how often the W8A8 model's first choice is the float model's, its size and its speed.
#[derive(Parser)]
struct Options {
    /// A folder of PNG and JPEG files to calibrate on.
    calibration: PathBuf,
    /// A folder of other images to compare on [default: every second image of the first].
    evaluation: Option<PathBuf>,
    /// The most images to calibrate on.
    #[arg(long, default_value_t = 256)]
    samples: usize,
    /// A ResNet-18 on the Hugging Face hub, or a folder.
    #[arg(long, default_value = "timm/resnet18.a1_in1k")]
    model: String,
    /// flex, wgpu, cuda or cpu [default: a real GPU if there is one, else flex].
    #[arg(long)]
    backend: Option<BackendKind>,
    /// Also print the KL divergence, and the layers that cost most.
    #[arg(long)]
    compare: bool,
    /// End with a line of JSON.
    #[arg(long)]
    json: bool,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let mut shown = images::list(&options.calibration)?;
    let unseen = match &options.evaluation {
        Some(folder) => images::list(folder)?,
        None => {
            let odd: Vec<_> = shown.iter().skip(1).step_by(2).cloned().collect();
            shown = shown.into_iter().step_by(2).collect();
            odd
        }
    };
    ensure!(!unseen.is_empty(), "expected two or more images, or a second folder");
    let read =
        |paths: &[PathBuf]| paths.iter().map(|path| images::read(path)).collect::<Result<Vec<_>>>();
    let (shown, unseen) = (read(&shown[..shown.len().min(options.samples)])?, read(&unseen)?);
    let device = &options.backend.unwrap_or_else(BackendKind::best).device()?;
    let float = ResNet::load(
        &Checkpoint::open(cubequant_hub::find(options.model.as_ref(), &[])?)?,
        device,
    )?;

    let activations = ActivationQuant::observed("uint8".parse()?, Observer::MinMax);
    let recipe = Recipe::new("int8-channel".parse()?).inputs("*", activations);
    let run = |model: &ResNet, batch| model.forward(images::stack(batch, device));
    let calibration = Calibration::new(shown.chunks(BATCH), run);
    let (packed, report) = float.clone().quantize_calibrated(&recipe, &calibration)?;

    let (mut agreed, mut seconds) = (0.0, [Vec::new(), Vec::new()]);
    for batch in unseen.chunks(BATCH) {
        let mut choices = Vec::new();
        for (model, seconds) in [&float, &packed].into_iter().zip(&mut seconds) {
            let (input, start) = (images::stack(batch, device), Instant::now());
            choices.push(model.forward(input).argmax(1).try_into_vec_as::<i64>()?);
            seconds.push(start.elapsed().as_secs_f64() / batch.len() as f64);
        }
        agreed +=
            choices[0].iter().zip(&choices[1]).filter(|(float, packed)| float == packed).count()
                as f64;
    }
    let [float_rate, rate] = seconds.map(|mut seconds| {
        seconds.sort_by(f64::total_cmp);
        1.0 / seconds[(seconds.len() - 1) / 2]
    });
    let (agreement, usage) =
        (100.0 * agreed / unseen.len() as f64, packed.packed_usage().into_values().sum::<Usage>());
    println!(
        "Calibrated on {} images. Top-1 agreement on {} others: {agreement:.2}%",
        shown.len(),
        unseen.len()
    );
    for (name, bytes, rate) in
        [("float", report.float_bytes(), float_rate), ("W8A8", report.bytes(), rate)]
    {
        println!("{name:<6}{:>6.1} MB{rate:>8.1} images/s", bytes as f64 / 1e6);
    }
    println!(
        "{} layer calls ran in integers, and {} decoded their weight",
        usage.integer, usage.decoded
    );
    if options.compare {
        print!("{}", packed.compare(&float, &Calibration::new(unseen.chunks(BATCH), run))?);
    }
    if options.json {
        let figures = json!({
            "agreement": agreement,
            "images": unseen.len(),
            "float_bytes": report.float_bytes(),
            "bytes": report.bytes(),
            "float_images_per_second": float_rate,
            "images_per_second": rate,
        });
        println!("{figures}");
    }
    Ok(())
}
