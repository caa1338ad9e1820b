//! The instructions of NVIDIA's Hopper GPUs that CubeCL does not offer, as inline PTX.

mod panels;
mod product;
#[cfg(feature = "cuda")]
mod ptx;
mod ring;

use cubecl::{ir::pliron::value::Value, prelude::*};

#[cfg(feature = "cuda")]
use self::ptx::emit;
pub(super) use self::{
    panels::{
        await_copies, end_copies, global_start, new_panels, place, publish_panels, shared_start,
        start_copy,
    },
    product::{add_bytes, byte_signs, load_weights, multiply, nearest_e4m3, product_now},
    ring::Ring,
};

/// Whether kernels on this device may call the functions here.
pub(super) fn is_present(client: &Client) -> bool {
    // CubeCL's other compiler for CUDA, through C++, does not know our operation.
    #[cfg(feature = "cuda")]
    let takes_ptx =
        matches!(cubecl::cuda::CudaCompiler::default(), cubecl::cuda::CudaCompiler::Llvm(_));
    #[cfg(not(feature = "cuda"))]
    let takes_ptx = false;
    takes_ptx && client.properties().identity.fingerprint == "ptx_sm90"
}

#[cfg(not(feature = "cuda"))]
fn emit(_: &Scope, _: &str, _: &[Value], _: &[Value]) -> Vec<Value> {
    unreachable!("only CUDA has Hopper devices")
}

fn registers(first: usize, count: usize) -> String {
    let names: Vec<_> = (first..first + count).map(|index| format!("${index}")).collect();
    format!("{{{}}}", names.join(", "))
}

fn pointer<E: CubePrimitive>(scope: &Scope, values: &SliceExpand<E>) -> Value {
    // SAFETY: this points to a value that the scope keeps.
    unsafe { *values.__expand_as_ptr_method(scope) }.value(scope)
}

fn values<T: Scalar>(scope: &Scope, sequence: &SequenceExpand<T>) -> Vec<Value> {
    sequence.iter_cloned().map(|value| value.read_value(scope)).collect()
}

fn sequence<T: Scalar>(scope: &Scope, values: Vec<Value>) -> SequenceExpand<T> {
    let mut sequence = Sequence::<T>::__expand_new(scope);
    values.into_iter().for_each(|value| sequence.__expand_push_method(scope, value.into()));
    sequence
}
