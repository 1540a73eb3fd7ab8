//! Calls that wait for the other ranks on the host. They cannot be cancelled, so each runs on a
//! thread of its own, and the communicator fails at the deadline.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::newborn::GLANCE;
use super::{Core, Turn};
use crate::backoff::poll;
use crate::native::{NcclFailure, Task};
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

impl Turn<'_> {
    /// Waits until NCCL has ended a call. A pending one may have said success, so the state is read
    /// whatever it returned.
    pub fn settle(&self, called: Result<(), NcclFailure>) -> Result<()> {
        let core = self.core();
        match called {
            Err(failure) if !failure.is_in_progress() => Err(self.explain(failure)),
            _ => poll(|| core.read_state().unwrap_or_else(|| Err(core.why_shut()))),
        }
    }
}
