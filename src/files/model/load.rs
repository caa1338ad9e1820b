//! Loading a model: first each layer gets its state, then each parameter its values.

use std::{any::Any, collections::HashMap, sync::Arc};

use burn::{
    module::{LoraAdapter, Module, ModuleMapper, Param, ParamId},
    tensor::{Bool, DType, Device, Int, Tensor, TensorData},
};
use cubequant::{Layout, Packed, Scheme};

use super::{
    name_map::NameMap,
    parameters::{Parameter, parameters},
    sources::{Source, Sources, check_all_used, sources},
};
use crate::{
    Error, LayerKind, PackedTensor, Result, Role,
    burn_shims::{
        placeholder,
        state_access::{self, edit_all},
    },
    files::{
        plain,
        tensors::{Adapter, Contents, Entry, Weight},
    },
    layer::{
        LayerState, LayerStates, PackedWeight, Parts, activation_quantizer, adapters::is_adaptable,
        with_placeholder,
    },
    ops::check::{Target, ensure_fuser, is_host},
    quantizer::{COUNTERS, LoadedCounters, Quantizer},
    recipe::WeightRole,
};

pub fn load_model<M: Module>(contents: &Contents, model: M, names: &NameMap) -> Result<M> {
    let states = layer_states(contents, &parameters(&model), names)?;
    let is_adapted = states.values().any(|state| state.parts.lora.is_some());
    // Adapters and quantizers add parameters, so they are listed again.
    let model = LayerStates(states).attach(model);
    let parameters = parameters(&model);
    let sources = sources(contents, &parameters, names)?;
    if !names.allows_unused {
        check_all_used(contents, &sources)?;
    }
    let layout = |param: &Parameter| {
        let role = param.float.as_ref()?.state.as_ref()?.role;
        Some((param.name.clone(), matrix(sources.get(&param.name)?.entry, role)?))
    };
    let packed = parameters.iter().filter_map(layout).collect();
    let shapes = parameters.into_iter().map(|param| (param.name, param.shape)).collect();
    let mut loader = Loader {
        keeps_types: contents.keeps_types,
        is_adapted,
        sources,
        shapes,
        packed,
        path: Vec::new(),
        weights: HashMap::new(),
        floats: HashMap::new(),
        pending: None,
        counters: None,
        failure: None,
    };
    let model = model.map(&mut loader);
    let settle =
        |_: &str, quantizer: &mut Quantizer| _ = quantizer.is_settled().then(|| quantizer.settle());
    loader.failure.map_or_else(|| Ok(edit_all(model, settle)), Err)
}

/// The state of each quantized layer, without its packed weight, so that nothing large is read
/// before all checks have passed.
fn layer_states(
    contents: &Contents,
    parameters: &[Parameter],
    names: &NameMap,
) -> Result<HashMap<String, LayerState>> {
    let floats = || parameters.iter().filter_map(|param| Some((param, param.float.as_ref()?)));
    let taken = |param: &Parameter, kind: &String| {
        Error::Reparameterized { found: kind.clone() }.of_weight(&param.name)
    };
    for (param, float) in floats().filter(|(param, _)| names.file_name(&param.name).is_some()) {
        if let Some(name) = float.state.as_ref().and(float.reparameterized.as_ref()) {
            return Err(taken(param, name));
        }
    }
    let (sources, recipe) =
        (sources(contents, parameters, names)?, contents.recipe.clone().map(Arc::new));
    let mut states = HashMap::new();
    for (param, float) in floats() {
        let Some(&Source { entry, swapped }) = sources.get(&param.name) else { continue };
        let extras = &entry.extras;
        let known = float.role.or_else(|| role_in_file(entry));
        // `extras.dtype` marks a parameter that was saved packed, even outside a known layer.
        let kind = if entry.shape.len() > 2 { LayerKind::Conv } else { LayerKind::Embedding };
        let other = WeightRole { kind, swapped, has_qforward: false };
        let role = WeightRole { swapped, ..known.unwrap_or(other) };
        let is_packed =
            matrix(entry, role).is_some() && (known.is_some() || extras.dtype.is_some());
        if !is_packed && extras.input.is_none() && extras.output.is_none() {
            continue;
        }
        float.reparameterized.iter().try_for_each(|name| Err(taken(param, name)))?;
        let [input, output] = [&extras.input, &extras.output].map(|settings| {
            let made =
                settings.clone().map(|settings| activation_quantizer(settings, &param.device));
            made.transpose().map_err(|error| error.of_tensor(&entry.name))
        });
        let lora = extras
            .adapter
            .filter(|_| is_packed && is_adaptable(role) && param.shape.len() == 2)
            .map(|config| adapter(config, role.matrix_shape(&param.shape), &param.device));
        let parts = Parts { input: input?, output: output?, lora, ..Parts::default() };
        states.insert(param.name.clone(), LayerState::new(role, recipe.clone(), parts));
    }
    Ok(states)
}

/// What the file says of a bare parameter. Experts would take too much memory in floats, so their
/// name is enough.
fn role_in_file(entry: &Entry) -> Option<WeightRole> {
    let experts = (entry.layer_kind() == LayerKind::Experts).then_some(Role::Experts);
    entry.extras.role.or(experts)?.of_rank(entry.shape.len())
}

/// The layout of a packed tensor as a matrix with a row for each output, if it can be that.
fn matrix(entry: &Entry, role: WeightRole) -> Option<Layout> {
    let layout = entry.layout().filter(|_| entry.shape.len() > 1)?;
    let shape = WeightRole { swapped: false, ..role }.matrix_shape(&entry.shape);
    // A column order or a transform belongs to the stored columns, so it rules out a reshape.
    let is_fixed = entry.is_reordered() || entry.transform().is_some();
    layout.reshape(&shape).ok().filter(|_| !is_fixed || layout.shape() == shape)
}

/// Keeps the words if it can, as for a stack of experts: `Packed::reshape` moves each code.
fn reshaped(packed: Packed, layout: &Layout) -> Result<Packed> {
    if packed.layout().shape() == layout.shape() {
        return Ok(packed);
    }
    if !packed.layout().shares_words_with(layout) {
        return Ok(packed.reshape(layout.shape())?);
    }
    let (codes, params) = packed.into_words();
    Ok(Packed::from_words(layout.clone(), codes, params)?)
}

/// Its factors are lazy, because the file's rank has not been checked yet.
fn adapter(
    Adapter { rank, scale }: Adapter,
    [outputs, inputs]: [usize; 2],
    device: &Device,
) -> LoraAdapter {
    let [a, b] = [[inputs, rank], [rank, outputs]].map(|shape| {
        let init = move |device: &Device, _| Tensor::zeros(shape, device);
        Param::uninitialized(ParamId::new(), init, device.clone(), true, shape.into())
    });
    LoraAdapter { a, b, scale }
}

struct Loader<'a> {
    keeps_types: bool,
    /// If so, every other parameter is frozen, as it was when the adapters were added.
    is_adapted: bool,
    sources: Sources<'a>,
    shapes: HashMap<String, Vec<usize>>,
    /// The matrix of each parameter that is loaded packed.
    packed: HashMap<String, Layout>,
    path: Vec<String>,
    /// What was loaded, so that ties stay one tensor.
    weights: HashMap<&'a str, PackedWeight>,
    floats: HashMap<(&'a str, ParamId, bool), Box<dyn Any>>,
    /// The weight just loaded, waiting for its layer's state, which Burn visits next.
    pending: Option<PackedWeight>,
    /// Likewise for a quantizer.
    counters: Option<Vec<i32>>,
    failure: Option<Error>,
}

impl<'a> Loader<'a> {
    /// Calls `load` if the parameter has a source and nothing has failed. Else returns `param`.
    fn load<P: Clone>(
        &mut self,
        param: P,
        load: impl FnOnce(&mut Self, P, &str, Source<'a>) -> Result<P>,
    ) -> P {
        let name = self.path.join(".");
        let Some(&source) = self.sources.get(&name).filter(|_| self.failure.is_none()) else {
            return param;
        };
        let loaded = load(self, param.clone(), &name, source);
        source.entry.release();
        loaded.unwrap_or_else(|error| {
            self.failure = Some(error.of_tensor(&source.entry.name));
            param
        })
    }

    fn float_type<const D: usize>(&self, param: &Param<Tensor<D>>, entry: &Entry) -> DType {
        let stored = entry
            .extras
            .dtype
            .or(entry.dtype())
            .filter(|&dtype| self.keeps_types && plain::is_float(dtype));
        let current = || param.is_initialized().then(|| param.dtype()).filter(DType::is_float);
        let usual = || param.lazy_device().settings().float_dtype.into();
        stored.and_then(plain::to_burn).or_else(current).unwrap_or_else(usual)
    }

    fn packed<const D: usize>(
        &mut self,
        param: Param<Tensor<D>>,
        name: &str,
        source: Source<'a>,
    ) -> Result<Param<Tensor<D>>> {
        let (Source { entry, swapped }, device) = (source, param.lazy_device());
        let (dtype, layout) = (self.float_type(&param, entry), self.packed[name].clone());
        Target::new(&device, &layout)?.floats("its type", &[1], dtype)?;
        ensure_fuser(&device)?;
        let weight = match self.weights.get(entry.owner()) {
            Some(weight) => weight.clone().to_device(&device),
            None => {
                let Weight { packed, columns } = entry.weight()?.checked()?;
                let transform = entry.transform().map(|transform| transform.to_device(&device));
                PackedWeight::reordered(
                    PackedTensor::from_host(reshaped(packed, &layout)?, &device)?,
                    columns.as_deref(),
                )
                .transformed(transform.unwrap_or_default())
            }
        };
        self.weights.insert(entry.owner(), weight.clone());
        let empty = placeholder::shape_only(&self.shapes[name], &device, dtype);
        Ok(with_placeholder(name, with_values(param, empty), self.pending.insert(weight), swapped))
    }

    fn floats<const D: usize>(
        &mut self,
        param: Param<Tensor<D>>,
        name: &str,
        source: Source<'a>,
    ) -> Result<Param<Tensor<D>>> {
        let (Source { entry, swapped }, device) = (source, param.lazy_device());
        let key = (entry.owner(), param.id, swapped);
        if let Some(tied) =
            self.floats.get(&key).and_then(|loaded| loaded.downcast_ref::<Param<Tensor<D>>>())
        {
            return Ok(tied.clone());
        }
        let dtype = self.float_type(&param, entry);
        let target = Target::new(&device, &Layout::new(&Scheme::f16(), &[1])?)?;
        target.floats("its values", &entry.shape, dtype)?;
        let mut values = upload::<D>(entry, &device, dtype)?;
        if swapped {
            values = values.swap_dims(0, 1);
            // Flex would copy a transposed weight on every call, and strides change how a saved
            // model's sums round. Flattening copies it once.
            if is_host(&device) || self.keeps_types {
                let shape = values.dims();
                values = values.flatten::<1>(0, D - 1).reshape(shape);
            }
        }
        let mut param = with_values(param, values.detach());
        if self.is_adapted && !name.contains(".quantized.lora.") {
            param = param.set_require_grad(false);
        }
        self.floats.insert(key, Box::new(param.clone()));
        Ok(param)
    }
}

/// A large tensor of `f32` goes to a device in pieces, whose memory the host can use again. Mapping
/// new memory for all of it would take longer than the copy.
fn upload<const D: usize>(entry: &Entry, device: &Device, dtype: DType) -> Result<Tensor<D>> {
    const PIECE: usize = 1 << 21;
    let count = entry.elements();
    if is_host(device) || dtype != DType::F32 || count <= PIECE {
        return Ok(Tensor::from_data(data(entry)?.convert_dtype(dtype), (device, dtype)));
    }
    let decoder = entry.decoder()?;
    let size = PIECE.next_multiple_of(decoder.piece_len());
    let mut all = Tensor::<1>::empty([count], (device, dtype));
    for start in (0..count).step_by(size) {
        let range = start..count.min(start + size);
        let piece = TensorData::new(decoder.read(range.clone())?.into_owned(), [range.len()]);
        all = all.slice_assign(range, Tensor::from_data(piece, (device, dtype)));
    }
    Ok(all.reshape(burn::tensor::Shape::from(entry.shape.clone())))
}

/// A scalar gets one axis, because Burn has no tensor without one.
fn data(entry: &Entry) -> Result<TensorData> {
    let shape = if entry.shape.is_empty() { vec![1] } else { entry.shape.clone() };
    Entry { shape, ..entry.clone() }.values()
}

/// Burn would panic on an integer that the type cannot hold.
fn check_fits(entry: &Entry, dtype: DType) -> Result<()> {
    let ((stored, bytes), span) = (entry.bytes()?, 1i128 << (8 * dtype.size()));
    let range = if dtype.is_uint() { 0..span } else { -span / 2..span / 2 };
    let unfit =
        plain::integers(stored, &bytes).and_then(|mut all| all.find(|x| !range.contains(x)));
    let expected = format!("values that fit {}", dtype.name());
    unfit.map_or(Ok(()), |value| Err(Error::malformed("its data", expected, value.to_string())))
}

/// Replaces a parameter's values without running its initializer. It keeps its id, its mappers and
/// its `require_grad`.
fn with_values<const D: usize>(param: Param<Tensor<D>>, values: Tensor<D>) -> Param<Tensor<D>> {
    let (id, device) = (param.id, param.lazy_device());
    let param = if param.is_initialized() {
        param
    } else {
        let empty = placeholder::shape_only(&param.lazy_shape(), &device, values.dtype());
        param.transform_for_load(empty, id)
    };
    param.map(|old| if old.is_require_grad() { values.require_grad() } else { values })
}

impl ModuleMapper for Loader<'_> {
    fn enter_module(&mut self, name: &str, container: &str) {
        state_access::with(container, |state: &mut LayerState| {
            state.parts.packed = self.pending.take().or(state.parts.packed.take());
        });
        state_access::with(container, |LoadedCounters(slot)| *slot = self.counters.take());
        self.path.push(name.into());
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.pop();
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        self.load(param, |loader, param, name, source| match loader.packed.contains_key(name) {
            true => loader.packed(param, name, source),
            false => loader.floats(param, name, source),
        })
    }

    fn map_int<const D: usize>(&mut self, param: Param<Tensor<D, Int>>) -> Param<Tensor<D, Int>> {
        self.load(param, |loader, param, _, source| {
            let (data, device) = (data(source.entry)?, param.lazy_device());
            let is_kept =
                loader.keeps_types && data.dtype().is_int() && device.supports_dtype(data.dtype());
            let dtype = if is_kept { data.dtype() } else { device.settings().int_dtype.into() };
            check_fits(source.entry, dtype)?;
            let are_counters = loader.path.last().is_some_and(|name| name == COUNTERS);
            loader.counters = are_counters.then(|| data.iter().collect());
            let values = Tensor::from_data(data.convert_dtype(dtype), (&device, dtype));
            Ok(param.map(|_| values))
        })
    }

    fn map_bool<const D: usize>(
        &mut self,
        param: Param<Tensor<D, Bool>>,
    ) -> Param<Tensor<D, Bool>> {
        self.load(param, |_, param, _, source| {
            let values =
                Tensor::from_data(data(source.entry)?.convert::<bool>(), &param.lazy_device());
            Ok(param.map(|_| values))
        })
    }
}
