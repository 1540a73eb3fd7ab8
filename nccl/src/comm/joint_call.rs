//! One call of NCCL's for several communicators, such as the end of a group. It can be stuck on any of
//! them, and only that one's abort flag ends it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Core;
use super::stop::CALL_GRACE;
use crate::backoff::poll_for;

/// Runs `call`, for which this thread has the turns of `cores`.
pub(crate) fn call_jointly<'a, R>(
    cores: impl ExactSizeIterator<Item = &'a Arc<Core>> + Clone,
    call: impl FnOnce() -> R,
) -> R {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    if cores.len() < 2 {
        return call();
    }
    let name = |name| {
        cores
            .clone()
            .for_each(|core| core.joint_call.store(name, Relaxed))
    };
    name(NEXT.fetch_add(1, Relaxed));
    let outcome = call();
    name(0);
    outcome
}

impl Core {
    /// If this failed communicator is in a joint call that does not return, fails the others in it.
    pub(super) fn end_joint_call(&self) {
        let _ = poll_for(CALL_GRACE, || Ok(!self.gate.is_held()));
        let name = self.joint_call.load(Relaxed);
        for other in self.watchdog.communicators() {
            if name != 0 && other.joint_call.load(Relaxed) == name {
                other.fail(self.why_shut());
            }
        }
    }
}
