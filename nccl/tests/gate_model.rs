//! Checks the communicator's lock and failure mark under every interleaving, with loom.
//!
//! The handle is a loom cell, so a use that races with the free, or two callers at once, fail the
//! model. So does any deadlock.

#[allow(dead_code, reason = "the model needs only the protocol")]
#[path = "../src/comm/gate.rs"]
mod gate;

mod sync {
    pub use loom::sync::atomic::AtomicU32;
    pub use loom::sync::{Condvar, Mutex, MutexGuard};

    pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
        mutex.lock().unwrap()
    }

    pub fn wait<'a, T>(condvar: &Condvar, guard: MutexGuard<'a, T>) -> MutexGuard<'a, T> {
        condvar.wait(guard).unwrap()
    }
}

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use gate::Gate;
use loom::cell::{Cell, UnsafeCell};
use loom::sync::atomic::AtomicBool;
use loom::thread;

struct Comm {
    gate: Gate<&'static str>,
    /// Whether the handle is live.
    handle: UnsafeCell<bool>,
    /// State that callers change.
    calls: Cell<usize>,
    /// State that reading the asynchronous error changes, and that a revoke changes too.
    job: Cell<usize>,
    revoked: sync::Mutex<bool>,
    woken: sync::Condvar,
    /// What an event query sees once a stopped kernel has exited.
    kernel_ended: AtomicBool,
}

// SAFETY: loom checks every access to the cells.
unsafe impl Sync for Comm {}

impl Comm {
    fn use_handle(&self) {
        // SAFETY: loom checks the access.
        let live = self.handle.with(|live| unsafe { *live });
        assert!(live, "used after it was freed");
    }

    fn call(&self) -> bool {
        self.gate.enter().is_some_and(|pass| {
            self.use_handle();
            self.calls.set(self.calls.get() + 1);
            pass.leave()
        })
    }

    fn touch_job(&self) {
        self.use_handle();
        self.job.set(self.job.get() + 1);
    }

    fn fail(&self, cause: &'static str) {
        if self.gate.fail(cause) {
            self.gate.stop(|| {
                self.touch_job();
                self.kernel_ended.store(true, Release);
                *sync::lock(&self.revoked) = true;
                self.woken.notify_all();
            });
        }
    }

    fn free(&self) {
        // SAFETY: loom checks the access.
        let take = |live: *mut bool| unsafe { live.replace(false) };
        self.gate
            .free(|| assert!(self.handle.with_mut(take), "freed twice"));
        assert!(self.gate.is_freed());
    }

    fn close(&self) {
        self.gate.shut();
        self.free();
    }
}

/// Runs `roles` at once, and then `check`, in every order that has at most three preemptions.
fn model(roles: &'static [fn(&Comm)], check: fn(&Comm)) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(move || {
        let comm = Arc::new(Comm {
            gate: Gate::new(),
            handle: UnsafeCell::new(true),
            calls: Cell::new(0),
            job: Cell::new(0),
            revoked: sync::Mutex::new(false),
            woken: sync::Condvar::new(),
            kernel_ended: AtomicBool::new(false),
        });
        let start = |role: &'static fn(&Comm)| {
            let comm = comm.clone();
            thread::spawn(move || role(&comm))
        };
        let threads: Vec<_> = roles[1..].iter().map(start).collect();
        roles[0](&comm);
        threads
            .into_iter()
            .for_each(|thread| thread.join().unwrap());
        check(&comm);
    });
}

#[test]
fn callers_take_turns_and_none_is_left_asleep() {
    const CALL: fn(&Comm) = |comm| assert!(comm.call());
    model(&[CALL, CALL, CALL], |comm| assert_eq!(comm.calls.get(), 3));
}

#[test]
fn a_call_races_with_an_abort_and_a_close() {
    model(
        &[
            |comm| _ = comm.call(),
            |comm| comm.fail("abort"),
            Comm::close,
        ],
        |comm| assert!(!comm.call()),
    );
}

#[test]
fn a_probe_races_with_an_abort_and_a_close() {
    model(
        &[
            |comm| _ = comm.gate.probe(|| comm.touch_job()),
            |comm| comm.fail("abort"),
            Comm::close,
        ],
        |comm| {
            assert!(comm.gate.probe(|| ()).is_none());
        },
    );
}

#[test]
fn the_first_cause_stays_and_the_handle_is_freed_once() {
    fn end(comm: &Comm, cause: &'static str) {
        comm.fail(cause);
        let seen = comm.gate.failure();
        comm.free();
        assert!(seen.is_some() && comm.gate.failure() == seen);
    }
    model(
        &[|comm| end(comm, "abort"), |comm| end(comm, "timeout")],
        |comm| assert!(comm.job.get() <= 1),
    );
}

/// A caller that stays in NCCL until it is revoked.
fn stuck(comm: &Comm) {
    if let Some(pass) = comm.gate.enter() {
        let mut revoked = sync::lock(&comm.revoked);
        while !*revoked {
            revoked = sync::wait(&comm.woken, revoked);
        }
        drop(revoked);
        comm.use_handle();
        assert!(!pass.leave(), "the caller must learn of the failure");
    }
}

#[test]
fn a_close_that_waits_for_a_stuck_caller_lets_the_revoke_through() {
    model(&[stuck, Comm::close, |comm| comm.fail("timeout")], |comm| {
        assert!(comm.gate.is_deserted())
    });
}

#[test]
fn a_failure_wakes_those_behind_a_caller_that_never_returns() {
    const NEVER_LEAVES: fn(&Comm) = |comm| std::mem::forget(comm.gate.try_enter());
    model(
        &[
            NEVER_LEAVES,
            |comm| _ = comm.call(),
            |comm| _ = comm.gate.fail("abort"),
        ],
        |comm| assert!(!comm.call()),
    );
}

#[test]
fn whoever_sees_a_stopped_kernel_sees_the_mark() {
    const WAIT: fn(&Comm) =
        |comm| assert!(!comm.kernel_ended.load(Acquire) || comm.gate.failure().is_some());
    model(
        &[WAIT, |comm| comm.fail("abort"), |comm| comm.fail("timeout")],
        |comm| assert_eq!(comm.job.get(), 1),
    );
}
