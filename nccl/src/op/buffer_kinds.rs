//! The kinds of buffer that an op has in a graph. NCCL registers a captured buffer with its peers if
//! it is registrable. The kernel of a rank that has done so waits for its peers' addresses, which a
//! rank with a pool buffer never sends. So the ranks must capture the same kinds.

use super::{Call, OpKind};

/// A plain byte and not an enum, whose unused values would change how an `Op` is laid out and cost
/// every group some instructions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BufferKinds(pub u8);

const NAMES: [Option<&str>; 5] = [
    None,
    Some("pool buffers"),
    Some("a registrable input and a pool output"),
    Some("a pool input and a registrable output"),
    Some("registrable buffers"),
];

impl BufferKinds {
    /// The op is not captured, or has nothing that another rank could differ from.
    pub const NONE: Self = Self(0);

    /// `pooled` tells of the input and the output whether it is from the pool, unless it is empty.
    pub(super) fn of(call: &Call<'_>, [input, output]: [Option<bool>; 2]) -> Self {
        let (input, output) = match call.signature.kind {
            kind if kind.is_one_sided() || call.is_transfer_to_self() => (None, None),
            // In these, which NCCL sees as reduces and broadcasts, only a root uses its other buffer.
            OpKind::Reduce | OpKind::ReduceScatterUneven => (input, None),
            OpKind::Broadcast | OpKind::AllGatherUneven => (None, output),
            _ => (input, output),
        };
        match input.or(output).zip(output.or(input)) {
            None => Self::NONE,
            Some((true, true)) => Self(1),
            Some((false, true)) => Self(2),
            Some((true, false)) => Self(3),
            Some((false, false)) => Self(4),
        }
    }

    pub fn name(self) -> Option<&'static str> {
        *NAMES.get(usize::from(self.0))?
    }
}
