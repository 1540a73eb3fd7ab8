//! Failing and closing. NCCL's revoke, abort and destroy can all block for ever, so each runs on a
//! thread of its own, which is left behind at a deadline.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::Duration;

use nccl_sys::NCCL_REVOKE_DEFAULT;

use super::core::state_of;
use super::{Core, Observer};
use crate::backoff::poll_for;
use crate::native::{Task, log, nccl, spawn};
use crate::sync::lock;
use crate::{Error, ErrorKind, Result};

/// A call that is not stuck gets this long to return, so that it is not revoked under.
const CALL_GRACE: Duration = Duration::from_millis(300);

impl Core {
    /// Marks the communicator failed and only then stops its kernels, since a stopped kernel looks
    /// like a finished one. The first cause stays. It never blocks.
    pub fn fail(self: &Arc<Self>, cause: Error) {
        if !self.libs().epoch.is_current() {
            return;
        }
        if self.kin.is_some() {
            self.fail_kin(cause);
        } else if self.gate.fail(cause.fatal(true)) {
            self.clone().start_stopping();
        }
    }

    fn fail_kin(&self, cause: Error) {
        if let Some(kin) = &self.kin {
            let failed = kin.fail(self, cause.fatal(true));
            failed.into_iter().for_each(Self::start_stopping);
        }
    }

    fn start_stopping(self: Arc<Self>) {
        let stop = move || {
            self.stop();
            self.stopped.store(true, Release);
        };
        if let Err(error) = spawn("nccl-stop", stop) {
            tracing::error!(%error, "the kernels of a failed communicator run on until it is dropped");
        }
    }

    /// Marks a healthy, idle communicator failed, and leaves it to the caller to stop its kernels.
    /// Returns whether it was one.
    pub(super) fn fail_without_stopping(&self, why: &str) -> bool {
        let mut pass = None;
        let _ = poll_for(CALL_GRACE, || {
            pass = self.gate.try_enter();
            Ok(pass.is_some() || self.gate.is_shut())
        });
        let cause = Error::new(ErrorKind::Aborted, why).during(self.suspects());
        let failed = pass.is_some() && self.gate.fail(cause);
        if failed {
            self.forget_spans();
        }
        failed
    }

    /// Waits until the kernels of this failed communicator have stopped.
    pub(super) fn await_stop(&self) -> Result<()> {
        let limit = self.config.timeout.max(self.grace());
        if poll_for(limit, || Ok(self.stopped.load(Acquire)))? {
            return Ok(());
        }
        let message = format!("NCCL had not stopped the communicator's kernels after {limit:?}");
        Err(Error::new(ErrorKind::Timeout, message))
    }

    pub(super) fn abort(self: &Arc<Self>, why: &str) {
        if self.libs().epoch.is_current() {
            self.fail(Error::new(ErrorKind::Aborted, why).during(self.suspects()));
        }
    }

    /// How long teardown gets. NCCL's usually takes up to a second, and three while it reconnects.
    pub fn grace(&self) -> Duration {
        self.config
            .timeout
            .clamp(Duration::from_secs(1), Duration::from_secs(5))
    }

    fn stop(&self) {
        let (rank, size, cause) = (self.rank, self.size, self.why_shut());
        log(move || tracing::error!(rank, size, %cause, "communicator failed"));
        self.forget_spans();
        let grace = CALL_GRACE.saturating_sub(self.calling_for());
        let beside_a_call = !matches!(poll_for(grace, || Ok(!self.gate.is_held())), Ok(true));
        if self.untouchable.load(Acquire) || self.is_borrowed() {
            return;
        }
        if self.context().adopt_thread().is_err() && !self.libs().epoch.is_current() {
            return;
        }
        // Revoking while a call is in progress leaves NCCL with a dangling job. But then no call
        // is stuck on the host either, so abort gets its turn at once.
        let revoke = || {
            let _alone = self.kin.as_ref().map(|kin| kin.stop_alone());
            // SAFETY: a stopper's handle is live, and revoke may run beside a blocking call.
            unsafe {
                nccl!(
                    self.libs(),
                    ncclCommRevoke(self.handle.0, NCCL_REVOKE_DEFAULT)
                )
            }
        };
        let revoked = !self.is_nonblocking() && !matches!(self.gate.stop(revoke), Some(Err(_)));
        // A revoke lowers NCCL's flag again, so it misses a kernel that the call launches later.
        if !revoked || beside_a_call {
            let _ = self.free();
        } else {
            self.revoked.store(true, Release);
        }
    }

    /// Frees the handle, or waits while another thread does. The gate must be shut.
    pub fn free(&self) -> Result<()> {
        let (libs, comm) = (self.libs(), self.handle.0);
        let free = || {
            libs.epoch.check()?;
            if self.untouchable.load(Acquire) {
                return Err(self.why_shut());
            }
            // First, since a capture holds its graph while it waits for the kin.
            self.end_graphs();
            let _kin = self.kin.as_ref().map(|kin| kin.enter(|| Ok(())));
            // SAFETY: a freer has the live handle to itself.
            unsafe { self.end_registrations() };
            if let Some(keeper) = &self.keeper {
                lock(keeper).take();
                return Ok(());
            }
            // SAFETY: as above.
            let state = self
                .gate
                .failure()
                .is_none()
                .then(|| unsafe { state_of(libs, comm) });
            // Destroying in any state but success frees nothing and leaves a group open.
            let freed = if matches!(state, Some(Ok(true))) {
                // SAFETY: as above, and nothing uses the handle afterwards.
                unsafe { nccl!(libs, ncclCommDestroy(comm)) }
            } else {
                if let Some(Err(error)) = state {
                    self.gate.fail(error.fatal(true).during(self.suspects()));
                }
                self.fail_kin(self.why_shut());
                let _alone = self.kin.as_ref().map(|kin| kin.stop_alone());
                // SAFETY: as for the destroy.
                unsafe { nccl!(libs, ncclCommAbort(comm)) }
            };
            freed.map_err(|failure| {
                libs.explain(failure)
                    .during(format!("closing {}", self.name()))
            })
        };
        self.gate.free(free).unwrap_or(Ok(()))
    }

    /// Lets queued work finish unless the communicator has failed, then frees it.
    pub fn close(self: &Arc<Self>) -> Result<()> {
        // This fails after a fork, and once cudart has shut down. The handle then leaks.
        if let Err(error) = self.context().enter() {
            std::mem::forget(self.clone());
            return Err(error);
        }
        let drained = self.drain_with_kin();
        if let Some(supervisor) = &self.config.supervisor {
            let _ = supervisor.ask(|supervisor| {
                supervisor.detach(&Observer::new(self));
                Ok(())
            });
        }
        self.gate.shut();
        self.forget_spans();

        // NCCL's destroy waits for the ops that could not be drained from this thread.
        let undrained =
            drained.is_ok() && !lock(&self.lanes).iter().all(|lane| lane.is_confirmed());
        let limit = if undrained {
            self.config.timeout.max(self.grace())
        } else {
            self.grace()
        };
        let core = self.clone();
        let teardown = move || {
            let _ = core.context().adopt_thread();
            let freed = core.free();
            let (rank, size, outcome) = (core.rank, core.size, freed.clone());
            log(move || match outcome {
                Ok(()) => tracing::debug!(rank, size, "communicator closed"),
                Err(error) => tracing::warn!(rank, size, %error, "communicator leaked"),
            });
            freed
        };
        let freed = Task::start("nccl-close", teardown, drop)?.wait(limit).unwrap_or_else(|| {
            let message = format!("NCCL's teardown had not ended after {limit:?}, and is left to go on; it may be waiting for the other ranks to close");
            let error = Error::new(ErrorKind::Timeout, message).during(format!("closing {}", self.suspects()));
            self.fail(error.clone());
            Err(error)
        });
        self.gate.failure().map_or(drained.and(freed), Err)
    }
}
