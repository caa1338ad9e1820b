//! Keeping memory busy while a core computes.

use std::{
    mem::MaybeUninit,
    ops::{Deref, DerefMut},
    slice,
};

use bytemuck::Pod;
use pulp::Simd;

use super::pool::Disjoint;
use crate::host::simd::lanes::MAX_LANES;

const LINE: usize = 64;
/// The bytes of a store that bypasses the cache.
const QUAD: usize = 16;
/// An output this large would only push other data out of the cache.
const UNCACHED_BYTES: usize = 16 << 20;

/// Asks for the line at `address`, which need not be valid. The processor's own prefetcher stops
/// at every page.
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

/// Asks memory for coming values while a loop goes through its own. A processor drops prefetches
/// that come all at once.
#[derive(Clone, Copy)]
pub(crate) struct Ahead {
    next: *const f32,
    step: usize,
}

impl Ahead {
    /// The fewest values that are enough to be ahead by.
    pub const DISTANCE: usize = 2048;

    /// For the values from `start` on, which need not be there.
    #[inline(always)]
    pub fn new(values: &[f32], start: usize) -> Self {
        Self { next: values.as_ptr().wrapping_add(start), step: MAX_LANES }
    }

    /// For a loop through `values`, when those after them come next.
    #[inline(always)]
    pub fn after(values: &[f32]) -> Self {
        Self::new(values, values.len().max(Self::DISTANCE))
    }

    /// For a short loop and then a long one through the same `count` values, so that memory rests
    /// in neither.
    #[inline(always)]
    pub fn shared(self, count: usize) -> [Self; 2] {
        let (step, next) = (self.step / 4, self.next.wrapping_add(count / 4));
        [Self { step, ..self }, Self { next, step: self.step - step }]
    }

    /// A loop calls this as it passes some of its `lines`.
    #[inline(always)]
    pub fn ask(&mut self, lines: usize) {
        let is_sparse = 2 * self.step <= MAX_LANES;
        for line in 0..lines {
            if line % 2 == 0 || !is_sparse {
                prefetch(self.next.wrapping_add(line * self.step));
            }
        }
        self.next = self.next.wrapping_add(lines * self.step);
    }
}

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct CacheLine([f32; LINE / 4]);

/// Zeroed floats that start on a cache line, so that no vector of them straddles two.
pub(crate) struct Aligned(Vec<CacheLine>);

impl Aligned {
    /// At least `count` of them.
    pub fn new(count: usize) -> Self {
        Self(vec![CacheLine([0.0; LINE / 4]); count.div_ceil(LINE / 4)])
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
        // SAFETY: a line is floats with no padding.
        unsafe { slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len() * (LINE / 4)) }
    }
}

impl DerefMut for Aligned {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [f32] {
        // SAFETY: a line is floats with no padding.
        unsafe { slice::from_raw_parts_mut(self.0.as_mut_ptr().cast(), self.0.len() * (LINE / 4)) }
    }
}

/// A buffer that tasks fill piece by piece, and that is never read.
pub(crate) struct Sink<'a, T> {
    values: Disjoint<'a, MaybeUninit<T>>,
    bypasses_cache: bool,
}

impl<'a, T: Pod> Sink<'a, T> {
    fn new(values: &'a mut [MaybeUninit<T>]) -> Self {
        Self {
            bypasses_cache: size_of_val(values) >= UNCACHED_BYTES,
            values: Disjoint::new(values),
        }
    }

    pub fn over(values: &'a mut [T]) -> Self {
        Self::new(unwritten(values))
    }

    /// A new buffer, which is not cleared first.
    ///
    /// # Safety
    ///
    /// Unless it fails, `fill` must write every value.
    pub unsafe fn collect<E>(
        count: usize,
        fill: impl FnOnce(Sink<'_, T>) -> Result<(), E>,
    ) -> Result<Vec<T>, E> {
        let mut values = Vec::with_capacity(count);
        ask_for_huge_pages(values.spare_capacity_mut());
        fill(Sink::new(&mut values.spare_capacity_mut()[..count]))?;
        // SAFETY: the caller's promise.
        unsafe { values.set_len(count) };
        Ok(values)
    }

    /// The place for `len` values, if vectors can go straight there.
    ///
    /// # Safety
    ///
    /// No other task may write the same place, and this one must end with [`publish`].
    #[inline(always)]
    pub unsafe fn outlet(&self, start: usize, len: usize) -> Option<Outlet<'_, T>> {
        // SAFETY: the caller's promise.
        Some(unsafe { self.part(start, len) }).filter(Outlet::is_direct)
    }

    /// The place for as many values as `staging` has.
    ///
    /// # Safety
    ///
    /// As for [`Self::outlet`].
    #[inline(always)]
    pub unsafe fn output<'b>(&'b self, start: usize, staging: &'b mut [T]) -> Output<'b, T> {
        // SAFETY: the caller's promise.
        Output { outlet: Some(unsafe { self.part(start, staging.len()) }), staging }
    }

    /// # Safety
    ///
    /// As for [`Self::outlet`].
    #[inline(always)]
    unsafe fn part(&self, start: usize, len: usize) -> Outlet<'_, T> {
        // SAFETY: the caller's promise.
        let place = unsafe { self.values.part(start, len) };
        Outlet { place, bypasses_cache: self.bypasses_cache }
    }
}

/// Where a tile's values go: to a slice, or by way of it to a [`Sink`].
pub(crate) struct Output<'a, T = f32> {
    staging: &'a mut [T],
    outlet: Option<Outlet<'a, T>>,
}

impl<'a, T: Pod> Output<'a, T> {
    pub fn over(values: &'a mut [T]) -> Self {
        Self { staging: values, outlet: None }
    }

    pub fn len(&self) -> usize {
        self.staging.len()
    }

    pub fn at_once(self, fill: impl FnOnce(&mut [T])) {
        fill(self.staging);
        if let Some(Outlet { place, bypasses_cache }) = self.outlet {
            store(self.staging, place, bypasses_cache);
        }
    }

    #[inline(always)]
    pub fn by_vectors(mut self, fill: impl FnOnce(Outlet<'_, T>)) {
        match self.outlet.take_if(|outlet| outlet.is_direct()) {
            Some(outlet) => fill(outlet),
            None => self.at_once(|values| fill(Outlet::over(values))),
        }
    }
}

/// Takes a tile's values a chunk at a time. It starts on a quad if it bypasses the cache.
pub(crate) struct Outlet<'a, T> {
    place: &'a mut [MaybeUninit<T>],
    bypasses_cache: bool,
}

impl<'a, T: Pod> Outlet<'a, T> {
    #[inline(always)]
    pub fn over(values: &'a mut [T]) -> Self {
        Self { place: unwritten(values), bypasses_cache: false }
    }

    /// A vector that began inside a quad would mix both kinds of store in a line.
    #[inline(always)]
    fn is_direct(&self) -> bool {
        !self.bypasses_cache || self.place.as_ptr().addr().is_multiple_of(QUAD)
    }

    /// Fills itself with `rule` of each chunk of `values`, the last filled up with zeros. Each block
    /// of `chunks` shares what `begin` gives for its index.
    #[inline(always)]
    pub fn map_chunks<S: Simd, V: Pod, B, const IN: usize, const OUT: usize>(
        self,
        _: S,
        values: &[V],
        chunks: usize,
        begin: impl Fn(usize) -> B,
        mut rule: impl FnMut(&B, &[V; IN]) -> [T; OUT],
    ) {
        const { assert!(size_of::<[T; OUT]>().is_multiple_of(QUAD)) };
        assert!(chunks > 0);
        let count = (values.len() / IN).min(self.place.len() / OUT);
        let ((whole, rest), (places, end)) =
            (values.split_at(count * IN), self.place.split_at_mut(count * OUT));
        let (whole, places) = (whole.as_chunks().0, places.as_chunks_mut::<OUT>().0);
        // Iterators would take longer to begin a short block than its values do.
        let (mut block, mut first) = (0, 0);
        while count - first >= chunks {
            let shared = begin(block);
            for at in 0..chunks {
                // SAFETY: both have `count` chunks, which start on quads if they bypass the cache.
                unsafe {
                    let chunk = rule(&shared, whole.get_unchecked(first + at));
                    put::<S, _, _>(
                        chunk,
                        places.get_unchecked_mut(first + at),
                        self.bypasses_cache,
                    );
                }
            }
            (block, first) = (block + 1, first + chunks);
        }
        if first < count {
            let shared = begin(block);
            for (chunk, place) in whole[first..].iter().zip(&mut places[first..]) {
                // SAFETY: as above.
                unsafe { put::<S, _, _>(rule(&shared, chunk), place, self.bypasses_cache) };
            }
        }
        if !end.is_empty() {
            let (mut last, rest) = ([V::zeroed(); IN], &rest[..rest.len().min(IN)]);
            last[..rest.len()].copy_from_slice(rest);
            end.write_copy_of_slice(&rule(&begin(block), &last)[..end.len()]);
        }
    }
}

/// # Safety
///
/// If it bypasses the cache, `place` is whole quads and starts on one.
#[inline(always)]
unsafe fn put<S: Simd, T: Pod, const N: usize>(
    chunk: [T; N],
    place: &mut [MaybeUninit<T>; N],
    bypasses_cache: bool,
) {
    if bypasses_cache {
        // SAFETY: the caller's promise, and `Arch` gives 8 lanes only with AVX.
        unsafe { stream_quads(&chunk, place, S::F32_LANES >= 8) };
    } else {
        place.write_copy_of_slice(&chunk);
    }
}

/// For a writer of initialized values only.
fn unwritten<T: Pod>(values: &mut [T]) -> &mut [MaybeUninit<T>] {
    // SAFETY: the types have one layout, and nothing in this module writes any other values.
    unsafe { &mut *(std::ptr::from_mut(values) as *mut [MaybeUninit<T>]) }
}

#[inline(always)]
fn store<T: Pod>(values: &[T], place: &mut [MaybeUninit<T>], bypasses_cache: bool) {
    if bypasses_cache {
        stream(values, place);
    } else {
        place.write_copy_of_slice(values);
    }
}

#[inline(always)]
fn stream<T: Pod>(values: &[T], place: &mut [MaybeUninit<T>]) {
    const { assert!(size_of::<T>() == 4) };
    let head = (place.as_ptr().addr().wrapping_neg() % QUAD / 4).min(values.len());
    let tail = values.len() - (values.len() - head) % 4;
    for end in [0..head, tail..values.len()].into_iter().filter(|end| !end.is_empty()) {
        place[end.clone()].write_copy_of_slice(&values[end]);
    }
    // SAFETY: the head ends on a quad.
    unsafe { stream_quads(&values[head..tail], &mut place[head..tail], false) };
}

/// Writes whole quads. An ordinary store would first read the line that it is about to overwrite.
///
/// # Safety
///
/// `place` is as long as `values`, and is empty or starts on a quad. `among_avx` needs AVX.
#[inline(always)]
unsafe fn stream_quads<T: Pod>(values: &[T], place: &mut [MaybeUninit<T>], among_avx: bool) {
    #[cfg(target_arch = "x86_64")]
    for quad in 0..size_of_val(values) / QUAD {
        use std::arch::{
            asm,
            x86_64::{__m128i, _mm_loadu_si128, _mm_stream_si128},
        };
        let (from, to) = (values.as_ptr().cast::<__m128i>(), place.as_mut_ptr().cast::<__m128i>());
        // SAFETY: the caller's promise.
        unsafe {
            let (to, quad) = (to.add(quad), _mm_loadu_si128(from.add(quad)));
            if among_avx {
                // The intrinsic always has SSE's encoding, and some cores stall on changing between the two.
                asm!("vmovntdq [{}], {}", in(reg) to, in(xmm_reg) quad, options(nostack, preserves_flags));
            } else {
                _mm_stream_si128(to, quad);
            }
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (place.write_copy_of_slice(values), among_avx);
}

/// Makes this thread's writes to a [`Sink`] visible before whatever it does next.
pub(crate) fn publish() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has it.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}

/// A fault for every small page of a new buffer takes longer than the kernel that fills it.
fn ask_for_huge_pages<T>(buffer: &mut [T]) {
    #[cfg(target_os = "linux")]
    {
        const HUGE_PAGE: usize = 2 << 20;
        let start = buffer.as_mut_ptr().cast::<u8>();
        let skipped = start.align_offset(HUGE_PAGE);
        let length = size_of_val(buffer).saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
        if length > 0 {
            // SAFETY: the range is inside the buffer, and the advice changes none of its contents.
            unsafe { libc::madvise(start.add(skipped).cast(), length, libc::MADV_HUGEPAGE) };
        }
    }
    #[cfg(not(target_os = "linux"))]
    let _ = buffer;
}
