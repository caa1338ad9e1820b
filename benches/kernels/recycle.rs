//! Keeps large buffers for reuse, as a GPU's memory pool does.
//!
//! Otherwise every output on the host would be new pages, and the figures would be the operating
//! system's.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    sync::{Mutex, PoisonError},
};

const LARGE: usize = 1 << 20;

/// The latest buffers to be freed, by address.
struct Recycling(Mutex<[Option<(usize, Layout)>; 32]>);

#[global_allocator]
static HEAP: Recycling = Recycling(Mutex::new([None; 32]));

impl Recycling {
    fn take(&self, layout: Layout) -> Option<*mut u8> {
        if layout.size() < LARGE {
            return None;
        }
        let mut kept = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let found = kept.iter_mut().find_map(|slot| slot.take_if(|buffer| buffer.1 == layout));
        found.map(|(address, _)| address as *mut u8)
    }

    /// Returns the buffer that there is no room for.
    fn keep(&self, buffer: (usize, Layout)) -> Option<(usize, Layout)> {
        let mut kept = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let free = kept.iter().position(Option::is_none).unwrap_or(kept.len() - 1);
        kept[..=free].rotate_right(1);
        kept[0].replace(buffer)
    }
}

// SAFETY: a kept buffer came from the system, and is handed out once, for its own layout.
unsafe impl GlobalAlloc for Recycling {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        self.take(layout).unwrap_or_else(|| unsafe { System.alloc(layout) })
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        let buffer = (pointer as usize, layout);
        let spare = if layout.size() < LARGE { Some(buffer) } else { self.keep(buffer) };
        if let Some((address, layout)) = spare {
            // SAFETY: the system gave it for this layout, and nothing holds it any more.
            unsafe { System.dealloc(address as *mut u8, layout) }
        }
    }
}
