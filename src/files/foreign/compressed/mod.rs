//! compressed-tensors: integers packed along the inputs, plain bytes, or pairs of 4-bit floats.

mod config;

use ::safetensors::Dtype;
use cubequant::{FloatType, Granularity, Layout, Mapping, ScaleType, Scheme};
use serde_json::Value;

use self::config::{Settings, Weights};
use super::{
    each_layer,
    fields::{codes, field, per_block, transposed, words_for},
    groups::Groups,
    settings::check_setting,
};
use crate::{
    Error, Result,
    files::{
        checked_elements, plain,
        pool::{Pool, Raw},
    },
};

/// What a layer has for its activations. These change no weight, and stay plain tensors.
pub(super) const ACTIVATIONS: &str = "input_global_scale input_scale input_zero_point \
    output_global_scale output_scale output_zero_point";

/// The tensors of one layer.
struct Layer {
    weight: Raw,
    scales: Raw,
    zeros: Option<Raw>,
    global_scale: Option<Raw>,
    shape: [usize; 2],
}

pub(super) fn read(pool: &mut Pool, settings: &Value) -> Result<()> {
    let settings = Settings::parse(settings)?;
    let candidates = settings.candidates();
    each_layer(pool, ".weight_scale", |pool, layer| {
        if pool.get(&format!("{layer}.weight")).is_none_or(|own| !plain::is_float(own.dtype)) {
            return join(pool, layer, &candidates(layer));
        }
        settings.check_floats_are_final()?;
        for part in ["scale", "zero_point", "global_scale", "g_idx", "shape"] {
            pool.discard(&format!("{layer}.weight_{part}"));
        }
        Ok(())
    })
}

fn join(pool: &mut Pool, name: &str, candidates: &[&Weights]) -> Result<()> {
    let part = |part: &str| format!("{name}.weight{part}");
    let packed =
        pool.take_optional(&part("_packed")).map(|own| own.of_type(&[Dtype::I32, Dtype::U8]));
    let plain_types = [Dtype::I8, Dtype::F8_E4M3, Dtype::F8_E5M2];
    let weight = packed.unwrap_or_else(|| pool.take(&part(""))?.of_type(&plain_types))?;
    let [rows, width] = weight.matrix()?;
    let shape = match (weight.dtype, pool.take_optional(&part("_shape"))) {
        (Dtype::I32, given) => {
            stated_shape(&given.map_or_else(|| pool.take(&part("_shape")), Ok)?)?
        }
        (Dtype::U8, _) => [rows, 2 * width],
        _ => [rows, width],
    };
    let scales = pool.take(&part("_scale"))?;
    let [zeros, global_scale, list] =
        ["_zero_point", "_global_scale", "_g_idx"].map(|own| pool.take_optional(&part(own)));
    let layer = Layer { weight, scales, zeros, global_scale, shape };

    let (fits, misfits): (Vec<_>, Vec<_>) =
        candidates.iter().map(|own| layer.layout(own)).partition(Result::is_ok);
    let unclear =
        |actual| Error::malformed("config_groups", "one group that suits the layer", actual);
    if fits.iter().any(|fit| *fit != fits[0]) {
        return Err(unclear("several"));
    }
    let layout = fits.into_iter().chain(misfits).next().ok_or_else(|| unclear("none"))??;
    let mut columns = None;
    if let Some(list) = list
        && let Some(groups) = Groups::listed(&list, shape[1])?
    {
        let side =
            if let Granularity::Block(own) = &groups.granularity { own[0] } else { shape[1] };
        if side != layout.block()[1] {
            return Err(list.fault("its groups", layout.block()[1].to_string(), side.to_string()));
        }
        columns = groups.columns;
    }
    pool.put(part(""), layout, columns, move |layout, columns| {
        Ok((
            layer.codes(layout, columns),
            [layer.scales.words(), layer.zero_points(layout), layer.outer()?],
        ))
    });
    Ok(())
}

fn stated_shape(raw: &Raw) -> Result<[usize; 2]> {
    raw.check_shape(&[2])?;
    let sizes = raw.integers()?;
    let size = |axis: usize| usize::try_from(sizes[axis]).ok().filter(|&size| size > 0);
    let refused = || raw.fault("its values", "two sizes above 0", format!("{sizes:?}"));
    let shape: [usize; 2] = size(0).zip(size(1)).ok_or_else(refused)?.into();
    checked_elements(&shape).map(|_| shape)
}

/// Up to version 0.17 no field ran on into the next word.
fn padded_words(count: usize, bits: usize) -> usize {
    count.div_ceil(32 / bits)
}

/// One of a run of `count` fields, which its length shows to be padded or not.
fn packed_field(run: &[u8], count: usize, index: usize, bits: usize) -> u32 {
    if run.len() == 4 * words_for(count, bits) {
        return field(run, index, bits);
    }
    field(&run[index / (32 / bits) * 4..], index % (32 / bits), bits)
}

impl Layer {
    fn scheme(&self, settings: &Weights) -> Result<Scheme> {
        let (bits, groups) =
            (settings.num_bits, Groups::of_size(settings.group_size.unwrap_or(-1)));
        let strategy = settings.strategy.as_deref().map(str::to_lowercase);
        check_setting(
            "strategy",
            strategy.as_deref(),
            &["tensor", "channel", "group", "tensor_group", "block"],
        )?;
        let granularity = match (strategy.as_deref(), settings.block_structure) {
            (Some("block"), Some(block)) => Granularity::Block(block.into()),
            (Some("channel"), _) => Granularity::Axis(0),
            (Some("tensor"), _) => Granularity::Tensor,
            (None, _) if settings.group_size.is_none() => Granularity::Tensor,
            _ => groups.granularity,
        };
        let scheme = match self.weight.dtype {
            Dtype::U8 => Scheme::float(FloatType::E2M1),
            Dtype::F8_E4M3 => Scheme::float(FloatType::E4M3),
            Dtype::F8_E5M2 => Scheme::float(FloatType::E5M2),
            _ if bits > 8 => {
                return Err(Error::malformed("num_bits", "8 or fewer", bits.to_string()));
            }
            _ if settings.symmetric == Some(false) => Scheme::unsigned(bits),
            _ => Scheme::signed(bits).mapping(Mapping::FullRange),
        };
        let scale_type = match (self.scales.dtype, &self.global_scale) {
            (Dtype::F8_E4M3, Some(_)) => ScaleType::E4M3,
            (_, Some(_)) => return Err(self.scales.mistyped("f8_e4m3 beside a global scale")),
            (Dtype::F8_E4M3, None) => ScaleType::PlainE4M3,
            (Dtype::U8 | Dtype::F8_E8M0, None) => ScaleType::E8M0,
            _ => self.scales.scale_type()?,
        };
        Ok(scheme.granularity(granularity).scale_type(scale_type).build()?)
    }

    /// Fails if the tensors do not have the shapes that these settings give.
    fn layout(&self, settings: &Weights) -> Result<Layout> {
        let layout = Layout::new(&self.scheme(settings)?, &self.shape)?;
        let ([rows, cols], bits, grid) = (self.shape, layout.scheme().bits(), layout.grid());
        if bits != usize::from(settings.num_bits) {
            return Err(self.weight.mistyped(format!("one for {} bits", settings.num_bits)));
        }
        let kind = if layout.scheme().is_integer() { "int" } else { "float" };
        if let Some(own) = settings.kind.as_ref().filter(|own| !own.eq_ignore_ascii_case(kind)) {
            return Err(self.weight.mistyped(format!("one for `{own}`")));
        }
        if self.weight.dtype == Dtype::I32 && self.weight.shape != [rows, padded_words(cols, bits)]
        {
            let shape = [rows, words_for(cols, bits)];
            (self.weight.shape == shape)
                .then_some(())
                .ok_or_else(|| self.weight.misshapen(format!("{shape:?}")))?;
        }
        self.scales.check_shape(grid)?;
        self.global_scale.iter().try_for_each(|scale| scale.check_shape(&[1]))?;
        match &self.zeros {
            // Old versions store zeros here, and the owner subtracts whatever it finds.
            Some(zeros) if layout.param_parts()[1] == 0 => {
                let are_zero =
                    zeros.dtype != Dtype::I32 && zeros.bytes.iter().all(|&byte| byte == 0);
                if !are_zero {
                    return Err(zeros.fault("its values", "zeros, as it is symmetric", "others"));
                }
            }
            Some(zeros) if zeros.dtype == Dtype::I32 => {
                zeros.check_shape(&[words_for(grid[0], bits), grid[1]]).or_else(|error| {
                    zeros.check_shape(&[padded_words(grid[0], bits), grid[1]]).map_err(|_| error)
                })?
            }
            Some(zeros) => zeros.clone().of_type(&[Dtype::I8])?.check_shape(grid)?,
            None if layout.param_parts()[1] > 0 => {
                let name = self.scales.name.replace("weight_scale", "weight_zero_point");
                return Err(Error::MissingTensor { name, nearest: Vec::new() });
            }
            None => {}
        }
        Ok(layout)
    }

    fn codes(&self, layout: &Layout, columns: Option<&[u32]>) -> Vec<u32> {
        let ([rows, cols], bits, dtype) = (self.shape, layout.scheme().bits(), self.weight.dtype);
        let (bytes, row_bytes) = (&self.weight.bytes[..], self.weight.bytes.len() / rows);
        if columns.is_none() && dtype != Dtype::I8 && row_bytes == 4 * words_for(cols, bits) {
            return self.weight.words();
        }
        codes(layout, columns, |row, col| {
            let row = &bytes[row * row_bytes..][..row_bytes];
            match dtype {
                Dtype::I8 => from_signed(row[col], bits),
                Dtype::I32 => packed_field(row, cols, col, bits),
                _ => field(row, col, bits),
            }
        })
    }

    /// Packed ones run down the outputs.
    fn zero_points(&self, layout: &Layout) -> Vec<u32> {
        let Some(zeros) = self.zeros.as_ref().filter(|_| layout.param_parts()[1] > 0) else {
            return Vec::new();
        };
        let (rows, cols, bits) = (layout.grid()[0], layout.grid()[1], layout.scheme().bits());
        if zeros.dtype == Dtype::I8 {
            return per_block(layout, bits, |row, col| {
                from_signed(zeros.bytes[row * cols + col], bits)
            });
        }
        let run = zeros.bytes.len() / cols;
        let runs = transposed(&zeros.words(), [run / 4, cols]);
        let runs: &[u8] = bytemuck::cast_slice(&runs);
        per_block(layout, bits, |row, col| packed_field(&runs[col * run..][..run], rows, row, bits))
    }

    /// NVFP4's scales are divided by the global one.
    fn outer(&self) -> Result<Vec<u32>> {
        let scale = self.global_scale.as_ref().map(Raw::floats).transpose()?;
        Ok(scale.into_iter().flatten().map(|scale| scale.recip().to_bits()).collect())
    }
}

fn from_signed(byte: u8, bits: usize) -> u32 {
    (u32::from(byte) + (1 << (bits - 1))) & ((1 << bits) - 1)
}
