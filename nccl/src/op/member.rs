//! One communicator's part in a batch: its turn, and what its ops need before and after the calls.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use nccl_sys::{ncclDataType_t, ncclRedOp_t, ncclScalarHostImmediate, ncclUint8};

use super::issue::Launch;
use super::{Call, OpKind, shortcut};
use crate::comm::{Core, Lane, Pending, Span, Turn};
use crate::memory::Allocation;
use crate::native::{Marker, nccl};
use crate::profile::Timers;
use crate::{Error, Event, ReductionKind, Result, Stream};

/// A communicator with ops in the batch.
pub(super) struct Member<'a> {
    pub core: &'a Arc<Core>,
    stream: &'a Stream,
    pub lane: Arc<Lane>,
    /// Before the ops, if they are watched.
    start: Option<Marker>,
    timers: Timers,
    /// What its barriers reduce.
    scratch: Option<Allocation>,
    operators: Operators<'a>,
    pub turn: Turn<'a>,
}

/// A member that has given up its turn.
pub(super) struct Left<'a> {
    pub core: &'a Arc<Core>,
    pub stream: &'a Stream,
    pub outcome: Result<Option<Event>>,
    pub scratch: Option<Allocation>,
}

impl<'a> Member<'a> {
    pub fn new(call: &Call<'a>, turn: Turn<'a>) -> Self {
        Self::on(call.core, call.stream, turn)
    }

    pub fn on(core: &'a Arc<Core>, stream: &'a Stream, turn: Turn<'a>) -> Self {
        let lane = core.lane(&turn, stream);
        Self {
            core,
            stream,
            lane,
            start: None,
            timers: Timers::default(),
            scratch: None,
            operators: Operators {
                core,
                made: Vec::new(),
            },
            turn,
        }
    }

    pub fn prepare(&mut self, call: &Call<'_>) -> Result<Launch> {
        let signature = &call.signature;
        let data_type = match signature.data_type {
            // NCCL has no FP8 before 2.24, and up to 2.27 refuses even to broadcast it below sm90.
            data_type if data_type.is_fp8() && signature.reduction.is_none() => ncclUint8,
            data_type => ncclDataType_t(data_type as _),
        };
        let op = match signature.reduction {
            Some(ReductionKind::BuiltIn(op)) => self.core.ready.operator(op),
            Some(ReductionKind::PreMulSum) => {
                self.operators.make(&self.turn, call.scalar, data_type)?
            }
            None => nccl_sys::ncclSum,
        };
        let mut launch = Launch::new(call, self.turn.handle(), data_type, op);
        if signature.kind == OpKind::Barrier && launch.recv.is_null() {
            let scratch = match &mut self.scratch {
                Some(scratch) => scratch,
                none => none.insert(Allocation::new(self.stream, 1)?),
            };
            (launch.send, launch.recv) = (scratch.ptr.0.cast(), scratch.ptr.0.cast());
        }
        Ok(launch)
    }

    pub fn mark_start(&mut self, watch: bool, calls: &[Call<'_>]) -> Result<()> {
        if (watch || self.core.config.watch_each_op) && !self.stream.state.is_capturing()? {
            self.start = Some(self.stream.state.mark()?);
        }
        if !self.turn.profilers.is_empty() {
            let ranks = self.core.size;
            let own = calls
                .iter()
                .filter(|call| Arc::ptr_eq(call.core, self.core));
            let ops = own.map(|call| (call.signature.kind, call.signature.volume(ranks)));
            self.timers = self.turn.profilers.start(self.stream, ranks, ops)?;
        }
        Ok(())
    }

    /// Has the stream's events answer for the issued ops from now on, failed or not.
    pub fn count(&self) {
        let sequence = self.core.recorder.last();
        if self.start.is_some() {
            self.lane.count_watched(sequence);
        } else {
            self.lane.count_unwatched(sequence);
        }
    }

    /// Ties the issued ops to the stream, and gives up the turn.
    pub fn leave(self) -> Left<'a> {
        self.count();
        let Self {
            core,
            stream,
            lane,
            start,
            timers,
            scratch,
            operators,
            mut turn,
        } = self;
        drop(operators);
        let sequence = core.recorder.last();
        let mut event = None;
        // Before the event, so that the sample has finished when a wait for it returns.
        timers.stop(stream, || Pending::on(core, &lane));
        if start.is_some() {
            event = stream.record().ok();
        }
        match &event {
            Some(event) => core.watch(Span {
                lane: lane.clone(),
                sequence,
                start,
                end: event.marker().clone(),
                behind_unwatched: event.follows_unwatched(),
            }),
            None => lane.count_unwatched(sequence),
        }
        let ordinary = !core.config.watch_each_op
            && turn.profilers.is_empty()
            && !core.is_nonblocking()
            && !core.needs_approval.load(Relaxed)
            && turn.launches >= turn.awaited_launches;
        if ordinary {
            shortcut::open(&mut turn, lane);
        } else if turn.shortcut.stream_id != 0 {
            turn.shortcut = Lane::of_no_stream();
        }
        let outcome = if turn.leave() {
            Ok(event)
        } else {
            Err(overtaken(core, stream))
        };
        Left {
            core,
            stream,
            outcome,
            scratch,
        }
    }
}

/// The `PreMulSum` operators of a batch, which NCCL needs only until the ops are enqueued. This
/// must be dropped before the turn that made them.
struct Operators<'a> {
    core: &'a Core,
    made: Vec<ncclRedOp_t>,
}

impl Operators<'_> {
    fn make(
        &mut self,
        turn: &Turn<'_>,
        mut scalar: u64,
        data_type: ncclDataType_t,
    ) -> Result<ncclRedOp_t> {
        let (mut op, scalar) = (nccl_sys::ncclSum, (&raw mut scalar).cast());
        // SAFETY: the turn keeps the handle live, and the scalar is copied during the call.
        unsafe {
            nccl!(
                self.core.libs(),
                ncclRedOpCreatePreMulSum(
                    &mut op,
                    scalar,
                    data_type,
                    ncclScalarHostImmediate,
                    turn.handle()
                )
            )
        }
        .map_err(|failure| turn.explain(failure))?;
        self.made.push(op);
        Ok(op)
    }
}

impl Drop for Operators<'_> {
    fn drop(&mut self) {
        // A failed communicator is only ever shrunk or freed, which takes its operators with it.
        for &op in self.made.iter().filter(|_| !self.core.gate.is_shut()) {
            // SAFETY: the turn is still held, and the operator is this communicator's.
            let _ = unsafe { nccl!(self.core.libs(), ncclRedOpDestroy(op, self.core.handle.0)) };
        }
    }
}

/// The communicator failed while an op was being enqueued. Returns the cause.
#[cold]
#[inline(never)]
pub(super) fn overtaken(core: &Arc<Core>, stream: &Stream) -> Error {
    // Another thread may have recovered the stream before this op reached it.
    core.remind(stream);
    core.why_shut()
}
