//! The clocks that run while nobody waits: on watched ops, and on a call that is stuck on the host.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::supervisor::EXPLAIN_LIMIT;
use super::{Core, Guarded, Lane, Observer};
use crate::backoff::poll;
use crate::native::{Marker, Task, spawn};
use crate::stream::StreamState;
use crate::sync::lock;
use crate::{Error, ErrorKind, Result};

/// Beyond this many spans, those that have ended are retired without waiting for the watchdog.
const BACKLOG: usize = 64;

#[derive(Default)]
pub(super) struct Clocks {
    /// In the order of issue, which is the order in which NCCL runs one communicator's ops.
    spans: VecDeque<Span>,
    /// When the first span was first seen running.
    running_since: Option<Instant>,
    /// The op whose call was first seen inside the gate, and when.
    calling_since: Option<(u64, Instant)>,
}

/// A lane's ops up to `sequence`, between two markers.
pub(crate) struct Span {
    pub lane: Arc<Lane>,
    pub sequence: u64,
    /// `None` if the start is unknown.
    pub start: Option<Marker>,
    pub end: Arc<Marker>,
    /// Ops that only a waiter would time may keep the stream from getting to the start.
    pub behind_unwatched: bool,
}

impl Span {
    fn has_started(&self) -> bool {
        self.start
            .as_ref()
            .is_some_and(|start| matches!(start.is_reached(), Ok(true)))
    }
}

impl Clocks {
    /// Whether the first span counts as running. If it has not started but a later one has, that
    /// one waits for it, and the unwatched ops in its way have no other clock.
    fn is_running(&self) -> bool {
        self.spans.front().is_some_and(|first| {
            let elsewhere = |later: &&Span| !Arc::ptr_eq(&later.lane, &first.lane);
            first.has_started()
                || first.behind_unwatched
                    && self.spans.iter().filter(elsewhere).any(Span::has_started)
        })
    }
}

impl Core {
    pub fn watch(self: &Arc<Self>, span: Span) {
        let mut clocks = lock(&self.clocks);
        if self.gate.is_shut() {
            return;
        }
        // Waits confirm most spans long before the watchdog comes by.
        while clocks
            .spans
            .front()
            .is_some_and(|span| span.lane.confirmed() >= span.sequence)
        {
            clocks.spans.pop_front();
            clocks.running_since = None;
        }
        clocks.spans.push_back(span);
        let backlog = clocks.spans.len() > BACKLOG;
        drop(clocks);
        if backlog {
            self.time_spans(false);
        }
    }

    /// Watches the lane's ops that no span covers yet, if its stream can be marked from here.
    pub fn watch_rest(self: &Arc<Self>, lane: &Arc<Lane>, stream: &StreamState) {
        let sequence = lane.issued();
        let covers = |span: &Span| Arc::ptr_eq(&span.lane, lane) && span.sequence >= sequence;
        if lane.is_confirmed() || self.gate.is_shut() || lock(&self.clocks).spans.iter().any(covers)
        {
            return;
        }
        if let Some(end) = stream.mark_end() {
            self.watch(Span {
                lane: lane.clone(),
                sequence,
                start: None,
                behind_unwatched: true,
                end: Arc::new(end),
            });
        }
    }

    /// One round of the watchdog. Returns whether another is needed.
    pub fn patrol(self: &Arc<Self>) -> bool {
        if self.gate.is_shut() || self.context().adopt_thread().is_err() {
            return self.libs().epoch.is_current() && !self.gate.is_shut();
        }
        self.time_call();
        self.probe();
        self.time_spans(false);
        true
    }

    /// One round of asking the supervisor. Returns whether another is needed.
    pub fn supervise(self: &Arc<Self>) -> bool {
        let is_open = self.libs().epoch.is_current() && !self.gate.is_shut();
        if is_open && self.context().adopt_thread().is_ok() {
            self.check_peers();
        }
        is_open
    }

    /// Waits until the queued ops have succeeded, but for those on streams that cannot be marked
    /// from this thread. Each gets the timeout, whatever it is queued behind.
    pub fn drain(self: &Arc<Self>) -> Result<()> {
        let lanes = lock(&self.lanes).clone();
        for lane in &lanes {
            if let Some(stream) = lane.stream.upgrade() {
                self.watch_rest(lane, &stream);
            }
        }
        poll(|| {
            self.libs().epoch.check()?;
            let drained = self.time_spans(true);
            self.gate.failure().map_or(Ok(drained), Err)
        })
    }

    /// Whether every op is known to have succeeded.
    pub fn is_idle(&self) -> bool {
        self.gate.failure().is_none() && lock(&self.lanes).iter().all(|lane| lane.is_confirmed())
    }

    pub(super) fn forget_spans(&self) {
        lock(&self.clocks).spans.clear();
    }

    /// How long the watchdog has seen the present call inside the gate.
    pub(super) fn calling_for(&self) -> Duration {
        lock(&self.clocks)
            .calling_since
            .map_or(Duration::ZERO, |(_, since)| since.elapsed())
    }

    fn time_call(self: &Arc<Self>) {
        let calling =
            (self.gate.is_held() && !self.self_timed.load(Relaxed)).then(|| self.recorder.last());
        let mut clocks = lock(&self.clocks);
        clocks.calling_since = match (clocks.calling_since, calling) {
            (Some((seen, since)), Some(sequence)) if seen == sequence => Some((seen, since)),
            (_, calling) => calling.map(|sequence| (sequence, Instant::now())),
        };
        let stuck = clocks
            .calling_since
            .is_some_and(|(_, since)| since.elapsed() >= self.config.timeout);
        drop(clocks);
        if stuck {
            self.time_out(
                self.last_op(),
                "NCCL had not accepted it (its first use waits for the other ranks)",
            );
        }
    }

    /// Confirms the spans that have ended and times the next. Returns whether none is left.
    fn time_spans(self: &Arc<Self>, even_if_queued: bool) -> bool {
        let mut clocks = lock(&self.clocks);
        while let Some(span) = clocks.spans.front() {
            let (lane, sequence) = (span.lane.clone(), span.sequence);
            match span.end.is_reached() {
                Ok(true) if self.settle(&lane, sequence) => {
                    clocks.spans.pop_front();
                    clocks.running_since = None;
                    continue;
                }
                Ok(true) => {}
                Ok(false) => {
                    let running = even_if_queued || clocks.is_running();
                    if running
                        && clocks
                            .running_since
                            .get_or_insert_with(Instant::now)
                            .elapsed()
                            >= self.config.timeout
                    {
                        self.time_out_on_device(&lane, sequence);
                    }
                }
                Err(error) => self.fail(error.during(self.suspects_on(&lane, sequence))),
            }
            return false;
        }
        true
    }

    pub(super) fn time_out_on_device(self: &Arc<Self>, lane: &Lane, sequence: u64) {
        self.time_out(self.suspects_on(lane, sequence), "it had not finished");
    }

    fn time_out(self: &Arc<Self>, subject: String, symptom: &str) {
        if self.explaining.swap(true, Relaxed) {
            return;
        }
        // An error that NCCL knows of says more than a timeout.
        if !self.probe() && self.blaming.load(Relaxed) {
            return;
        }
        let mut message = format!(
            "timed out, as after {:?} {symptom}; a rank may be dead, late or issuing other ops",
            self.config.timeout
        );
        // Ranks that use two communicators in different orders block each other.
        let others = self.watchdog.communicators();
        let neighbours = others.iter().filter(|other| {
            !Arc::ptr_eq(other, self) && std::ptr::eq(other.context(), self.context())
        });
        for pending in neighbours.filter_map(|other| other.pending_ops()) {
            message += &format!("; another communicator on this device is at {pending}");
        }
        let timeout = move |explanation: Option<String>| {
            let explanation = explanation
                .map(|text| format!("; {text}"))
                .unwrap_or_default();
            Error::new(
                ErrorKind::Timeout,
                format!("{subject}: {message}{explanation}"),
            )
        };
        let (plain, core) = (timeout(None), self.clone());
        let explain = |supervisor| {
            spawn("nccl-timeout", move || {
                core.fail(timeout(core.ask_why(supervisor)))
            })
        };
        if !matches!(self.config.supervisor.clone().map(explain), Some(Ok(()))) {
            self.fail(plain);
        }
    }

    fn ask_why(self: &Arc<Self>, supervisor: Guarded) -> Option<String> {
        let observer = Observer::new(self);
        let ask = move || supervisor.ask(|supervisor| Ok(supervisor.explain(&observer)));
        Task::start("nccl-explain", ask, drop)
            .ok()?
            .wait(EXPLAIN_LIMIT)?
            .ok()?
    }
}
