//! A kernel: the ops of one communicator in one group, as one task on a stream.

use std::cmp::Reverse;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use cuda_sys::cudaEvent_t;
use nccl_sys::{ncclInternalError, ncclSystemError};

use super::comm::Comm;
use super::link::{Link, Stop};
use super::op::{Kind, Op};
use super::watch::{Halt, Watch};
use super::{Failure, Result, collective, p2p, skip};
use crate::cuda::{Stream, event};
use crate::fault::OpFault;
use crate::sync::{TICK, lock};

pub(super) struct Kernel {
    pub comm: Arc<Comm>,
    pub watch: Watch,
    pub ops: Vec<Op>,
    pub streams: Vec<Arc<Stream>>,
    /// The handles of events to record at the launch.
    pub events: Vec<usize>,
    pub misuse: Option<Failure>,
}

impl Kernel {
    /// The communicator's init must have succeeded.
    pub fn new(
        comm: Arc<Comm>,
        watch: Watch,
        stream: Arc<Stream>,
        op: Op,
        event: Option<cudaEvent_t>,
    ) -> Kernel {
        let (on, own) = (stream.device.clone(), comm.device.clone());
        let events = event.into_iter().map(<*mut _>::addr).collect();
        let mut kernel = Kernel {
            comm,
            watch,
            ops: vec![op],
            streams: vec![stream],
            events,
            misuse: None,
        };
        if on.ordinal != own.ordinal {
            let machine = if on.machine == own.machine {
                ""
            } else {
                " of another machine"
            };
            let (on, own) = (on.index(), own.index());
            kernel.misuse(&format!(
                "the stream is on device {on}{machine}, but the communicator is on device {own}"
            ));
        }
        kernel
    }

    /// Notes something about the first op that NCCL would not catch at the call.
    pub fn misuse(&mut self, what: &str) {
        let message = format!("{} on rank {}: {what}", self.ops[0].kind, self.link().rank);
        self.misuse.get_or_insert(Failure::usage(message));
    }

    pub fn merge(&mut self, mut other: Kernel) {
        self.ops.append(&mut other.ops);
        self.events.append(&mut other.events);
        self.misuse = self.misuse.take().or(other.misuse);
        other
            .streams
            .retain(|stream| !self.streams.iter().any(|known| known.is_same(stream)));
        self.streams.append(&mut other.streams);
    }

    pub fn link(&self) -> &Link {
        self.comm
            .link
            .get()
            .expect("only a communicator that is ready takes ops")
    }

    pub fn unmatched_self_transfer(&self) -> Option<Failure> {
        let count = |kind| {
            self.ops
                .iter()
                .filter(|op| op.kind == kind && op.root == self.link().rank)
                .count()
        };
        match count(Kind::Send).cmp(&count(Kind::Recv)) {
            std::cmp::Ordering::Equal => None,
            std::cmp::Ordering::Greater => Some(Failure::usage(
                "Trying to send to self without a matching recv",
            )),
            std::cmp::Ordering::Less => Some(Failure::usage(
                "Trying to recv to self without a matching send",
            )),
        }
    }

    pub fn delay_launch(&self) {
        self.pause(self.comm.device.settings.launch_delay, || false);
    }

    /// Sleeps for `time`, or until `released` or cancelled.
    fn pause(&self, time: Duration, released: impl Fn() -> bool) {
        let (bell, start) = (&self.comm.device.faults.bell, Instant::now());
        while let Some(left) = time.checked_sub(start.elapsed())
            && !bell.sleep_for(left.min(TICK), || released() || self.watch.is_cancelled())
        {}
    }

    /// Joins the streams, and puts the kernel behind all of them and behind the one before.
    pub fn launch(mut self) -> Result {
        // As in NCCL, larger collectives go first, and sends and receives last.
        self.ops.sort_by_key(|op| {
            if op.kind.is_transfer() {
                (1, Reverse(0))
            } else {
                (0, Reverse(op.block()))
            }
        });
        let (comm, streams) = (self.comm.clone(), std::mem::take(&mut self.streams));
        let (queue, others) = (streams[0].ordered(), &streams[1..]);
        others
            .iter()
            .for_each(|other| queue.wait_for(other.ordered().mark()));
        let mut last = lock(&comm.last_kernel);
        last.iter().for_each(|mark| queue.wait_for(mark.clone()));
        for &handle in &self.events {
            event::record_on(std::ptr::without_provenance_mut(handle), &streams[0])?;
        }
        comm.kernel_launched();
        let end = last.insert(queue.push(move || {
            self.run();
            Ok(())
        }));
        others
            .iter()
            .for_each(|other| other.ordered().wait_for(end.clone()));
        Ok(())
    }

    /// Like an aborted kernel on a GPU, it always looks successful to its stream.
    fn run(self) {
        let panicked = |_| Err(Failure::new(ncclInternalError, "the emulator panicked").into());
        let next_collective = (!self.watch.checking).then(|| skip::begin(self.link(), &self.ops));
        let halt_with = |halt: Halt| {
            // An op that an injected fault holds up, or a misuse, stands for a rank that is stuck.
            let signals =
                matches!(halt, Halt::Cancelled) && self.ops.iter().all(|op| op.fault.is_none());
            self.halt(halt);
            if let Some(next_collective) = next_collective {
                skip::end(self.link(), next_collective, signals);
            }
        };
        if let Err(halt) = self.start() {
            halt_with(halt);
        } else if let Err(halt) =
            catch_unwind(AssertUnwindSafe(|| self.execute())).unwrap_or_else(panicked)
        {
            halt_with(halt);
            for op in &self.ops {
                op.leave_buffers_to_peers(self.link());
            }
        }
        drop(self.ops);
        self.comm.kernel_ended();
    }

    /// All that comes before the peers learn of the buffers.
    fn start(&self) -> std::result::Result<(), Halt> {
        let (link, faults) = (self.link(), &self.comm.device.faults);
        self.watch.go_on()?;
        if link.has_stopped(link.rank) {
            let message = format!(
                "rank {} used a communicator whose kernels had been stopped",
                link.rank
            );
            return Err(Failure::usage(message).into());
        }
        for op in &self.ops {
            match op.fault {
                None => {}
                Some(OpFault::Delay(by, since)) => self.pause(by, || faults.cleared_since(since)),
                Some(OpFault::Stall(since)) => {
                    self.pause(Duration::MAX, || faults.cleared_since(since))
                }
                Some(OpFault::Fail) => {
                    let message = format!("{} on rank {}: injected failure", op.kind, link.rank);
                    let failure = Failure::new(ncclSystemError, message);
                    self.comm.set_async_error(&failure);
                    return Err(failure.into());
                }
            }
        }
        self.watch.go_on()?;
        self.misuse.clone().map_or(Ok(()), Err)?;
        Ok(self
            .ops
            .iter()
            .try_for_each(|op| op.check(&self.comm.device, link))?)
    }

    fn execute(&self) -> std::result::Result<(), Halt> {
        let (collectives, transfers) = self
            .ops
            .split_at(self.ops.partition_point(|op| !op.kind.is_transfer()));
        let version = self.comm.device.settings.pose.version();
        // SAFETY: `start` has checked every op.
        unsafe {
            collectives
                .iter()
                .try_for_each(|op| collective::run(self.link(), &self.watch, op, version))?;
            p2p::run(self.link(), &self.watch, transfers)?;
        }
        // A free on another stream may have come while the kernel ran.
        if let Some(op) = self.ops.iter().find(|op| op.has_freed_buffer()) {
            op.check(&self.comm.device, self.link())?;
        }
        Ok(())
    }

    /// The error is set before the kernel ends, so nobody sees it done without seeing that.
    fn halt(&self, halt: Halt) {
        let (comm, link) = (&self.comm, self.link());
        if let Halt::Failed(failure) = halt
            && !self.watch.is_cancelled()
        {
            if self.watch.checking {
                comm.set_async_error(&failure);
                link.fail(&failure);
                return;
            }
            self.watch.hang(&link.slot().bell);
        }
        let own_stop = *lock(&comm.own_stop);
        if own_stop.is_none() && self.watch.checking {
            comm.set_async_error(&Failure::usage(format!(
                "rank {} was stopped by the abort of a communicator that shares its resources",
                link.rank
            )));
        }
        link.stop(own_stop.unwrap_or(Stop::Interrupted));
    }
}
