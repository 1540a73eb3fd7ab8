//! The enqueue of an ordinary collective on the stream that its communicator used last. That stream
//! has passed the checks of `batch` already, which leaves one lock, one cudart call and NCCL's.

use cuda_sys::cudaSuccess;
use nccl_sys::{ncclDataType_t, ncclRedOp_t};

use super::issue::Launch;
use super::{Call, OpKind, batch, member};
use crate::comm::Turn;
use crate::native::NcclFailure;
use crate::{ReduceOp, ReductionKind, Result};

impl Call<'_> {
    /// `None` if the op needs the general path. Nothing has happened then.
    #[inline(always)]
    pub(super) fn try_shortcut(&self) -> Option<Result<()>> {
        let (core, stream, signature) = (&**self.core, &*self.stream.state, &self.signature);
        let op = match signature.reduction {
            Some(ReductionKind::PreMulSum) => return None,
            Some(ReductionKind::BuiltIn(ReduceOp::Avg)) if core.size == 1 => return None,
            Some(ReductionKind::BuiltIn(op)) => op,
            None => ReduceOp::Sum,
        };
        let kind = signature.kind;
        let special = kind.is_transfer()
            || kind.is_exchange()
            || kind == OpKind::Barrier
            || signature.data_type.is_fp8();
        let libs = core.libs();
        if special || self.config.is_some() || !libs.epoch.is_current() || stream.is_suspect() {
            return None;
        }
        if stream.is_per_thread() && stream.check_thread().is_err() {
            return None;
        }
        let mut current = -1;
        // SAFETY: the out-pointer is valid.
        if unsafe { libs.cuda.cudaGetDevice?(&mut current) } != cudaSuccess
            || current != core.context.ordinal
        {
            return None;
        }
        let mut turn = core.try_turn()?;
        if !matches!(turn.shortcut, Some((stream_id, _)) if stream_id == stream.id) {
            return None;
        }

        let number = turn.tally.count_collective();
        let sequence = core.recorder.push(&turn, signature, number, stream.id);
        let launch = Launch::new(
            self,
            turn.handle(),
            ncclDataType_t(signature.data_type as _),
            ncclRedOp_t(op as _),
        );
        // SAFETY: the buffers fit the op, and the turn keeps the handle live. The stream is on the
        // communicator's device, which is current.
        if let Err(failure) = unsafe { launch.native(libs, kind) } {
            return Some(finish_slowly(*self, turn, failure));
        }
        if let Some((_, lane)) = &turn.shortcut {
            lane.count_unwatched(sequence);
        }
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
