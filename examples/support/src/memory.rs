//! Measures the memory that is really held, rather than adding up sizes.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use burn::tensor::Device;

static HELD: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

/// The functions here see the heap only if this is the program's `#[global_allocator]`.
pub struct CountingAllocator;

fn count(bytes: usize) {
    let held = HELD.fetch_add(bytes, Relaxed) + bytes;
    if held > PEAK.load(Relaxed) {
        PEAK.fetch_max(held, Relaxed);
    }
}

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size());
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size());
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HELD.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// The bytes in use in the device's pool, or on the heap for a device that has none.
pub fn in_use(device: &Device) -> anyhow::Result<usize> {
    device.sync()?;
    Ok(device.memory_pool_usage().map_or(HELD.load(Relaxed), |usage| usage.bytes_in_use as usize))
}

/// Also returns how far the heap rose above its start.
pub fn with_heap_rise<T>(work: impl FnOnce() -> T) -> (T, usize) {
    let start = HELD.load(Relaxed);
    PEAK.store(start, Relaxed);
    (work(), PEAK.load(Relaxed) - start)
}
