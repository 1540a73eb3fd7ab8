//! Calls that wait for the other ranks on the host. Only an abort ends them, so each runs on a
//! thread of its own, and the communicator fails at the deadline.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use nccl_sys::ncclInvalidArgument;

use super::newborn::{GLANCE, end_creating_group};
use super::{Core, Turn};
use crate::backoff::poll;
use crate::native::{GroupedAbort, NcclFailure, Task, nccl};
use crate::sync::MutexGuard;
use crate::{Error, ErrorKind, Result};

impl Core {
    /// Runs `call` with the turn, even if the communicator is suspended, and with its device current.
    /// A fatal error fails the communicator.
    pub fn call_with_peers<T: Send + 'static>(
        self: &Arc<Self>,
        name: &str,
        call: impl FnOnce(&Core, &mut Turn<'_>) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.libs().epoch.check()?;
        let subject = format!("{name} on {}", self.name());
        self.expect_not_approving()
            .map_err(|error| error.during(&subject))?;
        let (core, what) = (self.clone(), subject.clone());
        let work = move || {
            core.context().adopt_thread()?;
            let mut turn = core.turn_even_if_suspended()?;
            core.self_timed.store(true, Relaxed);
            let outcome = call(&core, &mut turn);
            // Before the turn ends, so that no op meets what the call left half done.
            if let Some(error) = outcome.as_ref().err().filter(|error| error.is_fatal()) {
                core.fail_and_blame(error.clone().during(what));
            }
            core.self_timed.store(false, Relaxed);
            outcome
        };
        let timeout = self.config.timeout;
        let late = || {
            let message = format!(
                "timed out after {timeout:?}; a rank may be dead, late or making another call"
            );
            Error::new(ErrorKind::Timeout, message)
        };
        self.await_task(
            &Task::start("nccl-call", work, drop)?,
            &subject,
            timeout,
            late,
        )
    }

    /// Waits for a task that takes the turn. Only stopping the communicator can end such a task, so
    /// it fails with `late` at the deadline.
    pub(super) fn await_task<T: Send + 'static>(
        self: &Arc<Self>,
        task: &Task<T>,
        subject: &str,
        timeout: Duration,
        late: impl Fn() -> Error,
    ) -> Result<T> {
        let started = Instant::now();
        loop {
            if let Some(outcome) = task.wait(GLANCE) {
                return outcome
                    .map_err(|error| self.gate.failure().unwrap_or_else(|| error.during(subject)));
            }
            self.libs().epoch.check()?;
            if started.elapsed() >= timeout {
                self.fail(late().during(subject));
            }
            if let Some(failure) = self.gate.failure() {
                return Err(failure);
            }
        }
    }
}

impl<'a> Turn<'a> {
    /// Must come before a call that starts a job, which is how NCCL runs a call of a non-blocking
    /// communicator. An abort joins only a job that has been started, so it is held off until the
    /// result is dropped.
    pub fn begin_job(&mut self) -> Result<Option<MutexGuard<'a, ()>>> {
        let core = self.core();
        if !core.is_nonblocking() {
            return Ok(None);
        }
        let held = core.gate.hold_off_abort().ok_or_else(|| core.why_shut())?;
        self.has_unjoined_job = true;
        Ok(Some(held))
    }

    /// Makes a call that may start a job, and waits until NCCL has ended it.
    pub fn call(&mut self, call: impl FnOnce() -> Result<(), NcclFailure>) -> Result<()> {
        let held = self.begin_job()?;
        let called = call();
        drop(held);
        self.settle(called)
    }

    /// Like [`call`](Self::call), for the split or shrink `name`. `core` is this turn's communicator.
    ///
    /// Until the child is ready, its parent points at the child's abort flags, so that aborting the
    /// parent ends the call. A group lets the abort be held off just while NCCL sets those flags up.
    pub(super) fn make_child(
        &mut self,
        core: &Arc<Core>,
        name: &str,
        call: impl FnOnce() -> Result<(), NcclFailure>,
    ) -> Result<()> {
        let libs = core.libs();
        let held = core.gate.hold_off_abort().ok_or_else(|| core.why_shut())?;
        self.has_unjoined_job = core.is_nonblocking();
        let grouped = GroupedAbort::is_supported(libs) && !core.is_nonblocking();
        if grouped {
            // SAFETY: takes no arguments, and is ended below.
            unsafe { nccl!(libs, ncclGroupStart()) }.map_err(|failure| self.explain(failure))?;
        }
        let mut called = call();
        if let Err(failure) = called
            && failure.code == Some(ncclInvalidArgument)
        {
            let error = self.explain(failure);
            core.fail(error.clone().during(format!("{name} on {}", core.name())));
            let message = "NCCL has freed the flags of the child that it refused, and an abort would write to them";
            core.leak(Error::new(error.kind(), message));
        }
        drop(held);
        if grouped {
            // SAFETY: takes no arguments, and the turn keeps the handle live.
            called = called.and(unsafe { end_creating_group(libs) });
        }
        self.settle(called)
    }

    /// Waits until NCCL has ended a call. A pending one may have said success, so the state is read
    /// whatever it returned.
    pub fn settle(&mut self, called: Result<(), NcclFailure>) -> Result<()> {
        let core = self.core();
        if let Some(failure) = called.err().filter(|failure| !failure.is_in_progress()) {
            return Err(self.explain(failure));
        }
        poll(|| core.read_state().unwrap_or_else(|| Err(core.why_shut())))?;
        self.has_unjoined_job = false;
        Ok(())
    }
}
