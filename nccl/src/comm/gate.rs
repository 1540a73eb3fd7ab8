//! Who may touch an NCCL communicator's handle, and when.
//!
//! | Role | Does | Excludes |
//! |---|---|---|
//! | caller | enqueues, splits | other callers |
//! | prober | reads the asynchronous error | other probers |
//! | stopper | revokes, even under a stuck caller | probers, the freer |
//! | freer | aborts or destroys, once | everyone, for good |
//!
//! Once the gate is shut no caller or prober gets in, and only then may a stopper or freer start.
//! This file uses nothing but `crate::sync`, so that loom can check it as it is.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use crate::sync::{AtomicU32, Condvar, Mutex, lock, wait};

/// A caller is inside.
const HELD: u32 = 1;
/// Someone sleeps until the caller leaves.
const AWAITED: u32 = 2;
const SHUT: u32 = 4;
/// `cause` is set. Implies `SHUT`.
const FAILED: u32 = 8;
/// The freer has finished.
const FREED: u32 = 16;

/// One word holds both the lock and the failure mark, so an enqueue checks both in one step.
pub(crate) struct Gate<E> {
    state: AtomicU32,
    /// Also the lock for sleeping on `changed`.
    cause: Mutex<Option<E>>,
    changed: Condvar,
    probing: Mutex<()>,
    ending: Mutex<()>,
}

/// The right to call NCCL on the handle.
pub(crate) struct Pass<'a, E>(&'a Gate<E>);

impl<E: Clone> Gate<E> {
    pub fn new() -> Self {
        Self {
            state: AtomicU32::new(0),
            cause: Mutex::new(None),
            changed: Condvar::new(),
            probing: Mutex::new(()),
            ending: Mutex::new(()),
        }
    }

    /// `None` if the gate is shut or busy.
    #[inline]
    pub fn try_enter(&self) -> Option<Pass<'_, E>> {
        self.state
            .compare_exchange(0, HELD, Acquire, Relaxed)
            .ok()
            .map(|_| Pass(self))
    }

    /// Waits its turn. `None` as soon as the gate is shut, even if the caller inside is stuck.
    pub fn enter(&self) -> Option<Pass<'_, E>> {
        if let Some(pass) = self.try_enter() {
            return Some(pass);
        }
        let mut sleeping = lock(&self.cause);
        loop {
            let claim = |state| match state {
                0 => Some(HELD),
                _ if state & SHUT == 0 => Some(state | AWAITED),
                _ => None,
            };
            match self.state.fetch_update(Acquire, Relaxed, claim) {
                Ok(0) => return Some(Pass(self)),
                Ok(_) => sleeping = wait(&self.changed, sleeping),
                Err(_) => return None,
            }
        }
    }

    /// Runs `read` unless the gate is shut. It must not block.
    pub fn probe<R>(&self, read: impl FnOnce() -> R) -> Option<R> {
        let _probing = lock(&self.probing);
        (!self.is_shut()).then(read)
    }

    /// Marks the failure and shuts the gate. Returns whether this is the first failure.
    pub fn fail(&self, cause: E) -> bool {
        let mut slot = lock(&self.cause);
        let first = slot.is_none();
        slot.get_or_insert(cause);
        self.state.fetch_or(SHUT | FAILED, AcqRel);
        self.changed.notify_all();
        first
    }

    /// Shuts the gate with no failure.
    pub fn shut(&self) {
        let _sleeping = lock(&self.cause);
        self.state.fetch_or(SHUT, AcqRel);
        self.changed.notify_all();
    }

    pub fn failure(&self) -> Option<E> {
        (self.state.load(Acquire) & FAILED != 0)
            .then(|| lock(&self.cause).clone())
            .flatten()
    }

    /// Runs `revoke` unless the handle is freed. The gate must be shut.
    pub fn stop<R>(&self, revoke: impl FnOnce() -> R) -> Option<R> {
        let _ending = lock(&self.ending);
        drop(lock(&self.probing));
        (!self.is_freed()).then(revoke)
    }

    /// Runs `free` once nobody else uses the handle, unless it is freed already. Either way it is
    /// freed on return. The gate must be shut.
    pub fn free<R>(&self, free: impl FnOnce() -> R) -> Option<R> {
        // The caller may need a stopper to wake it, so wait for it before keeping stoppers out.
        let mut sleeping = lock(&self.cause);
        while self.state.fetch_or(AWAITED, Acquire) & HELD != 0 {
            sleeping = wait(&self.changed, sleeping);
        }
        drop(sleeping);
        self.stop(|| {
            let outcome = free();
            self.state.fetch_or(FREED, Release);
            outcome
        })
    }

    pub fn is_held(&self) -> bool {
        self.state.load(Acquire) & HELD != 0
    }

    pub fn is_shut(&self) -> bool {
        self.state.load(Acquire) & SHUT != 0
    }

    /// No caller is inside, and none ever will be.
    pub fn is_deserted(&self) -> bool {
        self.state.load(Acquire) & (SHUT | HELD) == SHUT
    }

    pub fn is_freed(&self) -> bool {
        self.state.load(Acquire) & FREED != 0
    }
}

impl<E> Gate<E> {
    /// Returns whether the gate is still open.
    #[inline]
    fn release(&self) -> bool {
        self.state
            .compare_exchange(HELD, 0, Release, Relaxed)
            .is_ok()
            || self.release_and_wake()
    }

    #[cold]
    fn release_and_wake(&self) -> bool {
        let _sleeping = lock(&self.cause);
        let state = self.state.fetch_and(!(HELD | AWAITED), AcqRel);
        self.changed.notify_all();
        state & SHUT == 0
    }
}

impl<E> Pass<'_, E> {
    /// Like dropping, but returns whether the gate stayed open throughout.
    #[inline]
    pub fn leave(self) -> bool {
        std::mem::ManuallyDrop::new(self).0.release()
    }
}

impl<E> Drop for Pass<'_, E> {
    #[inline]
    fn drop(&mut self) {
        self.0.release();
    }
}
