//! Failing and closing. NCCL's revoke, abort and destroy can all block for ever, so each runs on a
//! thread of its own, which is left behind at a deadline.

use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

use nccl_sys::NCCL_REVOKE_DEFAULT;

use super::core::state_of;
use super::{Core, Observer};
use crate::backoff::poll_for;
use crate::native::{Task, nccl, spawn};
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
        if !self.gate.fail(cause.fatal(true)) {
            return;
        }
        let core = self.clone();
        if let Err(error) = spawn("nccl-stop", move || core.stop()) {
            tracing::error!(%error, "the kernels of a failed communicator run on until it is dropped");
        }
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
        tracing::error!(rank = self.rank, size = self.size, cause = %self.why_shut(), "communicator failed");
        self.forget_spans();
        let grace = CALL_GRACE.saturating_sub(self.calling_for());
        let beside_a_call = !matches!(poll_for(grace, || Ok(!self.gate.is_held())), Ok(true));
        if self.untouchable.load(Acquire) {
            return;
        }
        if self.context().adopt_thread().is_err() && !self.libs().epoch.is_current() {
            return;
        }
        // Revoking while a call is in progress leaves NCCL with a dangling job. But then no call
        // is stuck on the host either, so abort gets its turn at once.
        // SAFETY: a stopper's handle is live, and revoke may run beside a blocking call.
        let revoke = || unsafe {
            nccl!(
                self.libs(),
                ncclCommRevoke(self.handle.0, NCCL_REVOKE_DEFAULT)
            )
        };
        let revoked = !self.is_nonblocking() && !matches!(self.gate.stop(revoke), Some(Err(_)));
        // A revoke lowers NCCL's flag again, so it misses a kernel that the call launches later.
        if !revoked || beside_a_call {
            let _ = self.free();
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
            // SAFETY: a freer has the live handle to itself, and nothing uses it afterwards.
            unsafe {
                self.end_dependents();
                // Destroying in any state but success frees nothing and leaves a group open.
                let state = self.gate.failure().is_none().then(|| state_of(libs, comm));
                let freed = match state {
                    Some(Ok(true)) => nccl!(libs, ncclCommDestroy(comm)),
                    Some(Err(ref error)) => {
                        self.gate
                            .fail(error.clone().fatal(true).during(self.suspects()));
                        nccl!(libs, ncclCommAbort(comm))
                    }
                    _ => nccl!(libs, ncclCommAbort(comm)),
                };
                freed.map_err(|failure| {
                    libs.explain(failure)
                        .during(format!("closing {}", self.name()))
                })
            }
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
        let drained = self.drain();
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
            match &freed {
                Ok(()) => {
                    tracing::debug!(rank = core.rank, size = core.size, "communicator closed")
                }
                Err(error) => {
                    tracing::warn!(rank = core.rank, size = core.size, %error, "communicator leaked")
                }
            }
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
