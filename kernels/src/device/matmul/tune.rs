//! Choosing a strategy by CubeCL's autotune, which keeps its results on disk.

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock, Mutex, PoisonError},
};

use cubecl::{
    ir::FloatKind,
    prelude::*,
    server::Handle,
    std::tensor::TensorHandle,
    tune::{LocalTuner, Tunable, TunableSet, local_tuner},
};

use super::{Product, routes::Batch, strategy::Strategy};
use crate::{
    Fused, Packed,
    device::{
        io::{floats::add_rows, input::Matrix},
        launch::operand::new_tensor,
    },
    format::Format,
};

/// A smaller weight's matmul is too short to time, or to repay compiling more kernels.
const FEWEST_WEIGHTS: usize = 1 << 22;
/// 64 MiB of `f32`, which is more than a GPU's cache.
const EVICTED: [usize; 2] = [32, 1 << 19];
const EVICTIONS: usize = 8;

/// A [`Product`] that the tuner can hold.
#[derive(Clone)]
struct Operands {
    client: Client,
    input: TensorHandle,
    input_format: Option<Format>,
    weight: Packed<Handle>,
    fused: Fused<TensorHandle>,
    output: TensorHandle,
}

impl Operands {
    fn launch(&self, strategy: Strategy) {
        let Self { client, weight, fused, output, .. } = self;
        let (input, input_format) = (&Matrix::new(client, &self.input), self.input_format);
        let batch = Batch::new(input.rows, weight.layout.rows());
        strategy.launch(Product { client, input, input_format, weight, batch, fused, output });
    }

    /// A model reads each weight from memory. This also keeps the device busy while the host launches
    /// a sample, whose time would else be the host's.
    fn evict(&self) {
        let floats = new_tensor(&self.client, &EVICTED, FloatKind::F32.into());
        (0..EVICTIONS).for_each(|_| drop(add_rows(&self.client, floats.clone())));
    }
}

/// The first of `shortlist` is taken unmeasured on a software device, for a small weight, for experts,
/// whose work depends on their routing, and in a browser, which cannot wait for a timing.
pub(super) fn fastest(product: Product<'_>, shortlist: Vec<Strategy>) -> Strategy {
    type Key = (String, usize, Vec<Strategy>, [usize; 2], ElemType);
    static CHOSEN: LazyLock<Mutex<HashMap<Key, Strategy>>> = LazyLock::new(Mutex::default);

    let Product { client, input, weight, batch, .. } = product;
    let identity = &client.properties().identity;
    let is_tuned = shortlist.len() > 1
        && identity.physical.is_some()
        && !cfg!(target_family = "wasm")
        && weight.layout.elements() >= FEWEST_WEIGHTS
        && !batch.is_gathered();
    if !is_tuned {
        return shortlist[0];
    }
    let (device, rows) = (format!("{} {}", client.name(), identity.name), batch.rows);
    let shape = [weight.layout.rows(), weight.layout.cols()];
    let key = (device, rows.next_power_of_two(), shortlist, shape, input.tensor.dtype);
    let chosen = || CHOSEN.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(&strategy) = chosen().get(&key) {
        return strategy;
    }
    // One slow sample on a busy machine can lose a round, and the result stays on disk. So the guess
    // gives way only to a strategy that beats it twice.
    let (guess, mut strategy) = (key.2[0], measure(product, &key.0, &key.2));
    if strategy != guess {
        strategy = measure(product, &key.0, &[strategy, guess]);
    }
    *chosen().entry(key).or_insert(strategy)
}

fn measure(product: Product<'_>, device: &String, shortlist: &[Strategy]) -> Strategy {
    static TUNER: LocalTuner<String, String> = local_tuner!("matmul");

    let Product { client, input, input_format, weight, batch, fused, output } = product;
    let (layout, names) =
        (&weight.layout, Vec::from_iter(shortlist.iter().map(Strategy::to_string)));
    let (rows, dtype) = (batch.rows.next_power_of_two(), input.tensor.dtype);
    let key = format!(
        "{:?} of {} by up to {rows} rows of {dtype}: {}",
        layout.shape(),
        layout.scheme(),
        names.join(", ")
    );
    let keyed = key.clone();
    let evict = |_: &String, operands: &Operands| {
        operands.evict();
        Ok::<_, String>(())
    };
    let set =
        TunableSet::<_, Operands, (), _>::new_cloning_inputs(move |_: &Operands| keyed.clone());
    let set = shortlist.iter().fold(set.with_eviction(Arc::new(evict)), |set, &strategy| {
        set.with(Tunable::identified(strategy, move |operands: Operands| {
            operands.launch(strategy);
            Ok::<_, String>(())
        }))
    });
    let operands = Operands {
        client: client.clone(),
        input: input.tensor.clone(),
        input_format,
        weight: weight.clone(),
        fused: fused.clone(),
        output: output.clone(),
    };
    let set = Arc::new(set);
    TUNER.execute(device, client, set.clone(), operands);
    TUNER.fastest_identity(device, &set, &key).unwrap_or(shortlist[0])
}
