//! What a communicator keeps for the graphs that captured it, and when it lets go of that.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::comm::Comm;
use super::registration::{self, Holder, Registration};
use crate::sync::{Bell, lock};

/// NCCL runs its callbacks after every eleventh group, so this is the longest that one waits.
const LAUNCHES_UNTIL_CALLBACK: usize = 11;
/// CUDA runs a graph's destructors on a thread of its own, and names no time for that.
const DESTRUCTOR_DELAY: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(super) struct Graphs {
    live: AtomicUsize,
    bell: Bell,
    /// Keeps the lock off the launches of a communicator that never had a graph.
    used: AtomicBool,
    callbacks: Mutex<Vec<Callback>>,
    last_destroyed: Mutex<Option<Instant>>,
}

/// What the destructor of a graph leaves for the communicator to do.
struct Callback {
    destroyed: Instant,
    launches: usize,
    registrations: Vec<Arc<Registration>>,
}

/// A graph's hold on a communicator. Its drop stands for the graph's destructor.
pub(super) struct GraphHold {
    comm: Arc<Comm>,
    registrations: Vec<Arc<Registration>>,
}

impl GraphHold {
    pub fn new(comm: &Arc<Comm>, registrations: Vec<Arc<Registration>>) -> GraphHold {
        // A closed rank still does its part in the graph's launches.
        comm.kernel_launched();
        comm.graphs.used.store(true, SeqCst);
        comm.graphs.live.fetch_add(1, SeqCst);
        GraphHold {
            comm: comm.clone(),
            registrations,
        }
    }

    /// A method, so that a closure captures the hold and not its field.
    pub fn comm(&self) -> &Arc<Comm> {
        &self.comm
    }
}

impl Drop for GraphHold {
    fn drop(&mut self) {
        let (graphs, now) = (&self.comm.graphs, Instant::now());
        *lock(&graphs.last_destroyed) = Some(now);
        if !self.registrations.is_empty() {
            lock(&graphs.callbacks).push(Callback {
                destroyed: now,
                launches: 0,
                registrations: std::mem::take(&mut self.registrations),
            });
        }
        self.comm.kernel_ended();
        graphs.live.fetch_sub(1, SeqCst);
        graphs.bell.ring();
    }
}

fn run_callbacks(comm: &Comm, is_due: impl FnMut(&mut Callback) -> bool) {
    let due: Vec<_> = (lock(&comm.graphs.callbacks).extract_if(.., is_due)).collect();
    for registration in due.iter().flat_map(|callback| &callback.registrations) {
        // Only a registration of the program's own can fail here.
        let _ = registration::release(comm, Holder::Graph, registration);
    }
}

#[inline]
pub(super) fn count_launch(comm: &Comm) {
    if comm.graphs.used.load(SeqCst) {
        run_callbacks(comm, |callback| {
            callback.launches += 1;
            callback.launches == LAUNCHES_UNTIL_CALLBACK
        });
    }
}

/// What a finalize does. No abort flag ends this wait.
pub(super) fn wait_for_destructors(comm: &Comm) {
    let graphs = &comm.graphs;
    graphs.bell.wait(|| graphs.live.load(SeqCst) == 0);
    *lock(&graphs.last_destroyed) = None;
    run_callbacks(comm, |_| true);
}

/// What a revoke does instead.
pub(super) fn run_callbacks_once(comm: &Comm) {
    run_callbacks(comm, |callback| {
        callback.destroyed.elapsed() >= DESTRUCTOR_DELAY
    });
}

/// For a communicator that is being freed.
pub(super) fn check_none_is_left(comm: &Comm) {
    let graphs = &comm.graphs;
    if graphs.live.load(SeqCst) > 0
        || lock(&graphs.last_destroyed).is_some_and(|time| time.elapsed() < DESTRUCTOR_DELAY)
    {
        comm.memory_error(
            "the destructor of a graph may run after the communicator is freed: after a revoke \
             or a finalize, the teardown does not wait for graphs",
        );
    }
    registration::check_none_is_left(comm, Holder::Graph);
}
