//! Notices `fork` and `exit`. After either, the libraries' threads and state are gone or going, so
//! every older object refuses work and leaks instead of tearing down.

use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use crate::{Error, ErrorKind, Result};

static EPOCH: AtomicU32 = AtomicU32::new(0);
static EXITING: AtomicBool = AtomicBool::new(false);

/// The stretch of a process's life in which a runtime was made.
#[derive(Clone, Copy)]
pub(crate) struct Epoch(u32);

impl Epoch {
    pub fn now() -> Self {
        static HOOKS: Once = Once::new();
        HOOKS.call_once(|| {
            #[cfg(unix)]
            // SAFETY: the handler only touches an atomic, which is allowed after `fork`.
            unsafe {
                libc::pthread_atfork(None, None, Some(end_epoch))
            };
            hook_exit();
        });
        Self(EPOCH.load(Relaxed))
    }

    #[inline]
    pub fn is_current(self) -> bool {
        EPOCH.load(Relaxed) == self.0
    }

    /// To be called before taking any lock: in a forked child its holder may not exist.
    #[inline]
    pub fn check(self) -> Result<()> {
        if self.is_current() {
            Ok(())
        } else {
            Err(ended())
        }
    }
}

#[cold]
fn ended() -> Error {
    let message = if EXITING.load(Relaxed) {
        "the process is exiting, and CUDA may have shut down"
    } else {
        "this process was forked from the one that made the runtime, and CUDA and NCCL do not survive a fork; \
         start ranks with std::process::Command"
    };
    Error::new(ErrorKind::Unavailable, message).fatal(true)
}

/// Exit handlers run in reverse order, and the libraries add theirs during the first init.
pub(crate) fn outlast_new_exit_handlers() {
    static AGAIN: Once = Once::new();
    AGAIN.call_once(hook_exit);
}

fn hook_exit() {
    extern "C" fn on_exit() {
        EXITING.store(true, Relaxed);
        end_epoch();
    }
    // SAFETY: the handler only touches atomics.
    unsafe { libc::atexit(on_exit) };
}

extern "C" fn end_epoch() {
    EPOCH.fetch_add(1, Relaxed);
}
