//! The NCCL calls that one op becomes, on each version of the library.

use std::ffi::{c_int, c_void};

use cuda_sys::cudaStream_t;
use nccl_sys::{ncclCollConfig_t, ncclComm_t, ncclDataType_t, ncclRedOp_t};

use super::{Call, OpKind};
use crate::Version;
use crate::native::{Libs, NcclFailure, nccl};

type Called = Result<(), NcclFailure>;

/// The arguments of an NCCL call.
#[derive(Clone, Copy)]
pub(super) struct Launch {
    pub send: *const c_void,
    pub recv: *mut c_void,
    count: usize,
    data_type: ncclDataType_t,
    op: ncclRedOp_t,
    other_rank: c_int,
    comm: ncclComm_t,
    stream: cudaStream_t,
}

/// One send or receive of an op.
#[derive(Clone, Copy)]
pub(super) struct Transfer {
    pub sends: bool,
    pub peer: usize,
    /// Which chunk of the input or output.
    chunk: usize,
}

impl Call<'_> {
    /// The sends and receives that this op consists of, in order; none for other collectives.
    pub(super) fn transfers(&self) -> impl Iterator<Item = Transfer> + use<> {
        let (kind, other) = (self.signature.kind, self.signature.other_rank as usize);
        let (one, all, none) = (Some(other), 0..self.core.size, 0..0);
        let all_on_root = if other == self.core.rank {
            all.clone()
        } else {
            none.clone()
        };
        let (send_to, send_chunks, recv_from, recv_chunks) = match kind {
            OpKind::Send => (one, none.clone(), None, none),
            OpKind::Recv => (None, none.clone(), one, none),
            _ if self.signature.count == 0 => (None, none.clone(), None, none),
            OpKind::AllToAll => (None, all.clone(), None, all),
            OpKind::Gather => (one, none, None, all_on_root),
            OpKind::Scatter => (None, all_on_root, one, none),
            _ => (None, none.clone(), None, none),
        };
        let side = |sends, whole: Option<usize>, chunks: std::ops::Range<usize>| {
            let whole = whole.map(|peer| Transfer {
                sends,
                peer,
                chunk: 0,
            });
            whole.into_iter().chain(chunks.map(move |peer| Transfer {
                sends,
                peer,
                chunk: peer,
            }))
        };
        side(true, send_to, send_chunks).chain(side(false, recv_from, recv_chunks))
    }

    pub(super) fn is_transfer_to_self(&self) -> bool {
        self.signature.kind.is_transfer() && self.signature.other_rank as usize == self.core.rank
    }

    /// Whether the op is one that the library lacks, and is made from sends and receives.
    pub(super) fn is_composed(&self) -> bool {
        let (api, version) = (&self.core.libs().nccl, self.core.libs().version);
        let exported = match self.signature.kind {
            OpKind::AllToAll => api.ncclAlltoAll.is_some(),
            OpKind::Gather => api.ncclGather.is_some(),
            OpKind::Scatter => api.ncclScatter.is_some(),
            _ => return false,
        };
        self.config.is_none() && !(exported && version.minor() >= 28)
    }

    /// Whether NCCL would scale this op's input with the one-rank kernel that skips a tail.
    pub(super) fn is_scaled_in_pieces(&self) -> bool {
        self.core.size == 1
            && self.signature.reduction == Some(crate::ReductionKind::PreMulSum)
            && self.core.libs().version < Version::new(2, 29, 7)
    }
}

impl Launch {
    #[inline(always)]
    pub fn new(
        call: &Call<'_>,
        comm: ncclComm_t,
        data_type: ncclDataType_t,
        op: ncclRedOp_t,
    ) -> Self {
        Self {
            send: call.send.0.cast(),
            recv: call.recv.0.cast(),
            count: call.signature.count,
            data_type,
            op,
            other_rank: call.signature.other_rank as c_int,
            comm,
            stream: call.stream.state.raw.0,
        }
    }

    /// Makes all calls of `call`, which `self` was made from.
    ///
    /// # Safety
    ///
    /// As for [`native`](Self::native). A group must be open if the op is composed.
    pub unsafe fn issue(self, call: &Call<'_>, config: Option<&ncclCollConfig_t>) -> Called {
        let (libs, kind) = (call.core.libs(), call.signature.kind);
        // SAFETY: the caller vouches for the whole op, and every piece lies within its buffers.
        unsafe {
            if let Some(config) = config {
                self.configured(libs, kind, config)
            } else if call.is_composed() {
                self.composed(call)
            } else if call.is_scaled_in_pieces() {
                self.in_pieces(libs, kind, call.signature.data_type.size())
            } else {
                self.native(libs, kind)
            }
        }
    }

    /// # Safety
    ///
    /// The buffers must fit an op of `kind`, and be free for it on the stream. The caller must hold
    /// the communicator's turn, and its device must be the stream's and current.
    #[inline(always)]
    pub unsafe fn native(self, libs: &Libs, kind: OpKind) -> Called {
        let Self {
            send,
            recv,
            count,
            data_type: ty,
            op,
            other_rank: other,
            comm,
            stream,
        } = self;
        // SAFETY: the caller vouches for all arguments.
        unsafe {
            match kind {
                OpKind::AllReduce | OpKind::Barrier => {
                    nccl!(libs, ncclAllReduce(send, recv, count, ty, op, comm, stream))
                }
                OpKind::AllGather => {
                    nccl!(libs, ncclAllGather(send, recv, count, ty, comm, stream))
                }
                OpKind::ReduceScatter => nccl!(
                    libs,
                    ncclReduceScatter(send, recv, count, ty, op, comm, stream)
                ),
                OpKind::Broadcast => nccl!(
                    libs,
                    ncclBroadcast(send, recv, count, ty, other, comm, stream)
                ),
                OpKind::Reduce => nccl!(
                    libs,
                    ncclReduce(send, recv, count, ty, op, other, comm, stream)
                ),
                OpKind::Gather => {
                    nccl!(libs, ncclGather(send, recv, count, ty, other, comm, stream))
                }
                OpKind::Scatter => nccl!(
                    libs,
                    ncclScatter(send, recv, count, ty, other, comm, stream)
                ),
                OpKind::AllToAll => nccl!(libs, ncclAlltoAll(send, recv, count, ty, comm, stream)),
                OpKind::Send => nccl!(libs, ncclSend(send, count, ty, other, comm, stream)),
                OpKind::Recv => nccl!(libs, ncclRecv(recv, count, ty, other, comm, stream)),
            }
        }
    }

    unsafe fn configured(self, libs: &Libs, kind: OpKind, config: &ncclCollConfig_t) -> Called {
        let Self {
            send,
            recv,
            count,
            data_type: ty,
            op,
            other_rank: root,
            comm,
            stream,
        } = self;
        // SAFETY: as in `native`, and NCCL reads the config only during the call.
        unsafe {
            match kind {
                OpKind::AllReduce | OpKind::Barrier => nccl!(
                    libs,
                    ncclAllReduceConfig(send, recv, count, ty, op, comm, stream, config)
                ),
                OpKind::AllGather => nccl!(
                    libs,
                    ncclAllGatherConfig(send, recv, count, ty, comm, stream, config)
                ),
                OpKind::ReduceScatter => nccl!(
                    libs,
                    ncclReduceScatterConfig(send, recv, count, ty, op, comm, stream, config)
                ),
                OpKind::Broadcast => nccl!(
                    libs,
                    ncclBroadcastConfig(send, recv, count, ty, root, comm, stream, config)
                ),
                OpKind::Reduce => nccl!(
                    libs,
                    ncclReduceConfig(send, recv, count, ty, op, root, comm, stream, config)
                ),
                OpKind::Gather => nccl!(
                    libs,
                    ncclGatherConfig(send, recv, count, ty, root, comm, stream, config)
                ),
                OpKind::Scatter => nccl!(
                    libs,
                    ncclScatterConfig(send, recv, count, ty, root, comm, stream, config)
                ),
                OpKind::AllToAll => nccl!(
                    libs,
                    ncclAlltoAllConfig(send, recv, count, ty, comm, stream, config)
                ),
                OpKind::Send | OpKind::Recv => self.native(libs, kind),
            }
        }
    }

    unsafe fn composed(self, call: &Call<'_>) -> Called {
        let (libs, rank, bytes) = (call.core.libs(), call.core.rank, call.signature.bytes());
        let own_chunk = |pointer: *const c_void| pointer.wrapping_byte_add(rank * bytes);
        let in_place = match call.signature.kind {
            OpKind::Gather => self.send == own_chunk(self.recv),
            OpKind::Scatter => self.recv.cast_const() == own_chunk(self.send),
            _ => false,
        };
        call.transfers()
            .filter(|transfer| !(in_place && transfer.peer == rank))
            .try_for_each(|transfer| {
                let piece = Self {
                    other_rank: transfer.peer as c_int,
                    ..self.part(transfer.chunk * bytes, self.count)
                };
                // SAFETY: the side that is used is a chunk of the op's input or output.
                unsafe {
                    piece.native(
                        libs,
                        if transfer.sends {
                            OpKind::Send
                        } else {
                            OpKind::Recv
                        },
                    )
                }
            })
    }

    /// Before 2.29.7, NCCL splits a one-rank scaling over a block per 16 KiB, 32 at most, and drops
    /// the remainder of that division. So each piece gets one block, or a count that 32 divides.
    unsafe fn in_pieces(self, libs: &Libs, kind: OpKind, size: usize) -> Called {
        let per_block = (16 << 10) / size;
        let mut done = 0;
        while done < self.count {
            let left = self.count - done;
            let count = if left >= 32 * per_block {
                left - left % 32
            } else {
                left.min(per_block)
            };
            // SAFETY: with one rank, input and output both hold `self.count` elements.
            unsafe { self.part(done * size, count).native(libs, kind) }?;
            done += count;
        }
        Ok(())
    }

    fn part(self, offset: usize, count: usize) -> Self {
        Self {
            send: self.send.wrapping_byte_add(offset),
            recv: self.recv.wrapping_byte_add(offset),
            count,
            ..self
        }
    }
}
