//! A packed weight's tensors in compressed-tensors, and the settings that describe them.

use cubequant::{FloatType, Granularity, Layout, Mapping};
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::{
    Result,
    files::{
        disk::Bytes,
        formats::{
            export::cannot_hold,
            huggingface::codes::{pack_bits, read_code},
            plan::Encoder,
            safetensors::{EntryParts, Part, SCALE_TYPES},
        },
        plain,
        tensors::{Entry, Weight, word_bytes},
    },
};

pub const FORMAT: &str = "compressed-tensors";

/// How a file holds integer codes. Those of `e4m3` are always bytes.
#[derive(Clone, Copy, PartialEq)]
pub enum Storage {
    /// Packed into the words of `weight_packed`.
    Words,
    /// One in each byte of `weight`.
    Bytes,
}

impl Storage {
    /// The `format` of a group with these `weights`.
    pub fn format(self, weights: &Value) -> &'static str {
        match self {
            _ if weights["type"] == "float" => "float-quantized",
            Self::Words => "pack-quantized",
            Self::Bytes => "int-quantized",
        }
    }

    pub fn encoder(self) -> Encoder {
        match self {
            Self::Words => |weight| Ok(Self::Words.encode(weight)),
            Self::Bytes => |weight| Ok(Self::Bytes.encode(weight)),
        }
    }

    /// What is written for `entry`, each with its parts.
    pub fn tensors(self, entry: Entry) -> Result<Vec<EntryParts>> {
        let Some(layout) = entry.layout() else {
            return Ok(vec![EntryParts::plain(entry)?]);
        };
        let mut tensors = Vec::new();
        if self.packs(layout) {
            let sizes = layout.shape().iter().flat_map(|&size| (size as i64).to_le_bytes());
            let sizes = Bytes::owned(Vec::from_iter(sizes));
            let shape = Entry::plain(format!("{}_shape", entry.name), &[2], Dtype::I64, sizes);
            tensors = self.tensors(shape)?;
        }
        let parts = self.parts(&entry.name, layout);
        tensors.push(EntryParts { entry, parts });
        Ok(tensors)
    }

    fn packs(self, layout: &Layout) -> bool {
        self == Self::Words && layout.scheme().is_integer()
    }

    fn packs_zero_points(self, layout: &Layout) -> bool {
        self.packs(layout) && !is_per_tensor(layout)
    }

    fn parts(self, name: &str, layout: &Layout) -> Vec<Part> {
        let (rows, bits) = (layout.shape()[0], layout.scheme().bits());
        let grid = if is_per_tensor(layout) { &[1] } else { layout.grid() };
        let codes = if self.packs(layout) {
            let shape = [rows, layout.code_words() / rows.max(1)];
            Part::new(format!("{name}_packed"), Dtype::I32, shape)
        } else {
            let dtype = if layout.scheme().is_integer() { Dtype::I8 } else { Dtype::F8_E4M3 };
            Part::new(name, dtype, layout.shape())
        };
        let scales =
            scale_dtype(layout).map(|dtype| Part::new(format!("{name}_scale"), dtype, grid));
        let zeros = has_zero_points(layout).then(|| {
            let name = format!("{name}_zero_point");
            match self.packs_zero_points(layout) {
                true => Part::new(name, Dtype::I32, [(grid[0] * bits).div_ceil(32), grid[1]]),
                false => Part::new(name, Dtype::I8, grid),
            }
        });
        [codes].into_iter().chain(scales).chain(zeros).collect()
    }

    fn encode(self, Weight { packed, .. }: &Weight) -> Vec<Vec<u8>> {
        let (layout, [codes, scales, zeros, _]) = (packed.layout(), word_bytes(packed));
        let (cols, bits) = (layout.shape()[1], layout.scheme().bits());
        let (rows, groups) = (layout.grid()[0], layout.grid()[1]);
        let middle = if layout.scheme().is_integer() { 1u8 << (bits - 1) } else { 0 };
        let byte = |bytes: &[u8], index| (read_code(bytes, index, bits) as u8).wrapping_sub(middle);
        let codes = if self.packs(layout) {
            codes.to_vec()
        } else {
            let code_rows = codes.chunks((4 * (cols * bits).div_ceil(32)).max(1));
            code_rows.flat_map(|row| (0..cols).map(move |col| byte(row, col))).collect()
        };
        let scale_bytes = scale_dtype(layout).map_or(0, |dtype| plain::size(dtype, rows * groups));
        let mut parts = vec![codes, scales[..scale_bytes].to_vec()];
        if has_zero_points(layout) && self.packs_zero_points(layout) {
            let column = |group| {
                pack_bits((0..rows).map(|row| read_code(zeros, row * groups + group, bits)), bits)
            };
            let columns: Vec<_> = (0..groups).map(column).collect();
            let words = (0..columns[0].len())
                .flat_map(|word| columns.iter().map(move |column| column[word]));
            parts.push(words.flat_map(u32::to_le_bytes).collect());
        } else if has_zero_points(layout) {
            parts.push((0..rows * groups).map(|block| byte(zeros, block)).collect());
        }
        parts
    }
}

/// The `weights` of a group in `config_groups`.
pub fn weight_settings(layout: &Layout) -> Result<Value> {
    let scheme = layout.scheme();
    let refused = || {
        let expected =
            "integers of 2 to 8 bits or e4m3, with float scales per tensor, channel or group";
        cannot_hold(FORMAT, expected, format!("`{scheme}`"))
    };
    scale_dtype(layout).ok_or_else(refused)?;
    let kind = match (scheme.mapping(), scheme.float_type(), scheme.bits()) {
        (Some(mapping), _, 2..=8) if mapping != Mapping::Offset => "int",
        (_, Some(FloatType::E4M3), _) => "float",
        _ => return Err(refused()),
    };
    let mut weights = match scheme.granularity() {
        Granularity::Tensor => json!({ "strategy": "tensor" }),
        Granularity::Axis(0) => json!({ "strategy": "channel" }),
        Granularity::Block(block_shape) if block_shape.len() == 1 => {
            json!({ "strategy": "group", "group_size": block_shape[0] })
        }
        Granularity::Block(block_shape) if kind == "float" => {
            json!({ "strategy": "block", "block_structure": block_shape })
        }
        _ => return Err(refused()),
    };
    weights["num_bits"] = scheme.bits().into();
    weights["type"] = kind.into();
    weights["symmetric"] = (!has_zero_points(layout)).into();
    Ok(weights)
}

pub fn has_zero_points(layout: &Layout) -> bool {
    layout.param_parts()[1] > 0
}

fn scale_dtype(layout: &Layout) -> Option<Dtype> {
    SCALE_TYPES.iter().find(|pair| Some(pair.1) == layout.scheme().scale_type()).map(|pair| pair.0)
}

fn is_per_tensor(layout: &Layout) -> bool {
    *layout.scheme().granularity() == Granularity::Tensor
}
