//! Burn's own loop: checkpoints, and several devices.

use std::{env, fs, path::Path, process::Command};

use burn::{
    data::{
        dataloader::{DataLoaderBuilder, batcher::Batcher},
        dataset::InMemDataset,
    },
    module::Lora,
    optim::AdamConfig,
    prelude::*,
    train::{
        ExecutionStrategy, InferenceStep, Learner, ModuleSharder, MultiDeviceOptim,
        RegressionOutput, SupervisedTraining, TrainOutput, TrainStep, metric::LossMetric,
    },
};
use burn_cubequant::prelude::*;
use example_support::progress::Quiet;
use rstest::rstest;
use rstest_reuse::apply;

use super::{Net, adapters::with_seeded_factors, images, state, stateful_recipe};
use crate::common::{device, recipe, slow_backends, values};

impl InferenceStep for Net {
    type Input = Tensor<4>;
    type Output = RegressionOutput;

    fn step(&self, images: Tensor<4>) -> RegressionOutput {
        let loss = self.loss(images);
        RegressionOutput::new(loss.clone(), loss.clone().unsqueeze(), loss.unsqueeze())
    }
}

impl TrainStep for Net {
    type Input = Tensor<4>;
    type Output = RegressionOutput;

    fn step(&self, images: Tensor<4>) -> TrainOutput<RegressionOutput> {
        let output = InferenceStep::step(self, images);
        TrainOutput::new(self, output.loss.backward(), output)
    }
}

struct BySeed;

impl Batcher<u64, Tensor<4>> for BySeed {
    fn batch(&self, seeds: Vec<u64>, device: &Device) -> Tensor<4> {
        images(seeds[0], device)
    }
}

fn training(folder: &Path, epochs: usize) -> SupervisedTraining<Net> {
    let loader = |count| {
        DataLoaderBuilder::new(BySeed).batch_size(1).build(InMemDataset::new((0..count).collect()))
    };
    (SupervisedTraining::new(folder, loader(4), loader(1)).num_epochs(epochs))
        .metric_valid_numeric(LossMetric::new())
        .with_application_logger(None)
        .renderer(Box::new(Quiet::default()))
}

fn launch(training: SupervisedTraining<Net>, device: &Device) -> Net {
    launch_model(training, Net::new(device).prepare_qat(&stateful_recipe()).unwrap())
}

fn launch_model(training: SupervisedTraining<Net>, model: Net) -> Net {
    let result = training.launch(Learner::new(model, AdamConfig::new().init(), 1e-2));
    assert!(result.error.is_none(), "{:?}", result.error);
    result.model
}

fn with_adapters(device: &Device) -> Net {
    let (packed, _) = Net::new(device).quantize(&recipe("nf4-g32")).unwrap();
    with_seeded_factors(packed.add_adapters(&Lora::new(2, 4.0)).unwrap())
}

#[rstest]
#[case::qat(|device: &Device| Net::new(device).prepare_qat(&stateful_recipe()).unwrap())]
#[case::qlora(with_adapters)]
fn a_run_resumed_in_a_fresh_process_ends_with_the_same_weights(#[case] model: fn(&Device) -> Net) {
    const FOLDER: &str = "CUBEQUANT_RESUME_FROM";
    let device = &device("flex").autodiff();
    let run = |folder: &Path, epochs| training(folder, epochs).with_default_checkpointers();
    if let Some(folder) = env::var_os(FOLDER) {
        let resumed = launch_model(run(folder.as_ref(), 3).checkpoint(1), model(device));
        assert_eq!(resumed.packed_usage().len(), model(device).packed_usage().len());
        return fs::write(Path::new(&folder).join("state"), bytemuck::cast_slice(&state(&resumed)))
            .unwrap();
    }
    let [whole, stopped] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let expected = state(&launch_model(run(whole.path(), 3), model(device)));
    assert_ne!(state(&launch_model(run(stopped.path(), 1), model(device))), expected);
    // Burn loads an optimizer's state on its default device.
    let child = Command::new(env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap()])
        .env(FOLDER, stopped.path())
        .env("BURN_DEVICE", "flex")
        .output()
        .unwrap();
    assert!(child.status.success(), "{}", String::from_utf8_lossy(&child.stdout));
    assert_eq!(
        bytemuck::pod_collect_to_vec::<_, f32>(&fs::read(stopped.path().join("state")).unwrap()),
        expected
    );
}

#[apply(slow_backends)]
fn a_learner_trains_on_two_devices(backend: &str) {
    let (plain, folder) = (&device(backend), tempfile::tempdir().unwrap());
    let devices = vec![plain.clone().autodiff(), device("flex").autodiff()];
    let strategy = ExecutionStrategy::multi(devices.clone(), MultiDeviceOptim::OptimMainDevice);
    let model =
        launch(training(folder.path(), 5).with_training_strategy(strategy.into()), &devices[0]);
    let loss = |model: Net| values(model.valid().loss(images(0, plain)))[0];
    assert!(loss(model.convert().unwrap().0) < 0.5 * loss(Net::new(plain)));
}

/// Each replica is made as Burn's distributed strategy does it, as far as its backend allows, and sees its own data.
#[apply(slow_backends)]
fn replicas_end_with_the_same_quantizer_state(backend: &str) {
    let device = &device(backend).autodiff();
    let model = Net::new(device).prepare_qat(&stateful_recipe()).unwrap();
    let before = state(&model);
    let replicas = std::thread::scope(|scope| {
        let run = |index: usize| {
            let replica = model.clone();
            scope.spawn(move || {
                let mut replica = replica.fork(device);
                if device.identity().is_some() {
                    replica = replica.map(&mut ModuleSharder);
                }
                (0..4).for_each(|step| {
                    _ = values(replica.forward(images(step, device) * (1 + index) as f32))
                });
                replica
            })
        };
        [run(0), run(1)].map(|thread| thread.join().unwrap())
    });
    assert_eq!(state(&replicas[0]), state(&replicas[1]));
    assert_ne!(state(&replicas[0]), before);
}
