//! AWQ's GEMM layout: 4-bit codes and zero points, packed along the outputs and interleaved.

use ::safetensors::Dtype;
use cubequant::{Layout, Scheme};
use serde::Deserialize;

use super::{
    check_setting, each_layer,
    fields::{codes, per_block, transposed},
    groups::{Groups, swapped_scales},
};
use crate::{
    Result,
    files::{plain, pool::Pool},
};

#[derive(Deserialize)]
pub(super) struct Settings {
    #[serde(alias = "w_bit")]
    bits: u8,
    #[serde(alias = "q_group_size")]
    group_size: i64,
    version: Option<String>,
    format: Option<String>,
}

pub(super) fn read(pool: &mut Pool, settings: &Settings) -> Result<()> {
    check_setting("bits", Some(&settings.bits.to_string()), &["4"])?;
    check_setting(
        "version",
        settings.version.as_deref().or(settings.format.as_deref()),
        &["gemm"],
    )?;
    each_layer(pool, ".qweight", |pool, layer| join(pool, layer, settings.group_size))
}

/// From the word that holds this output and seven others.
fn nibble(word: u32, output: usize) -> u32 {
    word >> (4 * [0, 4, 1, 5, 2, 6, 3, 7][output % 8]) & 15
}

fn join(pool: &mut Pool, layer: &str, group_size: i64) -> Result<()> {
    let mut take = |part: &str| pool.take(&format!("{layer}.{part}"));
    let weight = take("qweight")?.of_type(&[Dtype::I32])?;
    let (zeros, scales) = (take("qzeros")?.of_type(&[Dtype::I32])?, take("scales")?);
    let [inputs, words] = weight.matrix()?;
    let scheme = Scheme::unsigned(4).granularity(Groups::of_size(group_size).granularity);
    let layout =
        Layout::new(&scheme.scale_type(scales.scale_type()?).build()?, &[8 * words, inputs])?;
    scales.check_shape(&[layout.grid()[1], 8 * words])?;
    zeros.check_shape(&[layout.grid()[1], words])?;
    pool.put(format!("{layer}.weight"), layout, None, move |layout, _| {
        let (rows, zeros) =
            (transposed(&plain::elements(&weight.bytes), [inputs, words]), zeros.words());
        let codes =
            codes(layout, None, |output, input| nibble(rows[output / 8 * inputs + input], output));
        let zeros =
            per_block(layout, 4, |output, group| nibble(zeros[group * words + output / 8], output));
        Ok((codes, [swapped_scales(layout, &scales), zeros, Vec::new()]))
    });
    Ok(())
}
