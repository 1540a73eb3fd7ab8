//! The work of [`State::Stopping`]: ending the kernels of a failed communicator so that it can still
//! be shrunk.
//!
//! `ncclCommRevoke` is meant for this, but it can wait for the peers for ever, and after it NCCL frees
//! the communicator without waiting for its graphs. `ncclCommShrink` with `NCCL_SHRINK_ABORT` has
//! neither fault. It raises the abort flag, waits for the kernels and lowers the flag, all before it
//! reads its other arguments, so with no rank to exclude it does only that.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use nccl_sys::{NCCL_SHRINK_ABORT, ncclInvalidArgument};

use super::state::{State, Trigger};
use super::{Core, Turn};
use crate::Result;
use crate::backoff::poll_for;
use crate::native::{Task, log, nccl};

/// A call that is not stuck gets this long to return, since only an abort can be made beside it.
pub(super) const CALL_GRACE: Duration = Duration::from_millis(300);
/// How long CUDA gets to answer a call, or to show that the kernels have ended.
const CUDA_GRACE: Duration = Duration::from_secs(1);
/// The newest NCCL whose shrink is known to stop the kernels before it checks its arguments.
const LAST_KNOWN_MINOR: u32 = 32;

impl Core {
    pub(super) fn stop_kernels(self: &Arc<Self>) -> Result<()> {
        let (rank, size, cause) = (self.rank, self.size, self.why_shut());
        log(move || tracing::error!(rank, size, %cause, "communicator failed"));
        if !self.is_borrowed() {
            self.advance(match self.stop_and_keep_handle() {
                true => Trigger::KernelsEnded,
                false => Trigger::Abort,
            });
        }
        Ok(())
    }

    /// Returns `false` if only an abort will do.
    fn stop_and_keep_handle(self: &Arc<Self>) -> bool {
        // The abort of a communicator with the same flag stops these kernels too, and must end first.
        let may_retry = |state| state != State::Stopping || !self.kin_is_aborting();
        let retry = || matches!(self.await_state(self.grace(), may_retry), Ok(true));
        self.libs().nccl.ncclCommShrink.is_some()
            && (self.try_stopping() || self.kin_has_aborted() && retry() && self.try_stopping())
    }

    fn try_stopping(self: &Arc<Self>) -> bool {
        let _alone = self.kin.as_ref().map(|kin| kin.stop_alone());
        let mut turn = None;
        let _ = poll_for(CALL_GRACE.saturating_sub(self.calling_for()), || {
            turn = self.try_turn_in(|state| state == State::Stopping && !self.kin_is_aborting());
            Ok(turn.is_some() || self.gate.state() != State::Stopping)
        });
        // NCCL shrinks nothing that has an error or a call in progress.
        let Some(turn) = turn.filter(|_| matches!(self.read_state(), Some(Ok(true)))) else {
            return false;
        };
        let sure = self.libs().version.minor() <= LAST_KNOWN_MINOR && self.config.tracks_replays();
        self.adopt_thread_if_cuda_answers()
            && turn.stop_kernels()
            && (sure || self.await_streams(CUDA_GRACE, || false))
    }

    /// Whether a communicator with the same abort flag has begun its abort, now or earlier.
    fn kin_has_aborted(&self) -> bool {
        self.kin
            .as_ref()
            .is_some_and(|kin| kin.has_aborted.load(SeqCst))
            || self
                .other_kin()
                .iter()
                .any(|other| other.gate.state() == State::Aborting)
    }

    /// Whether one still needs the flag to stay up.
    fn kin_is_aborting(&self) -> bool {
        let is_under_way =
            |other: &Arc<Self>| (State::Aborting..=State::Freeing).contains(&other.gate.state());
        self.kin_has_aborted() && self.other_kin().iter().any(is_under_way)
    }

    /// Any call of CUDA's may block behind a stuck kernel, so another thread tries first.
    pub(super) fn adopt_thread_if_cuda_answers(self: &Arc<Self>) -> bool {
        let core = self.clone();
        let trial = Task::start("nccl-stop", move || core.context().adopt_thread(), drop);
        matches!(trial.map(|trial| trial.wait(CUDA_GRACE)), Ok(Some(Ok(()))))
            && self.context().adopt_thread().is_ok()
    }
}

impl Turn<'_> {
    /// Ends the communicator's kernels, and leaves its abort flag down. Returns whether it did.
    pub(super) fn stop_kernels(&self) -> bool {
        // Lowering the flag would undo an abort.
        let held = self.core().gate.hold_off_abort();
        let Some(_held) = held.filter(|_| !self.core().kin_is_aborting()) else {
            return false;
        };
        let (comm, mut child, mut nobody) = (self.handle(), ptr::null_mut(), [0]);
        let (list, config, flags) = (nobody.as_mut_ptr(), ptr::null_mut(), NCCL_SHRINK_ABORT as _);
        // SAFETY: the turn keeps the handle live, and the pointers are valid. NCCL refuses the empty
        // list, so it makes no child.
        let called = unsafe {
            nccl!(
                self.core().libs(),
                ncclCommShrink(comm, list, 0, &mut child, config, flags)
            )
        };
        called.is_err_and(|failure| failure.code == Some(ncclInvalidArgument))
    }
}
