//! Runs the vectors of `tests/conformance`, or of the folder that `CUBEQUANT_VECTORS` names.

use std::{fs, io::Write, path::PathBuf};

use burn::tensor::read_sync;
use conformance::{Summary, layers};
use rstest_reuse::apply;

use crate::common::{backends, device};

#[apply(backends)]
fn the_vectors_pass(backend: &str) {
    let folder = std::env::var_os("CUBEQUANT_VECTORS");
    let folder = folder.map_or("tests/conformance".into(), PathBuf::from);
    let read = |file: &str| {
        fs::read(folder.join(file)).unwrap_or_else(|error| panic!("{file} in {folder:?}: {error}"))
    };
    let Summary { passed, failures } = read_sync(conformance::run(&read, &device(backend)));
    // Not `println!`, whose output the test harness hides.
    writeln!(std::io::stdout(), "conformance {backend}: {passed} passed").unwrap();
    assert!(failures.is_empty(), "{} failed:\n{}", failures.len(), failures.join("\n"));
    assert!(passed > 0, "no case ran");
}

/// `checks/browser` runs these in a browser.
#[cfg(feature = "flex")]
#[test]
fn the_layers_of_the_browsers_check_pass_natively() {
    let device = &device("flex");
    read_sync(layers::load_calibrated_input(device));
    read_sync(layers::multiply_packed(device, false));
    read_sync(layers::generate_by_architecture(device));
}
