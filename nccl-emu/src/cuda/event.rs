//! Events. A record is a mark in a queue, so it costs the stream nothing unless it is timed.

use std::ffi::c_uint;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use cuda_sys::*;

use super::capture::{self, Point};
use super::queue::Mark;
use super::{Device, Result, Stream, put};
use crate::handles::Handles;
use crate::sync::lock;

struct Event {
    device: Arc<Device>,
    timed: bool,
    latest: Mutex<Latest>,
}

#[derive(Clone, Default)]
enum Latest {
    #[default]
    Never,
    Record(Record),
    Captured(Arc<Point>),
}

/// A wait takes a copy, so recording again or destroying the event doesn't affect it.
#[derive(Clone)]
struct Record {
    mark: Mark,
    time: Option<Arc<OnceLock<Instant>>>,
}

static EVENTS: Handles<Event> = Handles::new();

fn get(event: cudaEvent_t) -> Result<Arc<Event>> {
    EVENTS.get(event).ok_or(cudaErrorInvalidResourceHandle)
}

pub(super) fn device_of(event: cudaEvent_t) -> Option<Arc<Device>> {
    EVENTS.get(event).map(|event| event.device.clone())
}

/// The record that the host may wait for, or ask about.
fn latest(event: cudaEvent_t) -> Result<Option<Record>> {
    let event = get(event)?;
    let latest = lock(&event.latest).clone();
    match latest {
        Latest::Captured(point) => Err(point.refuse()),
        Latest::Never => capture::unsafe_call(&event.device).map(|()| None),
        Latest::Record(record) => capture::unsafe_call(&event.device).map(|()| Some(record)),
    }
}

pub(crate) unsafe fn create(event: *mut cudaEvent_t) -> Result {
    // SAFETY: the same contract.
    unsafe { create_with_flags(event, cudaEventDefault) }
}

pub(crate) unsafe fn create_with_flags(event: *mut cudaEvent_t, flags: c_uint) -> Result {
    if event.is_null() || flags & !(cudaEventBlockingSync | cudaEventDisableTiming) != 0 {
        return Err(cudaErrorInvalidValue);
    }
    let device = Device::current()?;
    device.counters.events.add(1);
    device.counters.made.add(1);
    let new = Event {
        device,
        timed: flags & cudaEventDisableTiming == 0,
        latest: Mutex::default(),
    };
    // SAFETY: the C caller's out-pointer.
    unsafe { put(event, EVENTS.insert(Arc::new(new))) }
}

pub(crate) fn destroy(event: cudaEvent_t) -> Result {
    EVENTS
        .remove(event)
        .ok_or(cudaErrorInvalidResourceHandle)?
        .device
        .counters
        .events
        .sub(1);
    Ok(())
}

pub(crate) fn record(event: cudaEvent_t, stream: cudaStream_t) -> Result {
    record_on(event, &*Stream::get(stream)?)
}

pub(crate) fn record_with_flags(event: cudaEvent_t, stream: cudaStream_t, flags: c_uint) -> Result {
    let stream = Stream::get(stream)?;
    external(event, &stream, flags, record_on)
}

/// With the external flag, a capture gets a node that makes the call at each launch.
fn external(
    event: cudaEvent_t,
    stream: &Stream,
    flags: c_uint,
    call: fn(cudaEvent_t, &Stream) -> Result,
) -> Result {
    match flags {
        0 => call(event, stream),
        1 => {
            let event = get(event).map(|_| super::SendPtr(event))?;
            let seat = stream.seat()?.ok_or(cudaErrorIllegalState)?;
            seat.add(move |stream: &Arc<Stream>| call(event.get(), stream))
        }
        _ => Err(cudaErrorInvalidValue),
    }
}

pub(crate) fn record_on(event: cudaEvent_t, stream: &Stream) -> Result {
    let event = EVENTS
        .get(event)
        .filter(|event| event.device.ordinal == stream.device.ordinal);
    let event = event.ok_or(cudaErrorInvalidResourceHandle)?;
    if let Some(seat) = stream.seat()? {
        *lock(&event.latest) = Latest::Captured(Arc::new(seat.point()?));
        return Ok(());
    }
    let time = event.timed.then(Arc::<OnceLock<Instant>>::default);
    let mark = match time.clone() {
        None => stream.ordered().mark(),
        Some(time) => stream.ordered().push_resumable(0, async move {
            time.get_or_init(Instant::now);
            Ok(())
        }),
    };
    *lock(&event.latest) = Latest::Record(Record { mark, time });
    Ok(())
}

pub(crate) fn query(event: cudaEvent_t) -> Result {
    match latest(event)? {
        Some(record) if !record.mark.query()? => Err(cudaErrorNotReady),
        _ => Ok(()),
    }
}

pub(crate) fn synchronize(event: cudaEvent_t) -> Result {
    let device = get(event)?.device.clone();
    let outcome = latest(event)?.map_or(Ok(()), |record| record.mark.synchronize());
    device.trim_pools();
    outcome
}

pub(crate) fn stream_wait(stream: cudaStream_t, event: cudaEvent_t, flags: c_uint) -> Result {
    external(event, &*Stream::get(stream)?, flags, wait_on)
}

fn wait_on(event: cudaEvent_t, stream: &Stream) -> Result {
    let latest = lock(&get(event)?.latest).clone();
    match (latest, stream.seat()?) {
        (Latest::Never, _) => Ok(()),
        (Latest::Captured(point), _) => point.precede(stream),
        (Latest::Record(_), Some(seat)) => Err(seat.fail(cudaErrorStreamCaptureIsolation)),
        (Latest::Record(record), None) => {
            stream.ordered().wait_for(record.mark);
            Ok(())
        }
    }
}

pub(crate) unsafe fn elapsed_time(ms: *mut f32, start: cudaEvent_t, end: cudaEvent_t) -> Result {
    let time = |event| {
        let time = latest(event)?.and_then(|record| record.time);
        time.ok_or(cudaErrorInvalidResourceHandle)?
            .get()
            .copied()
            .ok_or(cudaErrorNotReady)
    };
    let (start, end) = (time(start)?, time(end)?);
    let seconds = (end - start).as_secs_f64() - (start - end).as_secs_f64();
    // SAFETY: the C caller's out-pointer.
    unsafe { put(ms, (seconds * 1e3) as f32) }
}
