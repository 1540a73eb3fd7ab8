//! What an aborted kernel does to its peers in silent mode.
//!
//! NCCL's kernel stops waiting and moving data, but still signals its peers, and so do the kernels
//! queued behind it. The peers' matching ops then complete with garbage, and only an op that the
//! rank never launched hangs. So each rank counts the ops that its kernels have begun, and one
//! that is stopped declares all of those done.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::link::Link;
use super::op::{Kind, Op};

/// Values of [`Slot::skipping`](super::board::Slot::skipping) once a kernel has been stopped.
const SIGNALS: u32 = 1;
const STAYS_MUTE: u32 = 2;

/// Counts a kernel's ops, and gives the number of its rank's next collective before that.
pub(super) fn begin(link: &Link, ops: &[Op]) -> u64 {
    let collectives = &link.slot().collectives_begun;
    let next = collectives.load(SeqCst) + 1;
    for op in ops {
        let counter = match op.kind {
            Kind::Send => &link.board.channel(link.rank, op.root).sends_begun,
            Kind::Recv => &link.board.channel(op.root, link.rank).receives_begun,
            _ => collectives,
        };
        counter.fetch_add(1, SeqCst);
    }
    next
}

/// Ends a kernel of a rank that has stopped. The first such kernel decides for those behind it.
pub(super) fn end(link: &Link, next_collective: u64, signals: bool) {
    let skipping = &link.slot().skipping;
    if skipping.load(SeqCst) == 0 {
        skipping.store(if signals { SIGNALS } else { STAYS_MUTE }, SeqCst);
    }
    if skipping.load(SeqCst) == SIGNALS {
        let earlier = |first| (first == 0 || next_collective < first).then_some(next_collective);
        let first = &link.board.header().first_skipped;
        let _ = first.fetch_update(SeqCst, SeqCst, earlier);
        link.board.ring_all();
    }
}

/// Whether `rank` has skipped the op of this number, among those that `begun` counts.
pub(super) fn has_skipped(link: &Link, rank: usize, begun: &AtomicU64, number: u64) -> bool {
    link.board.slot(rank).skipping.load(SeqCst) == SIGNALS && begun.load(SeqCst) >= number
}

/// Whether ranks may leave this collective early, so that its barriers and calls mean nothing.
pub(super) fn is_spoiled(link: &Link, collective: u64) -> bool {
    (1..=collective).contains(&link.board.header().first_skipped.load(SeqCst))
}
