//! The enqueue of plain ops on a stream that their communicator has used lately. That stream has
//! passed the checks of `batch` already, which leaves one lock, one cudart call and NCCL's.

use std::ffi::c_int;
use std::mem::{self, MaybeUninit};
use std::sync::Arc;

use cuda_sys::{cudaError_t, cudaErrorUnknown, cudaSuccess};
use nccl_sys::{ncclAvg, ncclMax, ncclMin, ncclProd, ncclRedOp_t, ncclSum};

use super::batch::Issued;
use super::issue::Launch;
use super::{Call, OpKind, Packed, batch, member};
use crate::comm::{Brief, Core, Lane, Turn};
use crate::native::{Context, Epoch, NcclFailure};
use crate::stream::StreamState;
use crate::{ReduceOp, ReductionKind, Result, Stream};

/// How many streams beside the last one keep the shortcut.
const RECENT: usize = 7;

/// What the shortcut needs of the libraries, copied into the communicator to save it the loads.
pub(crate) struct Ready {
    epoch: Epoch,
    get_device: unsafe extern "C" fn(*mut c_int) -> cudaError_t,
    ordinal: c_int,
    /// By the reduction of a `Packed`, which is the discriminant of a `ReduceOp` if it is one.
    operators: [ncclRedOp_t; 8],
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
            operators: [
                ncclSum, ncclProd, ncclMax, ncclMin, average, ncclSum, ncclSum, ncclSum,
            ],
        }
    }

    #[inline(always)]
    pub(super) fn operator(&self, op: ReduceOp) -> ncclRedOp_t {
        self.operators[op as usize]
    }

    /// That of a plain op; any, if it does not reduce.
    #[inline(always)]
    pub(super) fn operator_of(&self, packed: Packed) -> ncclRedOp_t {
        self.operators[usize::from(packed.reduction) % self.operators.len()]
    }
}

impl Call<'_> {
    /// Whether the op is one call of NCCL's that needs nothing but its arguments.
    #[inline(always)]
    pub(super) fn is_plain(&self) -> bool {
        use OpKind::{AllGather, AllReduce, Broadcast, Recv, Reduce, ReduceScatter, Send};
        let signature = &self.signature;
        let plain = matches!(
            signature.kind,
            AllReduce | AllGather | ReduceScatter | Broadcast | Reduce | Send | Recv
        );
        plain
            && !self.is_transfer_to_self()
            && !signature.data_type.is_fp8()
            && self.config.is_none()
            && !matches!(signature.reduction, Some(ReductionKind::PreMulSum))
    }

    /// `None` if the op needs the general path. Nothing has happened then.
    #[inline(always)]
    pub(super) fn try_shortcut(&self) -> Option<Result<()>> {
        let (core, stream, signature) = (&**self.core, &*self.stream.state, &self.signature);
        if !self.is_plain() {
            return None;
        }
        let mut turn = enter(core, stream)?;
        let issuer = turn.issuer();
        let number = issuer
            .tally
            .count_plain(signature.kind, signature.other_rank);
        let words = (signature.site, signature.count, signature.pack());
        let sequence = core.recorder.push_plain(issuer, words, number, stream.id);
        issuer.shortcut.announce(sequence);
        let op = core.ready.operator_of(signature.pack());
        let launch = Launch::plain(self, core.handle.0, op);
        // SAFETY: the buffers fit the op, and the turn keeps the handle live. The stream is on the
        // communicator's device, which is current.
        if let Err(failure) = unsafe { launch.native(core.libs(), signature.kind) } {
            return Some(finish_slowly(self.rebuilt(), turn, failure));
        }
        Some(leave(self.core, self.stream, turn, sequence))
    }
}

/// The turn, with the lane of `stream` as its shortcut and the communicator's device current.
#[inline(always)]
pub(super) fn enter<'a>(core: &'a Core, stream: &StreamState) -> Option<Brief<'a>> {
    if !core.ready.epoch.is_current() || !stream.is_usable() {
        return None;
    }
    let mut turn = Brief::take(core)?;
    let issuer = turn.issuer();
    if issuer.shortcut.stream_id != stream.id {
        recall(&mut issuer.shortcut, &mut issuer.recent, stream.id)?;
    }
    let mut current = MaybeUninit::uninit();
    // SAFETY: the out-pointer is valid, and success means that it was written.
    let is_current = unsafe {
        (core.ready.get_device)(current.as_mut_ptr()) == cudaSuccess
            && current.assume_init() == core.ready.ordinal
    };
    is_current.then_some(turn)
}

/// Ties the ops up to `sequence`, which NCCL has accepted, to their stream.
#[inline(always)]
pub(super) fn leave(
    core: &Arc<Core>,
    stream: &Stream,
    mut turn: Brief<'_>,
    sequence: u64,
) -> Result<()> {
    turn.issuer().shortcut.count_unwatched(sequence);
    if turn.leave() {
        Ok(())
    } else {
        Err(member::overtaken(core, stream))
    }
}

/// Makes a recent lane the shortcut again, unless the shortcut is closed.
#[cold]
#[inline(always)]
fn recall(shortcut: &mut Arc<Lane>, recent: &mut [Arc<Lane>], stream_id: u64) -> Option<()> {
    let lane = recent.iter_mut().find(|lane| lane.stream_id == stream_id)?;
    (shortcut.stream_id != 0).then(|| mem::swap(shortcut, lane))
}

/// Opens the shortcut for `lane`, whose stream has just passed the checks of the general path.
pub(super) fn open(turn: &mut Turn<'_>, lane: Arc<Lane>) {
    let stream_id = lane.stream_id;
    let last = mem::replace(&mut turn.shortcut, lane);
    if last.stream_id == 0 {
        // Whatever closed the shortcut may not have let the other streams pass.
        turn.recent.clear();
    } else if last.stream_id != stream_id {
        turn.recent.retain(|lane| lane.stream_id != stream_id);
        turn.recent.truncate(RECENT - 1);
        turn.recent.insert(0, last);
    }
}

/// By value, so that the call is laid out in memory only if this is reached.
#[cold]
#[inline(never)]
fn finish_slowly<'a>(call: Call<'a>, turn: Brief<'a>, failure: NcclFailure) -> Result<()> {
    let (turn, mut issued) = (turn.into_turn(), Issued::new());
    issued.note(&call, &turn, failure);
    batch::resume(&[call], turn, issued)
}
