//! One operation to check, and what it must do to each rank's buffers.

use std::fmt;

use crate::format::Format;
use crate::oracle::Operator;

/// Each way to move data that a communicator has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    AllReduce,
    AllReduceInPlace,
    ReduceScatter,
    ReduceScatterInPlace,
    Reduce,
    ReduceInPlace,
    AllGather,
    AllGatherInPlace,
    Broadcast,
    BroadcastInPlace,
    Gather,
    Scatter,
    AllToAll,
    AllToAllUneven,
    AllGatherUneven,
    AllGatherUnevenInPlace,
    ReduceScatterUneven,
    ReduceScatterUnevenInPlace,
    /// Each rank sends to the rank `root` places after it: to itself, if `root` is 0.
    SendRecv,
}

use Kind::*;

pub const REDUCTIONS: [Kind; 8] = [
    AllReduce,
    AllReduceInPlace,
    ReduceScatter,
    ReduceScatterInPlace,
    Reduce,
    ReduceInPlace,
    ReduceScatterUneven,
    ReduceScatterUnevenInPlace,
];
pub const MOVES: [Kind; 11] = [
    AllGather,
    AllGatherInPlace,
    Broadcast,
    BroadcastInPlace,
    Gather,
    Scatter,
    AllToAll,
    SendRecv,
    AllToAllUneven,
    AllGatherUneven,
    AllGatherUnevenInPlace,
];

impl Kind {
    pub fn all() -> impl Iterator<Item = Kind> {
        REDUCTIONS.into_iter().chain(MOVES)
    }

    pub fn has_root(self) -> bool {
        matches!(
            self,
            Reduce | ReduceInPlace | Broadcast | BroadcastInPlace | Gather | Scatter | SendRecv
        )
    }

    /// Whether one of its buffers holds a chunk for each rank.
    pub fn is_chunked(self) -> bool {
        matches!(
            self,
            ReduceScatter | ReduceScatterInPlace | AllGather | AllGatherInPlace
        ) || matches!(self, Gather | Scatter | AllToAll)
            || self.is_uneven()
    }

    pub fn is_uneven(self) -> bool {
        matches!(
            self,
            AllToAllUneven | AllGatherUneven | AllGatherUnevenInPlace
        ) || matches!(self, ReduceScatterUneven | ReduceScatterUnevenInPlace)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub kind: Kind,
    pub format: Format,
    /// `Some` for the reductions.
    pub operator: Option<Operator>,
    pub root: usize,
    /// NCCL's `count`: the elements of one chunk.
    pub len: usize,
    /// Picks where the data starts in its table, and how the buffers are misaligned.
    pub seed: usize,
}

/// Where a run of elements comes from.
#[derive(Clone, Copy)]
pub enum Source {
    /// Nowhere: the bytes that the buffer was filled with.
    Filler,
    /// The input of this rank.
    Input(usize),
    /// The reduction of all inputs.
    Reduced,
}

/// `len` elements of `source`, from its element `start` on.
#[derive(Clone, Copy)]
pub struct Run {
    pub source: Source,
    pub start: usize,
    pub len: usize,
}

/// The contents of a buffer before the operation and after it.
pub struct Contents {
    pub before: Vec<Run>,
    pub after: Vec<Run>,
}

impl Case {
    /// The elements that go from one rank to another. Only an all-to-all's depend on `from`.
    fn count(&self, from: usize, to: usize) -> usize {
        let Case {
            kind, len, seed, ..
        } = *self;
        // Some uneven ops get equal counts.
        if !kind.is_uneven() || seed % 11 == 0 {
            return len;
        }
        let from = if kind == AllToAllUneven { from } else { 0 };
        [len, 0, len / 3, len.min(1), len + len / 2][(seed + 2 * from + to) % 5]
    }

    /// The counts that `rank` passes to an uneven op: of its input, and of its output.
    pub fn counts(&self, rank: usize, ranks: usize) -> [Vec<usize>; 2] {
        [
            (0..ranks).map(|to| self.count(rank, to)).collect(),
            (0..ranks).map(|from| self.count(from, rank)).collect(),
        ]
    }

    /// The buffer that `rank` passes to be read, and the one that it passes to be written.
    pub fn buffers(&self, rank: usize, ranks: usize) -> [Option<Contents>; 2] {
        use Source::*;
        let root = self.root;
        let chunk = |source, index: usize| {
            let from = match source {
                Input(from) => from,
                _ => rank,
            };
            Run {
                source,
                start: (0..index).map(|to| self.count(from, to)).sum(),
                len: self.count(from, index),
            }
        };
        // All that a rank puts into a gather.
        let share = |source, of| Run {
            source,
            start: 0,
            len: self.count(0, of),
        };
        let one = |source, index| vec![chunk(source, index)];
        let each = |run: &dyn Fn(usize) -> Run| (0..ranks).map(run).collect::<Vec<_>>();
        let own = vec![share(Input(rank), rank)];
        let own_chunks = each(&|index| chunk(Input(rank), index));
        let gathered = each(&|peer| share(Input(peer), peer));
        let is_root = rank == root;

        let out_of_place = |input: Option<Vec<Run>>, output: Option<Vec<Run>>| {
            let fill = |runs: &[Run]| {
                runs.iter()
                    .map(|&r| Run {
                        source: Filler,
                        ..r
                    })
                    .collect()
            };
            [
                input.map(|runs| Contents {
                    before: runs.clone(),
                    after: runs,
                }),
                output.map(|runs| Contents {
                    before: fill(&runs),
                    after: runs,
                }),
            ]
        };
        let in_place = |before, after| [None, Some(Contents { before, after })];
        match self.kind {
            AllReduce => out_of_place(Some(own), Some(one(Reduced, 0))),
            AllReduceInPlace => in_place(own, one(Reduced, 0)),
            ReduceScatter | ReduceScatterUneven => {
                out_of_place(Some(own_chunks), Some(one(Reduced, rank)))
            }
            ReduceScatterInPlace | ReduceScatterUnevenInPlace => {
                let after = each(&|i| chunk(if i == rank { Reduced } else { Input(rank) }, i));
                in_place(own_chunks, after)
            }
            Reduce => out_of_place(Some(own), is_root.then(|| one(Reduced, 0))),
            ReduceInPlace => in_place(own, one(if is_root { Reduced } else { Input(rank) }, 0)),
            AllGather | AllGatherUneven => out_of_place(Some(own), Some(gathered)),
            AllGatherInPlace | AllGatherUnevenInPlace => {
                let before = each(&|i| share(if i == rank { Input(rank) } else { Filler }, i));
                in_place(before, gathered)
            }
            Broadcast => out_of_place(is_root.then_some(own), Some(one(Input(root), 0))),
            BroadcastInPlace => in_place(own, one(Input(root), 0)),
            Gather => out_of_place(Some(own), is_root.then_some(gathered)),
            Scatter => out_of_place(is_root.then_some(own_chunks), Some(one(Input(root), rank))),
            AllToAll | AllToAllUneven => {
                out_of_place(Some(own_chunks), Some(each(&|i| chunk(Input(i), rank))))
            }
            SendRecv => out_of_place(
                Some(own),
                Some(one(Input((rank + ranks - root) % ranks), 0)),
            ),
        }
    }
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "{:?} of {} x {:?}",
            self.kind, self.len, self.format.data_type
        )?;
        if let Some(operator) = self.operator {
            write!(f, " by {operator:?}")?;
        }
        if self.kind.has_root() {
            write!(f, " with root {}", self.root)?;
        }
        Ok(())
    }
}
