//! Streams, and how order and failure pass between them.

mod event;
mod future;
mod overlap;
mod priority;
mod trail;

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::thread::{self, ThreadId};
use std::{fmt, ptr};

use cuda_sys::{cudaStream_t, cudaStreamCaptureStatusNone, cudaStreamLegacy};
use cuda_sys::{cudaStreamNonBlocking, cudaStreamPerThread};
pub use event::Event;
use event::Spares;
pub use future::EventFuture;
pub(crate) use future::Waiting;
pub use overlap::Overlap;
use trail::Trail;

use crate::comm::{Core, Lane, Pending};
use crate::native::{Context, Marker, Ptr, cuda};
use crate::sync::{Mutex, lock};
use crate::{Device, Error, Result};

/// A queue of work on one device. Clones are cheap and equal.
///
/// Every buffer belongs to one stream, and all work on the buffer, its free included, is enqueued
/// there. When a collective fails, so do the waits and downloads of its stream, and of every stream
/// that waited for it, until [`recover`](Self::recover). Dropping a stream does not wait.
#[derive(Clone)]
#[doc(alias = "cudaStream_t")]
pub struct Stream {
    pub(crate) state: Arc<StreamState>,
    /// The owner given to a `from_raw` that found the stream already wrapped.
    _owner: Option<Owner>,
}

type Owner = Arc<dyn Send + Sync>;

pub(crate) struct StreamState {
    pub device: Device,
    pub raw: Ptr<cudaStream_t>,
    /// Unique in the process, and never zero.
    pub id: u64,
    /// The one thread for which the handle means this stream, if it is the per-thread default.
    thread: Option<ThreadId>,
    /// Set if the stream may have failed or is per-thread, so that an enqueue checks only then.
    suspect: AtomicBool,
    trail: Arc<Mutex<Trail>>,
    spares: Arc<Spares>,
    /// `None` for a stream that this crate made and destroys.
    owner: Option<Owner>,
}

/// A device's streams by handle, so that one handle has one trail.
pub(crate) type Registry = Mutex<HashMap<(usize, Option<ThreadId>), Registered>>;

#[derive(Default)]
pub(crate) struct Registered {
    state: Weak<StreamState>,
    /// That of a foreign stream stays until it is blank, for whoever wraps the handle next.
    trail: Arc<Mutex<Trail>>,
}

impl Stream {
    /// A new stream on `device`. It does not synchronise with CUDA's default stream.
    #[doc(alias = "cudaStreamCreateWithFlags")]
    pub fn new(device: &Device) -> Result<Self> {
        Self::create(device, |context, raw| {
            // SAFETY: the out-pointer is valid.
            unsafe {
                cuda!(
                    context.libs,
                    cudaStreamCreateWithFlags(raw, cudaStreamNonBlocking)
                )
            }
        })
    }

    fn create(
        device: &Device,
        make: impl FnOnce(&Context, &mut cudaStream_t) -> Result<()>,
    ) -> Result<Self> {
        let _entered = device.context().enter()?;
        let mut raw = ptr::null_mut();
        make(device.context(), &mut raw)?;
        let mut slot = Registered::default();
        let state = StreamState::register(device, raw, None, None, &mut slot);
        lock(&device.state().streams).insert(state.key(), slot);
        Ok(Self {
            state,
            _owner: None,
        })
    }

    /// Wraps a `cudaStream_t` or `CUstream` made elsewhere, and keeps `owner` for as long as the
    /// stream or a buffer on it is in use. The same handle gives the same stream, and the same
    /// failures, also after a time when nothing wrapped it. Keep the result if you can: the first op
    /// on a new wrapper is slower, and dropping it records an event.
    ///
    /// Null is the legacy default stream. The per-thread default stream (handle 2) works only on
    /// the thread that wrapped it, and cannot own a [`DeviceBuffer`](crate::DeviceBuffer).
    ///
    /// # Safety
    ///
    /// `raw` must be a stream of `device`'s primary context, and stay valid while `owner` lives.
    /// While it captures a CUDA graph, it may only be given [`Op::enqueue`](crate::Op::enqueue),
    /// [`group`](crate::group), [`overlap`](Self::overlap) and copies between device views, and
    /// the memory and communicators that those use must outlive the graph.
    pub unsafe fn from_raw(
        device: &Device,
        raw: *mut c_void,
        owner: impl Send + Sync + 'static,
    ) -> Result<Self> {
        device.context().libs.epoch.check()?;
        let raw = if raw.is_null() {
            cudaStreamLegacy
        } else {
            raw.cast()
        };
        let thread = (raw == cudaStreamPerThread).then(|| thread::current().id());
        let owner: Option<Owner> = Some(Arc::new(owner));
        let mut registry = lock(&device.state().streams);
        let slot = registry.entry((raw.addr(), thread)).or_default();
        if let Some(state) = slot.state.upgrade() {
            return Ok(Self {
                state,
                _owner: owner,
            });
        }
        let state = StreamState::register(device, raw, thread, owner, slot);
        Ok(Self {
            state,
            _owner: None,
        })
    }

    /// The `cudaStream_t`, valid while this stream lives.
    pub fn as_raw(&self) -> *mut c_void {
        self.state.raw.0.cast()
    }

    /// The device that runs this stream.
    pub fn device(&self) -> &Device {
        &self.state.device
    }

    /// An event that completes after all work enqueued so far, and fails if that work does.
    #[doc(alias = "cudaEventRecord")]
    pub fn record(&self) -> Result<Event> {
        Event::record(self)
    }

    /// Makes later work on this stream wait for `event`, which may be of another device of the same
    /// runtime. The host does not wait. If the event fails, so does this stream.
    #[doc(alias = "cudaStreamWaitEvent")]
    pub fn wait_for(&self, event: &Event) -> Result<()> {
        self.device().context().expect_runtime(
            "the stream",
            event.device().context(),
            "the event",
        )?;
        // A wait that is captured into a graph orders nothing now.
        let captured = !event.pending().is_empty() && self.state.is_capturing()?;
        self.state.context().libs.epoch.check()?;
        // Held throughout, so that no event is recorded behind the wait without its trail.
        let mut trail = lock(&self.state.trail);
        self.state.enqueue(|context, raw| {
            // SAFETY: the stream and the event are live.
            unsafe {
                cuda!(
                    context.libs,
                    cudaStreamWaitEvent(raw, event.marker().as_raw(), 0)
                )
            }
        })?;
        if !captured && trail.inherit(event.pending()) {
            self.state.suspect.store(true, Relaxed);
        }
        Ok(())
    }

    /// Waits for all work enqueued so far. It fails as [`Event::wait`] does.
    #[doc(alias = "cudaStreamSynchronize")]
    pub fn synchronize(&self) -> Result<()> {
        self.record()?.wait()
    }

    /// Waits until failed work has left the stream, then clears the failure. Buffers that the work
    /// touched hold garbage: write them again. Other ranks may not have noticed, so after a failure
    /// all ranks must redo the step.
    ///
    /// # Errors
    ///
    /// [`Timeout`](crate::ErrorKind::Timeout) if the stream does not drain within the failed
    /// communicator's timeout. It then stays failed, and this can be tried again.
    pub fn recover(&self) -> Result<()> {
        let event = self.record()?;
        event.outlast_failures()?;
        lock(&self.state.trail).forgive(event.pending());
        Ok(())
    }
}

impl StreamState {
    fn register(
        device: &Device,
        raw: cudaStream_t,
        thread: Option<ThreadId>,
        owner: Option<Owner>,
        slot: &mut Registered,
    ) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let state = Arc::new(Self {
            device: device.clone(),
            raw: Ptr(raw),
            id: NEXT_ID.fetch_add(1, Relaxed),
            thread,
            suspect: AtomicBool::new(thread.is_some()),
            trail: slot.trail.clone(),
            spares: Arc::default(),
            owner,
        });
        slot.state = Arc::downgrade(&state);
        state
    }

    fn key(&self) -> (usize, Option<ThreadId>) {
        (self.raw.0.addr(), self.thread)
    }

    fn context(&self) -> &Arc<Context> {
        self.device.context()
    }

    pub fn is_per_thread(&self) -> bool {
        self.thread.is_some()
    }

    pub fn check_thread(&self) -> Result<()> {
        match self.thread {
            Some(thread) if thread != thread::current().id() => Err(Error::invalid(
                "the per-thread default stream works only on the thread that wrapped it",
            )),
            _ => Ok(()),
        }
    }

    /// Runs `call` with the stream's device current, on a thread that may use the stream.
    pub fn enqueue<R>(
        &self,
        call: impl FnOnce(&Arc<Context>, cudaStream_t) -> Result<R>,
    ) -> Result<R> {
        self.check_thread()?;
        let _entered = self.context().enter()?;
        call(self.context(), self.raw.0)
    }

    pub fn mark(&self) -> Result<Marker> {
        // SAFETY: the stream is live and its device is current.
        self.enqueue(|context, raw| unsafe { Marker::record(context, raw) })
    }

    /// Runs `mark`, which records a marker, and lists in `pending` the ops that the marker follows.
    fn mark_vouching<R>(
        &self,
        pending: &mut Vec<Pending>,
        mark: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        let mut trail = lock(&self.trail);
        // Read first: an op that another thread enqueues meanwhile must not be vouched for.
        trail.list_pending(pending)?;
        let marked = mark()?;
        trail.add_racing(pending);
        Ok(marked)
    }

    /// An event recorded during a graph capture can never be queried.
    pub fn is_capturing(&self) -> Result<bool> {
        let mut status = cudaStreamCaptureStatusNone;
        // SAFETY: the stream is live and the out-pointer valid.
        self.enqueue(|context, raw| unsafe {
            cuda!(context.libs, cudaStreamIsCapturing(raw, &mut status))
        })?;
        Ok(status != cudaStreamCaptureStatusNone)
    }

    /// A marker behind all work so far, if one can be had that the host may query.
    pub fn mark_end(&self) -> Option<Marker> {
        matches!(self.is_capturing(), Ok(false))
            .then(|| self.mark().ok())
            .flatten()
    }

    /// From now on, events of this stream answer for the ops of `core` that `lane` counts.
    pub fn follow(&self, core: &Arc<Core>, lane: &Arc<Lane>) {
        lock(&self.trail).follow(core, lane);
    }

    /// Whether this thread may enqueue ops here.
    #[inline]
    pub fn is_usable(&self) -> bool {
        !self.suspect.load(Relaxed) || self.passes_checks()
    }

    #[cold]
    fn passes_checks(&self) -> bool {
        self.check_thread().is_ok() && self.check_recovered().is_ok()
    }

    pub fn suspect(&self) {
        self.suspect.store(true, Relaxed);
    }

    /// Fails if the caller has been told of a failure on this stream and has not recovered.
    pub fn check_recovered(&self) -> Result<()> {
        if !self.suspect.load(Relaxed) {
            return Ok(());
        }
        let trail = lock(&self.trail);
        if let Some(failure) = trail.failure() {
            return Err(failure.during("the stream needs Stream::recover after an earlier failure"));
        }
        self.suspect.store(self.is_per_thread(), Relaxed);
        Ok(())
    }

    /// Gives the stream up for good: work that it does not order may still use its memory.
    pub fn lose(&self, cause: Error) {
        lock(&self.trail).lose(cause.fatal(true).during("the stream is lost"));
        self.suspect();
    }

    pub fn is_lost(&self) -> bool {
        lock(&self.trail).is_lost()
    }
}

impl Drop for StreamState {
    fn drop(&mut self) {
        let libs = &self.context().libs;
        if !libs.epoch.is_current() {
            return;
        }
        // The ops still queued here outlive the handle, and their communicators must wait for them.
        let lanes = lock(&self.trail).lanes();
        for (core, lane) in lanes {
            core.watch_rest(&lane, self);
        }
        let mut registry = lock(&self.device.state().streams);
        registry.retain(|key, slot| {
            let destroyed = *key == self.key() && self.owner.is_none();
            // A busy trail is in use, and waiting for it could mean waiting for the device.
            let blank = || {
                slot.trail
                    .try_lock()
                    .is_ok_and(|mut trail| trail.is_blank())
            };
            slot.state.strong_count() > 0 || !(destroyed || blank())
        });
        drop(registry);
        if self.owner.is_none() {
            // SAFETY: the stream is ours and has no other user. CUDA lets its work finish first.
            let _ = self.enqueue(|_, raw| unsafe { cuda!(libs, cudaStreamDestroy(raw)) });
        }
    }
}

impl PartialEq for Stream {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.state, &other.state)
    }
}

impl Eq for Stream {}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream")
            .field("device", self.device())
            .field("raw", &self.as_raw())
            .finish()
    }
}
