//! A float matrix as the matmul and attention kernels read it.

use cubecl::{prelude::*, std::tensor::TensorHandle};

use super::registers::Vec4;
use crate::device::launch::{
    geometry::{Divisor, divisor},
    operand::{bind_tensor, check_floats, dense, has_vectors, new_tensor},
    teams::{Dispatch, Spread, dispatch},
};

/// A tensor whose leading axes are flattened into rows.
pub(crate) struct Matrix {
    pub tensor: TensorHandle,
    pub rows: usize,
    row_stride: usize,
    col_stride: usize,
}

impl Matrix {
    /// Copies the tensor only if no single stride leads from row to row.
    pub fn new(client: &Client, tensor: &TensorHandle) -> Self {
        let axes = tensor.shape().iter().copied().zip(tensor.strides().iter().copied());
        let mut axes = axes.rev();
        let (_, col_stride) = axes.next().unwrap_or((1, 1));
        let (mut rows, mut row_stride) = (1, 0);
        for (size, stride) in axes.filter(|axis| axis.0 != 1) {
            if rows == 1 {
                row_stride = stride;
            } else if stride != rows * row_stride {
                return Self::new(client, &dense(client, tensor));
            }
            rows *= size;
        }
        Self { tensor: tensor.clone(), rows, row_stride, col_stride }
    }

    /// The first `cols` columns of a dense matrix, without a copy.
    pub fn first_cols(client: &Client, padded: TensorHandle, cols: usize) -> Self {
        let (shape, strides) = (vec![padded.shape()[0], cols], vec![padded.shape()[1], 1]);
        Self::new(client, &TensorHandle::new(padded.handle, shape, strides, padded.dtype))
    }

    /// The longest vectors, of at most 16 bytes and `most` values, that its rows are made of.
    pub fn width(&self, most: usize) -> usize {
        let fits = |&width: &usize| width <= most && width * self.tensor.dtype.size() <= 16;
        [8, 4, 2]
            .into_iter()
            .filter(fits)
            .find(|&width| has_vectors(&self.tensor, width))
            .unwrap_or(1)
    }

    pub fn has_widest_vectors(&self) -> bool {
        self.width(8) * self.tensor.dtype.size() == 16
    }

    /// A copy whose rows are padded with zeros to a multiple of 8, unless it would be too large.
    pub fn padded(&self, client: &Client) -> Option<Self> {
        let (cols, dtype) = (self.cols().next_multiple_of(8), self.tensor.dtype);
        check_floats(client, "input", &[self.rows, cols], dtype).ok()?;
        let (copy, width) = (new_tensor(client, &[self.rows, cols], dtype), self.width(4));
        let Dispatch { cubes, units, spread } = dispatch(client, self.rows * cols / 4, 1);
        let (input, output) = (self.bind(width, cols), bind_tensor(&copy));
        // SAFETY: there is an item for each vec4 of the copy, and the input keeps to its edges.
        unsafe {
            let vec4s = divisor(cols / 4);
            pad_rows::launch_unchecked(
                client, cubes, units, width, input, output, spread, vec4s, dtype,
            );
        }
        Some(Self::new(client, &copy))
    }

    pub fn cols(&self) -> usize {
        self.tensor.shape().last().map_or(1, |&cols| cols)
    }

    /// `reach` is how many columns the kernel will ask for.
    pub fn bind<F: Float, N: Size>(&self, width: usize, reach: usize) -> InputLaunch<F, N> {
        let cols = self.cols();
        InputLaunch::new(
            bind_tensor(&self.tensor),
            self.rows,
            cols / width,
            self.row_stride / width,
            self.col_stride,
            cols < reach,
        )
    }
}

/// A [`Matrix`] in a kernel, measured in vectors.
#[derive(CubeLaunch, CubeType)]
pub(crate) struct Input<F: Float, N: Size> {
    vectors: Box<[Vector<F, N>]>,
    pub rows: usize,
    row_vectors: usize,
    row_stride: usize,
    col_stride: usize,
    /// Whether the kernel asks for columns past the last.
    #[cube(comptime)]
    ends_early: bool,
}

#[cube]
impl<F: Float, N: Size> Input<F, N> {
    /// Vector `index` of a row, or zero past the row's end. Rows past the last read as the last.
    pub fn vector(&self, row: usize, index: usize) -> Vector<F, N> {
        let width = N::value().comptime();
        let offset = if comptime![width == 1] { index * self.col_stride } else { index };
        let start = row.min(self.rows - 1) * self.row_stride;
        if comptime![self.ends_early] {
            let mut vector = Vector::new(F::from_int(0));
            if index < self.row_vectors {
                vector = self.vectors[start + offset];
            }
            vector
        } else {
            self.vectors[start + offset]
        }
    }

    /// The same for four values. The vector width must be at most 4.
    pub fn vec4(&self, row: usize, index: usize) -> Vector<F, Const<4>> {
        let width = N::value().comptime();
        let mut vec4 = Vector::<F, Const<4>>::empty();
        #[unroll]
        for i in 0..comptime![4 / width] {
            let vector = self.vector(row, index * comptime![4 / width] + i);
            #[unroll]
            for lane in 0..width {
                vec4.insert(comptime![i * width + lane], vector.extract(lane));
            }
        }
        vec4
    }

    /// The same in `f32`. It converts before it selects, as the CPU runtime may lack the function
    /// that selecting between two bf16s calls.
    pub fn floats(&self, row: usize, index: usize) -> Vec4 {
        let width = N::value().comptime();
        let start = row.min(self.rows - 1) * self.row_stride;
        let mut vec4 = Vec4::empty();
        #[unroll]
        for i in 0..comptime![4 / width] {
            let wanted = index * comptime![4 / width] + i;
            let at =
                if comptime![self.ends_early] { wanted.min(self.row_vectors - 1) } else { wanted };
            let offset = if comptime![width == 1] { at * self.col_stride } else { at };
            let values = Vector::<f32, N>::cast_from(self.vectors[start + offset]);
            #[unroll]
            for lane in 0..width {
                vec4.insert(
                    comptime![i * width + lane],
                    select(at == wanted, values.extract(lane), 0.0f32),
                );
            }
        }
        vec4
    }
}

#[cube(launch_unchecked)]
fn pad_rows<F: Float, N: Size>(
    input: &Input<F, N>,
    output: &mut [Vector<F, Const<4>>],
    spread: Spread,
    row_vec4s: Divisor,
    #[define(F)] _dtype: ElemType,
) {
    let index = spread.item_or_last(0usize, 0usize);
    let (row, vec4) = row_vec4s.div_mod(index);
    output[index] = input.vec4(row, vec4);
}
