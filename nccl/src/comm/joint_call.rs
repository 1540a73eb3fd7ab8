//! One call of NCCL's for several communicators, such as the end of a group. It can be stuck on any of
//! them, and only that one's abort flag ends it. If it fails for one, NCCL raises the flags of all.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use smallvec::SmallVec;

use super::Core;
use super::stop::CALL_GRACE;
use crate::backoff::poll_for;
use crate::sync::lock;

/// Marks the communicators of such a call until it is dropped. By then the call must have returned,
/// and they must have been failed if it did not succeed.
pub(crate) struct JointCall<'a> {
    name: u64,
    cores: SmallVec<[&'a Core; 8]>,
}

impl<'a> JointCall<'a> {
    /// This thread must have the turns of `cores`. `None` if there is only one.
    pub fn begin(cores: impl ExactSizeIterator<Item = &'a Arc<Core>>) -> Option<Self> {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        (cores.len() > 1).then(|| {
            let name = NEXT.fetch_add(1, Relaxed);
            let cores: SmallVec<[&Core; 8]> = cores.map(|core| &**core).collect();
            cores
                .iter()
                .for_each(|core| core.joint_call.store(name, Release));
            Self { name, cores }
        })
    }
}

impl Drop for JointCall<'_> {
    fn drop(&mut self) {
        for core in &self.cores {
            // The turn may have passed to another joint call already.
            let _ = core
                .joint_call
                .compare_exchange(self.name, 0, Release, Relaxed);
        }
    }
}

/// A call in progress in which NCCL may raise the abort flag by itself, because a connection fails.
/// Kernels then end before the communicator is marked failed.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct RiskyCall {
    /// The communicator that it is on, and the call's last op there.
    name: (usize, u64),
    /// The call returns within this time of raising the flag.
    pub ends_within: Duration,
}

impl Core {
    /// If this failed communicator, or one in `sharing`, is in a joint call that does not return, fails
    /// the others in it.
    pub(super) fn end_joint_call(&self, sharing: &[Arc<Self>]) {
        let failed = || sharing.iter().map(|core| &**core).chain([self]);
        let _ = poll_for(CALL_GRACE, || Ok(!failed().any(|core| core.gate.is_held())));
        for other in self.watchdog.communicators() {
            let name = other.joint_call.load(Relaxed);
            if name != 0 && failed().any(|core| core.joint_call.load(Relaxed) == name) {
                other.fail(self.why_shut());
            }
        }
    }

    /// One on this communicator, or on another with the same abort flag.
    pub(super) fn risky_call(&self) -> Option<RiskyCall> {
        match &self.kin {
            Some(kin) => kin
                .members()
                .iter()
                .find_map(|member| member.own_risky_call()),
            None => self.own_risky_call(),
        }
    }

    fn own_risky_call(&self) -> Option<RiskyCall> {
        let seconds = if self.joint_call.load(Acquire) != 0 {
            // The other connections see the flag when they wake, after up to 3.4 s.
            5
        } else if self.libs().version.minor() < 28
            && self.gate.is_held()
            && lock(&self.approver).is_none()
        {
            // These versions raise it for a single communicator too.
            1
        } else {
            return None;
        };
        Some(RiskyCall {
            name: (std::ptr::from_ref(self).addr(), self.recorder.last()),
            ends_within: Duration::from_secs(seconds),
        })
    }
}
