//! Allocating buffers, and asking memory for data ahead of its use.

use std::ops::{Deref, DerefMut};

use bytemuck::Pod;

use super::pool::Disjoint;

const LINE: usize = 64;

/// Asks for the cache line at `address`, which need not be valid. The processor's own prefetcher
/// stops at every page.
#[inline(always)]
pub(crate) fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch reads nothing that the program can see, and cannot fault.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

#[inline(always)]
pub(crate) fn prefetch_all<T>(values: &[T]) {
    for line in 0..size_of_val(values).div_ceil(LINE) {
        prefetch(values.as_ptr().wrapping_byte_add(line * LINE));
    }
}

/// Zeroed floats that start on a cache line, so that no vector of them straddles two.
#[derive(Default)]
pub(crate) struct Aligned {
    values: Vec<f32>,
    start: usize,
}

impl Aligned {
    /// At least `count` of them, in whole cache lines.
    pub fn new(count: usize) -> Self {
        let (line, count) = (LINE / 4, count.next_multiple_of(LINE / 4));
        let mut values = vec![0.0; count + line];
        let start = values.as_ptr().addr().wrapping_neg() % LINE / 4;
        values.truncate(start + count);
        Self { values, start }
    }

    /// Its vectors, `N` at a time. A `Vec` of them would be aligned only to a float.
    #[inline(always)]
    pub fn vectors<V: Pod, const N: usize>(&self) -> &[[V; N]] {
        bytemuck::cast_slice(self).as_chunks().0
    }

    #[inline(always)]
    pub fn vectors_mut<V: Pod, const N: usize>(&mut self) -> &mut [[V; N]] {
        bytemuck::cast_slice_mut(self).as_chunks_mut().0
    }
}

impl Deref for Aligned {
    type Target = [f32];

    #[inline(always)]
    fn deref(&self) -> &[f32] {
        &self.values[self.start..]
    }
}

impl DerefMut for Aligned {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.values[self.start..]
    }
}

/// A new output, which `fill` shares among tasks. Each part is cleared only as a task takes it, as
/// clearing all of it first would take as long as filling it.
///
/// # Safety
///
/// Unless it fails, `fill` must take every part of the output.
pub(crate) unsafe fn new_output<T: Pod, R, E>(
    count: usize,
    fill: impl FnOnce(Disjoint<'_, T>) -> Result<R, E>,
) -> Result<(Vec<T>, R), E> {
    let mut values = Vec::with_capacity(count);
    let place = &mut values.spare_capacity_mut()[..count];
    // Faulting in small pages, too, takes longer than filling them.
    #[cfg(target_os = "linux")]
    {
        const HUGE_PAGE: usize = 2 << 20;
        let start = place.as_mut_ptr().cast::<u8>();
        let skipped = start.align_offset(HUGE_PAGE);
        let length = size_of_val(place).saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
        if length > 0 {
            // SAFETY: the range is inside the buffer, and the advice changes none of its contents.
            unsafe { libc::madvise(start.add(skipped).cast(), length, libc::MADV_HUGEPAGE) };
        }
    }
    let result = fill(Disjoint::uninitialized(place))?;
    // SAFETY: by the caller's promise, every value has been written.
    unsafe { values.set_len(count) };
    Ok((values, result))
}
