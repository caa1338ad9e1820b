//! A parameter that a custom layer declares to be a weight.

use std::ops::{Deref, DerefMut};

use burn::{
    module::{
        Content, Devices, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper, ModuleVisitor,
        Param,
    },
    tensor::{Device, Tensor},
};

use super::{
    packed_param::packed_param,
    packed_weight::PackedWeight,
    state::{LayerState, activation_quantizer},
};
use crate::{
    ActivationQuant, Error, PackedTensor, Result, Role, Scheme,
    burn_shims::{
        placeholder,
        state_access::{self, edit_all},
    },
    ops::check::ensure_fuser,
    quantizer::Quantizer,
};

/// A `Param` with its [`Role`], for a field of a custom layer. Recipes, calibration and files then
/// treat it as they do the weight of one of Burn's layers.
///
/// It dereferences to the `Param`, and has the same name in records as the `Param` would.
///
/// ```
/// use burn::{module::Param, prelude::*};
/// use burn_cubequant::prelude::*;
///
/// #[derive(Module, Debug)]
/// struct Projection {
///     matrix: Weight<2>,
/// }
///
/// let matrix = Param::from_tensor(Tensor::ones([64, 8], &Device::flex()));
/// let layer = Projection { matrix: Weight::new(matrix, Role::InputsFirst) };
/// let (_, report) = layer.quantize(&Recipe::new("int4-g32".parse()?))?;
/// assert_eq!(report.weights[0].name, "matrix");
/// # Ok::<(), burn_cubequant::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Weight<const D: usize> {
    param: Param<Tensor<D>>,
    role: Role,
}

impl<const D: usize> Weight<D> {
    /// A lazy parameter stays lazy. A role that does not suit its number of axes is an error when
    /// the model is quantized.
    pub fn new(param: Param<Tensor<D>>, role: Role) -> Self {
        Self { param, role }
    }

    /// A weight that is packed already, with these very codes. `packed` has its outputs first, so
    /// with [`Role::InputsFirst`] the parameter has the first two axes the other way round.
    ///
    /// ```
    /// # use burn::{nn::Linear, prelude::*};
    /// # use burn_cubequant::prelude::*;
    /// let packed = Tensor::<2>::ones([8, 64], &Device::flex()).quantize_to(&"q8_0".parse()?)?;
    /// let weight = Weight::from_packed(packed, Role::InputsFirst)?.into_param();
    /// assert_eq!(weight.dims(), [64, 8]);
    /// let layer = Linear { weight, bias: None };
    /// # Ok::<(), burn_cubequant::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::Setting`] for a role that does not suit its number of axes,
    /// and those of [`PackedTensor::reshape`], by which it becomes a matrix.
    pub fn from_packed(packed: PackedTensor<D>, role: Role) -> Result<Self> {
        let (mut shape, device) = (packed.dims(), packed.device());
        let weight_role = role.of_rank(D).ok_or_else(|| role.unsuited(&shape))?;
        if weight_role.swapped {
            shape.swap(0, 1);
        }
        ensure_fuser(&device)?;
        let weight = PackedWeight::new(packed.reshape(weight_role.matrix_shape(&shape))?);
        let empty = placeholder::shape_only(&shape, &device, device.settings().float_dtype.into());
        Ok(Self::new(
            packed_param(Param::from_tensor(empty), weight, None, weight_role, None),
            role,
        ))
    }

    /// Quantizes a packed weight's inputs in its explicit calls, as [`Recipe::inputs`](crate::Recipe::inputs)
    /// does. With 8-bit integers on both sides, they then multiply in integers.
    ///
    /// ```
    /// # use burn::prelude::*;
    /// # use burn_cubequant::prelude::*;
    /// let packed = Tensor::<2>::ones([8, 64], &Device::flex()).quantize_to(&"int8".parse()?)?;
    /// let weight = Weight::from_packed(packed, Role::InputsFirst)?.with_inputs("uint8".parse()?)?;
    /// weight.qmatmul(Tensor::<2>::ones([1, 64], &Device::flex()));
    /// assert_eq!(weight.packed_usage()[""].integer, 1);
    /// # Ok::<(), burn_cubequant::Error>(())
    /// ```
    ///
    /// The scales are chosen afresh for each input.
    ///
    /// # Errors
    ///
    /// [`Error::Setting`] unless it is a packed matrix or packed experts, and [`Error::Kernel`] for
    /// a scheme that does not suit a matrix.
    pub fn with_inputs(self, scheme: Scheme) -> Result<Self> {
        let state = self.param.reparameterization::<LayerState>();
        if !state.is_some_and(|state| state.parts.packed.is_some() && state.role.has_qforward) {
            let expected = "a packed matrix or packed experts";
            return Err(Error::setting("quantizing inputs", expected, "another weight".into()));
        }
        let input = activation_quantizer(ActivationQuant::dynamic(scheme), &self.device())?;
        let input = edit_all(input, |_, quantizer: &mut Quantizer| quantizer.settle());
        Ok(edit_all(self, |_, state: &mut LayerState| state.parts.input = Some(input.clone())))
    }

    /// The parameter, which stays packed if it is.
    pub fn into_param(self) -> Param<Tensor<D>> {
        self.param
    }

    fn changed(self, change: impl FnOnce(Param<Tensor<D>>) -> Param<Tensor<D>>) -> Self {
        Self { param: change(self.param), ..self }
    }
}

impl<const D: usize> Deref for Weight<D> {
    type Target = Param<Tensor<D>>;

    fn deref(&self) -> &Self::Target {
        &self.param
    }
}

impl<const D: usize> DerefMut for Weight<D> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.param
    }
}

impl<const D: usize> Module for Weight<D> {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        state_access::show(&self.role, visitor);
        self.param.visit(visitor);
    }

    fn map<M: ModuleMapper>(self, mapper: &mut M) -> Self {
        self.changed(|param| Module::map(param, mapper))
    }

    fn to_device(self, device: &Device) -> Self {
        self.changed(|param| param.to_device(device))
    }

    fn fork(self, device: &Device) -> Self {
        self.changed(|param| param.fork(device))
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        self.param.collect_devices(devices)
    }

    fn train(self) -> Self {
        self.changed(Module::train)
    }

    fn valid(&self) -> Self {
        Self::new(self.param.valid(), self.role)
    }

    fn materialize(self) -> Self {
        self.changed(Module::materialize)
    }
}

impl<const D: usize> ModuleDisplayDefault for Weight<D> {
    fn content(&self, content: Content) -> Option<Content> {
        self.param.content(content)
    }
}

impl<const D: usize> ModuleDisplay for Weight<D> {}
