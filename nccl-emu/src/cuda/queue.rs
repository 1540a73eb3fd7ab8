//! The work of one stream, and who runs it.
//!
//! A worker thread runs the tasks in order, so a stream makes progress while nobody waits. But
//! waking it costs more than a small collective does, so a thread that synchronises runs the
//! tasks itself. While that keeps happening the queue is *attended*: an enqueue wakes nobody,
//! and the worker only looks in now and then, in case the caller has gone elsewhere.

use std::cell::Cell;
use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use cuda_sys::{cudaError_t, cudaErrorLaunchFailure, cudaErrorOperatingSystem};

use super::Result;
use crate::sync::{Bell, TICK, lock, spin};

/// How often the worker of an attended queue looks in.
const DOZE: Duration = Duration::from_millis(1);
/// A worker that is idle for this long ends. The next task starts another.
const IDLE: Duration = Duration::from_secs(2);

type Task = Box<dyn FnOnce() -> Result + Send>;

#[derive(Default)]
pub(crate) struct Queue {
    state: Mutex<State>,
    work: Condvar,
    pushed: AtomicU64,
    done: AtomicU64,
    progress: Bell,
    /// The first error of a task. As on a GPU, it sticks.
    error: AtomicU32,
}

#[derive(Default)]
struct State {
    tasks: VecDeque<Task>,
    running: bool,
    attended: bool,
    closed: bool,
    worker: Worker,
}

#[derive(Default, PartialEq)]
enum Worker {
    #[default]
    None,
    Awake,
    Dozing,
    Asleep,
}

/// A point in a queue: all that had been pushed when the mark was taken.
#[derive(Clone)]
pub(crate) struct Mark {
    queue: Arc<Queue>,
    position: u64,
}

thread_local! {
    /// The queue on which this thread left a task without waking the worker.
    static DEFERRED: Cell<Weak<Queue>> = const { Cell::new(Weak::new()) };
}

impl Queue {
    pub fn push(self: &Arc<Self>, task: impl FnOnce() -> Result + Send + 'static) -> Mark {
        self.turn_here();
        let mut state = lock(&self.state);
        state.tasks.push_back(Box::new(task));
        let position = self.pushed.fetch_add(1, SeqCst) + 1;
        if state.attended && state.worker == Worker::Dozing {
            let _ = DEFERRED.try_with(|deferred| deferred.set(Arc::downgrade(self)));
        } else {
            self.wake(state);
        }
        Mark {
            queue: self.clone(),
            position,
        }
    }

    /// Makes later tasks wait for `mark`.
    pub fn wait_for(self: &Arc<Self>, mark: Mark) {
        if !Arc::ptr_eq(self, &mark.queue) && !mark.is_reached() {
            self.push(move || {
                mark.wait();
                Ok(())
            });
        }
    }

    pub fn mark(self: &Arc<Self>) -> Mark {
        Mark {
            queue: self.clone(),
            position: self.pushed.load(SeqCst),
        }
    }

    /// Lets the worker end as soon as it has nothing to do.
    pub fn close(&self) {
        let mut state = lock(&self.state);
        state.closed = true;
        state.attended = false;
        self.work.notify_one();
    }

    /// A thread that turns to this queue is not about to run what it left on another.
    fn turn_here(self: &Arc<Self>) {
        if let Ok(other) = DEFERRED.try_with(Cell::take)
            && other.as_ptr() != Arc::as_ptr(self)
            && let Some(other) = other.upgrade()
        {
            other.hand_to_worker();
        }
    }

    fn hand_to_worker(self: &Arc<Self>) {
        let mut state = lock(&self.state);
        state.attended = false;
        if !state.running && !state.tasks.is_empty() {
            self.wake(state);
        }
    }

    fn wake(self: &Arc<Self>, mut state: MutexGuard<'_, State>) {
        match std::mem::replace(&mut state.worker, Worker::Awake) {
            Worker::Awake => {}
            Worker::Dozing | Worker::Asleep => {
                drop(state);
                self.work.notify_one();
            }
            Worker::None => {
                let queue = self.clone();
                let thread = std::thread::Builder::new().name("nccl-emu-stream".into());
                if thread.spawn(move || queue.serve()).is_err() {
                    state.worker = Worker::None;
                    self.fail(cudaErrorOperatingSystem);
                }
            }
        }
    }

    fn fail(&self, error: cudaError_t) {
        let _ = self.error.compare_exchange(0, error.0, SeqCst, SeqCst);
    }

    /// Runs the tasks up to `position`, unless another thread is running one.
    fn run<'a>(&'a self, mut state: MutexGuard<'a, State>, position: u64) -> MutexGuard<'a, State> {
        while !state.running && self.done.load(SeqCst) < position {
            let Some(task) = state.tasks.pop_front() else {
                break;
            };
            state.running = true;
            drop(state);
            // The call also drops what the task holds, before anyone can see it done.
            let result = catch_unwind(AssertUnwindSafe(task));
            if let Err(error) = result.unwrap_or(Err(cudaErrorLaunchFailure)) {
                self.fail(error);
            }
            self.done.fetch_add(1, SeqCst);
            self.progress.ring();
            state = lock(&self.state);
            state.running = false;
        }
        state
    }

    fn serve(&self) {
        let mut state = lock(&self.state);
        loop {
            state = self.run(state, u64::MAX);
            if !state.attended && !state.closed && !state.running {
                let pushed = self.pushed.load(SeqCst);
                drop(state);
                spin(|| self.pushed.load(SeqCst) != pushed);
                state = lock(&self.state);
            }
            match self.rest(state) {
                Some(awake) => state = awake,
                None => return,
            }
        }
    }

    /// Returns when the worker has a task to run, or with `None` when it should end.
    fn rest<'a>(&'a self, mut state: MutexGuard<'a, State>) -> Option<MutexGuard<'a, State>> {
        let mut idle = false;
        loop {
            let runnable = !state.running && !state.tasks.is_empty();
            if runnable && !state.attended {
                state.worker = Worker::Awake;
                return Some(state);
            }
            if !runnable && (idle || state.closed) {
                state.worker = Worker::None;
                return None;
            }
            let dozing = state.attended;
            state.worker = if dozing {
                Worker::Dozing
            } else {
                Worker::Asleep
            };
            let done = self.done.load(SeqCst);
            let woken = self
                .work
                .wait_timeout(state, if dozing { DOZE } else { IDLE });
            let (guard, timeout) = woken.unwrap_or_else(PoisonError::into_inner);
            state = guard;
            if timeout.timed_out() && self.done.load(SeqCst) == done {
                state.attended = false;
                idle = !dozing;
            }
        }
    }

    fn status(&self) -> Result {
        match self.error.load(SeqCst) {
            0 => Ok(()),
            code => Err(cudaError_t(code)),
        }
    }
}

impl Mark {
    pub fn is_reached(&self) -> bool {
        self.queue.done.load(SeqCst) >= self.position
    }

    /// Never blocks.
    pub fn query(&self) -> Result<bool> {
        let reached = self.is_reached();
        if !reached {
            self.queue.hand_to_worker();
        }
        self.queue.status().map(|()| reached)
    }

    /// Waits, and leaves the work to others.
    pub fn wait(&self) {
        while !self.is_reached() {
            self.queue.hand_to_worker();
            self.queue
                .progress
                .wait_for(10 * TICK, || self.is_reached());
        }
    }

    /// Waits, running the tasks on this thread where it can.
    pub fn synchronize(&self) -> Result {
        let queue = &self.queue;
        queue.turn_here();
        while !self.is_reached() {
            let mut state = lock(&queue.state);
            state.attended = !state.closed;
            let state = queue.run(state, self.position);
            if !state.running && !state.tasks.is_empty() {
                drop(state);
                queue.hand_to_worker();
            } else {
                drop(state);
            }
            queue.progress.wait_for(10 * TICK, || self.is_reached());
        }
        queue.status()
    }
}
