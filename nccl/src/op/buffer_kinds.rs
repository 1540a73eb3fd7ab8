//! The kinds of buffer that an op has in a graph. NCCL registers a captured buffer with its peers if
//! it is registrable. The kernel of a rank that has done so waits for its peers' addresses, which a
//! rank with a pool buffer never sends. So the ranks must capture the same kinds.

use super::{Call, OpKind};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BufferKinds {
    Pool = 1,
    RegistrableInput,
    RegistrableOutput,
    Registrable,
}

impl BufferKinds {
    /// `pooled` tells of the input and the output whether it is from the pool, unless it is empty.
    /// `None` if the op has nothing that another rank could differ from.
    pub(super) fn of(call: &Call<'_>, pooled: [Option<bool>; 2]) -> Option<Self> {
        let (kind, [input, output]) = (call.signature.kind, pooled);
        if kind.is_one_sided() || call.is_transfer_to_self() {
            return None;
        }
        // In these, which NCCL sees as reduces and broadcasts, only a root uses its other buffer.
        let (input, output) = match kind {
            OpKind::Reduce | OpKind::ReduceScatterUneven => (input, None),
            OpKind::Broadcast | OpKind::AllGatherUneven => (None, output),
            _ => (input, output),
        };
        Some(match (input.or(output)?, output.or(input)?) {
            (true, true) => Self::Pool,
            (false, true) => Self::RegistrableInput,
            (true, false) => Self::RegistrableOutput,
            (false, false) => Self::Registrable,
        })
    }

    /// The inverse of `as u8`.
    pub fn from_byte(byte: u8) -> Option<Self> {
        use BufferKinds::{Pool, Registrable, RegistrableInput, RegistrableOutput};
        [Pool, RegistrableInput, RegistrableOutput, Registrable]
            .into_iter()
            .find(|&kinds| kinds as u8 == byte)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Pool => "pool buffers",
            Self::RegistrableInput => "a registrable input and a pool output",
            Self::RegistrableOutput => "a pool input and a registrable output",
            Self::Registrable => "registrable buffers",
        }
    }
}
