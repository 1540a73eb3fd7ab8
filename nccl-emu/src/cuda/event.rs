//! Events. A record is a mark in a queue, so it costs the stream nothing unless it is timed.

use std::ffi::c_uint;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use cuda_sys::*;

use super::queue::Mark;
use super::{Device, Result, Stream, put};
use crate::handles::Handles;
use crate::sync::lock;

struct Event {
    device: Arc<Device>,
    timed: bool,
    latest: Mutex<Option<Record>>,
}

/// A wait takes a copy, so recording again or destroying the event doesn't affect it.
#[derive(Clone)]
struct Record {
    mark: Mark,
    time: Option<Arc<OnceLock<Instant>>>,
}

static EVENTS: Handles<Event> = Handles::new();

fn latest(event: cudaEvent_t) -> Result<Option<Record>> {
    Ok(lock(
        &EVENTS
            .get(event)
            .ok_or(cudaErrorInvalidResourceHandle)?
            .latest,
    )
    .clone())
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

/// The one flag only matters during capture.
pub(crate) fn record_with_flags(event: cudaEvent_t, stream: cudaStream_t, _: c_uint) -> Result {
    record(event, stream)
}

pub(crate) fn record_on(event: cudaEvent_t, stream: &Stream) -> Result {
    let event = EVENTS
        .get(event)
        .filter(|event| event.device.ordinal == stream.device.ordinal);
    let event = event.ok_or(cudaErrorInvalidResourceHandle)?;
    let time = event.timed.then(Arc::<OnceLock<Instant>>::default);
    let mark = match time.clone() {
        None => stream.ordered().mark(),
        Some(time) => stream.ordered().push(move || {
            time.get_or_init(Instant::now);
            Ok(())
        }),
    };
    *lock(&event.latest) = Some(Record { mark, time });
    Ok(())
}

pub(crate) fn query(event: cudaEvent_t) -> Result {
    match latest(event)? {
        Some(record) if !record.mark.query()? => Err(cudaErrorNotReady),
        _ => Ok(()),
    }
}

pub(crate) fn synchronize(event: cudaEvent_t) -> Result {
    latest(event)?.map_or(Ok(()), |record| record.mark.synchronize())
}

pub(crate) fn stream_wait(stream: cudaStream_t, event: cudaEvent_t, _flags: c_uint) -> Result {
    let stream = Stream::get(stream)?;
    if let Some(record) = latest(event)? {
        stream.ordered().wait_for(record.mark);
    }
    Ok(())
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
