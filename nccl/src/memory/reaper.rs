//! Frees that are not ordered on a stream. They can wait for every running kernel, so they are made
//! on a thread of their own, once the device is done with the memory.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use crate::native::{Context, spawn};
use crate::sync::{Mutex, lock};

/// Frees something, or leaks it if its fate cannot be known. Returns `false` while it is in use.
type Disposal = Box<dyn FnMut(&Context) -> bool + Send>;

/// A device's pending frees.
pub(super) struct Reaper {
    pub context: Arc<Context>,
    /// `Some` while the thread runs.
    queue: Mutex<Option<Vec<Disposal>>>,
}

impl Reaper {
    pub fn new(context: Arc<Context>) -> Arc<Self> {
        Arc::new(Self {
            context,
            queue: Mutex::default(),
        })
    }

    /// Has `disposal` tried until it returns `true`.
    pub fn push(self: &Arc<Self>, disposal: impl FnMut(&Context) -> bool + Send + 'static) {
        if !self.context.libs.epoch.is_current() {
            return;
        }
        let mut queue = lock(&self.queue);
        let reaper = self.clone();
        if queue.is_some() || spawn("nccl-free", move || reaper.run()).is_ok() {
            queue.get_or_insert_default().push(Box::new(disposal));
        }
    }

    pub fn is_idle(&self) -> bool {
        lock(&self.queue).is_none()
    }

    fn run(&self) {
        let _ = self.context.adopt_thread();
        let mut doomed = Vec::new();
        loop {
            let mut queue = lock(&self.queue);
            doomed.append(queue.get_or_insert_default());
            if doomed.is_empty() {
                *queue = None;
                return;
            }
            drop(queue);
            let epoch = self.context.libs.epoch;
            doomed.retain_mut(|dispose| epoch.is_current() && !dispose(&self.context));
            if !doomed.is_empty() {
                thread::sleep(Duration::from_millis(10));
            }
        }
    }
}
