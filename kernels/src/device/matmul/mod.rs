//! `input · weightᵀ`, decoding the weight in registers.

mod fma;
mod mma;
mod weight;

use cubecl::{prelude::*, server::Handle, std::tensor::TensorHandle};

use super::{
    floats::clear,
    operand::{bind_tensor, dense, has_vectors},
    words::Quad,
};
use crate::Packed;

/// The input, with its leading axes as one.
struct Matrix {
    tensor: TensorHandle,
    rows: usize,
    row_stride: usize,
    col_stride: usize,
}

impl Matrix {
    /// Copies the tensor only if no single stride leads from row to row.
    fn new(client: &Client, tensor: &TensorHandle) -> Self {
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

    /// The longest vectors, of at most 16 bytes and `most` values, that its rows are made of.
    fn width(&self, most: usize) -> usize {
        let fits = |&width: &usize| width <= most && width * self.tensor.dtype.size() <= 16;
        [8, 4, 2]
            .into_iter()
            .filter(fits)
            .find(|&width| has_vectors(&self.tensor, width))
            .unwrap_or(1)
    }

    /// `reach` is how many columns the kernel will ask for.
    fn bind<F: Float, N: Size>(&self, width: usize, reach: usize) -> InputLaunch<F, N> {
        let cols = self.tensor.shape().last().map_or(1, |&cols| cols);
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
struct Input<F: Float, N: Size> {
    vectors: Box<[Vector<F, N>]>,
    rows: usize,
    row_vectors: usize,
    row_stride: usize,
    col_stride: usize,
    /// Whether the kernel asks for columns past the last.
    #[cube(comptime)]
    ends_early: bool,
}

#[cube]
impl<F: Float, N: Size> Input<F, N> {
    /// The vector at `index` of a row. Past the row's end it is zero; past the last row, that row's.
    fn vector(&self, row: usize, index: usize) -> Vector<F, N> {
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

    /// The same for four values, where vectors are no longer than that.
    fn quad(&self, row: usize, index: usize) -> Vector<F, Const<4>> {
        let width = N::value().comptime();
        let mut quad = Vector::<F, Const<4>>::empty();
        #[unroll]
        for i in 0..comptime![4 / width] {
            let vector = self.vector(row, index * comptime![4 / width] + i);
            #[unroll]
            for lane in 0..width {
                quad.insert(comptime![i * width + lane], vector.extract(lane));
            }
        }
        quad
    }

    /// The same in `f32`. It converts before it chooses, as the CPU runtime may lack the function
    /// that choosing between two bf16s takes.
    fn floats(&self, row: usize, index: usize) -> Quad {
        let width = N::value().comptime();
        let start = row.min(self.rows - 1) * self.row_stride;
        let mut quad = Quad::empty();
        #[unroll]
        for i in 0..comptime![4 / width] {
            let own = index * comptime![4 / width] + i;
            let at = if comptime![self.ends_early] { own.min(self.row_vectors - 1) } else { own };
            let offset = if comptime![width == 1] { at * self.col_stride } else { at };
            let values = Vector::<f32, N>::cast_from(self.vectors[start + offset]);
            #[unroll]
            for lane in 0..width {
                quad.insert(
                    comptime![i * width + lane],
                    select(at == own, values.extract(lane), 0.0f32),
                );
            }
        }
        quad
    }
}

/// `output` is dense.
pub(super) fn launch(
    client: &Client,
    input: &TensorHandle,
    weight: &Packed<Handle>,
    output: &TensorHandle,
) {
    match (output.shape().num_elements(), weight.layout.cols()) {
        (0, _) => return,
        (_, 0) => return clear(client, output),
        _ => {}
    }
    let input = Matrix::new(client, input);
    match mma::Plan::new(client, &input, &weight.layout) {
        Some(plan) => mma::launch(client, &input, weight, output, plan),
        None => fma::launch(client, &input, weight, output),
    }
}
