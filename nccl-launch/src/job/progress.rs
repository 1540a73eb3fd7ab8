//! How far one rank has got on one communicator, in a form that other ranks can read.

use std::collections::HashSet;
use std::fmt;

use nccl::{FlightRecord, OpKind, OpRecord};
use serde::{Deserialize, Serialize};

use super::record::Text;

/// How many ops before the first pending one are reported: a mismatch may have ended on some ranks.
const LOOK_BACK: usize = 8;
/// The most ops reported from there on.
const WINDOW: usize = 128;

/// The sequence within which an op is numbered and matched.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) enum Lane {
    Collective,
    SendTo(usize),
    RecvFrom(usize),
}

impl Lane {
    fn of(op: &OpRecord) -> Self {
        match (op.kind(), op.peer()) {
            (OpKind::Send, Some(peer)) => Self::SendTo(peer),
            (_, Some(peer)) => Self::RecvFrom(peer),
            (_, None) => Self::Collective,
        }
    }

    /// The peer of a send or receive of `rank`, and the lane there that matches this one.
    pub fn opposite(self, rank: usize) -> Option<(usize, Self)> {
        match self {
            Self::Collective => None,
            Self::SendTo(peer) => Some((peer, Self::RecvFrom(rank))),
            Self::RecvFrom(peer) => Some((peer, Self::SendTo(rank))),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Note {
    pub lane: Lane,
    pub number: u64,
    pub kind: Text,
    pub count: usize,
    /// See [`OpRecord::checksum`].
    pub checksum: Option<u32>,
    pub data_type: Text,
    pub operator: Option<Text>,
    pub root: Option<usize>,
    /// See [`OpRecord::captured_buffers`].
    pub captured_buffers: Option<Text>,
    pub site: Text,
    pub pending: bool,
}

impl From<&OpRecord> for Note {
    fn from(op: &OpRecord) -> Self {
        Self {
            lane: Lane::of(op),
            number: op.number(),
            kind: Text::of(op.kind()),
            // Each rank of an uneven all-to-all has a total of its own.
            count: if op.kind() == OpKind::AllToAllUneven {
                0
            } else {
                op.count()
            },
            checksum: op.checksum(),
            data_type: Text::of(op.data_type()),
            operator: op.reduction().map(Text::of),
            root: op.root(),
            captured_buffers: op.captured_buffers().map(Text::of),
            site: Text::of(format!("{}:{}", op.location().file(), op.location().line())),
            pending: !op.is_confirmed(),
        }
    }
}

/// For example `all_reduce #41 (src/train.rs:120)`.
impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} #{}", self.kind, self.number)?;
        match self.lane {
            Lane::Collective => {}
            Lane::SendTo(peer) => write!(f, " to rank {peer}")?,
            Lane::RecvFrom(peer) => write!(f, " from rank {peer}")?,
        }
        write!(f, " ({})", self.site)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Progress {
    /// The rank in the job, which a split changes.
    pub job_rank: usize,
    pub host: Text,
    pub closed: bool,
    /// The number of splits that have ended.
    pub splits: u64,
    /// The flight record reached back to the first op.
    pub whole: bool,
    /// The ops around the first pending one, and the last of each lane; oldest first.
    pub ops: Vec<Note>,
    /// A pending op on another communicator.
    pub elsewhere: Option<Note>,
}

impl Progress {
    pub fn of(record: &FlightRecord) -> Self {
        // A one-sided op matches nothing on another rank.
        let all: Vec<_> = (record.ops().iter())
            .filter(|op| !op.kind().is_one_sided())
            .collect();
        let first_pending = all
            .iter()
            .position(|op| !op.is_confirmed())
            .unwrap_or(all.len());
        let start = first_pending.saturating_sub(LOOK_BACK);
        let mut lanes = HashSet::new();
        let mut ops: Vec<_> = (all.iter().enumerate().rev())
            .filter(|(i, op)| lanes.insert(Lane::of(op)) | (start..start + WINDOW).contains(i))
            .map(|(_, op)| Note::from(*op))
            .collect();
        ops.reverse();
        Self {
            whole: record.ops().first().is_none_or(|op| op.sequence() == 1),
            ops,
            ..Self::default()
        }
    }

    pub fn last(&self, lane: Lane) -> Option<&Note> {
        self.ops.iter().rfind(|op| op.lane == lane)
    }

    pub fn find(&self, lane: Lane, number: u64) -> Option<&Note> {
        self.ops
            .iter()
            .find(|op| op.lane == lane && op.number == number)
    }

    /// Whether the rank is known not to have issued this op.
    pub fn lacks(&self, lane: Lane, number: u64) -> bool {
        self.last(lane)
            .map_or(self.whole, |last| last.number < number)
    }

    pub fn pending(&self) -> impl Iterator<Item = &Note> {
        self.ops.iter().filter(|op| op.pending)
    }
}
