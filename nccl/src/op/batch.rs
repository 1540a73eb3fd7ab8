//! The general path from ops to NCCL: check all, lock, prepare, call, and account for the outcome.
//! No user code runs while a native group is open, and nothing returns from inside one.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use nccl_sys::ncclInvalidArgument;
use smallvec::SmallVec;

use super::issue::Launch;
use super::member::{Left, Member};
use super::{Call, agreement};
use crate::backoff::{poll, poll_for};
use crate::comm::{Core, Turn};
use crate::native::{NcclFailure, nccl};
use crate::{Error, ErrorKind, Event, ReductionKind, Result, Stream};

struct Batch<'a, 'b> {
    calls: &'b [Call<'a>],
    /// By address, which is the order of locking.
    members: SmallVec<[Member<'a>; 2]>,
}

/// Enqueues `calls` as one. With `watch`, returns an event behind them, if they could be watched.
pub(super) fn submit(calls: &[Call<'_>], watch: bool) -> Result<Option<Event>> {
    let Some(first) = calls.first() else {
        return Ok(None);
    };
    let mut entered = first
        .core
        .context()
        .enter()
        .map_err(|error| first.blame(error))?;
    let mut batch = Batch::lock(calls)?;
    batch
        .members
        .iter()
        .try_for_each(|member| agreement::check_self_transfers(calls, member))?;
    agreement::check_siblings(calls, &batch.members)?;
    agreement::seek_approval(calls, &batch.members)?;
    let launches = batch.prepare(watch)?;

    let libs = first.core.libs();
    let grouped = calls.len() > 1 || first.is_composed();
    if grouped {
        // SAFETY: takes no arguments, and is ended below.
        unsafe { nccl!(libs, ncclGroupStart()) }
            .map_err(|failure| first.blame(libs.explain(failure)))?;
    }
    for call in calls {
        let turn = batch.turn(call);
        let number = turn.tally.count(call);
        let sequence = call
            .core
            .recorder
            .push(turn, &call.signature, number, call.stream.state.id);
        batch.member(call).lane.announce(sequence);
    }
    // Composed collectives also send to the rank itself, and must not pair up with the user's.
    let pairs = || calls.iter().zip(&launches);
    let mut in_order = pairs()
        .filter(|(c, _)| !c.is_transfer_to_self())
        .chain(pairs().filter(|(c, _)| c.is_transfer_to_self()));
    let mut in_progress = false;
    let mut accept = |call: &Call<'_>, called: Result<(), NcclFailure>| match called {
        Err(failure) if !failure.is_in_progress() => Err(batch.member(call).turn.explain(failure)),
        _ => {
            in_progress |= called.is_err();
            Ok(())
        }
    };
    let mut outcome = in_order.try_for_each(|(call, launch)| {
        let mut issue = || {
            // One rank's collectives launch at once, on whichever device is current.
            entered.switch_to(call.core.context())?;
            let config = call.config.map(|config| config.to_raw()).transpose()?;
            // SAFETY: the buffers fit the op, the member holds the turn, and the stream is on the
            // communicator's device, which is current.
            accept(call, unsafe { launch.issue(call, config.as_ref()) })
        };
        issue().map_err(|error| call.blame(error))
    });
    // A group in which NCCL refused an op is dropped whole; after any other error, part of it ran.
    let refused = outcome
        .as_ref()
        .is_err_and(|error| error.code() == Some(ncclInvalidArgument.0 as i32));
    if grouped {
        // SAFETY: takes no arguments, and the turns keep every handle in the group live.
        let ended = accept(first, unsafe { nccl!(libs, ncclGroupEnd()) });
        outcome = outcome.and(ended.map_err(|error| first.blame(error)));
    }
    if outcome.is_err() {
        entered.forget_current();
    }
    batch.conclude(outcome, refused, in_progress)
}

/// Takes over from the shortcut, whose call did not return plain success.
pub(super) fn resume<'a>(call: &Call<'a>, turn: Turn<'a>, failure: NcclFailure) -> Result<()> {
    let outcome = if failure.is_in_progress() {
        Ok(())
    } else {
        Err(call.blame(turn.explain(failure)))
    };
    let members = smallvec::smallvec![Member::new(call, turn)];
    let refused = failure.code == Some(ncclInvalidArgument);
    Batch {
        calls: std::slice::from_ref(call),
        members,
    }
    .conclude(outcome, refused, failure.is_in_progress())
    .map(drop)
}

impl<'a, 'b> Batch<'a, 'b> {
    fn lock(calls: &'b [Call<'a>]) -> Result<Self> {
        let mut leaders = SmallVec::<[&Call<'a>; 16]>::new();
        for call in calls {
            call.check_support().map_err(|error| call.blame(error))?;
            match leaders
                .binary_search_by_key(&Arc::as_ptr(call.core), |leader| Arc::as_ptr(leader.core))
            {
                Ok(i) if leaders[i].stream == call.stream => {}
                Ok(i) => {
                    let other = leaders[i].signature;
                    let message = format!(
                        "in a group, the ops of one communicator must share a stream, but the {} at {} is on another",
                        other.kind,
                        other.place()
                    );
                    return Err(call.blame(Error::invalid(message)));
                }
                Err(i) => {
                    call.check_stream(&calls[0])
                        .map_err(|error| call.blame(error))?;
                    leaders.insert(i, call);
                }
            }
        }
        let join = |call: &&Call<'a>| {
            let turn = call
                .core
                .turn()
                .map_err(|cause| call.blame(cause.during("the communicator has failed")))?;
            Ok(Member::new(call, turn))
        };
        Ok(Self {
            calls,
            members: leaders.iter().map(join).collect::<Result<_>>()?,
        })
    }

    fn index(&self, call: &Call<'_>) -> usize {
        self.members
            .partition_point(|member| Arc::as_ptr(member.core) < Arc::as_ptr(call.core))
    }

    fn member(&self, call: &Call<'_>) -> &Member<'a> {
        &self.members[self.index(call)]
    }

    fn turn(&mut self, call: &Call<'_>) -> &mut Turn<'a> {
        let index = self.index(call);
        &mut self.members[index].turn
    }

    /// Does all that can fail without harm, before the first op is issued.
    fn prepare(&mut self, watch: bool) -> Result<SmallVec<[Launch; 16]>> {
        let mut launches = SmallVec::new();
        for call in self.calls {
            let index = self.index(call);
            launches.push(
                self.members[index]
                    .prepare(call)
                    .map_err(|error| call.blame(error))?,
            );
        }
        self.members
            .iter_mut()
            .try_for_each(|member| member.mark_start(watch, self.calls))?;
        Ok(launches)
    }

    fn conclude(
        mut self,
        outcome: Result<()>,
        refused: bool,
        in_progress: bool,
    ) -> Result<Option<Event>> {
        if in_progress {
            self.members
                .iter()
                .for_each(|member| member.core.nonblocking.store(true, Relaxed));
        }
        let nonblocking = self
            .members
            .iter()
            .any(|member| member.core.is_nonblocking());
        // A refusal sticks to a non-blocking communicator, and spoils the connections of the sends
        // and receives that were dropped with it. One rank's earlier ops in the group have run.
        let harmless = |call: &Call<'_>| {
            call.transfers().next().is_none() && (call.core.size > 1 || self.calls.len() == 1)
        };
        if refused && !nonblocking && self.calls.iter().all(harmless) {
            for call in self.calls {
                let turn = self.turn(call);
                turn.tally.retract_collective();
                call.core.recorder.retract(turn);
                let lane = &self.member(call).lane;
                lane.announce(lane.issued());
            }
            return outcome.map(|()| None);
        }
        let outcome = outcome.and_then(|()| {
            if nonblocking {
                self.await_launch()
            } else {
                Ok(())
            }
        });
        if let Err(error) = &outcome {
            // A call that was woken by a timeout or an abort returns only an echo of that cause.
            let earlier = self
                .members
                .iter()
                .find_map(|member| member.core.gate.failure());
            let error = earlier.as_ref().unwrap_or(error);
            self.members
                .iter()
                .for_each(|member| member.core.fail_and_blame(error.clone()));
        }
        let unlaunched = nonblocking && outcome.is_err();
        // Every turn is given up before any wait: aborting one rank can wait for its siblings.
        let left: SmallVec<[_; 2]> = self.members.into_iter().map(Member::leave).collect();
        let mut result = Ok(None);
        for Left {
            core,
            stream,
            outcome,
            scratch,
        } in left
        {
            if unlaunched {
                outlast_launch(core, stream);
            }
            drop(scratch);
            result = result.and(outcome);
        }
        result.and_then(|event| outcome.map(|()| event))
    }

    /// The kernels are not on their streams until NCCL's thread has put them there.
    fn await_launch(&self) -> Result<()> {
        poll(|| {
            self.calls.iter().try_fold(true, |all, call| {
                let state = call.core.read_state().ok_or_else(|| call.core.why_shut())?;
                Ok(state.map_err(|error| call.blame(error))? && all)
            })
        })
    }
}

/// NCCL's thread may launch a failed op until the abort has joined it, so the buffers must stay
/// borrowed that long, or else never be freed.
fn outlast_launch(core: &Core, stream: &Stream) {
    if !matches!(
        poll_for(core.grace(), || Ok(core.gate.is_freed())),
        Ok(true)
    ) {
        stream
            .state
            .lose(core.why_shut().during("NCCL may still launch a failed op"));
    }
}

impl Call<'_> {
    fn check_support(&self) -> Result<()> {
        let (version, signature) = (self.core.libs().version, &self.signature);
        if signature.data_type.is_fp8() && signature.reduction.is_some() {
            version.require(24, "FP8 reductions")?;
            // NCCL's own refusal would ruin a non-blocking communicator, or the rest of a group.
            if self.core.size == 1 && signature.reduction == Some(ReductionKind::PreMulSum) {
                let message = "NCCL has no PreMulSum of FP8 for a communicator of one rank";
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
        }
        let Some(config) = self.config else {
            return Ok(());
        };
        if signature.kind.is_transfer() {
            return Err(Error::invalid("a send or recv takes no config"));
        }
        version.require(32, "a config per collective")?;
        config.to_raw().map(drop)
    }

    fn check_stream(&self, first: &Call<'_>) -> Result<()> {
        let (device, stream) = (self.core.context(), &self.stream.state);
        first
            .core
            .context()
            .expect_runtime("the first op of the group", device, "this op")?;
        device.expect_same(
            "the communicator",
            stream.device.context(),
            "the op's memory",
        )?;
        stream.check_thread()?;
        if stream.is_per_thread() && self.core.is_nonblocking() {
            let message = "with NCCL_COMM_BLOCKING=0 NCCL launches from another thread, so the per-thread default stream cannot be used";
            return Err(Error::invalid(message));
        }
        stream.check_recovered()
    }
}
