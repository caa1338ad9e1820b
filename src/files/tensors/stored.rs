//! A tensor on the host, and what a checkpoint says about it.

use burn::tensor::TensorData;
use cubequant::{Packed, Scheme};

use crate::{Error, Result};

/// What a checkpoint says of a tensor, without reading it.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct TensorInfo {
    /// A quantized layer of a Hugging Face checkpoint is one tensor, `LAYER.weight`.
    pub name: String,
    /// Its row-major shape. A linear layer's is `[outputs, inputs]`.
    pub shape: Vec<usize>,
    /// `None` unless it is packed.
    pub scheme: Option<Scheme>,
    /// The name of its scheme, or else of its type, such as `bf16` or `i64`.
    pub encoding: String,
    /// What it takes in its file, scales included. A tied tensor takes nothing.
    pub bytes: usize,
    /// The tensor whose data it shares.
    pub tied_to: Option<String>,
}

/// A tensor on the host, as it is stored.
///
/// ```
/// use burn_cubequant::{Checkpoint, Stored};
///
/// let mut checkpoint = Checkpoint::new();
/// checkpoint.insert("ids", Stored::Plain([3i64, 5].into()))?;
/// assert!(matches!(checkpoint.read("ids")?, Stored::Plain(ids) if ids == [3i64, 5].into()));
/// assert_eq!(checkpoint.info("ids")?.encoding, "i64");
/// # Ok::<(), burn_cubequant::Error>(())
/// ```
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Stored {
    /// Floats, integers or booleans.
    Plain(TensorData),
    /// Codes and scales, for [`PackedTensor::from_host`](crate::PackedTensor::from_host). A model's
    /// convolution is a matrix with a row for each output.
    Packed(Packed),
    /// A matrix whose column `j` is column `columns[j]` of the tensor, as GPTQ's act-order leaves it.
    Reordered {
        /// The columns, sorted by their group.
        packed: Packed,
        /// Where each belongs.
        columns: Vec<u32>,
    },
    /// A matrix for inputs that are first divided by `scales`, and then multiplied in blocks by
    /// Sylvester's Hadamard matrix, normalized.
    Transformed {
        /// The weight in that basis.
        packed: Packed,
        /// One for each column.
        scales: Option<Vec<f32>>,
        /// The size of those blocks.
        rotation: Option<usize>,
    },
}

/// A packed tensor, with the order of its columns if they are sorted by group.
pub struct Weight {
    pub packed: Packed,
    pub columns: Option<Vec<u32>>,
}

impl From<Packed> for Weight {
    fn from(packed: Packed) -> Self {
        Self { packed, columns: None }
    }
}

impl Weight {
    /// Checks a weight that came from a file or from the user.
    pub fn checked(self) -> Result<Self> {
        self.packed.check_finite()?;
        if let Some(columns) = &self.columns {
            let mut sorted = columns.clone();
            sorted.sort_unstable();
            let shape = self.packed.layout().shape();
            if shape.len() != 2 || !sorted.into_iter().map(|col| col as usize).eq(0..shape[1]) {
                let expected = format!("each column of a matrix of shape {shape:?} once");
                return Err(Error::malformed("its order", expected, "another list"));
            }
        }
        Ok(self)
    }
}

/// The bytes of the codes, the scales, the zero points or offsets, and the outer scales.
pub fn word_bytes(packed: &Packed) -> [&[u8]; 4] {
    let ((codes, params), layout) = (packed.words(), packed.layout());
    let [scales, zero_points, outer_scales] = layout.param_parts();
    let (scale_words, rest) = params.split_at(scales);
    let parts = [
        &codes[..layout.code_words()],
        scale_words,
        &rest[..zero_points],
        &rest[zero_points..][..outer_scales],
    ];
    parts.map(bytemuck::cast_slice)
}
