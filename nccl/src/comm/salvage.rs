//! Going on after a failure with the ranks that are left, and with no new id.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering};

use nccl_sys::{NCCL_SHRINK_ABORT, ncclComm_t, ncclInvalidArgument};

use super::core::{Terms, state_of};
use super::newborn::{Newborn, discard, hash, not_all_came};
use super::{Communicator, Core};
use crate::backoff::poll_for;
use crate::native::{Task, nccl, require};
use crate::{Config, Device, Error, ErrorKind, Result};

const ADVICE: &str = "have all ranks init a new communicator instead";

impl Communicator {
    /// Does what [`abort`](Self::abort) does, and waits until this rank's kernels have stopped. The
    /// communicator stays fit for [`shrink_after_failure`](Self::shrink_after_failure).
    ///
    /// If it is non-blocking, or a call is stuck in NCCL, it is aborted instead. It then cannot shrink,
    /// and only [`recover`](crate::Stream::recover) is sure to wait for its kernels.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](ErrorKind::Unsupported) before NCCL 2.28.7, and
    /// [`InvalidArgument`](ErrorKind::InvalidArgument) for a borrowed communicator, which both change
    /// nothing. [`Timeout`](ErrorKind::Timeout) if the kernels do not stop within the timeout.
    #[doc(alias = "ncclCommRevoke")]
    pub fn revoke(&self) -> Result<()> {
        let revoke = || {
            self.core.libs().epoch.check()?;
            require!(self.core.libs(), ncclCommRevoke)?;
            self.core.expect_owned()?;
            self.core.expect_not_approving()?;
            self.core.abort("the communicator was revoked");
            self.core.await_stop()
        };
        revoke().map_err(|error| self.during("revoke", error))
    }

    /// Gives up this communicator and its queued ops, and makes one without the ranks in `exclude`,
    /// which may be dead. The others keep their order. With nobody excluded, all ranks start anew.
    ///
    /// Only the remaining ranks call it, once, each on its own thread and with the same ranks, whether
    /// or not they have seen the failure. [`recover`](crate::Stream::recover) the streams afterwards.
    /// The new communicator has the supervisor of `config` alone.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](ErrorKind::Unsupported) before NCCL 2.27; and before 2.28.7 if nobody is
    /// excluded or this communicator has failed already.
    /// [`InvalidArgument`](ErrorKind::InvalidArgument) as for [`shrink`](Self::shrink), and for a
    /// communicator that is borrowed or shares its resources. These change nothing.
    ///
    /// NCCL cannot do this once it has reported an error itself, as it does when a socket closes. Nor
    /// can it if the failure cut a call short, or met a non-blocking communicator. That rank then gets
    /// an error and the others time out, and all must [`init`](Self::init) with a fresh id.
    #[doc(alias = "ncclCommShrink", alias = "NCCL_SHRINK_ABORT")]
    pub fn shrink_after_failure(&self, exclude: &[usize], config: &Config) -> Result<Self> {
        let parent = &self.core;
        let shrink = || {
            let libs = parent.libs();
            libs.epoch.check()?;
            require!(libs, ncclCommShrink)?;
            let excluded = self.excluded(exclude)?;
            config.to_raw(libs.version)?;
            parent.expect_owned()?;
            parent.expect_no_kin()?;
            parent.expect_not_approving()?;
            // The shrink stops the kernels by itself. A revoke would also close the connections, and
            // a peer that noticed could no longer shrink.
            let why = "the communicator was given up for a smaller one";
            if excluded.is_empty() || !parent.fail_without_stopping(why) {
                require!(libs, ncclCommRevoke)?;
                parent.abort(why);
                parent.await_stop()?;
                if !parent.revoked.swap(false, Ordering::AcqRel) {
                    return Err(gone());
                }
            }
            let (core, device, shared) = (
                parent.clone(),
                self.device.clone(),
                Arc::new(config.clone()),
            );
            let work = move || salvage(&core, &device, excluded, shared);
            let outcome = Task::start("nccl-salvage", work, discard)?.wait(config.timeout);
            outcome.unwrap_or_else(|| Err(not_all_came(config)))
        };
        shrink().map_err(|error| self.during("shrink_after_failure", error))
    }
}

fn gone() -> Error {
    let message =
        format!("NCCL's communicator was freed to stop it, or has been shrunk already; {ADVICE}");
    Error::new(ErrorKind::Aborted, message)
}

fn salvage(
    parent: &Core,
    device: &Device,
    mut excluded: Vec<c_int>,
    config: Arc<Config>,
) -> Result<Communicator> {
    let _ = parent.context().adopt_thread();
    let family = hash((parent.family, "salvage", &excluded));
    // Under a non-blocking parent, a thread of NCCL's writes this after the call has returned.
    let slot = AtomicPtr::new(ptr::null_mut());
    // SAFETY: a stopper's handle is live, the gate is deserted, and the slot stays until NCCL has
    // settled or the parent is aborted.
    let call = || unsafe { call(parent, &mut excluded, slot.as_ptr(), &config) };
    let outcome = parent.gate.stop(call).unwrap_or_else(|| Err(gone()));
    if outcome.is_err() {
        // The kernels may still run, and the parent must go before a half-built child.
        let _ = parent.free();
    }
    parent.stopped.store(true, Ordering::Release);
    let newborn = Newborn {
        comm: slot.load(Ordering::Acquire),
        device,
    };
    outcome?;
    let nonblocking = newborn.settle(Ok(()), &config)?;
    let place = newborn.place(family)?;
    let terms = Terms::new(&config, nonblocking || parent.is_forced_nonblocking());
    newborn.adopt(place, config, terms)
}

/// # Safety
///
/// The parent's handle must be live and this thread's alone. `child` must stay valid until this
/// succeeds or the parent is aborted, and `config` must outlive the child.
unsafe fn call(
    parent: &Core,
    excluded: &mut [c_int],
    child: *mut ncclComm_t,
    config: &Config,
) -> Result<()> {
    let (libs, comm) = (parent.libs(), parent.handle.0);
    libs.epoch.check()?;
    let mut raw = config.to_raw(libs.version)?;
    // SAFETY: the caller vouches for the handle.
    let state = || unsafe { state_of(libs, comm) };
    let ruined = |error: Error| {
        error.during(format!(
            "NCCL shrinks nothing after an error of its own, so {ADVICE}"
        ))
    };
    state().map_err(ruined)?;
    let (list, count) = (excluded.as_mut_ptr(), excluded.len() as c_int);
    // SAFETY: the caller vouches for the handle and the slot, and NCCL copies the list.
    let called = unsafe {
        match count {
            0 => nccl!(
                libs,
                ncclCommSplit(comm, 0, parent.rank as c_int, child, &mut raw)
            ),
            _ => nccl!(
                libs,
                ncclCommShrink(comm, list, count, child, &mut raw, NCCL_SHRINK_ABORT as _)
            ),
        }
    };
    match called {
        Err(failure) if !failure.is_in_progress() => {
            let refused = failure.code == Some(ncclInvalidArgument);
            parent.untouchable.store(refused, Ordering::Release);
            // SAFETY: as above.
            Err(unsafe { libs.explain_on(comm, failure) })
        }
        _ if poll_for(config.timeout, state)? => Ok(()),
        _ => Err(not_all_came(config)),
    }
}
