//! CubeCL's cache of compiled kernels and of tuning, turned on, and kept to one process at a time.
//!
//! Processes that write to one cache at once can corrupt its database's log. So each takes the first
//! cache that no other holds, and a lone process always finds the same one.

use std::{
    fs::{self, File, TryLockError},
    path::Path,
    sync::OnceLock,
};

use cubecl::config::{CubeClRuntimeConfig as Config, RuntimeConfig};

/// CubeCL reads its configuration once, so this does nothing after a device was first used. Nor does
/// it for a program that has a file of its own for that.
pub(crate) fn configure() {
    static LOCK: OnceLock<Option<File>> = OnceLock::new();
    LOCK.get_or_init(|| {
        let sections = Config::section_file_names().iter().map(|(name, _)| name);
        let names: Vec<_> = Config::file_names().iter().chain(sections).collect();
        let has_file = |folder: &Path| names.iter().any(|name| folder.join(name).exists());
        if std::env::current_dir().is_ok_and(|folder| folder.ancestors().any(has_file)) {
            return None;
        }
        let mut config = Config::default();
        config.compilation.cache = true;
        let mut config = config.override_from_env();
        let claimed = claim(&config.environment.path.root(), &config.environment.name);
        let lock = claimed.map(|(name, lock)| {
            config.environment.name = name;
            lock
        });
        Config::try_set(config);
        lock
    });
}

/// `None` where the folder cannot be written or has no locks.
fn claim(folder: &Path, first: &str) -> Option<(String, File)> {
    fs::create_dir_all(folder).ok()?;
    let later = (2..).map(|slot| format!("{first}-{slot}"));
    for name in [first.to_owned()].into_iter().chain(later) {
        let lock = File::create(folder.join(format!("{name}.lock"))).ok()?;
        match lock.try_lock() {
            Ok(()) => return Some((name, lock)),
            Err(TryLockError::WouldBlock) => {}
            Err(TryLockError::Error(_)) => break,
        }
    }
    None
}
