//! The checks that make an op safe to hand to NCCL, which is never told a buffer's length. They are
//! inlined, so that what is known at the call site costs nothing.

use std::marker::PhantomData;
use std::panic::Location;
use std::ptr;
use std::sync::Arc;

use super::{Call, Op, OpKind, Signature, subject};
use crate::comm::Core;
use crate::native::Ptr;
use crate::{
    Communicator, DataType, DeviceSlice, DeviceSliceMut, Element, Error, Reduction, Stream,
};

/// An op being put together from views of `T`.
pub(super) struct Draft<'a, T> {
    core: &'a Arc<Core>,
    signature: Signature,
    scalar: u64,
    element: PhantomData<T>,
}

/// Why an op is refused. It becomes text only then.
#[derive(Clone, Copy)]
pub(super) enum Flaw {
    NoSuchRank(usize),
    RootLacks(&'static str),
    Unequal {
        input: usize,
        output: usize,
    },
    /// A buffer that needs a chunk per rank has another length.
    NotChunks {
        role: &'static str,
        len: usize,
        chunk: usize,
    },
    Indivisible(usize),
    TwoStreams,
    Misaligned,
}

/// The memory of an op that passed its checks.
pub(super) struct Plan<'a, T> {
    stream: &'a Stream,
    send: *const T,
    recv: *mut T,
    count: usize,
}

pub(super) type Checked<'a, T> = Result<Plan<'a, T>, Flaw>;

impl<'a, T: Element> Plan<'a, T> {
    #[inline(always)]
    pub fn between(
        src: DeviceSlice<'a, T>,
        mut dst: DeviceSliceMut<'a, T>,
        count: usize,
    ) -> Checked<'a, T> {
        if src.stream() != dst.stream() {
            return Err(Flaw::TwoStreams);
        }
        Ok(Self {
            stream: src.stream(),
            send: src.as_ptr(),
            recv: dst.as_mut_ptr(),
            count,
        })
    }

    #[inline(always)]
    pub fn equal(src: DeviceSlice<'a, T>, dst: DeviceSliceMut<'a, T>) -> Checked<'a, T> {
        if src.len() != dst.len() {
            return Err(Flaw::Unequal {
                input: src.len(),
                output: dst.len(),
            });
        }
        Self::between(src, dst, src.len())
    }

    /// The output has a chunk like the input for each of `ranks`.
    #[inline(always)]
    pub fn gathering(
        src: DeviceSlice<'a, T>,
        dst: DeviceSliceMut<'a, T>,
        ranks: usize,
    ) -> Checked<'a, T> {
        chunks("output", dst.len(), src.len(), ranks)?;
        Self::between(src, dst, src.len())
    }

    /// The input has a chunk like the output for each of `ranks`.
    #[inline(always)]
    pub fn scattering(
        src: DeviceSlice<'a, T>,
        dst: DeviceSliceMut<'a, T>,
        ranks: usize,
    ) -> Checked<'a, T> {
        let count = dst.len();
        chunks("input", src.len(), count, ranks)?;
        Self::between(src, dst, count)
    }

    /// Both have a chunk for each of `ranks`.
    #[inline(always)]
    pub fn exchanging(
        src: DeviceSlice<'a, T>,
        dst: DeviceSliceMut<'a, T>,
        ranks: usize,
    ) -> Checked<'a, T> {
        Ok(Self {
            count: chunk_len(src.len(), ranks)?,
            ..Self::equal(src, dst)?
        })
    }

    #[inline(always)]
    pub fn input_only(src: DeviceSlice<'a, T>) -> Checked<'a, T> {
        Ok(Self {
            stream: src.stream(),
            send: src.as_ptr(),
            recv: ptr::null_mut(),
            count: src.len(),
        })
    }

    #[inline(always)]
    pub fn output_only(mut dst: DeviceSliceMut<'a, T>) -> Checked<'a, T> {
        Ok(Self {
            stream: dst.stream(),
            send: ptr::null(),
            recv: dst.as_mut_ptr(),
            count: dst.len(),
        })
    }

    #[inline(always)]
    pub fn in_place(mut buffer: DeviceSliceMut<'a, T>) -> Checked<'a, T> {
        Ok(Self {
            stream: buffer.stream(),
            send: buffer.as_mut_ptr(),
            recv: buffer.as_mut_ptr(),
            count: buffer.len(),
        })
    }

    /// In place, with this rank's chunk as the input.
    #[inline(always)]
    pub fn from_own_chunk(buffer: DeviceSliceMut<'a, T>, comm: &Communicator) -> Checked<'a, T> {
        let count = chunk_len(buffer.len(), comm.size())?;
        let whole = Self::in_place(buffer)?;
        Ok(Self {
            send: whole.send.wrapping_add(comm.rank() * count),
            count,
            ..whole
        })
    }

    /// In place, with this rank's chunk as the output.
    #[inline(always)]
    pub fn to_own_chunk(buffer: DeviceSliceMut<'a, T>, comm: &Communicator) -> Checked<'a, T> {
        let plan = Self::from_own_chunk(buffer, comm)?;
        Ok(Self {
            send: plan.recv,
            recv: plan.send.cast_mut(),
            ..plan
        })
    }

    /// One element, which is allocated when the op is issued.
    pub fn scratch(stream: &'a Stream) -> Checked<'a, T> {
        Ok(Self {
            stream,
            send: ptr::null(),
            recv: ptr::null_mut(),
            count: 1,
        })
    }
}

#[inline(always)]
fn chunks(role: &'static str, len: usize, chunk: usize, ranks: usize) -> Result<(), Flaw> {
    if chunk.checked_mul(ranks) == Some(len) {
        Ok(())
    } else {
        Err(Flaw::NotChunks { role, len, chunk })
    }
}

#[inline(always)]
fn chunk_len(len: usize, ranks: usize) -> Result<usize, Flaw> {
    if len.is_multiple_of(ranks) {
        Ok(len / ranks)
    } else {
        Err(Flaw::Indivisible(len))
    }
}

impl<'a, T: Element> Draft<'a, T> {
    #[track_caller]
    #[inline(always)]
    pub fn new(comm: &'a Communicator, kind: OpKind) -> Self {
        let data_type = DataType::of::<T>();
        let signature = Signature {
            kind,
            data_type,
            reduction: None,
            other_rank: 0,
            count: 0,
            site: Location::caller(),
        };
        Self {
            core: &comm.core,
            signature,
            scalar: 0,
            element: PhantomData,
        }
    }

    #[inline(always)]
    pub fn reducing(mut self, reduction: impl Reduction<T>) -> Self {
        let (kind, scalar) = reduction.parts();
        (self.signature.reduction, self.scalar) = (Some(kind), scalar);
        self
    }

    /// Finishes an op that has a root or a peer.
    #[inline(always)]
    pub fn with(mut self, other_rank: usize, plan: Checked<'a, T>) -> Op<'a> {
        self.signature.other_rank = other_rank as u32;
        let plan = if other_rank < self.core.size {
            plan
        } else {
            Err(Flaw::NoSuchRank(other_rank))
        };
        self.finish(plan)
    }

    #[inline(always)]
    pub fn finish(self, plan: Checked<'a, T>) -> Op<'a> {
        let Self {
            core,
            signature,
            scalar,
            ..
        } = self;
        let aligned = |plan: &Plan<'a, T>| {
            (plan.send.addr() | plan.recv.addr()).is_multiple_of(size_of::<T>())
        };
        Op(
            match plan.and_then(|plan| {
                if aligned(&plan) {
                    Ok(plan)
                } else {
                    Err(Flaw::Misaligned)
                }
            }) {
                Ok(Plan {
                    stream,
                    send,
                    recv,
                    count,
                }) => {
                    let (send, recv) = (Ptr(send.cast_mut().cast()), Ptr(recv.cast()));
                    Ok(Call {
                        core,
                        stream,
                        send,
                        recv,
                        signature: Signature { count, ..signature },
                        scalar,
                        config: None,
                    })
                }
                Err(flaw) => {
                    // As in `Call::rebuilt`.
                    let count = std::hint::black_box(0);
                    Err(refusal(core, Signature { count, ..signature }, flaw))
                }
            },
        )
    }
}

#[cold]
#[inline(never)]
fn refusal(core: &Core, signature: Signature, flaw: Flaw) -> Error {
    let ranks = core.size;
    let message = match flaw {
        Flaw::NoSuchRank(rank) => {
            let role = if signature.kind.is_rooted() {
                "root"
            } else {
                "peer"
            };
            format!("the {role} is {rank}, but must be from 0 to {}", ranks - 1)
        }
        Flaw::RootLacks(role) => format!("this rank is the root, so it must pass Some {role}"),
        Flaw::Unequal { input, output } => {
            format!("the output holds {output} elements, but the input holds {input}")
        }
        Flaw::NotChunks { role, len, chunk } => {
            format!(
                "the {role} holds {len} elements, but {ranks} ranks of {chunk} need {}",
                ranks as u128 * chunk as u128
            )
        }
        Flaw::Indivisible(len) => {
            format!("the buffer holds {len} elements, which {ranks} ranks cannot share equally")
        }
        Flaw::TwoStreams => {
            "the input and the output belong to different streams; lend one with Stream::overlap"
                .to_owned()
        }
        Flaw::Misaligned => {
            format!(
                "a buffer is not aligned to the {} bytes of {}",
                signature.data_type.size(),
                signature.data_type
            )
        }
    };
    Error::invalid(message).during(subject(core, &signature))
}
