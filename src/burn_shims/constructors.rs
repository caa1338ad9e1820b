//! Runs the module's static constructors once.
//!
//! CubeCL's compiler has many. Unless some code calls them, the linker runs them all at the start
//! of every exported function, including those that pass each JavaScript object.

use wasm_bindgen::prelude::wasm_bindgen;

unsafe extern "C" {
    fn __wasm_call_ctors();
}

#[wasm_bindgen(start, private)]
fn run_constructors_for_cubecl() {
    // SAFETY: the linker defines it, and would otherwise call it itself.
    unsafe { __wasm_call_ctors() }
}
