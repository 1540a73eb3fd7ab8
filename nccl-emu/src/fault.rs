//! Faults that a test injects into one device.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use crate::nccl::Id;
use crate::sync::{Bell, lock};

/// A fault of one device, for [`Machine::inject`](crate::Machine::inject).
///
/// `nth` counts from 0, from the injection on, on that device. An op is one collective, send or
/// receive call, as in [`Stats::nccl_ops`](crate::Stats::nccl_ops). Every fault but
/// `HangTeardown` strikes once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fault {
    /// The op is enqueued as usual, and starts late on its stream.
    DelayOp {
        /// Which op.
        nth: u64,
        /// How late.
        by: Duration,
    },
    /// The op is enqueued as usual, and stands still on its stream until its communicator is
    /// aborted or revoked, or the faults are cleared.
    StallOp {
        /// Which op.
        nth: u64,
    },
    /// The op is enqueued as usual, and sets the asynchronous error `ncclSystemError` when its
    /// turn comes. In silent mode it then stands still until an abort, as after a network error.
    FailOp {
        /// Which op.
        nth: u64,
    },
    /// An allocation of device or pinned memory gives `cudaErrorMemoryAllocation`.
    FailAllocation {
        /// Which allocation.
        nth: u64,
    },
    /// The next init fails with NCCL's code and words. The other ranks, but for those in the
    /// same group, go on waiting for this one, and fail when the faults are cleared.
    FailInit(InitFailure),
    /// `ncclCommDestroy` and `ncclCommAbort` don't return until the faults are cleared.
    HangTeardown,
}

/// A common reason for NCCL's init to fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum InitFailure {
    /// The device is out of memory.
    OutOfMemory,
    /// `/dev/shm` is too small.
    SharedMemory,
    /// No network interface is usable.
    NoInterface,
}

/// A fault that has found its op.
#[derive(Clone, Copy, Debug)]
pub(crate) enum OpFault {
    Delay(Duration, Generation),
    Stall(Generation),
    Fail,
}

/// Stands for the time between two clearings.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Generation(u64);

#[derive(Default)]
pub(crate) struct Faults {
    /// Keeps the lock off the path of a device that never had a fault.
    armed: AtomicBool,
    pending: Mutex<Vec<Fault>>,
    /// Ids whose other ranks wait for a rank that a fault kept away.
    stranded: Mutex<Vec<Id>>,
    generation: AtomicU64,
    pub bell: Bell,
}

impl Faults {
    pub fn inject(&self, fault: Fault) {
        lock(&self.pending).push(fault);
        self.armed.store(true, SeqCst);
    }

    pub fn clear(&self) {
        let mut pending = lock(&self.pending);
        pending.clear();
        self.generation.fetch_add(1, SeqCst);
        drop(pending);
        self.bell.ring();
        lock(&self.stranded).drain(..).for_each(|id| id.retire());
    }

    pub fn cleared_since(&self, generation: Generation) -> bool {
        self.generation.load(SeqCst) != generation.0
    }

    /// Counts one event against the faults that `counter` picks, and takes one that is due.
    fn count(
        &self,
        counter: impl Fn(&mut Fault) -> Option<&mut u64>,
    ) -> Option<(Fault, Generation)> {
        if !self.armed.load(SeqCst) {
            return None;
        }
        let mut due = None;
        lock(&self.pending).retain_mut(|fault| {
            match counter(fault) {
                Some(0) => {
                    due.get_or_insert((*fault, Generation(self.generation.load(SeqCst))));
                    return false;
                }
                Some(nth) => *nth -= 1,
                None => {}
            }
            true
        });
        due
    }

    pub fn next_op(&self) -> Option<OpFault> {
        let (fault, generation) = self.count(|fault| match fault {
            Fault::DelayOp { nth, .. } | Fault::StallOp { nth } | Fault::FailOp { nth } => {
                Some(nth)
            }
            _ => None,
        })?;
        Some(match fault {
            Fault::DelayOp { by, .. } => OpFault::Delay(by, generation),
            Fault::StallOp { .. } => OpFault::Stall(generation),
            _ => OpFault::Fail,
        })
    }

    pub fn next_allocation_fails(&self) -> bool {
        let due = self.count(|fault| match fault {
            Fault::FailAllocation { nth } => Some(nth),
            _ => None,
        });
        due.is_some()
    }

    /// The failure, if any, of the init that is about to join `id`.
    pub fn next_init(&self, id: &Id) -> Option<InitFailure> {
        let mut pending = lock(&self.pending);
        let (index, failure) = pending
            .iter()
            .enumerate()
            .find_map(|(i, fault)| match fault {
                Fault::FailInit(failure) => Some((i, *failure)),
                _ => None,
            })?;
        pending.remove(index);
        lock(&self.stranded).push(*id);
        Some(failure)
    }

    pub fn hang_teardown(&self) {
        let generation = Generation(self.generation.load(SeqCst));
        if lock(&self.pending).contains(&Fault::HangTeardown) {
            self.bell.wait(|| self.cleared_since(generation));
        }
    }
}
