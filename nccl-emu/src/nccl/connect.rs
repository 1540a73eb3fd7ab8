//! First use. NCCL connects lazily, so that call waits on the host until the peers make theirs.
//! Nothing here needs a connection, but callers must live with the wait.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use nccl_sys::ncclInternalError;

use super::kernel::Kernel;
use super::link::{Link, Stop};
use super::op::{Kind, Op};
use super::p2p::kind_mismatch;
use super::watch::{Halt, Look};
use super::{Failure, Result};
use crate::sync::lock;

#[derive(Clone, Default)]
pub(super) struct Connections {
    collectives: bool,
    /// By peer, and whether it is for sending.
    lanes: BTreeMap<(usize, bool), Lane>,
}

#[derive(Clone, Copy, PartialEq)]
enum Lane {
    Open,
    /// Its first use was in a group that was dropped, and NCCL never connects it again.
    Spoiled,
}

impl Connections {
    pub fn reach(&self, rank: usize) -> bool {
        self.collectives
            || [false, true]
                .iter()
                .any(|&sends| self.lanes.get(&(rank, sends)) == Some(&Lane::Open))
    }
}

fn lane(op: &Op) -> (usize, bool) {
    (op.root, op.kind == Kind::Send)
}

fn transfers(kernel: &Kernel) -> impl Iterator<Item = &Op> {
    kernel
        .ops
        .iter()
        .filter(|op| op.kind.is_transfer() && op.root != kernel.link().rank)
}

/// This rank's flag for the lane of `op`, and its peer's.
fn flags<'a>(link: &'a Link, op: &Op) -> (&'a AtomicU32, &'a AtomicU32) {
    if op.kind == Kind::Send {
        let channel = link.board.channel(link.rank, op.root);
        (&channel.sender_connected, &channel.receiver_connected)
    } else {
        let channel = link.board.channel(op.root, link.rank);
        (&channel.receiver_connected, &channel.sender_connected)
    }
}

fn has_collectives(kernel: &Kernel) -> bool {
    kernel.ops.iter().any(|op| !op.kind.is_transfer())
}

pub(super) fn spoil(kernel: &Kernel) {
    let mut connections = lock(&kernel.comm.connections);
    for op in transfers(kernel) {
        connections.lanes.entry(lane(op)).or_insert(Lane::Spoiled);
    }
}

/// A group announces all its connections before it waits for any.
pub(super) fn announce(kernel: &Kernel) -> Result {
    let (link, connections) = (kernel.link(), lock(&kernel.comm.connections));
    for op in transfers(kernel) {
        match connections.lanes.get(&lane(op)) {
            Some(Lane::Open) => {}
            Some(Lane::Spoiled) => {
                let message = format!(
                    "{} with rank {} has no connection, as its first use was in a group that failed",
                    op.kind, op.root
                );
                return Err(Failure::new(ncclInternalError, message));
            }
            None => {
                flags(link, op).0.store(1, SeqCst);
                link.board.slot(op.root).bell.ring();
            }
        }
    }
    let header = link.board.header();
    if !connections.collectives
        && has_collectives(kernel)
        && link.slot().connected.swap(1, SeqCst) == 0
        && header.connected.fetch_add(1, SeqCst) as usize + 1 == link.size()
    {
        header.bell.ring();
    }
    Ok(())
}

/// If one connection fails, NCCL raises the abort flag of each communicator that was connecting, which
/// ends its earlier kernels too. From 2.28 it spares one that is alone in that.
pub(super) fn complete_all(kernels: &[Kernel]) -> Result {
    let is_connecting = |kernel: &&Kernel| {
        let connections = lock(&kernel.comm.connections);
        has_collectives(kernel) && !connections.collectives
            || transfers(kernel).any(|op| !connections.lanes.contains_key(&lane(op)))
    };
    let connecting: Vec<_> = kernels.iter().filter(is_connecting).collect();
    kernels.iter().try_for_each(complete).inspect_err(|_| {
        for Kernel { comm, .. } in &connecting {
            let spared = connecting.len() == 1 && comm.device.settings.pose.version() >= 22803;
            if !spared && !comm.flag.is_up() {
                comm.raise_flag(Stop::Interrupted);
            }
        }
    })
}

pub(super) fn complete(kernel: &Kernel) -> Result {
    wait(kernel).map_err(|halt| {
        if let Halt::Failed(failure) = &halt {
            kernel.comm.set_async_error(failure);
            kernel.link().fail(failure);
        }
        halt.into()
    })
}

/// NCCL tries again and again to reach a peer that is gone, and sleeps for longer each time.
fn retry_if_gone(
    kernel: &Kernel,
    awaited: impl IntoIterator<Item = usize>,
) -> std::result::Result<(), Halt> {
    let (link, watch) = (kernel.link(), &kernel.watch);
    if !watch.checking && awaited.into_iter().any(|rank| link.is_gone(rank)) {
        return Err(watch.hang_asleep(&link.slot().bell));
    }
    Ok(())
}

fn wait(kernel: &Kernel) -> std::result::Result<(), Halt> {
    let Kernel { comm, watch, .. } = kernel;
    let (link, lazy) = (kernel.link(), comm.device.settings.runtime_connect);
    let connected = |rank| link.board.slot(rank).connected.load(SeqCst) != 0;
    if has_collectives(kernel) && !lock(&comm.connections).collectives {
        let header = link.board.header();
        let all = || !lazy || header.connected.load(SeqCst) as usize == link.size();
        if !all() {
            retry_if_gone(kernel, (0..link.size()).filter(|&rank| !connected(rank)))?;
        }
        watch.wait(&header.bell, all, |look| {
            if look == Look::Thorough {
                link.probe(|rank| !connected(rank));
            }
            link.blame_any()
        })?;
        lock(&comm.connections).collectives = true;
    }
    for op in transfers(kernel) {
        if lock(&comm.connections).lanes.contains_key(&lane(op)) {
            continue;
        }
        let (peer, theirs) = (op.root, flags(link, op).1);
        retry_if_gone(kernel, (theirs.load(SeqCst) == 0).then_some(peer))?;
        watch.wait(
            &link.slot().bell,
            || theirs.load(SeqCst) != 0,
            |look| {
                if look == Look::Thorough {
                    link.probe(|rank| rank == peer);
                    if lazy && connected(peer) && !connected(link.rank) && !link.has_stopped(peer) {
                        return Some(kind_mismatch(link.rank, op));
                    }
                }
                link.blame(peer)
            },
        )?;
        lock(&comm.connections).lanes.insert(lane(op), Lane::Open);
    }
    Ok(())
}
