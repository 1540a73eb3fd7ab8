//! Stream capture: which streams are in one, what they record, and the calls that ruin it.

use std::cell::Cell;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};
use std::thread::{self, ThreadId};

use cuda_sys::*;

use super::graph::{self, Recording, Step};
use super::{Device, Result, Stream, put};
use crate::sync::lock;

struct Capture {
    id: u64,
    mode: cudaStreamCaptureMode,
    thread: ThreadId,
    valid: bool,
    /// The stream that began it, then those that joined by waiting for one of its events.
    lanes: Vec<Lane>,
    recording: Recording,
}

struct Lane {
    stream: Stream,
    /// By lane, how many of its nodes come before this lane's next.
    after: Vec<usize>,
}

/// What an event that was recorded in a capture stands for.
#[derive(Clone)]
pub(crate) struct Point {
    capture: u64,
    number: usize,
    after: Vec<usize>,
}

/// A stream's place in a capture.
#[derive(Clone, Copy)]
pub(crate) struct Seat {
    pub capture: u64,
    lane: usize,
}

static CAPTURES: Mutex<Vec<Capture>> = Mutex::new(Vec::new());
/// The length of that list, so that ordinary calls take no lock.
static COUNT: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static MODE: Cell<cudaStreamCaptureMode> = const { Cell::new(cudaStreamCaptureModeGlobal) };
}

/// Whether any stream of this process is capturing.
#[inline]
pub(crate) fn anywhere() -> bool {
    COUNT.load(Relaxed) != 0
}

impl Capture {
    fn lane_of(&self, stream: &Stream) -> Option<usize> {
        self.lanes.iter().position(|l| l.stream.is_same(stream))
    }

    fn has(&self, wanted: impl Fn(&Stream) -> bool) -> bool {
        self.lanes.iter().any(|lane| wanted(&lane.stream))
    }

    fn add_lane(&mut self, stream: &Stream) -> usize {
        self.recording.devices.push(stream.device.clone());
        self.lanes.push(Lane {
            stream: stream.clone(),
            after: Vec::new(),
        });
        let count = self.lanes.len();
        for lane in &mut self.lanes {
            lane.after.resize(count, 0);
        }
        count - 1
    }

    fn is_joined(&self) -> bool {
        let mut lanes = self.lanes.iter().enumerate();
        lanes.all(|(i, lane)| self.lanes[0].after[i] == lane.after[i])
    }
}

/// Invalidates the captures that `conflicts` picks, and fails with `code` if there are any.
fn forbid(code: cudaError_t, conflicts: impl Fn(&Capture) -> bool) -> Result {
    let mut result = Ok(());
    for capture in lock(&CAPTURES).iter_mut().filter(|c| conflicts(c)) {
        capture.valid = false;
        result = Err(code);
    }
    result
}

fn with<T>(id: u64, action: impl FnOnce(&mut Capture) -> T) -> Result<T> {
    let mut captures = lock(&CAPTURES);
    let capture = captures.iter_mut().find(|c| c.id == id && c.valid);
    capture.map(action).ok_or(cudaErrorStreamCaptureInvalidated)
}

/// The seat of a stream, and whether its capture is still valid.
fn find(stream: &Stream) -> Option<(Seat, bool)> {
    lock(&CAPTURES).iter().find_map(|c| {
        let (capture, lane) = (c.id, c.lane_of(stream)?);
        Some((Seat { capture, lane }, c.valid))
    })
}

impl Stream {
    /// Where new work goes if the stream is capturing. Fails if it can take none.
    #[inline]
    pub fn seat(&self) -> Result<Option<Seat>> {
        if anywhere() {
            self.find_seat()
        } else {
            Ok(None)
        }
    }

    #[cold]
    fn find_seat(&self) -> Result<Option<Seat>> {
        forbid(cudaErrorStreamCaptureImplicit, |capture| {
            capture.has(|other| self.is_legacy_of(other))
        })?;
        match find(self) {
            Some((_, false)) => Err(cudaErrorStreamCaptureInvalidated),
            found => Ok(found.map(|(seat, _)| seat)),
        }
    }

    /// For a call that cannot be captured.
    #[inline]
    pub(super) fn outside_capture(&self) -> Result {
        self.seat()?.map_or(Ok(()), |seat| Err(seat.refuse()))
    }

    /// Runs `task` in stream order: once, or at each launch of the graph that is being captured.
    pub fn submit(&self, task: impl Fn() -> Result + Send + Sync + 'static) -> Result {
        self.submit_brief(usize::MAX, task)
    }

    /// As `submit`, for a task that moves `bytes` and never blocks, so that a query may run it.
    pub fn submit_brief(
        &self,
        bytes: usize,
        task: impl Fn() -> Result + Send + Sync + 'static,
    ) -> Result {
        match self.seat()? {
            Some(seat) => seat.add_task(bytes, task),
            None => {
                self.ordered().push_resumable(bytes, async move { task() });
                Ok(())
            }
        }
    }
}

impl Seat {
    /// Adds a node, which each launch asks to enqueue its work.
    pub fn add(self, node: impl graph::Node) -> Result {
        with(self.capture, |capture| {
            capture.lanes[self.lane].after[self.lane] += 1;
            let step = Step::Node(Box::new(node));
            capture.recording.steps.push((self.lane, step));
        })
    }

    pub(super) fn add_task(
        self,
        bytes: usize,
        task: impl Fn() -> Result + Send + Sync + 'static,
    ) -> Result {
        let task = std::sync::Arc::new(task);
        self.add(move |stream: &_| {
            let task = task.clone();
            Stream::ordered(stream).push_resumable(bytes, async move { task() });
            Ok(())
        })
    }

    pub(super) fn edit(self, action: impl FnOnce(&mut Recording)) -> Result {
        with(self.capture, |capture| action(&mut capture.recording))
    }

    /// Invalidates the capture, and gives the error of a call that it cannot take.
    pub(super) fn refuse(self) -> cudaError_t {
        self.fail(cudaErrorStreamCaptureUnsupported)
    }

    pub(super) fn fail(self, code: cudaError_t) -> cudaError_t {
        let _ = forbid(code, |capture| capture.id == self.capture);
        code
    }

    pub fn point(self) -> Result<Point> {
        with(self.capture, |capture| {
            let recording = &mut capture.recording;
            recording.steps.push((self.lane, Step::Mark));
            recording.marks += 1;
            Point {
                capture: self.capture,
                number: recording.marks - 1,
                after: capture.lanes[self.lane].after.clone(),
            }
        })
    }
}

impl Point {
    /// Makes the later work of `stream` depend on this, which draws it into the capture.
    pub fn precede(&self, stream: &Stream) -> Result {
        let is_own = |capture: &Capture| capture.id == self.capture;
        if !lock(&CAPTURES).iter().any(is_own) {
            return Err(cudaErrorInvalidValue);
        }
        if stream.is_legacy() {
            return forbid(cudaErrorStreamCaptureImplicit, is_own);
        }
        if let Some(seat) = stream.seat()?.filter(|seat| seat.capture != self.capture) {
            return forbid(seat.fail(cudaErrorStreamCaptureMerge), is_own);
        }
        with(self.capture, |capture| {
            let lane = capture.lane_of(stream);
            let lane = lane.unwrap_or_else(|| capture.add_lane(stream));
            for (own, &theirs) in capture.lanes[lane].after.iter_mut().zip(&self.after) {
                *own = theirs.max(*own);
            }
            let step = Step::Wait(self.number);
            capture.recording.steps.push((lane, step));
        })
    }

    /// The error of asking about its event from the host.
    pub(super) fn refuse(&self) -> cudaError_t {
        let ruined = forbid(cudaErrorCapturedEvent, |c| c.id == self.capture);
        ruined.err().unwrap_or(cudaErrorInvalidValue)
    }
}

/// For a call that CUDA holds to be "potentially unsafe" while a capture goes on. A machine
/// stands for a process, so a global capture on another is not in the way.
#[inline]
pub(super) fn unsafe_call(device: &Device) -> Result {
    if !anywhere() || MODE.get() == cudaStreamCaptureModeRelaxed {
        return Ok(());
    }
    let thread = thread::current().id();
    forbid(cudaErrorStreamCaptureUnsupported, |capture| {
        if capture.thread == thread {
            return capture.mode != cudaStreamCaptureModeRelaxed;
        }
        [capture.mode, MODE.get()] == [cudaStreamCaptureModeGlobal; 2]
            && capture.has(|stream| stream.device.machine == device.machine)
    })
}

/// For a call that waits for every stream of a device, which no mode allows.
pub(super) fn none_on(device: &Device) -> Result {
    forbid(cudaErrorStreamCaptureUnsupported, |capture| {
        capture.has(|stream| stream.device.ordinal == device.ordinal)
    })
}

/// Ends the capture that `stream` began, if there is one.
pub(super) fn abandon(stream: &Stream) {
    if anywhere()
        && let Some((Seat { capture, lane: 0 }, _)) = find(stream)
    {
        take(capture);
    }
}

fn take(id: u64) -> Option<Capture> {
    let mut captures = lock(&CAPTURES);
    let index = captures.iter().position(|capture| capture.id == id)?;
    COUNT.fetch_sub(1, SeqCst);
    Some(captures.swap_remove(index))
}

fn check(mode: cudaStreamCaptureMode) -> Result {
    let known = mode.0 <= cudaStreamCaptureModeRelaxed.0;
    known.then_some(()).ok_or(cudaErrorInvalidValue)
}

pub(crate) fn begin(stream: cudaStream_t, mode: cudaStreamCaptureMode) -> Result {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    let stream = Stream::get(stream)?;
    check(mode)?;
    if stream.is_legacy() {
        return Err(cudaErrorStreamCaptureUnsupported);
    }
    let mut captures = lock(&CAPTURES);
    if captures.iter().any(|c| c.lane_of(&stream).is_some()) {
        return Err(cudaErrorIllegalState);
    }
    let mut capture = Capture {
        id: NEXT.fetch_add(1, Relaxed),
        mode,
        thread: thread::current().id(),
        valid: true,
        lanes: Vec::new(),
        recording: Recording::default(),
    };
    capture.add_lane(&stream);
    captures.push(capture);
    COUNT.fetch_add(1, SeqCst);
    Ok(())
}

pub(crate) unsafe fn end(stream: cudaStream_t, out: *mut cudaGraph_t) -> Result {
    let stream = Stream::get(stream)?;
    // SAFETY: the C caller's out-pointer.
    unsafe { put(out, std::ptr::null_mut()) }?;
    let (seat, _) = find(&stream).ok_or(cudaErrorIllegalState)?;
    if seat.lane != 0 {
        return Err(seat.fail(cudaErrorStreamCaptureUnmatched));
    }
    let capture = take(seat.capture).ok_or(cudaErrorIllegalState)?;
    if capture.mode != cudaStreamCaptureModeRelaxed && capture.thread != thread::current().id() {
        Err(cudaErrorStreamCaptureWrongThread)
    } else if !capture.valid {
        Err(cudaErrorStreamCaptureInvalidated)
    } else if !capture.is_joined() {
        Err(cudaErrorStreamCaptureUnjoined)
    } else {
        // SAFETY: as above.
        unsafe { put(out, graph::publish(capture.recording)) }
    }
}

pub(crate) unsafe fn status(stream: cudaStream_t, out: *mut cudaStreamCaptureStatus) -> Result {
    let stream = Stream::get(stream)?;
    let blocks = |capture: &Capture| capture.has(|other| stream.is_legacy_of(other));
    if anywhere() && lock(&CAPTURES).iter().any(blocks) {
        return Err(cudaErrorStreamCaptureImplicit);
    }
    let status = match anywhere().then(|| find(&stream)).flatten() {
        None => cudaStreamCaptureStatusNone,
        Some((_, true)) => cudaStreamCaptureStatusActive,
        Some((_, false)) => cudaStreamCaptureStatusInvalidated,
    };
    // SAFETY: the C caller's out-pointer.
    unsafe { put(out, status) }
}

pub(crate) unsafe fn exchange_mode(mode: *mut cudaStreamCaptureMode) -> Result {
    // SAFETY: the C caller's pointer is null or valid.
    let mode = unsafe { mode.as_mut() }.ok_or(cudaErrorInvalidValue)?;
    check(*mode)?;
    *mode = MODE.replace(*mode);
    Ok(())
}
