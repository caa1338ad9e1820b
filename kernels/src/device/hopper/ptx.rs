//! Inline PTX. CubeCL's LLVM compiler has none, so this adds an operation and its lowering.

use cubecl::ir::{
    AddressSpace, Scope,
    interfaces::side_effects::{MemoryEffect, MemoryEffectsOp},
    prelude::*,
};
use cubecl_llvm::shared::to_llvm::{
    ToLLVMDialect, insert::insert, prelude::TypedExt, ty::cube_type_to_llvm,
};
use pliron::builtin::attributes::StringAttr;
use pliron_llvm::{
    llvm_attrs::{LlvmAttrValue, LlvmAttributesAttr},
    ops::{ExtractValueOp, InlineAsmOp},
    types::{StructLayout, StructType, VoidType},
};

#[pliron_op(
    name = "cubequant.ptx",
    format,
    attributes = (cubequant_ptx_text: StringAttr, cubequant_ptx_constraints: StringAttr),
    verifier = "succ"
)]
struct PtxOp;

/// Runs `text`, whose `$0` and on are `updated` and then `inputs`, and returns the updated values.
/// It may touch any shared memory, and read through a pointer among the inputs.
pub(super) fn emit(scope: &Scope, text: &str, updated: &[Value], inputs: &[Value]) -> Vec<Value> {
    let ctx = scope.ctx_mut();
    let class = |value: &Value| {
        if value.is_ptr(ctx) || value.is_int_of_width(ctx, 64) { "l" } else { "r" }.to_owned()
    };
    let constraints: Vec<_> = (updated.iter().map(|value| format!("={}", class(value))))
        .chain(inputs.iter().map(class))
        .chain((0..updated.len()).map(|tied| tied.to_string()))
        .chain(["~{memory}".to_owned()])
        .collect();
    let types = updated.iter().map(|value| value.get_type(ctx)).collect();
    let operands = [inputs, updated].concat();
    let op = Operation::new(ctx, PtxOp::get_concrete_op_info(), types, operands, vec![], 0);
    let ptx = PtxOp { op };
    ptx.set_attr_cubequant_ptx_text(ctx, text.to_owned().into());
    ptx.set_attr_cubequant_ptx_constraints(ctx, constraints.join(",").into());
    scope.register(&ptx);
    op.results(scope.ctx())
}

#[op_interface_impl]
impl MemoryEffectsOp for PtxOp {
    fn memory_effects(&self, ctx: &Context) -> Vec<MemoryEffect> {
        let pointers = self.op.operands(ctx).into_iter().filter(|value| value.is_ptr(ctx));
        let shared = [MemoryEffect::ReadAllInSpace, MemoryEffect::WriteAllInSpace];
        pointers.map(MemoryEffect::Read).chain(shared.map(|on| on(AddressSpace::Shared))).collect()
    }
}

#[op_interface_impl]
impl ToLLVMDialect for PtxOp {
    fn rewrite(
        &self,
        ctx: &mut Context,
        rewriter: &mut DialectConversionRewriter,
        _: &OperandsInfo,
    ) -> Result<()> {
        let results = self.op.results(ctx);
        let types: Vec<_> =
            results.iter().map(|value| cube_type_to_llvm(ctx, value.get_type(ctx))).collect();
        let returned = match types[..] {
            [] => VoidType::get(ctx).into(),
            [only] => only,
            _ => StructType::get_unnamed(ctx, (types, StructLayout::Unpacked)).into(),
        };
        let [text, constraints] =
            [self.get_attr_cubequant_ptx_text(ctx), self.get_attr_cubequant_ptx_constraints(ctx)]
                .map(|attribute| attribute.expect("`emit` sets both").as_str().to_owned());
        let operands = self.op.operands(ctx);
        let call = InlineAsmOp::new(ctx, returned, operands, &text, &constraints, true);
        // Planes run these together, so LLVM must not copy one into both sides of a branch.
        let mut attributes = LlvmAttributesAttr::new();
        attributes.set("convergent", LlvmAttrValue::Unit);
        call.set_attr_llvm_inline_asm_attrs(ctx, attributes);
        let whole = insert(ctx, rewriter, &call);
        let mut values = Vec::new();
        for index in 0..results.len() as u32 {
            values.push(if results.len() == 1 {
                whole
            } else {
                let field = ExtractValueOp::new(ctx, whole, vec![index])?;
                insert(ctx, rewriter, &field)
            });
        }
        rewriter.replace_operation_with_values(ctx, self.op, values);
        Ok(())
    }
}
