//! Checks and times every strategy of a matmul, to show whether autotune takes the fastest.

use std::{
    io::{Write, stdout},
    time::Instant,
};

use anyhow::{Result, bail, ensure};
use clap::{Parser, builder::RangedU64ValueParser};
use cubecl::{device::WgpuDeviceKind, ir::FloatKind, prelude::*, std::tensor::TensorHandle};
use cubequant::{Host, Layout, Scheme, device, reference, testing};
use half::{bf16, f16};

/// The weights' copies pass this many bytes, so that no cache holds them.
const WORKING_SET: usize = 256 << 20;
/// The rows of the input and of the weight repeat, so that the reference can check every output.
const PERIODS: [usize; 2] = [7, 131];
const SAMPLES: usize = 9;

/// Prints the microseconds of each strategy, the chosen one first, and stops at one whose result is
/// wrong. Each is compiled first, which can take seconds. The weight's copies take 256 MiB.
#[derive(Parser)]
struct Options {
    /// cuda or wgpu.
    #[arg(long, default_value = "cuda")]
    backend: String,
    /// The weight's scheme.
    #[arg(long, default_value = "int4-g128")]
    scheme: Scheme,
    /// What the input is rounded to, such as e4m3-channel.
    #[arg(long)]
    inputs: Option<Scheme>,
    /// The input's type: f32, f16 or bf16, which wgpu lacks.
    #[arg(long, default_value = "bf16")]
    dtype: String,
    /// The numbers of input rows.
    #[arg(long, num_args = 1.., value_parser = sizes(), default_values_t = [1, 16, 64, 128, 512, 2048])]
    rows: Vec<usize>,
    /// The weight's outputs and inputs.
    #[arg(long, num_args = 2, value_parser = sizes(), default_values_t = [8192, 8192])]
    shape: Vec<usize>,
    /// Keep the strategies whose names start with one of these.
    #[arg(long, num_args = 1..)]
    only: Vec<String>,
    /// The seconds of the warm-up. Under Vulkan a GPU needs 1 to raise its clock.
    #[arg(long, default_value_t = 0.5)]
    warm_up: f64,
    /// The seconds of a sample. wgpu needs 0.1 to hide its start and its wait.
    #[arg(long, default_value_t = 0.01)]
    sample: f64,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

fn sizes() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=1 << 20)
}

fn repeated<T: Copy>(values: &[T], count: usize) -> Vec<T> {
    let mut all = values.repeat(count.div_ceil(values.len()));
    all.truncate(count);
    all
}

fn narrowed(values: &[f32], dtype: FloatKind) -> Vec<u8> {
    let bytes = |&value: &f32| match dtype {
        FloatKind::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
        FloatKind::BF16 => bf16::from_f32(value).to_le_bytes().to_vec(),
        _ => value.to_le_bytes().to_vec(),
    };
    values.iter().flat_map(bytes).collect()
}

fn widened(bytes: &[u8], dtype: FloatKind) -> Vec<f32> {
    match dtype {
        FloatKind::F16 => {
            bytes.as_chunks().0.iter().map(|&b| f16::from_le_bytes(b).into()).collect()
        }
        FloatKind::BF16 => {
            bytes.as_chunks().0.iter().map(|&b| bf16::from_le_bytes(b).into()).collect()
        }
        _ => bytemuck::pod_collect_to_vec(bytes),
    }
}

/// `expected` has one period of the rows and of the columns.
fn relative_error(actual: &[f32], outputs: usize, expected: &[f32]) -> f64 {
    let rows = actual.chunks(outputs).zip(expected.chunks(PERIODS[1]).cycle());
    let pairs = rows.flat_map(|(actual, expected)| actual.iter().zip(expected.iter().cycle()));
    let (noise, signal) = pairs.fold((0.0, 0.0), |(noise, signal), (a, e)| {
        (noise + f64::from(a - e).powi(2), signal + f64::from(*e).powi(2))
    });
    (noise / signal).sqrt()
}

/// The median seconds of `work`, replayed as a graph.
fn time<T>(client: &Client, options: &Options, work: impl Fn() -> Result<T>) -> Result<f64> {
    let wait = || cubecl::future::block_on(client.sync());
    client.graph_prepare()?;
    // A graph can only use memory that the pool has settled on.
    for _ in 0..3 {
        let _outputs = work()?;
        wait()?;
    }
    client.start_capture()?;
    let (_outputs, graph) = (work()?, client.stop_capture()?);
    let sample = |repeats: usize| -> Result<f64> {
        let start = Instant::now();
        // SAFETY: the graph's buffers outlive it, and only this thread uses the device.
        (0..repeats).try_for_each(|_| unsafe { graph.replay() })?;
        wait()?;
        Ok(start.elapsed().as_secs_f64() / repeats as f64)
    };
    let (start, mut once) = (Instant::now(), sample(1)?);
    while start.elapsed().as_secs_f64() < options.warm_up {
        once = sample(1)?;
    }
    let repeats = (options.sample / once).ceil() as usize;
    let mut samples = (0..SAMPLES).map(|_| sample(repeats)).collect::<Result<Vec<_>>>()?;
    Ok(*samples.select_nth_unstable_by(SAMPLES / 2, f64::total_cmp).1)
}

fn main() -> Result<()> {
    let options = Options::parse();
    ensure!(options.sample > 0.0, "expected a sample of over 0 seconds, got {}", options.sample);
    let client = &match &options.backend[..] {
        "cuda" => cubecl::Device::cuda(0)?.client(),
        "wgpu" => cubecl::Device::wgpu(WgpuDeviceKind::DefaultDevice)?.client(),
        other => bail!("expected the backend cuda or wgpu, got `{other}`"),
    };
    let dtype = match &options.dtype[..] {
        "f32" => FloatKind::F32,
        "f16" => FloatKind::F16,
        "bf16" => FloatKind::BF16,
        other => bail!("expected the type f32, f16 or bf16, got `{other}`"),
    };
    let (outputs, cols, rounding) = (options.shape[0], options.shape[1], options.inputs.as_ref());
    let [inputs, weights] = PERIODS.map(|rows| testing::random(rows as u64, rows * cols));
    let pack = |rows: usize| {
        let layout = Layout::new(&options.scheme, &[rows, cols])?;
        Host::new().quantize(&repeated(&weights, rows * cols), &layout, None)
    };
    let (inputs, weight) = (narrowed(&inputs, dtype), pack(outputs)?);
    let mut rounded = widened(&inputs, dtype);
    if let Some(scheme) = rounding {
        rounded =
            reference::fake_quantize(&rounded, &Layout::new(scheme, &[PERIODS[0], cols])?, None)?;
    }
    let expected = reference::matmul(&rounded, PERIODS[0], &pack(PERIODS[1])?)?;
    let copies =
        (0..WORKING_SET / weight.layout().bytes() + 2).map(|_| device::upload(client, &weight));
    let copies = copies.collect::<Result<Vec<_>, _>>()?;

    for &rows in &options.rows {
        let buffer = client.create_from_slice(&repeated(&inputs, rows * inputs.len() / PERIODS[0]));
        let input = &TensorHandle::new_contiguous([rows, cols], buffer, dtype.into());
        let all = device::matmul_strategies(client, input, rounding, &copies[0])?;
        let mut names = all.clone();
        let is_kept = |name: &String| options.only.iter().any(|start| name.starts_with(start));
        names.retain(|name| options.only.is_empty() || is_kept(name));
        ensure!(!names.is_empty(), "expected --only to keep one of {}", all.join(", "));
        print!("{rows:>5} rows:");
        for name in names {
            let call = |weight| device::matmul_by(client, input, rounding, weight, &name);
            let actual = widened(&client.read_one(call(&copies[0])?.handle)?, dtype);
            let error = relative_error(&actual[..rows * outputs], outputs, &expected);
            ensure!(error < 4e-3, "{name} is {error} from the reference");
            let sweep = || Ok(copies.iter().map(call).collect::<Result<Vec<_>, _>>()?);
            let seconds = time(client, &options, sweep)? / copies.len() as f64;
            print!("  {name} {:.1}", 1e6 * seconds);
            stdout().flush()?;
        }
        println!();
    }
    Ok(())
}
