//! The floats that a stock `Linear` is handed on Flex, which has no fuser to run it packed.
//!
//! Fresh pages cost more than decoding does, so the last few weights' buffers are kept and written
//! again while they are still in cache. A weight that comes back within a few reads, as in a recurrent
//! layer, keeps its floats. All are freed once no layer has run for a moment.

use std::{
    collections::VecDeque,
    sync::{Mutex, MutexGuard, PoisonError},
    thread,
    time::Duration,
};

use burn::tensor::{Bytes, DType, Shape};
use burn_flex::{FlexTensor, Layout};

/// Two LSTM cells have this many weights.
const RECENT_READS: usize = 16;
const LINE: usize = 64;
const MOST_BYTES: usize = 128 << 20;
/// Longer than the gap between two layers, or two tokens.
const IDLE: Duration = Duration::from_millis(100);

struct Held {
    token: u64,
    floats: FlexTensor,
    is_repeated: bool,
}

struct Cache {
    /// The latest is last.
    held: Vec<Held>,
    recent: VecDeque<u64>,
    /// `None` unless a thread is waiting to free it. It is set by each read.
    was_used: Option<bool>,
}

fn cache() -> MutexGuard<'static, Cache> {
    static CACHE: Mutex<Cache> =
        Mutex::new(Cache { held: Vec::new(), recent: VecDeque::new(), was_used: None });
    CACHE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The floats of the matrix with this token, which `decode` writes unless they are still held.
pub(crate) fn get(token: u64, shape: Shape, decode: impl FnOnce(&mut [f32])) -> FlexTensor {
    let count = shape.num_elements();
    let (is_repeated, found) = cache().take(token, count);
    let floats = match found {
        Some(held) if held.token == token => held.floats,
        other => {
            let reused = other.map(|held| held.floats.data_arc());
            let bytes =
                reused.unwrap_or_else(|| Bytes::from_elems(vec![0f32; count + LINE / 4]).into());
            // Stores that straddled cache lines would be slower.
            let start = bytes.as_ptr().addr().wrapping_neg() % LINE / 4;
            let layout = Layout::new(shape.clone(), vec![shape[1] as isize, 1], start);
            let mut floats = FlexTensor::from_arc(bytes, layout, DType::F32);
            decode(&mut floats.storage_mut()[start..][..count]);
            floats
        }
    };
    cache().keep(Held { token, floats: floats.clone(), is_repeated });
    floats
}

impl Cache {
    /// Says whether the weight was read just before. Gives its own floats, or a buffer to overwrite.
    fn take(&mut self, token: u64, count: usize) -> (bool, Option<Held>) {
        let is_repeated = self.recent.contains(&token);
        self.recent.push_front(token);
        self.recent.truncate(RECENT_READS);
        let is_spare = |held: &Held| {
            let is_wanted = held.is_repeated && self.recent.contains(&held.token);
            !is_wanted && held.floats.is_unique() && held.floats.layout().num_elements() == count
        };
        let found = self.held.iter().position(|held| held.token == token);
        let found = found.or_else(|| self.held.iter().rposition(is_spare));
        (is_repeated, found.map(|index| self.held.remove(index)))
    }

    fn keep(&mut self, held: Held) {
        let size = |held: &Held| held.floats.bytes().len();
        let start_waiting = || thread::Builder::new().spawn(free_when_idle).is_ok();
        if size(&held) > MOST_BYTES || !(self.was_used.is_some() || start_waiting()) {
            return;
        }
        self.was_used = Some(true);
        self.held.push(held);
        while self.held.len() > RECENT_READS
            || self.held.iter().map(size).sum::<usize>() > MOST_BYTES
        {
            self.held.remove(0);
        }
    }
}

fn free_when_idle() {
    loop {
        thread::sleep(IDLE);
        let mut cache = cache();
        if cache.was_used.replace(false) == Some(false) {
            *cache = Cache { held: Vec::new(), recent: VecDeque::new(), was_used: None };
            return;
        }
    }
}
