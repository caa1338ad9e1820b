//! A registry of the packed weights that are alive, with their counts of use.
//!
//! Burn shows a fuser only tensor ids and scalars, so it finds a weight's layout here by a token.

use std::{
    collections::BTreeMap,
    iter::Sum,
    sync::{
        Arc, PoisonError, RwLock, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use cubequant::Layout;

use super::placeholder::Placeholders;

/// How a packed weight has been used so far.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Usage {
    /// The matmuls and lookups that ran from the packed weight.
    pub packed: u64,
    /// Those of them that ran as W8A8: with a packed input, in integer arithmetic.
    pub integer: u64,
    /// The times that the whole weight was decoded to floats instead.
    pub decoded: u64,
}

impl Sum for Usage {
    fn sum<I: Iterator<Item = Self>>(usages: I) -> Self {
        usages.fold(Self::default(), |a, b| Self {
            packed: a.packed + b.packed,
            integer: a.integer + b.integer,
            decoded: a.decoded + b.decoded,
        })
    }
}

static REGISTRY: RwLock<BTreeMap<u64, Weak<RegisteredWeight>>> = RwLock::new(BTreeMap::new());
static NEXT_TOKEN: AtomicU64 = AtomicU64::new(0);

#[derive(Debug)]
pub(crate) struct RegisteredWeight {
    pub token: u64,
    pub layout: Layout,
    pub placeholders: Placeholders,
    packed: AtomicU64,
    integer: AtomicU64,
    decoded: AtomicU64,
}

impl RegisteredWeight {
    pub fn new(layout: Layout) -> Arc<Self> {
        let token = NEXT_TOKEN.fetch_add(1, Relaxed);
        let weight = Arc::new(Self {
            token,
            layout,
            placeholders: Placeholders::default(),
            packed: 0.into(),
            integer: 0.into(),
            decoded: 0.into(),
        });
        REGISTRY
            .write()
            .unwrap_or_else(PoisonError::into_inner)
            .insert(token, Arc::downgrade(&weight));
        weight
    }

    #[cfg(feature = "cube")]
    pub fn find(token: u64) -> Option<Arc<Self>> {
        REGISTRY.read().unwrap_or_else(PoisonError::into_inner).get(&token)?.upgrade()
    }

    pub fn all() -> Vec<Arc<Self>> {
        let weights = REGISTRY.read().unwrap_or_else(PoisonError::into_inner);
        weights.values().filter_map(Weak::upgrade).collect()
    }

    pub fn count_packed(&self) {
        self.packed.fetch_add(1, Relaxed);
    }

    pub fn count_w8a8(&self) {
        self.count_packed();
        self.integer.fetch_add(1, Relaxed);
    }

    pub fn count_decoded(&self) {
        self.decoded.fetch_add(1, Relaxed);
    }

    pub fn usage(&self) -> Usage {
        Usage {
            packed: self.packed.load(Relaxed),
            integer: self.integer.load(Relaxed),
            decoded: self.decoded.load(Relaxed),
        }
    }
}

impl Drop for RegisteredWeight {
    fn drop(&mut self) {
        REGISTRY.write().unwrap_or_else(PoisonError::into_inner).remove(&self.token);
    }
}
