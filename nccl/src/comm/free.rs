//! The work of [`State::Closing`] and [`State::Aborting`]: ending what depends on the handle, in the
//! order that NCCL needs, and then freeing it. An error means that the handle must leak.

use std::sync::Arc;
use std::time::Duration;

use nccl_sys::ncclInvalidArgument;

use super::state::{State, Trigger};
use super::{Core, Turn};
use crate::backoff::poll;
use crate::native::{GroupedAbort, NcclFailure, log, nccl};
use crate::sync::lock;
use crate::{Error, ErrorKind, Result};

/// Once the abort flag is up, NCCL sends only the first word of each request to deregister a buffer.
/// A peer that has received ten words takes them for one request and follows a wild pointer, and
/// closing the socket adds a word. So only this many may be sent over sockets that are still open.
const CUT_REQUESTS: usize = 8;

impl Core {
    /// Frees a healthy communicator. If it fails meanwhile, this returns and leaves the rest to
    /// [`abort_handle`](Self::abort_handle), which also ends any call that is stuck here.
    pub(super) fn destroy_handle(self: &Arc<Self>) -> Result<()> {
        let _ = self.context().adopt_thread();
        // First, since a capture holds its graph while it waits for the turn.
        self.end_graphs();
        let Some(mut turn) = self.turn_in(|state| state == State::Closing) else {
            return Ok(());
        };
        self.libs().epoch.check()?;
        if let Err(error) = self.end_healthy_use(&mut turn) {
            self.fail(error.during(format!("closing {}", self.suspects())));
        }
        if self.advance(Trigger::Destroy) {
            self.gate.await_probes_and_holds();
            // SAFETY: in `Freeing`, nothing else uses the handle.
            self.free_with(|| unsafe {
                self.explained(nccl!(self.libs(), ncclCommDestroy(turn.handle())))
            });
        }
        Ok(())
    }

    fn end_healthy_use(&self, turn: &mut Turn<'_>) -> Result<()> {
        if self.is_borrowed() && !self.is_idle() {
            // The ops may still be running, so their memory stays registered, and leaks.
            return Ok(());
        }
        // A destroy in any state but success frees nothing.
        turn.settle(Ok(()))?;
        if !self.is_idle() {
            let comm = turn.handle();
            // SAFETY: the turn keeps the handle live.
            turn.call(|| unsafe { nccl!(self.libs(), ncclCommFinalize(comm)) })?;
        }
        // SAFETY: every op has ended.
        unsafe { self.end_registrations(turn) };
        Ok(())
    }

    /// Frees a failed communicator.
    pub(super) fn abort_handle(self: &Arc<Self>) -> Result<()> {
        self.gate.await_probes_and_holds();
        self.libs().epoch.check()?;
        if self.gate.state() != State::Aborting {
            return Ok(());
        }
        let abort = self.raise_abort_flag()?;
        self.end_joint_call();
        // Communicators that share resources also share their sockets to the peers.
        let sharing = self.kin.iter().flat_map(|kin| kin.members());
        let sharing: Vec<_> = sharing.filter(|other| !Arc::ptr_eq(other, self)).collect();
        let registered = abort.is_some() && self.has_buffers_to_deregister();
        if registered {
            sharing
                .iter()
                .for_each(|other| _ = other.advance(Trigger::Abort));
        }

        drop(self.gate.enter(|state| state == State::Aborting));
        self.advance(Trigger::CallsEnded);
        match abort {
            Some(_) => _ = self.context().adopt_thread(),
            None => _ = self.adopt_thread_if_cuda_answers(),
        }
        self.fail_siblings_that_may_write();
        self.end_graphs();
        if registered || abort.is_some() && !sharing.is_empty() {
            self.with_last_turn(|turn| self.stop_traffic(turn, &sharing))?;
        }
        self.advance(Trigger::Finalized);
        if registered {
            for other in &sharing {
                other.await_state(Duration::MAX, |state| state >= State::Freeing)?;
                if other.gate.state() == State::Leaked {
                    return Err(cannot_deregister());
                }
            }
        }
        self.with_last_turn(|turn| {
            if registered {
                // SAFETY: `stop_traffic` has waited for the kernels.
                unsafe { self.deregister_buffers(turn) };
            }
            // SAFETY: in `Freeing`, nothing else uses the handle.
            self.free_with(|| unsafe {
                match abort {
                    Some(abort) => abort.end(),
                    None => self.explained(nccl!(self.libs(), ncclCommAbort(turn.handle()))),
                }
            });
            Ok(())
        })
    }

    /// `None` if the flag cannot be raised without freeing the handle, or is the owner's to raise.
    fn raise_abort_flag(&self) -> Result<Option<GroupedAbort>> {
        if self.is_borrowed() || !GroupedAbort::is_supported(self.libs()) {
            return Ok(None);
        }
        // SAFETY: the handle is live, and only this thread frees it. In `Aborting`, no probe or
        // non-blocking call begins, and the earlier ones have been waited for.
        let begin = || unsafe { GroupedAbort::begin(self.context(), self.handle.0) }.map(Some);
        if !self.is_nonblocking() {
            return begin();
        }
        // The communicators of a non-blocking group share its thread. The first abort joins that
        // thread, and the others would go on and free what it still uses.
        let joining = self.watchdog.joining.clone();
        let abort = begin();
        drop(joining);
        poll(|| Ok(Arc::strong_count(&self.watchdog.joining) == 1)).and(abort)
    }

    fn with_last_turn(&self, work: impl FnOnce(&Turn<'_>) -> Result<()>) -> Result<()> {
        let _alone = self.kin.as_ref().map(|kin| kin.stop_alone());
        let turn = self.turn_in(|state| !state.is_final());
        self.libs().epoch.check()?;
        work(&turn.ok_or_else(|| self.why_shut())?)
    }

    /// Makes it safe to deregister buffers under the abort flag. A finalize does so: it waits for
    /// this rank's kernels and graphs, and closes its sockets to the peers.
    fn stop_traffic(&self, turn: &Turn<'_>, sharing: &[Arc<Self>]) -> Result<()> {
        let buffers = self.registrations.buffer_count();
        // SAFETY: the abort has not freed the handle yet.
        unsafe { self.register_captured_buffers(turn) };
        // The abort has freed the job of an unfinished non-blocking call, which a finalize would read.
        if !turn.has_unjoined_job {
            // SAFETY: as above.
            let finalized = unsafe { nccl!(self.libs(), ncclCommFinalize(turn.handle())) };
            // NCCL refuses a second finalize, and `destroy_handle` may have made the first.
            if finalized
                .err()
                .is_none_or(|failure| failure.code == Some(ncclInvalidArgument))
            {
                return Ok(());
            }
        }
        let safe = match sharing {
            [] => buffers <= CUT_REQUESTS && self.await_streams(self.patience(), || false),
            _ => {
                buffers == 0
                    && !sharing
                        .iter()
                        .any(|other| other.has_buffers_to_deregister())
            }
        };
        safe.then_some(()).ok_or_else(cannot_deregister)
    }

    /// Calls `free`, or gives a borrowed handle back.
    fn free_with(self: &Arc<Self>, free: impl FnOnce() -> Result<()>) {
        let freed = match &self.keeper {
            Some(keeper) => {
                lock(keeper).take();
                Ok(())
            }
            None => free(),
        };
        self.forget_spans();
        match freed {
            Ok(()) => {
                let (rank, size) = (self.rank, self.size);
                log(move || tracing::debug!(rank, size, "communicator closed"));
                self.advance(Trigger::Free);
            }
            Err(error) => self.leak(error),
        }
    }

    fn explained(&self, called: Result<(), NcclFailure>) -> Result<()> {
        called.map_err(|failure| self.libs().explain(failure))
    }
}

fn cannot_deregister() -> Error {
    let message = "the failure cut a non-blocking call short, after which NCCL cannot deregister its buffers safely. A blocking communicator has no such limit";
    Error::new(ErrorKind::Nccl, message)
}
