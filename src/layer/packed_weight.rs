//! A packed matrix in the place of a layer's float weight.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use burn::{
    backend::Dispatch,
    module::{
        Content, Devices, LoraAdapter, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper,
        ModuleVisitor, Param,
    },
    tensor::{DType, Device, Int, Tensor},
};
use cubequant::{Fused, Scheme};

use super::{
    column_order::ColumnOrder,
    matrix::{constant_like, from_matrix},
};
use crate::{
    PackedTensor, Result,
    algorithms::{total, transform::Transform},
    burn_shims::readback::ReadBack,
    burn_shims::weight_registry::RegisteredWeight,
    ops::{FusedOps, OptionalFloats, PackedOps, Product, check},
};

/// The values decoded at a time, so that measuring needs no second copy of a large weight.
const CHUNK: usize = 1 << 22;
/// A smaller weight gains too little from an int8 input, so it is multiplied exactly.
const FEWEST_FOR_INT8: usize = 1 << 16;

pub(super) fn is_byte(scheme: &Scheme) -> bool {
    scheme.is_integer() && scheme.bits() == 8
}

/// Every copy of one matrix that some model still holds, on whichever device.
#[derive(Debug, Default)]
struct Copies(Mutex<Vec<Weak<PackedTensor<2>>>>);

impl Copies {
    fn find(&self, wanted: impl Fn(&PackedTensor<2>) -> bool) -> Option<Arc<PackedTensor<2>>> {
        let copies = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        copies.iter().filter_map(Weak::upgrade).find(|copy| wanted(copy))
    }

    fn add(&self, matrix: PackedTensor<2>) -> Arc<PackedTensor<2>> {
        let matrix = Arc::new(matrix);
        let mut copies = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        copies.retain(|copy| copy.strong_count() > 0);
        copies.push(Arc::downgrade(&matrix));
        matrix
    }
}

#[derive(Debug, Clone)]
pub(crate) struct PackedWeight {
    /// `[outputs, inputs]`.
    pub matrix: Arc<PackedTensor<2>>,
    pub order: Option<ColumnOrder>,
    pub transform: Transform,
    pub registered: Arc<RegisteredWeight>,
    /// Whether its inputs must not be rounded to int8.
    pub is_exact: bool,
    copies: Arc<Copies>,
}

impl PackedWeight {
    pub fn new(matrix: PackedTensor<2>) -> Self {
        let (registered, copies) =
            (RegisteredWeight::new(matrix.layout().clone()), Arc::<Copies>::default());
        Self {
            matrix: copies.add(matrix),
            order: None,
            transform: Transform::default(),
            registered,
            is_exact: false,
            copies,
        }
    }

    /// For a matrix that is in the basis of `transform`.
    pub fn transformed(self, transform: Transform) -> Self {
        Self { transform, ..self }
    }

    /// `inputs` has the input that each column is for, if they are not in order.
    pub fn reordered(matrix: PackedTensor<2>, inputs: Option<&[u32]>) -> Self {
        Self {
            order: inputs.map(|inputs| ColumnOrder::new(inputs, &matrix.device())),
            ..Self::new(matrix)
        }
    }

    /// Another matrix, in the same order and basis.
    pub fn with_matrix(&self, matrix: PackedTensor<2>) -> Self {
        Self {
            order: self.order.clone(),
            transform: self.transform.clone(),
            is_exact: self.is_exact,
            ..Self::new(matrix)
        }
    }

    /// # Panics
    ///
    /// If the device has none of our kernels, or cannot hold it.
    pub fn moved(self, device: &Device) -> Self {
        // Tied weights find the copy that the first of them made, and so stay one.
        let plain = device.clone().without_autodiff();
        let known = self.copies.find(|copy| copy.device() == plain);
        let moved = || {
            let copy = PackedTensor::clone(&self.matrix).to_device(device);
            self.copies.add(copy.unwrap_or_else(|error| panic!("moving a packed weight: {error}")))
        };
        let matrix = known.unwrap_or_else(moved);
        let transform = self.transform.moved(&plain);
        Self { matrix, order: self.order.map(|order| order.moved(&plain)), transform, ..self }
    }

    /// A weak handle: the closure gives the weight on a device, as long as some model has it there.
    pub fn finder(&self) -> impl Fn(&Device) -> Option<Self> + Send + Sync + use<> {
        let Self { order, transform, registered, is_exact, copies, .. } = self.clone();
        move |device| {
            let plain = device.clone().without_autodiff();
            let matrix = copies.find(|copy| copy.device() == plain)?;
            let (order, transform) = (order.clone(), transform.clone());
            Some(
                Self {
                    matrix,
                    order,
                    transform,
                    registered: registered.clone(),
                    is_exact,
                    copies: copies.clone(),
                }
                .moved(device),
            )
        }
    }

    /// The decoded weight in the shape and type of its placeholder, with its outputs on axis 1 if
    /// `swapped`.
    pub fn decoded<const D: usize>(&self, placeholder: Tensor<D>, swapped: bool) -> Tensor<D> {
        let matrix = match placeholder.dtype() {
            #[cfg(feature = "flex")]
            DType::F32 if swapped && D == 2 && check::is_host(&self.matrix.device()) => {
                use crate::ops::FlexOps;

                self.registered.count_decoded();
                let (layout, token) = (self.registered.layout.clone(), self.registered.token);
                let decoded =
                    Dispatch::packed_weight_by_inputs(self.matrix.buffers(), layout, token);
                self.restored(Tensor::from_dispatch(decoded), 1)
            }
            dtype => self.decode(dtype),
        };
        constant_like(from_matrix(matrix, placeholder.dims(), swapped), &placeholder)
    }

    /// The same for a matrix, with its inputs first and an adapter's product added.
    pub fn adapted<const D: usize>(
        &self,
        adapter: &LoraAdapter,
        placeholder: Tensor<D>,
    ) -> Tensor<D> {
        let factors = [self.stored(adapter.a.val(), 0), adapter.b.val() * adapter.scale];
        let [down, up] = factors.map(|factor| factor.cast(placeholder.dtype()).into_dispatch());
        self.registered.count_decoded();
        let (buffers, layout) = (self.matrix.buffers(), self.registered.layout.clone());
        self.restored(Tensor::from_dispatch(Dispatch::packed_adapted(buffers, down, up, layout)), 0)
    }

    /// `input · matrixᵀ`. The input has passed [`PackedTensor::check_matmul`], and then [`Self::input`].
    pub fn multiply<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        if self.rounds_inputs() && !input.is_autodiff() {
            return self.multiply_fused(input, None, Fused::default(), None);
        }
        self.multiply_exactly(input)
    }

    pub fn multiply_exactly<const D: usize>(&self, input: Tensor<D>) -> Tensor<D> {
        self.registered.count_packed();
        self.matrix.matmul(input)
    }

    /// The same in one operation with its steps, for operands that suit them and have no autodiff.
    /// `input_scheme` is one that it [fuses](Self::fuses).
    pub fn multiply_fused<const D: usize>(
        &self,
        input: Tensor<D>,
        input_scheme: Option<&Scheme>,
        steps: Fused<&Param<Tensor<1>>>,
        residual: Option<Tensor<D>>,
    ) -> Tensor<D> {
        self.registered.count_packed();
        let fused_ops = Fused { residual: residual.as_ref().map(drop), ..steps.clone().map(drop) };
        let product = Product {
            layout: self.registered.layout.clone(),
            fused_ops,
            rounds_input: self.rounds_inputs(),
            input_scheme: input_scheme.cloned(),
        };
        let steps = steps.map(|param| param.val().without_autodiff().cast(input.dtype()));
        let [gain, bias] = [steps.norm.map(|norm| norm.0), steps.bias].map(OptionalFloats::new);
        let (input, residual) = (input.into_dispatch(), OptionalFloats::new(residual));
        Tensor::from_dispatch(Dispatch::packed_fused(
            input,
            self.matrix.buffers(),
            gain,
            bias,
            residual,
            product,
        ))
    }

    /// Each token's product with its chosen experts, whose rows follow one another in the matrix.
    pub fn multiply_experts(
        &self,
        experts: usize,
        input: Tensor<3>,
        chosen: Tensor<2, Int>,
        is_exact: bool,
    ) -> Result<Tensor<3>> {
        let rounds_input = !is_exact && self.rounds_inputs() && !input.is_autodiff();
        let output = self.matrix.multiply_experts(experts, input, chosen, rounds_input)?;
        self.registered.count_packed();
        Ok(output)
    }

    /// Whether the matmul can do the work of a dynamic quantizer of its input. Two operands of 8-bit
    /// integers have a kernel of their own.
    pub fn fuses(&self, input_scheme: &Scheme) -> bool {
        let layout = self.matrix.layout();
        let target = check::Target::new(&self.matrix.device(), layout);
        target.is_ok_and(|target| target.rounds_inputs(input_scheme))
            && !(is_byte(input_scheme) && is_byte(layout.scheme()))
    }

    fn rounds_inputs(&self) -> bool {
        let [outputs, inputs] = self.matrix.dims();
        !self.is_exact
            && outputs * inputs >= FEWEST_FOR_INT8
            && check::is_host(&self.matrix.device())
    }

    pub fn gather(&self, rows: Tensor<1, Int>, dtype: DType) -> Result<Tensor<2>> {
        let rows = self.matrix.gather_as(rows, dtype)?;
        self.registered.count_packed();
        Ok(self.restored(rows, 1))
    }

    /// Whether `values` are exactly what the weight decodes to.
    pub fn decodes_to<const D: usize>(
        &self,
        values: &Tensor<D>,
        shape: [usize; D],
        swapped: bool,
    ) -> bool {
        let values = values.clone().without_autodiff();
        let are_equal = || {
            let weight = self.clone().moved(&values.device());
            let decoded = from_matrix(weight.decode(values.dtype()), shape, swapped);
            decoded.equal(values.clone()).all().read_scalar().unwrap_or(false)
        };
        values.dims() == shape && values.dtype().is_float() && (shape.contains(&0) || are_equal())
    }

    /// `‖decoded - matrix‖ / ‖matrix‖`.
    ///
    /// Reading it back also keeps a lazy device from queueing more than one layer's work.
    pub fn relative_error(&self, matrix: Tensor<2>) -> Result<f64> {
        let ([rows, cols], device) = (matrix.dims(), matrix.device());
        if rows * cols == 0 {
            return Ok(0.0);
        }
        let energy = |values: Tensor<2>| total(values.square());
        let (mut noise, mut signal, height) = (0.0, 0.0, CHUNK.div_ceil(cols));
        for start in (0..rows).step_by(height) {
            let end = rows.min(start + height);
            let indices = Tensor::arange(start as i64..end as i64, (&device, DType::I32));
            let original = matrix.clone().slice_dim(0, start..end).cast(DType::F32);
            noise += energy(
                self.restored(self.matrix.gather_as(indices, DType::F32)?, 1) - original.clone(),
            )?;
            signal += energy(original)?;
        }
        Ok(if noise == 0.0 { 0.0 } else { (noise / signal).sqrt() })
    }

    /// Whether inputs meet the matrix as they come, with no column order and no transform.
    pub fn takes_plain_inputs(&self) -> bool {
        self.order.is_none() && self.transform.scales.is_none() && self.transform.rotation.is_none()
    }

    /// Applies the column order and the transform to an input.
    pub fn input<const D: usize>(&self, values: Tensor<D>) -> Tensor<D> {
        self.transform.input(self.sorted(values, D - 1), D - 1)
    }

    /// Applies them to a weight whose `axis` runs over the inputs.
    pub fn stored<const D: usize>(&self, values: Tensor<D>, axis: usize) -> Tensor<D> {
        self.transform.store(self.sorted(values, axis), axis)
    }

    fn sorted<const D: usize>(&self, values: Tensor<D>, axis: usize) -> Tensor<D> {
        self.order.iter().fold(values, |values, order| order.sort(values, axis))
    }

    /// The way back from [`Self::stored`].
    pub fn restored<const D: usize>(&self, values: Tensor<D>, axis: usize) -> Tensor<D> {
        let values = self.transform.restore(values, axis);
        self.order.iter().fold(values, |values, order| order.restore(values, axis))
    }

    pub fn decode(&self, dtype: DType) -> Tensor<2> {
        let buffers = self.matrix.buffers();
        #[cfg(feature = "cube")]
        crate::burn_shims::fuser::drain(&buffers.codes);
        let decoded = Dispatch::packed_weight(buffers, self.registered.clone(), dtype);
        self.restored(Tensor::from_dispatch(decoded), 1)
    }
}

impl ModuleDisplayDefault for PackedWeight {
    fn content(&self, content: Content) -> Option<Content> {
        content.add_formatted(self.registered.layout.scheme()).optional()
    }
}

impl ModuleDisplay for PackedWeight {}

impl Module for PackedWeight {
    fn visit<V: ModuleVisitor>(&self, _: &mut V) {}

    fn map<M: ModuleMapper>(self, _: &mut M) -> Self {
        self
    }

    fn to_device(self, device: &Device) -> Self {
        self.moved(device)
    }

    fn fork(self, device: &Device) -> Self {
        self.to_device(device)
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        devices
    }

    fn train(self) -> Self {
        self
    }

    fn valid(&self) -> Self {
        self.clone()
    }

    fn materialize(self) -> Self {
        self
    }
}
