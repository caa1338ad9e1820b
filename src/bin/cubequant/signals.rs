//! Ending on a signal without leaving a partial file.

use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use burn_cubequant::Checkpoint;

/// The exit code that shells report for Ctrl-C.
const INTERRUPTED: i32 = 130;

static BUSY: Mutex<()> = Mutex::new(());

pub fn handle() -> Result<()> {
    // A write past `ulimit -f` then fails as one on a full disk does.
    #[cfg(unix)]
    ignore(libc::SIGXFSZ);
    // `nohup`, and a script's `&`, start a program with these ignored, and they must stay so.
    #[cfg(unix)]
    let ignored =
        Vec::from_iter([libc::SIGHUP, libc::SIGINT].into_iter().filter(|&signal| ignore(signal)));
    ctrlc::set_handler(|| uninterrupted(|| Checkpoint::abandon_saves(INTERRUPTED)))?;
    #[cfg(unix)]
    ignored.into_iter().for_each(|signal| _ = ignore(signal));
    Ok(())
}

/// Returns whether it was ignored already.
#[cfg(unix)]
fn ignore(signal: libc::c_int) -> bool {
    // SAFETY: ignoring a signal installs no handler.
    unsafe { libc::signal(signal, libc::SIG_IGN) == libc::SIG_IGN }
}

/// A signal waits until `work` is done.
pub fn uninterrupted<T>(work: impl FnOnce() -> T) -> T {
    let _busy = BUSY.lock().unwrap_or_else(PoisonError::into_inner);
    work()
}
