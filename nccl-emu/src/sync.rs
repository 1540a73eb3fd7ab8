//! Waiting, for threads and processes alike.

use std::cell::Cell;
use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst, fence};
use std::sync::{Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use crate::os;

/// The longest sleep of a wait that has other things to look after, such as dead peers.
pub(crate) const TICK: Duration = Duration::from_millis(50);
const SPIN: Duration = Duration::from_micros(50);

// A panic is reported where it reaches the C boundary, so these don't pass on the poison.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn read<T>(lock: &RwLock<T>) -> RwLockReadGuard<'_, T> {
    lock.read().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn write<T>(lock: &RwLock<T>) -> RwLockWriteGuard<'_, T> {
    lock.write().unwrap_or_else(PoisonError::into_inner)
}

/// Wakes those who wait for a change of some atomics. Zeroed shared memory is a valid bell.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Bell {
    rings: AtomicU32,
    sleepers: AtomicU32,
}

impl Bell {
    /// Call after the change. It makes no system call unless someone sleeps.
    pub fn ring(&self) {
        fence(SeqCst);
        if self.sleepers.load(SeqCst) != 0 {
            self.rings.fetch_add(1, SeqCst);
            os::wake_all(&self.rings);
        }
    }

    pub fn wait(&self, mut ready: impl FnMut() -> bool) {
        while !self.wait_for(Duration::from_secs(3600), &mut ready) {}
    }

    /// Spins briefly, then sleeps. False if `ready` is still false after `limit`.
    pub fn wait_for(&self, limit: Duration, mut ready: impl FnMut() -> bool) -> bool {
        spin(&mut ready) || self.sleep_for(limit, ready)
    }

    /// As `wait_for`, for a wait that is known to be long.
    pub fn sleep_for(&self, limit: Duration, mut ready: impl FnMut() -> bool) -> bool {
        let start = Instant::now();
        self.sleepers.fetch_add(1, SeqCst);
        fence(SeqCst);
        let is_ready = loop {
            let rings = self.rings.load(SeqCst);
            if ready() {
                break true;
            }
            match limit.checked_sub(start.elapsed()) {
                Some(left) => os::sleep_while(&self.rings, rings, left),
                None => break false,
            }
        };
        self.sleepers.fetch_sub(1, SeqCst);
        is_ready
    }
}

/// Spinning pays only while the other side has a core of its own, so a thread whose spins keep
/// failing mostly stops. It never yields: under load that gives away a whole time slice.
pub(crate) fn spin(mut ready: impl FnMut() -> bool) -> bool {
    thread_local!(static MISSES: Cell<u32> = const { Cell::new(0) });
    if burst(&mut ready) {
        return true;
    }
    let misses = MISSES.get();
    if misses < 3 || misses.is_multiple_of(16) {
        let start = Instant::now();
        while start.elapsed() < SPIN {
            if burst(&mut ready) {
                MISSES.set(0);
                return true;
            }
        }
    }
    MISSES.set(misses.wrapping_add(1));
    false
}

/// Spins for about as long as a cache line takes to come from another core.
fn burst(mut ready: impl FnMut() -> bool) -> bool {
    (0..16).any(|_| {
        let is_ready = ready();
        if !is_ready {
            std::hint::spin_loop();
        }
        is_ready
    })
}

/// Who runs a stream's task.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Runner {
    /// A thread that may block. For it a task always runs to its end.
    Patient,
    /// A thread that only asked whether the task is done. It leaves where the task would block.
    Hurried,
}

thread_local!(static RUNNER: Cell<Runner> = const { Cell::new(Runner::Patient) });

impl Runner {
    /// Runs a task from where it was left. It ends with `None` if it panics.
    pub fn resume<F: Future + ?Sized>(self, task: Pin<&mut F>) -> Poll<Option<F::Output>> {
        let outer = RUNNER.replace(self);
        let step = poll_caught(task);
        RUNNER.set(outer);
        step
    }
}

/// Nothing wakes a task: its queue knows when to come back to it.
fn poll_caught<F: Future + ?Sized>(task: Pin<&mut F>) -> Poll<Option<F::Output>> {
    let poll = || task.poll(&mut Context::from_waker(Waker::noop())).map(Some);
    catch_unwind(AssertUnwindSafe(poll)).unwrap_or(Poll::Ready(None))
}

/// A part of a task, which gives `None` if it panics.
pub(crate) fn caught<F: Future>(mut part: Pin<&mut F>) -> impl Future<Output = Option<F::Output>> {
    poll_fn(move |_| poll_caught(part.as_mut()))
}

/// Goes before a task blocks: a hurried thread gets past it only if there is nothing to wait for.
pub(crate) fn leave_unless(ready: impl Fn() -> bool) -> impl Future<Output = ()> {
    poll_fn(move |_| {
        if RUNNER.get() == Runner::Patient || burst(&ready) {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    })
}
