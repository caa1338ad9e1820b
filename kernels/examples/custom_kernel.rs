//! A kernel of your own that takes every format, and its test, with no Burn.
//!
//! `cargo run --release -p cubequant --features wgpu --example custom_kernel`

use cubecl::prelude::*;
use cubequant::{
    Error, Host, Layout, Packed, Result,
    device::{self, PackedView},
    reference, testing,
};

/// Decodes each value, applies a ReLU, and rounds the result to the tensor's own levels again.
#[cube(launch)]
fn relu_in_format(packed: &PackedView, output: &mut [f32]) {
    let codec = packed.codec();
    if ABSOLUTE_POS < packed.rows() * packed.cols() {
        let (row, col) = (ABSOLUTE_POS / packed.cols(), ABSOLUTE_POS % packed.cols());
        let value = packed.decode(&codec, row, col, packed.field(row, col));
        let field = packed.encode(&codec, row, col, select(value > 0.0f32, value, 0.0f32));
        output[ABSOLUTE_POS] = packed.decode(&codec, row, col, field);
    }
}

fn run(client: &Client, packed: &Packed) -> Result<Vec<f32>> {
    let count: usize = packed.layout().shape().iter().product();
    let (view, output) =
        (device::view(client, &device::upload(client, packed)?)?, client.empty(4 * count));
    // SAFETY: the buffer has this many floats.
    let floats = unsafe { BufferArg::from_raw_parts(output.clone(), count) };
    let cubes = CubeCount::new_1d(count.div_ceil(64) as u32);
    relu_in_format::launch(client, cubes, CubeDim::new_1d(64), view, floats);
    let bytes = client.read_one(output).map_err(Error::device)?;
    Ok(bytemuck::pod_collect_to_vec(&bytes))
}

fn expected(packed: &Packed) -> Result<Vec<f32>> {
    let positive = reference::dequantize(packed).into_iter().map(|x| if x > 0.0 { x } else { 0.0 });
    let (_, params) = packed.clone().into_words();
    reference::fake_quantize(&positive.collect::<Vec<_>>(), packed.layout(), Some(&params))
}

fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let client = cubecl::Device::wgpu(cubecl::device::WgpuDeviceKind::DefaultDevice)?.client();
    // No block size divides this.
    let cols = 300;
    let awkward = testing::awkward_rows(cols).into_iter().flat_map(|(_, row)| row);
    let values: Vec<f32> = awkward.chain(testing::random(1, 4 * cols)).collect();
    for scheme in testing::schemes() {
        let layout = Layout::new(&scheme, &[values.len() / cols, cols])?;
        let packed = Host::new().quantize(&values, &layout, None)?;
        testing::compare(&run(&client, &packed)?, &expected(&packed)?)
            .map_err(|error| format!("{scheme}: {error}"))?;
        println!("{scheme}: equal to the reference");
    }
    Ok(())
}

#[test]
fn the_kernel_equals_the_reference() {
    main().unwrap();
}
