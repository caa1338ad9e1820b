//! Shares short jobs among Rayon's threads and the caller.
//!
//! One layer of a small model takes less time than waking a thread, and a thread outside Rayon's
//! pool sleeps while its job runs. So here the caller works too, never waits for a helper that has
//! not started, and helpers stay awake for a moment in case another job follows.

use std::{
    any::Any,
    marker::PhantomData,
    mem::MaybeUninit,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{
        Arc, Mutex, PoisonError, RwLock,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use bytemuck::Zeroable;

/// Longer than the gap between two layers of a model, even where Burn's own matmul is in it.
const LINGER: Duration = Duration::from_millis(2);

type Task<'a> = dyn Fn(usize) + Sync + 'a;

struct Job {
    /// Dangles once `finished` reaches `count`; by then no index is left to claim.
    task: *const Task<'static>,
    count: usize,
    claimed: AtomicUsize,
    finished: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

// SAFETY: the one pointer is to a `Sync` closure.
unsafe impl Send for Job {}
// SAFETY: as above.
unsafe impl Sync for Job {}

static LATEST: RwLock<Option<Arc<Job>>> = RwLock::new(None);
static POSTED: AtomicUsize = AtomicUsize::new(0);
static HELPERS: AtomicUsize = AtomicUsize::new(0);

/// Unoptimized, an inlined SIMD loop takes 5 MB of stack, and a thread has 2.
fn with_enough_stack(work: impl FnOnce()) {
    #[cfg(all(unoptimized, any(unix, windows)))]
    if let Ok(stack) = corosensei::stack::DefaultStack::new(32 << 20) {
        return corosensei::on_stack(stack, work);
    }
    work();
}

impl Job {
    fn work(&self) {
        let mut done = 0;
        loop {
            let index = self.claimed.fetch_add(1, Ordering::Relaxed);
            if index >= self.count {
                break;
            }
            // SAFETY: `run` keeps the closure alive until this index is counted as finished.
            let task = unsafe { &*self.task };
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| task(index))) {
                *self.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
            }
            done += 1;
        }
        self.finished.fetch_add(done, Ordering::Release);
    }
}

fn help() {
    let (mut seen, mut idle_since) = (usize::MAX, Instant::now());
    while idle_since.elapsed() < LINGER {
        for _ in 0..64 {
            let posted = POSTED.load(Ordering::Acquire);
            if posted == seen {
                std::hint::spin_loop();
                continue;
            }
            seen = posted;
            let job = LATEST.read().unwrap_or_else(PoisonError::into_inner).clone();
            job.inspect(|job| with_enough_stack(|| job.work()));
            idle_since = Instant::now();
        }
        // Rayon's own jobs must not wait for us.
        rayon::yield_now();
    }
    HELPERS.fetch_sub(1, Ordering::Relaxed);
}

pub(crate) fn threads() -> usize {
    rayon::current_num_threads()
}

/// Calls `task` on ranges of at most `size` that cover `0..count`.
pub(crate) fn for_ranges(count: usize, size: usize, task: impl Fn(Range<usize>) + Sync) {
    let size = size.max(1);
    run(count.div_ceil(size), &|index| task(index * size..count.min((index + 1) * size)));
}

/// Calls `task` with the index and the values of each row, in tasks of about `task_size` values.
pub(crate) fn for_rows<T: Send>(
    values: &mut [T],
    width: usize,
    task_size: usize,
    task: impl Fn(usize, &mut [T]) + Sync,
) {
    let (rows, shared) = (values.len() / width.max(1), Disjoint::new(values));
    for_ranges(rows, task_size / width.max(1), |rows| {
        // SAFETY: each task has its own rows.
        rows.for_each(|row| task(row, unsafe { shared.part(row * width, width) }));
    });
}

/// Calls `task` on each of `0..count`, and returns when all are done.
pub(crate) fn run(count: usize, task: &Task<'_>) {
    let wanted = threads().min(count).saturating_sub(1);
    if wanted == 0 {
        return with_enough_stack(|| (0..count).for_each(task));
    }
    let job = Arc::new(Job {
        // SAFETY: only the lifetime changes, and this function outlasts every call of `task`.
        task: unsafe { std::mem::transmute::<*const Task<'_>, *const Task<'static>>(task) },
        count,
        claimed: AtomicUsize::new(0),
        finished: AtomicUsize::new(0),
        panic: Mutex::new(None),
    });
    *LATEST.write().unwrap_or_else(PoisonError::into_inner) = Some(job.clone());
    POSTED.fetch_add(1, Ordering::Release);
    for _ in HELPERS.load(Ordering::Relaxed)..wanted {
        HELPERS.fetch_add(1, Ordering::Relaxed);
        rayon::spawn(help);
    }
    with_enough_stack(|| job.work());
    let mut spins = 0u32;
    while job.finished.load(Ordering::Acquire) < count {
        spins = spins.saturating_add(1);
        if spins < 1 << 10 { std::hint::spin_loop() } else { std::thread::yield_now() }
    }
    if let Some(panic) = job.panic.lock().unwrap_or_else(PoisonError::into_inner).take() {
        resume_unwind(panic);
    }
}

/// A slice of which each task writes its own parts.
pub(crate) struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    /// Whether each part must be zeroed before it is handed out.
    is_uninitialized: bool,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: callers of `part` promise not to share a part.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self {
            start: slice.as_mut_ptr(),
            len: slice.len(),
            is_uninitialized: false,
            borrow: PhantomData,
        }
    }

    /// Each time that a part is taken, it starts as zeros.
    pub fn uninitialized(slice: &'a mut [MaybeUninit<T>]) -> Self
    where
        T: Zeroable,
    {
        Self {
            start: slice.as_mut_ptr().cast(),
            len: slice.len(),
            is_uninitialized: true,
            borrow: PhantomData,
        }
    }

    /// The same slice from `start` on.
    pub fn skip(&self, start: usize) -> Disjoint<'_, T> {
        Disjoint {
            start: self.start.wrapping_add(start),
            len: self.len.saturating_sub(start),
            ..*self
        }
    }

    /// # Safety
    ///
    /// No two parts in use at the same time may overlap.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "that is what the caller's promise buys")]
    pub unsafe fn part(&self, start: usize, len: usize) -> &mut [T] {
        assert!(start <= self.len && len <= self.len - start);
        // SAFETY: in bounds by the assertion, and exclusive by the caller's promise. Only a type for
        // which zeros are valid is ever uninitialized.
        unsafe {
            if self.is_uninitialized {
                self.start.add(start).write_bytes(0, len);
            }
            std::slice::from_raw_parts_mut(self.start.add(start), len)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn concurrent_callers_each_cover_their_range_once() {
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    for count in 0..300 {
                        let visits: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
                        for_ranges(count, 7, |range| {
                            range.for_each(|i| _ = visits[i].fetch_add(1, Ordering::Relaxed));
                        });
                        assert!(visits.iter().all(|visit| visit.load(Ordering::Relaxed) == 1));
                    }
                });
            }
        });
    }

    #[test]
    #[should_panic(expected = "task 5")]
    fn a_panic_reaches_the_caller() {
        for_ranges(64, 1, |range| assert!(range.start != 5, "task 5"));
    }
}
