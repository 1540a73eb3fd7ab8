//! Going on after a failure with the ranks that are left, and with no new id.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::time::Instant;

use nccl_sys::NCCL_SHRINK_ABORT;

use super::core::Terms;
use super::newborn::{Newborn, discard, hash, not_all_came};
use super::state::{State, Trigger};
use super::{Communicator, Core};
use crate::native::{Task, nccl, require};
use crate::{Config, Device, Error, ErrorKind, Result};

impl Communicator {
    /// Does what [`abort`](Self::abort) does, and waits until this rank's kernels have stopped. It
    /// does not wait for the other ranks. The communicator stays fit for
    /// [`shrink_after_failure`](Self::shrink_after_failure), unless a call is stuck in NCCL or NCCL
    /// has reported an error.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](ErrorKind::Unsupported) before NCCL 2.27, and
    /// [`InvalidArgument`](ErrorKind::InvalidArgument) for a borrowed communicator, which both change
    /// nothing. [`Timeout`](ErrorKind::Timeout) if the kernels do not stop within the timeout.
    #[doc(alias = "ncclCommRevoke")]
    pub fn revoke(&self) -> Result<()> {
        let core = &self.core;
        let revoke = || {
            core.libs().epoch.check()?;
            require!(core.libs(), ncclCommShrink)?;
            core.expect_owned()?;
            core.expect_not_approving()?;
            core.abort("the communicator was revoked");
            let started = Instant::now();
            // An abort can return before the kernels end, while other ranks of the process are open.
            let stopped = core.await_state(core.patience(), State::launches_nothing)? && {
                let left = core.patience().saturating_sub(started.elapsed());
                core.gate.state().keeps_handle()
                    || core.await_streams(left, || core.fate_of_siblings() == Some(State::Freed))
            };
            stopped.then_some(()).ok_or_else(|| still_running(core))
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
    /// [`Unsupported`](ErrorKind::Unsupported) before NCCL 2.27.
    /// [`InvalidArgument`](ErrorKind::InvalidArgument) as for [`shrink`](Self::shrink), for a
    /// communicator that is borrowed or shares its resources, and for an empty list with
    /// [`split_share`](Config::split_share). These change nothing.
    ///
    /// NCCL cannot do this once it has reported an error itself, as it does when a socket closes, or
    /// if the failure cut a call short. That rank then gets an error and the others time out, and all
    /// must [`init`](Self::init) with a fresh id.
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
            // With nobody to exclude it is a split, which would take over the stopped threads.
            if excluded.is_empty() && parent.config.shares_with_splits() {
                return Err(Error::invalid(format!(
                    "with split_share, NCCL cannot make an independent communicator of the same ranks; {ADVICE}"
                )));
            }
            parent.abort("the communicator was given up for a smaller one");
            if !parent.await_state(parent.patience(), |state| state != State::Stopping)? {
                return Err(still_running(parent));
            }
            if !parent.advance(Trigger::Shrink) {
                return Err(cannot_shrink(parent));
            }
            let (core, device, shared) = (
                parent.clone(),
                self.device.clone(),
                Arc::new(config.clone()),
            );
            let work = move || salvage(&core, &device, excluded, shared);
            let outcome = Task::start("nccl-salvage", work, discard)?.wait(config.timeout);
            outcome.unwrap_or_else(|| {
                parent.advance(Trigger::Abort);
                Err(not_all_came(config))
            })
        };
        shrink().map_err(|error| self.during("shrink_after_failure", error))
    }
}

const ADVICE: &str = "have all ranks init a new communicator instead";

fn still_running(core: &Core) -> Error {
    let limit = core.patience();
    let message = format!("NCCL had not stopped the communicator's kernels after {limit:?}");
    Error::new(ErrorKind::Timeout, message)
}

fn cannot_shrink(parent: &Core) -> Error {
    let cause = parent.why_shut();
    let message = format!(
        "NCCL cannot shrink a communicator twice, after an error of its own, or after a call was cut short, so {ADVICE}. The failure was: {cause}"
    );
    match cause.code() {
        Some(code) => Error::new(cause.kind(), message).with_code(code),
        None => Error::new(ErrorKind::Aborted, message),
    }
}

fn salvage(
    parent: &Arc<Core>,
    device: &Device,
    mut excluded: Vec<c_int>,
    config: Arc<Config>,
) -> Result<Communicator> {
    let libs = parent.libs();
    parent.context().adopt_thread()?;
    let family = hash((parent.family, "salvage", &excluded));
    let mut raw = config.to_raw(libs.version)?;
    // Under a non-blocking parent, a thread of NCCL's writes this after the call has returned.
    let slot = AtomicPtr::new(ptr::null_mut());
    let turn = parent.turn_in(|state| state == State::Shrunk);
    // Closing a communicator that shared its resources has raised the common abort flag again.
    let turn = turn.filter(|turn| parent.kin.is_none() || turn.stop_kernels());
    let mut turn = turn.ok_or_else(|| cannot_shrink(parent))?;
    let (comm, child) = (turn.handle(), slot.as_ptr());
    let (list, count) = (excluded.as_mut_ptr(), excluded.len() as c_int);
    // SAFETY: the turn keeps the handle live, and NCCL copies the list. The slot stays until NCCL has
    // settled or the parent is aborted, and `config` outlives the child.
    let call = || unsafe {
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
    let ruined = |error: Error| {
        error.during(format!(
            "NCCL shrinks nothing after an error of its own, so {ADVICE}"
        ))
    };
    let outcome = (turn.settle(Ok(())).map_err(ruined))
        .and_then(|()| turn.make_child(parent, "shrink_after_failure", call));
    drop(turn);
    if outcome.is_err() {
        parent.free_before_child()?;
    }
    let newborn = Newborn {
        comm: slot.load(Ordering::Acquire),
        device,
    };
    outcome?;
    let nonblocking = newborn.settle(Ok(()), &config, || false)?;
    let place = newborn.place(family)?;
    let terms = Terms::new(&config, nonblocking || parent.is_forced_nonblocking());
    newborn.adopt(place, config, terms)
}
