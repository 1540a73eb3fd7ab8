//! Time on the device, per kind of op and per named region.

mod ledger;
mod report;
mod stamp;
mod timestamp;
mod timings;
#[cfg(feature = "json")]
mod trace;
mod track;

use std::fmt;
use std::sync::{Arc, Weak};

use ledger::{Ledger, Subject};
pub use report::Profile;
use smallvec::SmallVec;
use stamp::Stamp;
pub use timestamp::Timestamp;
pub use timings::Timings;
#[cfg(feature = "json")]
pub use trace::merge_chrome_traces;
use track::{Started, Track};

use crate::comm::{Lane, Pending};
use crate::sync::{Mutex, lock};
use crate::{Communicator, Device, Error, OpKind, Result, Stream};

const DEFAULT_TRACE_LIMIT: usize = 1 << 16;
const MAX_TRACE_LIMIT: usize = 1 << 24;

/// Measures how long ops and named regions take on the device. Clones share the measurements.
///
/// It costs two CUDA events per op or group of an [attached](Self::attach) communicator, and never
/// waits for the device. Other communicators pay nothing. Its memory is bounded over any run.
///
/// ```
/// # use nccl::{Communicator, Config, DeviceBuffer, OpKind, Profiler, ReduceOp::Sum, Runtime, Stream};
/// # let devices = Runtime::emulated(1)?.devices();
/// # let comm = Communicator::init_all(&devices, &Config::default())?.remove(0);
/// # let stream = Stream::new(comm.device())?;
/// let profiler = Profiler::new();
/// profiler.attach(&comm)?;
/// let mut grads = DeviceBuffer::<f32>::zeros(&stream, 1024)?;
/// for _ in 0..3 {
///     let _step = profiler.region(&stream, "step")?;
///     comm.all_reduce_in_place(&mut grads, Sum).enqueue()?;
/// }
/// stream.synchronize()?;
/// let profile = profiler.snapshot();
/// assert_eq!(profile.op(OpKind::AllReduce).map(|t| t.bytes()), Some(3 * 4096));
/// println!("{profile}");
/// # Ok::<(), nccl::Error>(())
/// ```
#[derive(Clone)]
pub struct Profiler(Arc<Mutex<State>>);

struct State {
    tracks: Vec<Track>,
    ledger: Ledger,
}

impl Profiler {
    /// A profiler that keeps the last 65,536 samples for a trace.
    pub fn new() -> Self {
        Self::keeping(DEFAULT_TRACE_LIMIT)
    }

    /// A profiler that keeps the last `samples` for a trace, at under 64 bytes each. The statistics
    /// cover all samples whatever this is.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) above 16,777,216.
    pub fn with_trace_limit(samples: usize) -> Result<Self> {
        if samples > MAX_TRACE_LIMIT {
            return Err(Error::invalid(format!(
                "a trace holds at most {MAX_TRACE_LIMIT} samples, not {samples}"
            )));
        }
        Ok(Self::keeping(samples))
    }

    fn keeping(samples: usize) -> Self {
        Self(Arc::new(Mutex::new(State {
            tracks: Vec::new(),
            ledger: Ledger::new(samples),
        })))
    }

    /// Measures the ops that `comm` enqueues from now on, until it is detached or the profiler is
    /// dropped. A communicator may have several profilers; attaching one twice changes nothing.
    ///
    /// Ops that are captured into a graph are not measured: put a region around the replay.
    ///
    /// # Errors
    ///
    /// The communicator's failure, if it has one.
    pub fn attach(&self, comm: &Communicator) -> Result<()> {
        comm.core.libs().epoch.check()?;
        self.detach(comm);
        let mut turn = comm.core.turn_even_if_suspended()?;
        turn.profilers.0.push(Arc::downgrade(&self.0));
        turn.shortcut = Lane::of_no_stream();
        let mut state = lock(&self.0);
        let track = state.track_of(comm.device());
        state.tracks[track].name_after(comm);
        Ok(())
    }

    /// Stops measuring the ops of `comm`. Those already enqueued still count.
    pub fn detach(&self, comm: &Communicator) {
        if comm.core.libs().epoch.is_current()
            && let Ok(mut turn) = comm.core.turn_even_if_suspended()
        {
            let this = Arc::downgrade(&self.0);
            turn.profilers.0.retain(|other| !other.ptr_eq(&this));
        }
    }

    /// Measures the work enqueued on `stream` from now until the result is dropped, and any time
    /// that the stream is idle in between. Regions may nest.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) for a name of over 256 bytes, for a
    /// 257th name, or while the stream is capturing a graph.
    pub fn region(&self, stream: &Stream, name: &str) -> Result<Region> {
        if stream.state.is_capturing()? {
            let message = "a region cannot be captured into a graph; put it around the replay";
            return Err(Error::invalid(message));
        }
        let name = lock(&self.0).ledger.name(name)?;
        let timer = Timer::start(self.clone(), stream, Subject::Region(name))?;
        Ok(Region {
            timer: Some(timer),
            stream: stream.clone(),
        })
    }

    /// What has been measured since the last reset. It does not wait: work that has not finished
    /// is left for a later snapshot, so synchronise first to see all of it.
    pub fn snapshot(&self) -> Profile {
        let State { tracks, ledger } = &mut *lock(&self.0);
        for (index, track) in tracks.iter_mut().enumerate() {
            track.collect_all(index, ledger);
        }
        Profile::new(ledger, tracks)
    }

    /// Forgets all that has finished. Work that has not will count when it does.
    pub fn reset(&self) {
        let State { tracks, ledger } = &mut *lock(&self.0);
        for (index, track) in tracks.iter_mut().enumerate() {
            track.collect_all(index, ledger);
        }
        ledger.clear();
    }
}

impl State {
    fn track_of(&mut self, device: &Device) -> usize {
        let known = self.tracks.iter().position(|track| track.is_of(device));
        known.unwrap_or_else(|| {
            self.tracks.push(Track::new(device));
            self.tracks.len() - 1
        })
    }
}

/// A sample that has begun.
struct Timer {
    profiler: Profiler,
    started: Started,
}

/// Events are recorded outside the lock, which ranks may share: a record can wait for room in the
/// stream's queue, behind a collective that needs another rank.
impl Timer {
    fn start(profiler: Profiler, stream: &Stream, subject: Subject) -> Result<Self> {
        let spare = {
            let mut state = lock(&profiler.0);
            let index = state.track_of(stream.device());
            let State { tracks, ledger } = &mut *state;
            tracks[index].make_room(index, ledger);
            tracks[index].spare()
        };
        let started = Started::new(subject, spare, stream)?;
        Ok(Self { profiler, started })
    }

    fn stop(self, stream: &Stream, ops: Option<Pending>) {
        let mut state = lock(&self.profiler.0);
        let index = state.track_of(stream.device());
        let spare = state.tracks[index].spare();
        drop(state);
        let end = Stamp::record(spare, stream);
        let mut state = lock(&self.profiler.0);
        let track = &mut state.tracks[index];
        if !end.is_ok_and(|end| track.stop(self.started, end, stream, ops)) {
            state.ledger.unmeasured += 1;
        }
    }
}

/// A named stretch of a stream, which ends when this is dropped. See [`Profiler::region`].
#[must_use = "the region ends when this is dropped"]
pub struct Region {
    timer: Option<Timer>,
    stream: Stream,
}

impl Drop for Region {
    fn drop(&mut self) {
        let Some(timer) = self.timer.take() else {
            return;
        };
        if matches!(self.stream.state.is_capturing(), Ok(false)) {
            timer.stop(&self.stream, None);
        } else if self.stream.device().context().libs.epoch.is_current() {
            lock(&timer.profiler.0).ledger.unmeasured += 1;
        }
    }
}

/// The profilers of one communicator.
#[derive(Default)]
pub(crate) struct Attached(Vec<Weak<Mutex<State>>>);

/// The samples that one communicator's part of a group has begun.
#[derive(Default)]
pub(crate) struct Timers(SmallVec<[Timer; 1]>);

impl Attached {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// To be called just before `ops`, each with its bytes, are handed to NCCL.
    pub fn start(
        &mut self,
        stream: &Stream,
        ranks: usize,
        ops: impl Iterator<Item = (OpKind, u64)>,
    ) -> Result<Timers> {
        self.0.retain(|profiler| profiler.strong_count() > 0);
        if self.is_empty() || stream.state.is_capturing()? {
            return Ok(Timers::default());
        }
        let subject = Subject::of_ops(ranks, ops);
        let start = |state| Timer::start(Profiler(state), stream, subject.clone());
        let timers = self.0.iter().filter_map(Weak::upgrade).map(start);
        timers.collect::<Result<_>>().map(Timers)
    }
}

impl Timers {
    /// To be called once the ops are on the stream. `ops` tells later whether they failed.
    pub fn stop(self, stream: &Stream, ops: impl Fn() -> Option<Pending>) {
        for timer in self.0 {
            timer.stop(stream, ops());
        }
    }
}

impl Default for Profiler {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Profiler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Profiler").finish_non_exhaustive()
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region")
            .field("stream", &self.stream)
            .finish_non_exhaustive()
    }
}
