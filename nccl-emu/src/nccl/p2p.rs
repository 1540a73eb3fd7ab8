//! Sends and receives. Nothing is buffered: the sender posts where its bytes are and waits, and
//! the receiver copies them and says so. Each pair's transfers match first in, first out.

use std::sync::atomic::{Ordering::Relaxed, Ordering::SeqCst, fence};

use super::board::Channel;
use super::collective::{copy, is_ahead, type_name};
use super::link::Link;
use super::op::{Kind, Op};
use super::watch::{Halt, Look, Watch};
use super::{Failure, skip};
use crate::os;
use crate::reduce::Stores;

/// The sends to one peer, or the receives from it, that are still to do.
struct Lane<'a> {
    ops: &'a [&'a Op],
    channel: &'a Channel,
}

impl Lane<'_> {
    fn op(&self) -> &Op {
        self.ops[0]
    }

    /// Whether the peer has done its part of the first op.
    fn can_advance(&self) -> bool {
        let outstanding = self.channel.posted.load(SeqCst) > self.channel.taken.load(SeqCst);
        outstanding == (self.op().kind == Kind::Recv)
    }

    /// Whether the peer was aborted, and has signalled its part of the first op without doing it.
    fn is_skipped(&self, link: &Link, watch: &Watch) -> bool {
        let (op, channel) = (self.op(), self.channel);
        let skipped = |begun, number| skip::has_skipped(link, op.root, begun, number);
        match op.kind {
            _ if watch.checking => false,
            Kind::Send => skipped(&channel.receives_begun, channel.posted.load(SeqCst)),
            _ => skipped(&channel.sends_begun, channel.taken.load(SeqCst) + 1),
        }
    }

    fn post(&self, link: &Link) {
        if let Some(op) = self.ops.first().filter(|op| op.kind == Kind::Send) {
            self.channel.offset.store(op.send.offset(), Relaxed);
            self.channel.bytes.store(op.send.len as u64, Relaxed);
            self.channel.ty.store(op.ty as u32, Relaxed);
            self.channel.posted.fetch_add(1, SeqCst);
            link.board.slot(op.root).bell.ring();
        }
    }

    /// # Safety
    /// The first op is a receive that has passed its check, and its send is posted.
    unsafe fn take(&self, link: &Link, watch: &Watch) -> Result<(), Halt> {
        let (op, sent) = (self.op(), self.channel.bytes.load(Relaxed));
        let (peer, len) = (op.root, op.recv.len);
        // NCCL asks for equal types but moves only bytes, so silent mode lets them differ.
        let ty = self.channel.ty.load(Relaxed);
        if watch.checking && ty != op.ty as u32 {
            return Err(Halt::Failed(Failure::usage(format!(
                "ranks disagree on the type of a send and its receive: \
                 rank {peer} sends {}, but rank {} receives {}",
                type_name(ty),
                link.rank,
                op.ty
            ))));
        }
        if sent != len as u64 {
            return Err(Halt::Failed(Failure::usage(format!(
                "ranks disagree on the count of a send and its receive: \
                 rank {peer} sends {sent} bytes, but rank {} receives {len}",
                link.rank
            ))));
        }
        // The sender can't have finished yet, so if it has stopped the bytes may be garbage.
        let go_on = || {
            watch.go_on()?;
            fence(SeqCst);
            watch
                .checking
                .then(|| link.blame(peer))
                .flatten()
                .map_or(Ok(()), |failure| Err(failure.into()))
        };
        os::prepare(op.recv.ptr(), len);
        go_on()?;
        let from = link.memory(peer, self.channel.offset.load(Relaxed), len)?;
        // SAFETY: each rank has checked its buffer, and the sender's stays allocated until this
        // is taken, or for good if the sender stops.
        unsafe { copy(op.recv.ptr(), from, len, Stores::for_output(len), go_on) }?;
        go_on()?;
        self.channel.taken.fetch_add(1, SeqCst);
        link.board.slot(peer).bell.ring();
        Ok(())
    }
}

/// Does all the transfers of one kernel, in whatever order the peers allow.
///
/// # Safety
/// The ops have passed their checks.
pub(super) async unsafe fn run(link: &Link, watch: &Watch, ops: &[Op]) -> Result<(), Halt> {
    let key = |op: &Op| {
        (
            (op.root + link.size() - link.rank) % link.size(),
            op.kind == Kind::Recv,
        )
    };
    let mut ops: Vec<&Op> = ops.iter().collect();
    ops.sort_by_key(|op| key(op));
    let mut lanes = Vec::new();
    for ops in ops.chunk_by(|a, b| key(a) == key(b)) {
        let (from, to) = if ops[0].kind == Kind::Send {
            (link.rank, ops[0].root)
        } else {
            (ops[0].root, link.rank)
        };
        let lane = Lane {
            ops,
            channel: link.board.channel(from, to),
        };
        lane.post(link);
        lanes.push(lane);
    }
    let is_due = |lane: &Lane| lane.can_advance() || lane.is_skipped(link, watch);
    while !lanes.is_empty() {
        watch
            .wait_or_leave(
                &link.slot().bell,
                || lanes.iter().any(is_due),
                |look| trouble(link, &lanes, look),
            )
            .await?;
        for lane in lanes.iter_mut().filter(|lane| is_due(lane)) {
            if lane.op().kind == Kind::Recv && lane.is_skipped(link, watch) {
                lane.channel.taken.fetch_add(1, SeqCst);
            } else if lane.op().kind == Kind::Recv {
                // SAFETY: the caller's promise. A skip is for good, so this lane can advance.
                unsafe { lane.take(link, watch) }?;
            }
            lane.ops = &lane.ops[1..];
            lane.post(link);
        }
        lanes.retain(|lane| !lane.ops.is_empty());
    }
    Ok(())
}

fn trouble(link: &Link, lanes: &[Lane], look: Look) -> Option<Failure> {
    if look == Look::Thorough {
        link.probe(|rank| lanes.iter().any(|lane| lane.op().root == rank));
    }
    lanes.iter().map(Lane::op).find_map(|op| {
        // A peer that is in a collective needs this rank before it can get to any transfer.
        let deadlock = || {
            (look == Look::Thorough && is_ahead(link, op.root))
                .then(|| kind_mismatch(link.rank, op))
        };
        link.blame(op.root).or_else(deadlock)
    })
}

pub(super) fn kind_mismatch(rank: usize, op: &Op) -> Failure {
    Failure::usage(format!(
        "ranks disagree on the kind of an op: rank {rank} has {} with rank {peer}, but rank {peer} has a collective",
        op.kind,
        peer = op.root
    ))
}
