//! The enqueue of an ordinary collective on the stream that its communicator used last. That stream
//! has passed the checks of `batch` already, which leaves one lock, one cudart call and NCCL's.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use cuda_sys::{cudaError_t, cudaErrorUnknown, cudaSuccess};
use nccl_sys::{ncclAvg, ncclDataType_t, ncclMax, ncclMin, ncclProd, ncclRedOp_t, ncclSum};

use super::issue::Launch;
use super::{Call, OpKind, batch, member};
use crate::comm::Turn;
use crate::native::{Context, Epoch, NcclFailure};
use crate::{ReduceOp, ReductionKind, Result};

/// What the shortcut needs of the libraries, copied into the communicator to save it the loads.
pub(crate) struct Ready {
    epoch: Epoch,
    get_device: unsafe extern "C" fn(*mut c_int) -> cudaError_t,
    ordinal: c_int,
    /// By the discriminant of `ReduceOp`.
    operators: [ncclRedOp_t; 5],
}

impl Ready {
    pub fn new(context: &Context, ranks: usize) -> Self {
        extern "C" fn missing(_: *mut c_int) -> cudaError_t {
            cudaErrorUnknown
        }
        // One rank's average is a copy, and NCCL's scaling skipped a tail before 2.29.7.
        let average = if ranks == 1 { ncclSum } else { ncclAvg };
        Self {
            epoch: context.libs.epoch,
            get_device: context.libs.cuda.cudaGetDevice.unwrap_or(missing),
            ordinal: context.ordinal,
            operators: [ncclSum, ncclProd, ncclMax, ncclMin, average],
        }
    }

    #[inline(always)]
    pub(super) fn operator(&self, op: ReduceOp) -> ncclRedOp_t {
        self.operators[op as usize]
    }
}

impl Call<'_> {
    /// `None` if the op needs the general path. Nothing has happened then.
    #[inline(always)]
    pub(super) fn try_shortcut(&self) -> Option<Result<()>> {
        let (core, stream, signature) = (&**self.core, &*self.stream.state, &self.signature);
        let op = match signature.reduction {
            Some(ReductionKind::PreMulSum) => return None,
            Some(ReductionKind::BuiltIn(op)) => op,
            None => ReduceOp::Sum,
        };
        let kind = signature.kind;
        let special = kind.is_transfer()
            || kind.is_exchange()
            || kind == OpKind::Barrier
            || signature.data_type.is_fp8();
        if special || self.config.is_some() || !core.ready.epoch.is_current() || !stream.is_usable()
        {
            return None;
        }
        let mut turn = core.try_turn()?;
        if turn.shortcut.stream_id != stream.id {
            return None;
        }
        let mut current = MaybeUninit::uninit();
        // SAFETY: the out-pointer is valid, and success means that it was written.
        if unsafe {
            (core.ready.get_device)(current.as_mut_ptr()) != cudaSuccess
                || current.assume_init() != core.ready.ordinal
        } {
            return None;
        }

        let number = turn.tally.count_collective();
        let sequence = core
            .recorder
            .push(&turn, signature, number, turn.shortcut.stream_id);
        turn.shortcut.announce(sequence);
        let launch = Launch::new(
            self,
            turn.handle(),
            ncclDataType_t(signature.data_type as _),
            core.ready.operator(op),
        );
        // SAFETY: the buffers fit the op, and the turn keeps the handle live. The stream is on the
        // communicator's device, which is current.
        if let Err(failure) = unsafe { launch.native(core.libs(), kind) } {
            return Some(finish_slowly(self.rebuilt(), turn, failure));
        }
        turn.shortcut.count_unwatched(sequence);
        Some(if turn.leave() {
            Ok(())
        } else {
            Err(member::overtaken(self.core, self.stream))
        })
    }
}

/// By value, so that the call is laid out in memory only if this is reached.
#[cold]
#[inline(never)]
fn finish_slowly<'a>(call: Call<'a>, turn: Turn<'a>, failure: NcclFailure) -> Result<()> {
    batch::resume(&call, turn, failure)
}
