//! `measure IMPORT SECONDS BATCH IDS...` runs one import of all-MiniLM-L6-v2 on Flex. It prints the
//! median milliseconds, the bytes that the loaded model holds on the heap, and the output.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    error::Error,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Instant,
};

use burn::prelude::*;
use burn_cubequant::prelude::*;

macro_rules! imports {
    ($($name:ident $file:literal,)*) => {$(
        #[allow(unused, clippy::all)]
        mod $name {
            include!(concat!(env!("GENERATED"), "/", $file, ".rs"));
        }
    )*};
}

imports! {
    stock "stock/model",
    model "model",
    model_quantized "model_quantized",
    exact "exact/model_quantized",
    qdq "qdq",
    nbits "nbits",
}

struct Counting;

static HELD: AtomicUsize = AtomicUsize::new(0);

// SAFETY: it passes each call on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HELD.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promise is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        HELD.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promise is the same.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HELD.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise is the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

type Forward = Box<dyn Fn([Tensor<2, Int>; 3]) -> Tensor<3>>;

fn load(name: &str, device: &Device) -> Result<Forward, Box<dyn Error>> {
    macro_rules! boxed {
        ($model:expr) => {{
            let model = $model;
            Box::new(move |[ids, mask, types]| model.forward(ids, mask, types))
        }};
    }
    let floats = || model::Model::from_file(model::WEIGHTS, device);
    Ok(match name {
        "stock" => {
            boxed!(
                stock::Model::new(device).load_file(concat!(env!("GENERATED"), "/stock/model.bpk"))
            )
        }
        "model" => boxed!(floats()?),
        "model_quantized" => {
            boxed!(model_quantized::Model::from_file(model_quantized::WEIGHTS, device)?)
        }
        "exact" => boxed!(exact::Model::from_file(exact::WEIGHTS, device)?),
        "qdq" => boxed!(qdq::Model::from_file(qdq::WEIGHTS, device)?),
        "nbits" => boxed!(nbits::Model::from_file(nbits::WEIGHTS, device)?),
        scheme => boxed!(floats()?.quantize(&Recipe::new(scheme.parse()?))?.0),
    })
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().collect();
    let [_, name, seconds, batch, ids @ ..] = &arguments[..] else {
        return Err("usage: measure IMPORT SECONDS BATCH IDS...".into());
    };
    let (device, seconds) = (Device::flex(), seconds.parse::<f64>()?);
    let ids = ids.iter().map(|id| id.parse()).collect::<Result<Vec<i64>, _>>()?;
    let ids = Tensor::<1, Int>::from_data(&ids[..], (&device, burn::tensor::DType::I64));
    let ids = ids.reshape([batch.parse::<i32>()?, -1]);
    let inputs = [ids.clone(), ids.ones_like(), ids.zeros_like()];

    let before = HELD.load(Relaxed);
    let forward = load(name, &device)?;
    let held = HELD.load(Relaxed) - before;

    let (output, mut times) = (forward(inputs.clone()), Vec::new());
    while times.iter().sum::<f64>() < seconds || times.len() < 3 {
        let start = Instant::now();
        forward(inputs.clone());
        times.push(start.elapsed().as_secs_f64());
    }
    times.sort_by(f64::total_cmp);
    let values: Vec<_> = output.into_data().iter::<f32>().map(|value| value.to_string()).collect();
    println!("{} {held} {}", 1000.0 * times[times.len() / 2], values.join(" "));
    Ok(())
}
