//! A Flex tensor whose bytes are made when they are first read.

use std::{
    mem::MaybeUninit,
    sync::{Arc, OnceLock, Weak},
};

use burn::tensor::{DType, Shape};
use burn_flex::{FlexTensor, Layout};
use burn_std::{AccessError, AccessPolicy, AllocationController, AllocationProperty, Bytes};

type Decode = Box<dyn Fn() -> Bytes + Send + Sync>;

/// A weak reference keeps another tensor from reusing the address, and makes Flex move the bytes to
/// a new allocation before it writes to them.
#[derive(Debug, Default)]
pub(super) struct Made(Vec<(Weak<Bytes>, Layout)>);

impl Made {
    pub fn add(&mut self, shape: Shape, dtype: DType, decode: Decode) -> FlexTensor {
        let length = shape.num_elements() * dtype.size();
        let lazy = Lazy { decode, length, align: dtype.size(), bytes: OnceLock::new() };
        // SAFETY: `Lazy` gives `length` initialized bytes, and is `Send` and `Sync`.
        let bytes = Arc::new(unsafe { Bytes::from_controller(Box::new(lazy), length) });
        let layout = Layout::contiguous(shape);
        self.0.retain(|(bytes, _)| bytes.strong_count() > 0);
        self.0.push((Arc::downgrade(&bytes), layout.clone()));
        FlexTensor::from_arc(bytes, layout, dtype)
    }

    pub fn has(&self, tensor: &FlexTensor) -> bool {
        let address = Arc::as_ptr(&tensor.data_arc());
        self.0.iter().any(|(bytes, layout)| bytes.as_ptr() == address && layout == tensor.layout())
    }
}

struct Lazy {
    decode: Decode,
    length: usize,
    align: usize,
    bytes: OnceLock<Bytes>,
}

impl Lazy {
    fn bytes(&self) -> &Bytes {
        // Not under the cell's lock: while decoding waits, Rayon may start another reader.
        self.bytes.get().unwrap_or_else(|| {
            let bytes = (self.decode)();
            assert_eq!(bytes.len(), self.length, "a weight decodes to its own shape and type");
            self.bytes.get_or_init(|| bytes)
        })
    }
}

impl AllocationController for Lazy {
    fn alloc_align(&self) -> usize {
        self.align
    }

    fn property(&self) -> AllocationProperty {
        AllocationProperty::Other
    }

    fn capacity(&self) -> usize {
        self.length
    }

    fn memory(&self, _: AccessPolicy) -> Result<&[MaybeUninit<u8>], AccessError> {
        // SAFETY: `MaybeUninit<u8>` has the layout of `u8`.
        Ok(unsafe { std::slice::from_raw_parts(self.bytes().as_ptr().cast(), self.length) })
    }

    unsafe fn memory_mut(
        &mut self,
        _: AccessPolicy,
    ) -> Result<&mut [MaybeUninit<u8>], AccessError> {
        self.bytes();
        let bytes = self.bytes.get_mut().expect("they were just made");
        // SAFETY: as above, and the caller writes only initialized bytes.
        Ok(unsafe { std::slice::from_raw_parts_mut(bytes.as_mut_ptr().cast(), self.length) })
    }
}
