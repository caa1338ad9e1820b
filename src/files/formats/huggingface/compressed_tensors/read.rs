//! compressed-tensors: integers packed along the inputs, plain bytes, or pairs of 4-bit floats.

use cubequant::{FloatType, Granularity, Layout, Mapping, ScaleType, Scheme};
use safetensors::Dtype;
use serde_json::Value;

use super::read_config::{Settings, Weights};
use crate::{
    Error, Result,
    files::{
        disk::checked_elements,
        formats::{
            huggingface::{
                codes::{pack_codes, pack_per_block, read_code, transposed_words, words_for},
                groups::Groups,
                settings::check_setting,
            },
            safetensors::{PackedHeader, RawTensor, TensorSet, Words},
        },
        plain,
    },
};

/// The tensors of one layer.
struct Layer {
    weight: RawTensor,
    scales: RawTensor,
    zeros: Option<RawTensor>,
    global_scale: Option<RawTensor>,
    shape: [usize; 2],
}

pub fn read_compressed_tensors(tensor_set: &mut TensorSet, settings: &Value) -> Result<()> {
    let settings = Settings::parse(settings)?;
    let candidates = settings.candidates();
    tensor_set.for_each_layer(".weight_scale", |tensor_set, layer| {
        if tensor_set
            .get(&format!("{layer}.weight"))
            .is_none_or(|weight| !plain::is_float(weight.dtype))
        {
            return join(tensor_set, layer, &candidates(layer));
        }
        settings.check_floats_are_final()?;
        for part in ["scale", "zero_point", "global_scale", "g_idx", "shape"] {
            tensor_set.discard(&format!("{layer}.weight_{part}"));
        }
        Ok(())
    })
}

fn join(tensor_set: &mut TensorSet, name: &str, candidates: &[&Weights]) -> Result<()> {
    let part = |part: &str| format!("{name}.weight{part}");
    let packed = tensor_set
        .take_optional(&part("_packed"))
        .map(|packed| packed.of_type(&[Dtype::I32, Dtype::U8]));
    let plain_types = [Dtype::I8, Dtype::F8_E4M3, Dtype::F8_E5M2];
    let weight = packed.unwrap_or_else(|| tensor_set.take(&part(""))?.of_type(&plain_types))?;
    let [rows, width] = weight.matrix()?;
    let shape = match (weight.dtype, tensor_set.take_optional(&part("_shape"))) {
        (Dtype::I32, given) => {
            stated_shape(&given.map_or_else(|| tensor_set.take(&part("_shape")), Ok)?)?
        }
        (Dtype::U8, _) => [rows, 2 * width],
        _ => [rows, width],
    };
    let scales = tensor_set.take(&part("_scale"))?;
    let [zeros, global_scale, list] = ["_zero_point", "_global_scale", "_g_idx"]
        .map(|suffix| tensor_set.take_optional(&part(suffix)));
    let layer = Layer { weight, scales, zeros, global_scale, shape };

    let (fits, misfits): (Vec<_>, Vec<_>) =
        candidates.iter().map(|weights| layer.layout(weights)).partition(Result::is_ok);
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
        let block_size =
            if let Granularity::Block(block) = &groups.granularity { block[0] } else { shape[1] };
        if block_size != layout.block()[1] {
            return Err(list.malformed(
                "its groups",
                layout.block()[1].to_string(),
                block_size.to_string(),
            ));
        }
        columns = groups.columns;
    }
    let header = PackedHeader { columns, ..PackedHeader::new(part(""), layout) };
    tensor_set.insert_packed(header, move |layout, columns| {
        Ok(Words {
            codes: layer.codes(layout, columns)?,
            scales: layer.scales.words()?,
            zero_points: layer.zero_points(layout)?,
            outer_scales: layer.outer_scales()?,
        })
    });
    Ok(())
}

fn stated_shape(raw: &RawTensor) -> Result<[usize; 2]> {
    raw.check_shape(&[2])?;
    let sizes = raw.integers()?;
    let size = |axis: usize| usize::try_from(sizes[axis]).ok().filter(|&size| size > 0);
    let refused = || raw.malformed("its values", "two sizes above 0", format!("{sizes:?}"));
    let shape: [usize; 2] = size(0).zip(size(1)).ok_or_else(refused)?.into();
    checked_elements(&shape).map(|_| shape)
}

/// Up to version 0.17 of compressed-tensors, no code crossed the end of a word.
fn padded_words(count: usize, bits: usize) -> usize {
    count.div_ceil(32 / bits)
}

/// Reads one of `count` codes. The length of `line` shows whether each word is padded.
fn read_maybe_padded(line: &[u8], count: usize, index: usize, bits: usize) -> u32 {
    if line.len() == 4 * words_for(count, bits) {
        return read_code(line, index, bits);
    }
    read_code(&line[index / (32 / bits) * 4..], index % (32 / bits), bits)
}

impl Layer {
    fn scheme(&self, settings: &Weights) -> Result<Scheme> {
        let (bits, groups) =
            (settings.num_bits, Groups::of_size(settings.group_size.unwrap_or(-1)));
        let strategy = settings.strategy.as_deref().map(str::to_lowercase);
        let known = ["tensor", "channel", "group", "tensor_group", "block"];
        check_setting("strategy", strategy.as_deref(), &known)?;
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
            (_, Some(_)) => return Err(self.scales.wrong_type("f8_e4m3 beside a global scale")),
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
            return Err(self.weight.wrong_type(format!("one for {} bits", settings.num_bits)));
        }
        let kind = if layout.scheme().is_integer() { "int" } else { "float" };
        if let Some(stated) =
            settings.kind.as_ref().filter(|stated| !stated.eq_ignore_ascii_case(kind))
        {
            return Err(self.weight.wrong_type(format!("one for `{stated}`")));
        }
        let shapes = [[rows, words_for(cols, bits)], [rows, padded_words(cols, bits)]];
        if self.weight.dtype == Dtype::I32 && shapes.iter().all(|size| self.weight.shape != size) {
            return Err(self.weight.wrong_shape(format!("{:?}", shapes[0])));
        }
        self.scales.check_shape(grid)?;
        self.global_scale.iter().try_for_each(|scale| scale.check_shape(&[1]))?;
        match &self.zeros {
            // Old versions store zero points for symmetric schemes, and the library subtracts them.
            Some(zeros) if layout.param_parts()[1] == 0 => {
                let are_zero =
                    zeros.dtype != Dtype::I32 && zeros.bytes.read()?.iter().all(|&byte| byte == 0);
                if !are_zero {
                    return Err(zeros.malformed(
                        "its values",
                        "zeros, as it is symmetric",
                        "others",
                    ));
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

    fn codes(&self, layout: &Layout, columns: Option<&[u32]>) -> Result<Vec<u32>> {
        let ([rows, cols], bits, dtype) = (self.shape, layout.scheme().bits(), self.weight.dtype);
        let bytes = &self.weight.bytes.read()?[..];
        let row_bytes = bytes.len() / rows;
        if columns.is_none() && dtype != Dtype::I8 && row_bytes == 4 * words_for(cols, bits) {
            return Ok(plain::elements(bytes).into_owned());
        }
        Ok(pack_codes(layout, columns, |row, col| {
            let row = &bytes[row * row_bytes..][..row_bytes];
            match dtype {
                Dtype::I8 => from_signed(row[col], bits),
                Dtype::I32 => read_maybe_padded(row, cols, col, bits),
                _ => read_code(row, col, bits),
            }
        }))
    }

    /// Packed zero points are packed along the outputs.
    fn zero_points(&self, layout: &Layout) -> Result<Vec<u32>> {
        let Some(zeros) = self.zeros.as_ref().filter(|_| layout.param_parts()[1] > 0) else {
            return Ok(Vec::new());
        };
        let (rows, cols, bits) = (layout.grid()[0], layout.grid()[1], layout.scheme().bits());
        let bytes = &zeros.bytes.read()?[..];
        if zeros.dtype == Dtype::I8 {
            return Ok(pack_per_block(layout, bits, |row, col| {
                from_signed(bytes[row * cols + col], bits)
            }));
        }
        let line = bytes.len() / cols;
        let lines = transposed_words(&plain::elements(bytes), [line / 4, cols]);
        let lines: &[u8] = bytemuck::cast_slice(&lines);
        Ok(pack_per_block(layout, bits, |row, col| {
            read_maybe_padded(&lines[col * line..][..line], rows, row, bits)
        }))
    }

    /// NVFP4's scales are divided by the global one.
    fn outer_scales(&self) -> Result<Vec<u32>> {
        let scale = self.global_scale.as_ref().map(RawTensor::floats).transpose()?;
        Ok(scale.into_iter().flatten().map(|scale| scale.recip().to_bits()).collect())
    }
}

fn from_signed(byte: u8, bits: usize) -> u32 {
    (u32::from(byte) + (1 << (bits - 1))) & ((1 << bits) - 1)
}
