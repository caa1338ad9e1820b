//! Measures the memory that is really held, rather than adding up sizes.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use burn::tensor::Device;

struct Counting {
    held: AtomicUsize,
    peak: AtomicUsize,
}

impl Counting {
    fn add(&self, bytes: usize) {
        let held = self.held.fetch_add(bytes, Relaxed) + bytes;
        if held > self.peak.load(Relaxed) {
            self.peak.fetch_max(held, Relaxed);
        }
    }
}

#[global_allocator]
static HEAP: Counting = Counting { held: AtomicUsize::new(0), peak: AtomicUsize::new(0) };

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.add(layout.size());
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        self.add(layout.size());
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        self.held.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// The bytes in use in the device's pool, or on the heap for a device that has none.
pub fn in_use(device: &Device) -> anyhow::Result<usize> {
    device.sync()?;
    Ok(device
        .memory_pool_usage()
        .map_or(HEAP.held.load(Relaxed), |usage| usage.bytes_in_use as usize))
}

/// Also returns how far the heap rose above its start.
pub fn with_heap_rise<T>(work: impl FnOnce() -> T) -> (T, usize) {
    let start = HEAP.held.load(Relaxed);
    HEAP.peak.store(start, Relaxed);
    (work(), HEAP.peak.load(Relaxed) - start)
}
