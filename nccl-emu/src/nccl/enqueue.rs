//! The collective, send and receive calls, and the checks that NCCL itself makes on them.

use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cuda_sys::{cudaErrorInvalidResourceHandle, cudaStream_t, cudaStreamPerThread};
use nccl_sys::*;

use super::comm::Comm;
use super::kernel::Kernel;
use super::op::{AFTER_EMPTY, Buffer, Kind, Op, REGISTERED};
use super::{Failure, Result, collective, config, group, replay};
use crate::cuda::{self, Device, Stream, capture};
use crate::reduce::Type;

struct Call {
    kind: Kind,
    send: *const c_void,
    recv: *mut c_void,
    count: usize,
    ty: ncclDataType_t,
    op: ncclRedOp_t,
    root: c_int,
    stream: cudaStream_t,
    config: *const ncclCollConfig_t,
}

/// Defines a collective with and without a config. `op` and `root` are 0 where it has none.
macro_rules! collective {
    ($kind:ident: $plain:ident, $configured:ident($($extra:ident: $ty:ty),*)) => {
        #[allow(clippy::too_many_arguments, reason = "NCCL's signature")]
        pub(crate) fn $plain(
            send: *const c_void, recv: *mut c_void, count: usize, ty: ncclDataType_t,
            $($extra: $ty,)* comm: ncclComm_t, stream: cudaStream_t,
        ) -> Result {
            // SAFETY: there is no config.
            unsafe { $configured(send, recv, count, ty, $($extra,)* comm, stream, null()) }
        }

        #[allow(clippy::too_many_arguments, reason = "NCCL's signature")]
        pub(crate) unsafe fn $configured(
            send: *const c_void, recv: *mut c_void, count: usize, ty: ncclDataType_t,
            $($extra: $ty,)* comm: ncclComm_t, stream: cudaStream_t, config: *const ncclCollConfig_t,
        ) -> Result {
            let call = Call { $($extra,)* config, ..Call::new(Kind::$kind, send, recv, count, ty, stream) };
            // SAFETY: the C caller's config.
            unsafe { call.enqueue(comm) }
        }
    };
}

collective!(AllReduce: all_reduce, all_reduce_config(op: ncclRedOp_t));
collective!(Reduce: reduce, reduce_config(op: ncclRedOp_t, root: c_int));
collective!(ReduceScatter: reduce_scatter, reduce_scatter_config(op: ncclRedOp_t));
collective!(Broadcast: broadcast, broadcast_config(root: c_int));
collective!(AllGather: all_gather, all_gather_config());
collective!(AlltoAll: all_to_all, all_to_all_config());
collective!(Gather: gather, gather_config(root: c_int));
collective!(Scatter: scatter, scatter_config(root: c_int));

pub(crate) fn bcast(
    buffer: *mut c_void,
    count: usize,
    ty: ncclDataType_t,
    root: c_int,
    comm: ncclComm_t,
    stream: cudaStream_t,
) -> Result {
    broadcast(buffer, buffer, count, ty, root, comm, stream)
}

pub(crate) fn send(
    buffer: *const c_void,
    count: usize,
    ty: ncclDataType_t,
    peer: c_int,
    comm: ncclComm_t,
    stream: cudaStream_t,
) -> Result {
    // SAFETY: there is no config.
    unsafe {
        Call {
            root: peer,
            ..Call::new(Kind::Send, buffer, null_mut(), count, ty, stream)
        }
        .enqueue(comm)
    }
}

pub(crate) fn recv(
    buffer: *mut c_void,
    count: usize,
    ty: ncclDataType_t,
    peer: c_int,
    comm: ncclComm_t,
    stream: cudaStream_t,
) -> Result {
    // SAFETY: there is no config.
    unsafe {
        Call {
            root: peer,
            ..Call::new(Kind::Recv, null(), buffer, count, ty, stream)
        }
        .enqueue(comm)
    }
}

impl Call {
    fn new(
        kind: Kind,
        send: *const c_void,
        recv: *mut c_void,
        count: usize,
        ty: ncclDataType_t,
        stream: cudaStream_t,
    ) -> Call {
        Call {
            kind,
            send,
            recv,
            count,
            ty,
            op: ncclSum,
            root: 0,
            stream,
            config: null(),
        }
    }

    /// # Safety
    /// The config is null or valid.
    unsafe fn enqueue(&self, comm: ncclComm_t) -> Result {
        let named = |mut failure: Failure| {
            failure.message = format!("{} : {}", self.kind, failure.message);
            failure
        };
        group::call(|| {
            // SAFETY: the caller's promise.
            Comm::with(comm, |comm| unsafe { self.add(comm) }.map_err(named))
        })
    }

    /// # Safety
    /// The config is null or valid.
    unsafe fn add(&self, comm: &Arc<Comm>) -> Result {
        let watch = comm.admit()?;
        let captured = capture::anywhere() && self.is_captured(comm);
        let fault = (!captured).then(|| comm.device.faults.next_op()).flatten();
        let build = || {
            let mut op = self.to_op(comm)?;
            op.fault = fault;
            op.manner |= if captured { op.captured_manner() } else { 0 };
            if !op.kind.is_transfer() {
                op.manner |= AFTER_EMPTY * u8::from(comm.after_empty.load(Relaxed));
                comm.after_empty.store(op.count == 0, Relaxed);
            }
            let op = op.slowed(comm);
            // SAFETY: the caller's promise.
            let event = unsafe { config::launch_event(self.config) }?;
            let alone = comm.ready()?.size() == 1 && !op.kind.is_transfer();
            if op.count == 0 && !op.kind.is_transfer() {
                return Ok(());
            }
            check_fp8(comm, &op)?;
            comm.ban.get().map_or(Ok(()), |ban| ban.check(&op))?;
            let stream = if alone {
                self.stream_alone(comm, &op)
            } else {
                self.stream(comm)
            }?;
            let mut kernel = Kernel::new(comm.clone(), watch, stream, op, event);
            if let Some(misuse) = comm.suspension() {
                kernel.misuse(misuse);
            }
            if alone {
                // Even inside a group.
                return replay::launch(kernel);
            }
            if self.stream == cudaStreamPerThread && !comm.config.blocking {
                kernel.misuse("a non-blocking communicator launches from another thread, so it can't use cudaStreamPerThread");
            }
            group::add_kernel(kernel)
        };
        // On a non-blocking communicator the error sticks.
        let result = build();
        if result.is_err() {
            comm.settle(&result);
        }
        result
    }

    fn to_op(&self, comm: &Comm) -> Result<Op> {
        let link = comm.ready()?;
        let Some(root) = usize::try_from(self.root)
            .ok()
            .filter(|&root| root < link.size())
        else {
            return Err(Failure::argument(format!(
                "invalid root {} (root should be in the 0..{} range)",
                self.root,
                link.size()
            )));
        };
        let ty = comm.element_type(self.ty)?;
        let (operator, scalar) = comm.operator(self.op, ty)?;
        let (sent, received) = self.kind.blocks(link.size(), root == link.rank);
        let bytes = |blocks: usize| self.count.saturating_mul(ty.size()).saturating_mul(blocks);
        let (send, recv) = (
            Buffer::new(self.send, bytes(sent)).known_to(comm),
            Buffer::new(self.recv, bytes(received)).known_to(comm),
        );
        // A buffer that this rank passes but does not use counts too.
        let idle = |ptr: *const u8| comm.registrations.find(ptr, 1).is_some();
        let registered = send.registration.is_some()
            || recv.registration.is_some()
            || sent == 0 && idle(self.send.cast())
            || received == 0 && idle(self.recv.cast());
        Ok(Op {
            kind: self.kind,
            count: self.count,
            ty,
            operator,
            scalar,
            root,
            send,
            recv,
            fault: None,
            manner: if registered { REGISTERED } else { 0 },
        })
    }

    fn is_captured(&self, comm: &Comm) -> bool {
        (self.stream(comm)).is_ok_and(|stream| matches!(stream.seat(), Ok(Some(_))))
    }

    /// NCCL makes the communicator's device current, so a default stream is that device's.
    fn stream(&self, comm: &Comm) -> Result<Arc<Stream>> {
        Ok(Stream::get_on(self.stream, || Ok(comm.device.clone()))?)
    }

    /// From 2.19 on, one rank's collective is a copy or a small kernel, on the current device.
    fn stream_alone(&self, comm: &Comm, op: &Op) -> Result<Arc<Stream>> {
        if comm.device.settings.pose.version() < 21900 {
            return self.stream(comm);
        }
        let stream = Stream::get_on(self.stream, Device::current)?;
        if collective::scales(op) {
            if matches!(op.ty, Type::F8E4M3 | Type::F8E5M2) {
                return Err(Failure::argument(format!(
                    "one rank has no kernel for {} of {}",
                    op.operator, op.ty
                )));
            }
            if stream.device.ordinal != cuda::device::current_ordinal() {
                return Err(cudaErrorInvalidResourceHandle.into());
            }
        }
        Ok(stream)
    }
}

/// Below compute capability 9.0, FP8 cannot be reduced. Before 2.28, NCCL refuses the collectives
/// that only move it as well.
fn check_fp8(comm: &Comm, op: &Op) -> Result {
    if !matches!(op.ty, Type::F8E4M3 | Type::F8E5M2) || op.kind.is_transfer() {
        return Ok(());
    }
    let needs_sm90 = op.kind.reduces() || comm.device.settings.pose.version() < 22800;
    if needs_sm90 && !comm.ready()?.all_sm90 {
        return Err(Failure::argument(
            "FP8 reduction support begins with sm90 capable devices.",
        ));
    }
    Ok(())
}
