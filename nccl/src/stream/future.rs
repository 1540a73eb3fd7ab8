use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use crate::backoff::pause_after;
use crate::sync::{Mutex, lock};
use crate::{Event, Result};

/// An [`Event`] being awaited. It gives what [`Event::wait`] would, and works on any executor.
/// Dropping it cancels nothing.
#[must_use = "futures do nothing unless awaited"]
pub struct EventFuture {
    event: Event,
    waiting: Option<Arc<Waiting>>,
}

/// What the watchdog needs to wake a future. It holds this weakly.
pub(crate) struct Waiting {
    event: Event,
    since: Instant,
    /// `None` once the watchdog has woken the task and let go.
    waker: Mutex<Option<Waker>>,
}

impl Waiting {
    /// Wakes the task if the event has its outcome. Otherwise returns when to look again.
    pub fn poll(&self) -> Option<Duration> {
        if self.event.marker().context().adopt_thread().is_ok()
            && matches!(self.event.is_done(), Ok(false))
        {
            return Some(pause_after(self.since.elapsed()));
        }
        let waker = lock(&self.waker).take();
        // An executor's panic must not end the thread that keeps every deadline.
        let _ = catch_unwind(AssertUnwindSafe(|| waker.map(Waker::wake)));
        None
    }
}

impl IntoFuture for Event {
    type Output = Result<()>;
    type IntoFuture = EventFuture;

    fn into_future(self) -> EventFuture {
        EventFuture {
            event: self,
            waiting: None,
        }
    }
}

impl Future for EventFuture {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        if self.event.is_done()? {
            return Poll::Ready(Ok(()));
        }
        if let Some(waiting) = &self.waiting
            && let Some(waker) = &mut *lock(&waiting.waker)
        {
            waker.clone_from(context.waker());
            return Poll::Pending;
        }
        let waker = Mutex::new(Some(context.waker().clone()));
        let waiting = Arc::new(Waiting {
            event: self.event.clone(),
            since: Instant::now(),
            waker,
        });
        self.event
            .device()
            .runtime()
            .0
            .watchdog
            .wake_when_done(&waiting)?;
        self.waiting = Some(waiting);
        Poll::Pending
    }
}

impl Drop for EventFuture {
    /// The watchdog may hold the last `Waiting`, and should not run the executor's destructors.
    fn drop(&mut self) {
        if let Some(waiting) = &self.waiting
            && self.event.marker().context().libs.epoch.is_current()
        {
            let waker = lock(&waiting.waker).take();
            drop(waker);
        }
    }
}

impl fmt::Debug for EventFuture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("EventFuture").field(&self.event).finish()
    }
}
