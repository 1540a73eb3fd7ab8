//! The checks that make an op safe to hand to NCCL, which is never told a buffer's length. They are
//! inlined, so that what is known at the call site costs nothing.

use std::panic::Location;
use std::ptr;
use std::sync::Arc;

use super::{Call, Op, OpKind, Signature, subject};
use crate::comm::Core;
use crate::native::Ptr;
use crate::{
    AnyElement, Communicator, DataType, DeviceSlice, DeviceSliceMut, Dyn, Error, Reduction, Stream,
};

/// An op being put together.
pub(super) struct Draft<'a> {
    core: &'a Arc<Core>,
    signature: Signature,
    scalar: Option<Dyn>,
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
    TwoTypes {
        input: DataType,
        output: DataType,
    },
    ScalarType {
        scalar: DataType,
        buffers: DataType,
    },
    Misaligned(DataType),
}

/// The memory of an op that passed its checks.
pub(super) struct Plan<'a> {
    stream: &'a Stream,
    send: *const u8,
    recv: *mut u8,
    data_type: DataType,
    count: usize,
}

pub(super) type Checked<'a> = Result<Plan<'a>, Flaw>;

impl<'a> Plan<'a> {
    #[inline(always)]
    pub fn between<T: AnyElement>(
        src: DeviceSlice<'a, T>,
        mut dst: DeviceSliceMut<'a, T>,
        count: usize,
    ) -> Checked<'a> {
        let (input, output) = (src.data_type(), dst.data_type());
        if input != output {
            return Err(Flaw::TwoTypes { input, output });
        }
        if src.stream() != dst.stream() {
            return Err(Flaw::TwoStreams);
        }
        Ok(Self {
            stream: src.stream(),
            data_type: src.data_type(),
            send: src.as_ptr().cast(),
            recv: dst.as_mut_ptr().cast(),
            count,
        })
    }

    #[inline(always)]
    pub fn equal<T: AnyElement>(
        src: DeviceSlice<'a, T>,
        dst: DeviceSliceMut<'a, T>,
    ) -> Checked<'a> {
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
    pub fn gathering<T: AnyElement>(
        src: DeviceSlice<'a, T>,
        dst: DeviceSliceMut<'a, T>,
        ranks: usize,
    ) -> Checked<'a> {
        chunks("output", dst.len(), src.len(), ranks)?;
        Self::between(src, dst, src.len())
    }

    /// The input has a chunk like the output for each of `ranks`.
    #[inline(always)]
    pub fn scattering<T: AnyElement>(
        src: DeviceSlice<'a, T>,
        dst: DeviceSliceMut<'a, T>,
        ranks: usize,
    ) -> Checked<'a> {
        let count = dst.len();
        chunks("input", src.len(), count, ranks)?;
        Self::between(src, dst, count)
    }

    /// Both have a chunk for each of `ranks`.
    #[inline(always)]
    pub fn exchanging<T: AnyElement>(
        src: DeviceSlice<'a, T>,
        dst: DeviceSliceMut<'a, T>,
        ranks: usize,
    ) -> Checked<'a> {
        Ok(Self {
            count: chunk_len(src.len(), ranks)?,
            ..Self::equal(src, dst)?
        })
    }

    #[inline(always)]
    pub fn input_only<T: AnyElement>(src: DeviceSlice<'a, T>) -> Checked<'a> {
        Ok(Self {
            stream: src.stream(),
            data_type: src.data_type(),
            send: src.as_ptr().cast(),
            recv: ptr::null_mut(),
            count: src.len(),
        })
    }

    #[inline(always)]
    pub fn output_only<T: AnyElement>(mut dst: DeviceSliceMut<'a, T>) -> Checked<'a> {
        Ok(Self {
            stream: dst.stream(),
            data_type: dst.data_type(),
            send: ptr::null(),
            recv: dst.as_mut_ptr().cast(),
            count: dst.len(),
        })
    }

    #[inline(always)]
    pub fn in_place<T: AnyElement>(mut buffer: DeviceSliceMut<'a, T>) -> Checked<'a> {
        Ok(Self {
            stream: buffer.stream(),
            data_type: buffer.data_type(),
            send: buffer.as_mut_ptr().cast(),
            recv: buffer.as_mut_ptr().cast(),
            count: buffer.len(),
        })
    }

    /// In place, with this rank's chunk as the input.
    #[inline(always)]
    pub fn from_own_chunk<T: AnyElement>(
        buffer: DeviceSliceMut<'a, T>,
        comm: &Communicator,
    ) -> Checked<'a> {
        let count = chunk_len(buffer.len(), comm.size())?;
        let whole = Self::in_place(buffer)?;
        Ok(Self {
            send: whole
                .send
                .wrapping_add(comm.rank() * count * whole.data_type.size()),
            count,
            ..whole
        })
    }

    /// In place, with this rank's chunk as the output.
    #[inline(always)]
    pub fn to_own_chunk<T: AnyElement>(
        buffer: DeviceSliceMut<'a, T>,
        comm: &Communicator,
    ) -> Checked<'a> {
        let plan = Self::from_own_chunk(buffer, comm)?;
        Ok(Self {
            send: plan.recv,
            recv: plan.send.cast_mut(),
            ..plan
        })
    }

    #[inline(always)]
    fn fitting(self, scalar: Option<Dyn>) -> Checked<'a> {
        let buffers = self.data_type;
        if let Some(scalar) = scalar.map(|scalar| scalar.data_type())
            && scalar != buffers
        {
            return Err(Flaw::ScalarType { scalar, buffers });
        }
        // Sizes are powers of two.
        if (self.send.addr() | self.recv.addr()) & (buffers.size() - 1) != 0 {
            return Err(Flaw::Misaligned(buffers));
        }
        Ok(self)
    }

    /// One element, which is allocated when the op is issued.
    pub fn scratch(stream: &'a Stream) -> Checked<'a> {
        Ok(Self {
            stream,
            send: ptr::null(),
            recv: ptr::null_mut(),
            data_type: DataType::U8,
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

impl<'a> Draft<'a> {
    #[track_caller]
    #[inline(always)]
    pub fn new(comm: &'a Communicator, kind: OpKind) -> Self {
        let signature = Signature {
            kind,
            data_type: DataType::U8,
            reduction: None,
            other_rank: 0,
            count: 0,
            site: Location::caller(),
        };
        Self {
            core: &comm.core,
            signature,
            scalar: None,
        }
    }

    #[inline(always)]
    pub fn reducing<T: AnyElement>(mut self, reduction: impl Reduction<T>) -> Self {
        let (kind, scalar) = reduction.parts();
        (self.signature.reduction, self.scalar) = (Some(kind), scalar);
        self
    }

    /// Finishes an op that has a root or a peer.
    #[inline(always)]
    pub fn with(mut self, other_rank: usize, plan: Checked<'a>) -> Op<'a> {
        self.signature.other_rank = other_rank as u32;
        let plan = if other_rank < self.core.size {
            plan
        } else {
            Err(Flaw::NoSuchRank(other_rank))
        };
        self.finish(plan)
    }

    #[inline(always)]
    pub fn finish(self, plan: Checked<'a>) -> Op<'a> {
        let Self {
            core,
            signature,
            scalar,
        } = self;
        Op(match plan.and_then(|plan| plan.fitting(scalar)) {
            Ok(Plan {
                stream,
                send,
                recv,
                data_type,
                count,
            }) => {
                let (send, recv) = (Ptr(send.cast_mut().cast()), Ptr(recv.cast()));
                Ok(Call {
                    core,
                    stream,
                    send,
                    recv,
                    signature: Signature {
                        count,
                        data_type,
                        ..signature
                    },
                    scalar: scalar.map_or(0, Dyn::word),
                    config: None,
                })
            }
            Err(flaw) => {
                // As in `Call::rebuilt`.
                let count = std::hint::black_box(0);
                Err(refusal(core, Signature { count, ..signature }, flaw))
            }
        })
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
        Flaw::TwoTypes { input, output } => {
            format!("the output holds {output}, but the input holds {input}")
        }
        Flaw::ScalarType { scalar, buffers } => {
            format!("the scalar of the PreMulSum is {scalar}, but the buffers hold {buffers}")
        }
        Flaw::Misaligned(data_type) => {
            format!(
                "a buffer is not aligned to the {} bytes of {}",
                data_type.size(),
                data_type
            )
        }
    };
    Error::invalid(message).during(subject(core, &signature))
}
