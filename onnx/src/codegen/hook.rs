//! The burn-onnx hook that writes the code and the fields of the plan's calls.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::{Arc, OnceLock},
};

use burn_onnx::ext::{
    ArgType, Argument, CodegenContext, CustomNode, CustomOp, DType, Field, PackTensor,
    ProcessError, TensorType, arg_to_ident,
    proc_macro2::{Literal, TokenStream},
    quote::{format_ident, quote},
};

use crate::plan::{Call, DOMAIN, INDEX, Layer, Linear, OPERATOR, Plan};

type Result<T> = std::result::Result<T, ProcessError>;

#[derive(Clone)]
pub struct Hook {
    pub plan: Arc<Plan>,
    /// For each call, the path of its field, once burn-onnx has split the model into submodules.
    pub paths: Arc<[OnceLock<String>]>,
    /// Differs from one model to another.
    pub seed: u64,
}

impl Hook {
    fn index(node: &CustomNode) -> usize {
        node.attrs.get_i64(INDEX).expect("`Plan::call` sets it") as usize
    }

    fn call(&self, node: &CustomNode) -> &Call {
        &self.plan.calls[Self::index(node)]
    }

    fn linear(&self, linear: &Linear, input: TokenStream) -> TokenStream {
        let (field, has_gelu) = (format_ident!("{}", linear.layer.name), linear.has_gelu);
        let input = match linear.quantizes_input && self.plan.integer_weight(linear).is_none() {
            true => quote!(packed::fake_quantize_dynamic(#input)),
            false => input,
        };
        match self.plan.is_table(linear.layer.weight) {
            true => quote!(self.#field.forward(#input, #has_gelu)),
            false => quote!(packed::linear(&self.#field, #input, #has_gelu)),
        }
    }

    fn lookup(&self, layer: &Layer, ids: &Argument, value: TokenStream) -> TokenStream {
        let (field, weight) = (format_ident!("{}", layer.name), &self.plan.weights[layer.weight]);
        let on_device = |ids| quote!(Tensor::<1, burn::tensor::Int>::from_data(#ids, &self.device));
        let tensor = match ids.ty {
            ArgType::ScalarNative(_) => on_device(quote!([i64::from(#value)])),
            ArgType::Shape(_) => on_device(value),
            _ => value,
        };
        let (rank, dtype) = (number(id_shape(ids).len() + 1), float_type(weight.dtype));
        quote!(packed::lookup::<_, #rank>(&self.#field, #tensor).cast(#dtype))
    }
}

impl CustomOp for Hook {
    fn op_type(&self) -> &str {
        OPERATOR
    }

    fn domain(&self) -> &str {
        DOMAIN
    }

    fn infer_output_types(&self, node: &CustomNode) -> Result<Vec<ArgType>> {
        let weight = |layer: &Layer| &self.plan.weights[layer.weight];
        let (dtype, shape) = match self.call(node) {
            Call::Linear(Linear { layer, .. }) => {
                let (mut shape, [outputs, inputs]) = (shape(&node.inputs[0]), weight(layer).shape);
                if shape.pop().is_none_or(|width| width.is_some_and(|width| width != inputs)) {
                    let expected = format!("{inputs} inputs for `{}`", layer.name);
                    let actual = node.inputs[0].ty.to_string();
                    return Err(ProcessError::TypeMismatch { expected, actual });
                }
                (node.inputs[0].ty.elem_type(), [shape, vec![Some(outputs)]].concat())
            }
            Call::Lookup(layer) => {
                let width = Some(weight(layer).shape[1]);
                (weight(layer).dtype, [id_shape(&node.inputs[0]), vec![width]].concat())
            }
            Call::Decode(layer, shape) => {
                (weight(layer).dtype, shape.iter().copied().map(Some).collect())
            }
            _ => return Ok(vec![node.inputs[0].ty.clone()]),
        };
        Ok(vec![ArgType::Tensor(TensorType::new(dtype, shape.len(), Some(shape)))])
    }

    fn forward(&self, node: &CustomNode, ctx: &mut CodegenContext<'_, '_>) -> Result<TokenStream> {
        let inputs: Vec<_> = node.inputs.iter().map(|input| ctx.arg(input)).collect();
        let input = inputs.first().cloned().unwrap_or_default();
        let value = match self.call(node) {
            Call::Linear(linear) => self.linear(linear, input),
            Call::Lookup(layer) => self.lookup(layer, &node.inputs[0], input),
            Call::Decode(layer, shape) => {
                let (field, shape) =
                    (format_ident!("{}", layer.name), shape.iter().copied().map(number));
                let dtype = float_type(self.plan.weights[layer.weight].dtype);
                quote!(self.#field.weight.val().reshape([#(#shape),*]).cast(#dtype))
            }
            Call::FakeQuantize { scale, steps: [low, high] } => match node.inputs[0].ty {
                ArgType::ScalarNative(_) => {
                    quote!((#input / #scale).round_ties_even().clamp(#low, #high) * #scale)
                }
                _ => quote!(packed::fake_quantize(#input, #scale, [#low, #high])),
            },
            Call::FakeQuantizeDynamic => quote!(packed::fake_quantize_dynamic(#input)),
            Call::LayerNorm { epsilon } => quote!(packed::layer_norm(#(#inputs),*, #epsilon)),
            Call::Gelu => quote!(burn::tensor::activation::gelu(#input)),
        };
        let output = arg_to_ident(&node.outputs[0]);
        Ok(quote!(let #output = #value;))
    }

    fn field(&self, node: &CustomNode) -> Result<Option<Field>> {
        let call = self.call(node);
        let Some(layer) = call.layer() else { return Ok(None) };
        let [rows, cols] = self.plan.weights[layer.weight].shape.map(number);
        // Burn knows tied weights by their id.
        let id = match self.plan.users(layer.weight).count() {
            1 => quote!(None),
            _ => {
                let mut hasher = DefaultHasher::new();
                (self.seed, layer.weight).hash(&mut hasher);
                let id = hasher.finish();
                quote!(Some(#id))
            }
        };
        let (ty, init) = match call {
            Call::Linear(Linear { bias, .. }) => {
                let has_bias = bias.is_some();
                let arguments = quote!([#rows, #cols], #has_bias, #id, device);
                match self.plan.is_table(layer.weight) {
                    true => (quote!(packed::TiedHead), quote!(packed::TiedHead::new(#arguments))),
                    false => (quote!(burn::nn::Linear), quote!(packed::new_linear(#arguments))),
                }
            }
            _ => (
                quote!(burn::nn::Embedding),
                quote!(packed::new_table([#rows, #cols], #id, device)),
            ),
        };
        let name = format_ident!("{}", layer.name);
        Ok(Some(Field::new(&layer.name, ty, quote!(let #name = #init;))))
    }

    /// Gives none, because burn-onnx's file cannot hold a packed tensor.
    fn collect_tensors(&self, node: &CustomNode, path: &str) -> Result<Vec<PackTensor>> {
        self.paths[Self::index(node)].get_or_init(|| path.into());
        Ok(Vec::new())
    }
}

fn shape(value: &Argument) -> Vec<Option<usize>> {
    match &value.ty {
        ArgType::Tensor(tensor) => {
            let known = tensor.static_shape.clone().filter(|shape| shape.len() == tensor.rank);
            known.unwrap_or_else(|| vec![None; tensor.rank])
        }
        _ => Vec::new(),
    }
}

fn id_shape(ids: &Argument) -> Vec<Option<usize>> {
    if let ArgType::Shape(length) = ids.ty { vec![Some(length)] } else { shape(ids) }
}

fn number(value: usize) -> Literal {
    Literal::usize_unsuffixed(value)
}

fn float_type(dtype: DType) -> TokenStream {
    let name = format_ident!("{}", format!("{dtype:?}"));
    quote!(burn::tensor::DType::#name)
}
