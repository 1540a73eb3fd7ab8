//! What an op is, apart from its memory: what ranks must agree on, and where it was made.

use std::fmt;
use std::panic::Location;

use crate::{DataType, ReduceOp, ReductionKind};

/// The kinds of [`Op`](crate::Op), each named after its method of
/// [`Communicator`](crate::Communicator). It displays as that name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum OpKind {
    /// `all_reduce`.
    AllReduce,
    /// `all_gather`.
    AllGather,
    /// `reduce_scatter`.
    ReduceScatter,
    /// `broadcast`.
    Broadcast,
    /// `reduce`.
    Reduce,
    /// `gather`.
    Gather,
    /// `scatter`.
    Scatter,
    /// `all_to_all`.
    AllToAll,
    /// `send`.
    Send,
    /// `recv`.
    Recv,
    /// `barrier`.
    Barrier,
}

/// Indexed by discriminant.
const KINDS: [(OpKind, &str); 11] = [
    (OpKind::AllReduce, "all_reduce"),
    (OpKind::AllGather, "all_gather"),
    (OpKind::ReduceScatter, "reduce_scatter"),
    (OpKind::Broadcast, "broadcast"),
    (OpKind::Reduce, "reduce"),
    (OpKind::Gather, "gather"),
    (OpKind::Scatter, "scatter"),
    (OpKind::AllToAll, "all_to_all"),
    (OpKind::Send, "send"),
    (OpKind::Recv, "recv"),
    (OpKind::Barrier, "barrier"),
];

impl OpKind {
    /// What nccl-tests multiplies an op's bytes per second by to get its *bus bandwidth*, which can
    /// be compared with the speed of a link whatever the number of `ranks`.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let others = ranks.saturating_sub(1) as f64 / ranks.max(1) as f64;
        match self {
            Self::AllReduce => 2.0 * others,
            _ if self.has_chunks() => others,
            _ => 1.0,
        }
    }

    /// Whether its larger buffer has a chunk per rank.
    fn has_chunks(self) -> bool {
        self.is_exchange() || matches!(self, Self::AllGather | Self::ReduceScatter)
    }

    #[inline]
    pub(crate) fn is_rooted(self) -> bool {
        matches!(
            self,
            Self::Broadcast | Self::Reduce | Self::Gather | Self::Scatter
        )
    }

    /// A send or receive, as opposed to a collective.
    #[inline]
    pub(crate) fn is_transfer(self) -> bool {
        matches!(self, Self::Send | Self::Recv)
    }

    /// A collective that is made of sends and receives, by NCCL or by this crate.
    #[inline]
    pub(crate) fn is_exchange(self) -> bool {
        matches!(self, Self::Gather | Self::Scatter | Self::AllToAll)
    }
}

impl fmt::Display for OpKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(KINDS[*self as usize].1)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Signature {
    pub kind: OpKind,
    pub data_type: DataType,
    pub reduction: Option<ReductionKind>,
    /// The root or the peer; 0 if the kind has neither.
    pub other_rank: u32,
    /// Per rank, where a buffer has a chunk for each.
    pub count: usize,
    pub site: &'static Location<'static>,
}

impl Signature {
    /// All but the count and the site, as one word.
    #[inline(always)]
    pub fn pack(&self) -> u64 {
        let reduction = match self.reduction {
            Some(ReductionKind::BuiltIn(op)) => op as u64,
            Some(ReductionKind::PreMulSum) => 5,
            None => 6,
        };
        reduction
            | (self.kind as u64) << 8
            | (self.data_type as u64) << 16
            | u64::from(self.other_rank) << 32
    }

    pub fn unpack(packed: u64, count: usize, site: &'static Location<'static>) -> Option<Self> {
        let [reduction, kind, data_type, ..] = packed.to_le_bytes().map(usize::from);
        let built_in = [
            ReduceOp::Sum,
            ReduceOp::Prod,
            ReduceOp::Max,
            ReduceOp::Min,
            ReduceOp::Avg,
        ];
        let reduction = match built_in.get(reduction) {
            Some(&op) => Some(ReductionKind::BuiltIn(op)),
            None => (reduction == 5).then_some(ReductionKind::PreMulSum),
        };
        let (kind, data_type) = (KINDS.get(kind)?.0, *DataType::ALL.get(data_type)?);
        Some(Self {
            kind,
            data_type,
            reduction,
            other_rank: (packed >> 32) as u32,
            count,
            site,
        })
    }

    pub fn bytes(&self) -> usize {
        self.count * self.data_type.size()
    }

    /// The bytes of the op's larger buffer, which bandwidths are based on.
    pub fn volume(&self, ranks: usize) -> u64 {
        let chunks = match self.kind {
            OpKind::Barrier => 0,
            kind if kind.has_chunks() => ranks,
            _ => 1,
        };
        (self.bytes() as u64).saturating_mul(chunks as u64)
    }

    /// For example `1024 x f32, sum, root 2`.
    pub fn arguments(&self) -> String {
        let data =
            (self.kind != OpKind::Barrier).then(|| format!("{} x {}", self.count, self.data_type));
        let role = match self.kind {
            OpKind::Send => Some("to rank"),
            OpKind::Recv => Some("from rank"),
            kind => kind.is_rooted().then_some("root"),
        };
        let parts = [
            Some(data.unwrap_or_else(|| "no data".to_owned())),
            self.reduction.map(|reduction| reduction.to_string()),
            role.map(|role| format!("{role} {}", self.other_rank)),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }

    pub fn place(&self) -> String {
        format!("{}:{}", self.site.file(), self.site.line())
    }
}
