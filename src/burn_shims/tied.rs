//! A module that several layers hold as one.
//!
//! Burn updates only the first holder of a shared parameter, and loads a separate tensor into each.
//! So the first holder to be changed leaves its result behind, and the others take that.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex, PoisonError, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread::{self, ThreadId},
};

use burn::{
    module::{
        Content, Devices, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper, ModuleVisitor,
    },
    tensor::Device,
};

static NEXT_HOLDER: AtomicU64 = AtomicU64::new(0);

/// A clone is the same holder in another copy of the model, and goes its own way.
#[derive(Debug, Clone)]
pub(crate) struct Tied<M> {
    version: Arc<Version<M>>,
    holder: u64,
}

#[derive(Debug)]
struct Version<M> {
    module: M,
    /// By thread and by kind of change.
    successors: Mutex<HashMap<(ThreadId, &'static str), Successor<M>>>,
}

#[derive(Debug)]
struct Successor<M> {
    version: Weak<Version<M>>,
    /// Meeting one of these again means that a new traversal has begun.
    holders: Vec<u64>,
}

impl<M> Tied<M> {
    pub fn new(module: M) -> Self {
        let version = Arc::new(Version { module, successors: Mutex::default() });
        Self { version, holder: NEXT_HOLDER.fetch_add(1, Relaxed) }
    }

    /// Another holder, for another place in the same model.
    pub fn tied(&self) -> Self {
        Self { version: self.version.clone(), holder: NEXT_HOLDER.fetch_add(1, Relaxed) }
    }

    fn changed(&self, kind: &'static str, module: M) -> Self {
        let mut successors = self.version.successors.lock().unwrap_or_else(PoisonError::into_inner);
        successors.retain(|_, successor| successor.version.strong_count() > 0);
        let (key, holder) = ((thread::current().id(), kind), self.holder);
        if let Some(successor) =
            successors.get_mut(&key).filter(|successor| !successor.holders.contains(&holder))
            && let Some(version) = successor.version.upgrade()
        {
            successor.holders.push(holder);
            return Self { version, holder };
        }
        let version = Self::new(module).version;
        successors
            .insert(key, Successor { version: Arc::downgrade(&version), holders: vec![holder] });
        Self { version, holder }
    }
}

impl<M> std::ops::Deref for Tied<M> {
    type Target = M;

    fn deref(&self) -> &M {
        &self.version.module
    }
}

impl<M: Module + Sync> Module for Tied<M> {
    fn visit<V: ModuleVisitor>(&self, visitor: &mut V) {
        M::visit(self, visitor);
    }

    fn map<P: ModuleMapper>(self, mapper: &mut P) -> Self {
        self.changed("map", M::clone(&self).map(mapper))
    }

    fn to_device(self, device: &Device) -> Self {
        self.changed("to_device", M::clone(&self).to_device(device))
    }

    fn fork(self, device: &Device) -> Self {
        self.changed("fork", M::clone(&self).fork(device))
    }

    fn collect_devices(&self, devices: Devices) -> Devices {
        M::collect_devices(self, devices)
    }

    fn train(self) -> Self {
        self.changed("train", M::clone(&self).train())
    }

    fn valid(&self) -> Self {
        self.changed("valid", M::valid(self))
    }

    fn materialize(self) -> Self {
        self
    }
}

impl<M: std::fmt::Display> ModuleDisplayDefault for Tied<M> {
    fn content(&self, content: Content) -> Option<Content> {
        content.add_formatted(&self.version.module).optional()
    }
}

impl<M: std::fmt::Display> ModuleDisplay for Tied<M> {}
