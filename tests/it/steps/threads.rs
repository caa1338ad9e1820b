//! Calibration among other threads.

use std::{collections::HashSet, env, process::Command, sync::Mutex, thread};

use burn::nn::Linear;
use burn_cubequant::{Descent, Gptq, prelude::*};
use rayon::prelude::*;

use super::{Net, WIDTH, inputs, linear};
use crate::common::{device, random, recipe, values};

/// Every worker of Rayon's own pool is inside a calibration whose operations need that pool. The
/// pool's size is fixed when it starts, so this runs in a process of its own.
#[test]
fn calibrations_on_all_of_rayons_workers_finish() {
    const THREADS: &str = "RAYON_NUM_THREADS";
    if env::var(THREADS).as_deref() != Ok("2") {
        let mut child = Command::new(env::current_exe().unwrap());
        child.args(["--exact", thread::current().name().unwrap()]).env(THREADS, "2");
        let output = child.output().unwrap();
        return assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    }
    thread::spawn(|| {
        thread::sleep(std::time::Duration::from_secs(600));
        std::process::exit(1);
    });
    let device = &device("flex");
    let steps = [Step::Gptq(Gptq::default()), Step::Distill(Descent::default().steps(2))];
    let recipe = steps.into_iter().fold(recipe("int4-g32"), Recipe::step);
    let quantize = |_| {
        // Large enough for Flex to share out.
        let data = Calibration::new([inputs(0, [512, 256], device)], Linear::qforward);
        let layer = linear(random(0, [256, 256], device));
        values(layer.quantize_calibrated(&recipe, &data).unwrap().0.weight.val())
    };
    let both: Vec<_> = (0..2).into_par_iter().map(quantize).collect();
    assert_eq!(both[0], both[1]);
}

#[test]
fn many_batches_share_a_few_threads() {
    let (device, threads) = (&device("flex"), Mutex::new(HashSet::new()));
    let batches = (0..100).map(|seed| inputs(seed, [4, WIDTH], device));
    let data = Calibration::new(batches, |model: &Net, batch| {
        threads.lock().unwrap().insert(thread::current().id());
        model.run(batch, Linear::qforward)
    });
    let recipe = recipe("int4-g32").step(Step::Gptq(Gptq::default()));
    Net::new(device).quantize_calibrated(&recipe, &data).unwrap();
    // One thread finds the layers' order, and up to four then carry all batches.
    assert!(threads.lock().unwrap().len() <= 5);
}
