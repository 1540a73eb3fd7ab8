use std::fmt;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use super::StreamState;
use crate::backoff::{poll, poll_for};
use crate::comm::Pending;
use crate::native::Marker;
use crate::sync::{Mutex, lock};
use crate::{Device, Error, ErrorKind, Result, Stream};

/// A point in a stream's work, to wait for or to `.await`. Clones are cheap.
///
/// It succeeds only if every collective before it did, on its own stream and on those that its
/// stream waited for. A kernel that was stopped looks finished to CUDA; here it is an error.
#[derive(Clone)]
#[doc(alias = "cudaEvent_t")]
pub struct Event(Arc<EventState>);

struct EventState {
    device: Device,
    stream: Weak<StreamState>,
    marker: Arc<Marker>,
    pending: Vec<Pending>,
    /// How far `pending` had got when it last moved, and when that was.
    progress: Mutex<Option<(u64, Instant)>>,
}

impl Event {
    pub(super) fn new(stream: &Stream, marker: Marker, pending: Vec<Pending>) -> Self {
        Self(Arc::new(EventState {
            device: stream.device().clone(),
            stream: Arc::downgrade(&stream.state),
            marker: Arc::new(marker),
            pending,
            progress: Mutex::default(),
        }))
    }

    /// Whether the work has completed, without waiting. It fails as [`wait`](Self::wait) does, and
    /// the first call starts the same clock.
    #[doc(alias = "cudaEventQuery")]
    pub fn is_done(&self) -> Result<bool> {
        let settled = self.advance()?;
        let trouble = if settled {
            Pending::failure
        } else {
            Pending::obstacle
        };
        match self.0.pending.iter().find_map(trouble) {
            None => Ok(settled),
            Some(failure) => {
                if let Some(stream) = self.0.stream.upgrade() {
                    stream.suspect();
                }
                Err(failure)
            }
        }
    }

    /// Waits until the work has completed.
    ///
    /// # Errors
    ///
    /// The failure of any collective before the event, as soon as there is one. That includes
    /// [`Timeout`](ErrorKind::Timeout) after its communicator's
    /// [`Config::timeout`](crate::Config::timeout), which also stops the communicator. Work with no
    /// collective before it depends on no other rank, and may take as long as it needs.
    #[doc(alias = "cudaEventSynchronize")]
    pub fn wait(&self) -> Result<()> {
        poll(|| self.is_done())
    }

    /// Like [`wait`](Self::wait), but returns `false` once `limit` has passed. That is no failure:
    /// the work goes on.
    pub fn wait_timeout(&self, limit: Duration) -> Result<bool> {
        poll_for(limit, || self.is_done())
    }

    /// Confirms, fails or times each pending collective. Returns whether the stream has passed the
    /// event and each of them has its verdict.
    fn advance(&self) -> Result<bool> {
        self.0.marker.context().libs.epoch.check()?;
        let pending = &self.0.pending;
        // The order matters: a communicator is marked before its kernels are stopped, so only a
        // mark that is read after the marker was reached can be trusted.
        if self.0.marker.is_reached()? {
            return Ok(pending.iter().filter(|pending| !pending.settle()).count() == 0);
        }
        if !pending.is_empty() {
            let stalled = self.stalled_for();
            // Stopping the first may be all that the later ones need, so each gets its own time.
            if pending
                .iter()
                .any(|pending| pending.time_out_after(stalled))
            {
                *lock(&self.0.progress) = None;
            }
        }
        Ok(false)
    }

    fn stalled_for(&self) -> Duration {
        let confirmed = self.0.pending.iter().map(Pending::progress).sum();
        let mut progress = lock(&self.0.progress);
        match *progress {
            Some((before, since)) if before == confirmed => since.elapsed(),
            _ => {
                *progress = Some((confirmed, Instant::now()));
                Duration::ZERO
            }
        }
    }

    /// Waits until the stream has passed the event, whether or not its collectives succeed.
    pub(crate) fn outlast_failures(&self) -> Result<()> {
        let mut failed_at = None;
        poll(|| {
            if self.advance()? {
                return Ok(true);
            }
            let failed = self
                .0
                .pending
                .iter()
                .filter(|pending| pending.obstacle().is_some());
            let Some(limit) = failed.map(Pending::patience).max() else {
                return Ok(false);
            };
            // Collectives that have not failed are still on their own clocks.
            if self.0.pending.iter().any(Pending::is_timed_by_waiter) {
                failed_at = None;
            } else if failed_at.get_or_insert_with(Instant::now).elapsed() >= limit {
                let message = format!(
                    "the stream on device {} was still busy {limit:?} after a failure, so NCCL may be unable to stop its kernel",
                    self.0.device.ordinal()
                );
                return Err(Error::new(ErrorKind::Timeout, message));
            }
            Ok(false)
        })
    }

    pub(crate) fn follows_unwatched(&self) -> bool {
        self.0.pending.iter().any(Pending::is_timed_by_waiter)
    }

    pub(crate) fn device(&self) -> &Device {
        &self.0.device
    }

    pub(crate) fn marker(&self) -> &Arc<Marker> {
        &self.0.marker
    }

    pub(super) fn pending(&self) -> &[Pending] {
        &self.0.pending
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event")
            .field("device", self.device())
            .finish_non_exhaustive()
    }
}
