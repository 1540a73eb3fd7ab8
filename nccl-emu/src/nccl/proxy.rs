//! What callers can notice of NCCL's proxy threads.
//!
//! Each rank has one. A rank opens a socket to a peer's in order to show it a buffer or a window,
//! and closes its sockets when it is finalized. The thread lives while a socket to it is open.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use super::comm::Comm;
use super::link::{DEAD, FREED, Link, Stop};
use crate::sync::{TICK, lock};

/// With the abort flag up, a deregistration sends only its first word, which is 12. The peer reads
/// the next ones as the rest of that request, so it takes the request's size for 12 bytes and needs
/// ten words in all. The message that closes the socket is the tenth.
const WORDS_OF_A_FALSE_REQUEST: usize = 9;

/// Communicators that share resources share it.
#[derive(Default)]
pub(super) struct Proxy {
    /// The communicators that have not been finalized.
    users: AtomicUsize,
    /// How many deregistrations each peer got one word of, by the token of its device.
    cut_short: Mutex<BTreeMap<u64, usize>>,
}

impl Proxy {
    pub fn add_user(&self) {
        self.users.fetch_add(1, SeqCst);
    }
}

pub(super) fn connect(link: &Link, peer: usize) {
    let socket = &link.board.channel(link.rank, peer).proxy_socket;
    socket.store(1, SeqCst);
}

/// Tells the peers that know a buffer to forget it.
pub(super) fn deregister(comm: &Comm, peers: &BTreeSet<usize>) {
    let Some(link) = comm.link.get() else {
        return;
    };
    for &peer in peers {
        // A thread that reads a request while its own flag is up closes that socket.
        if link.board.slot(peer).stop.load(SeqCst) == Stop::Revoked as u32 {
            let socket = &link.board.channel(link.rank, peer).proxy_socket;
            socket.store(0, SeqCst);
            link.board.header().bell.ring();
        }
        if !comm.flag.is_up() || comm.proxy.users.load(SeqCst) == 0 {
            continue;
        }
        let mut cut_short = lock(&comm.proxy.cut_short);
        let words = cut_short.entry(link.peers[peer].address.token).or_default();
        *words += 1;
        if *words == WORDS_OF_A_FALSE_REQUEST {
            comm.memory_error(&format!(
                "{words} buffers were deregistered with the abort flag up and the sockets still \
                 open, so the proxy thread of rank {peer} would run a garbage request"
            ));
        }
    }
}

/// NCCL's `ncclProxyStop`.
pub(super) fn stop(comm: &Comm, link: &Link) {
    comm.proxy.users.fetch_sub(1, SeqCst);
    link.slot().finalized.store(1, SeqCst);
    link.board.header().bell.ring();
}

/// Waits for this rank's thread to end. No abort flag ends this wait.
pub(super) fn join(comm: &Comm, link: &Link) {
    if comm.proxy.users.load(SeqCst) > 0 {
        return;
    }
    // Between processes, the thread closes the sockets itself once it has seen the flag.
    let closes_sockets = comm.flag.is_up() && link.cumem_host;
    let connections = lock(&comm.connections).clone();
    let holds_on = |rank: usize| {
        let slot = link.board.slot(rank);
        if rank == link.rank || slot.finalized.load(SeqCst) != 0 {
            return false;
        }
        match link.peers[rank].sibling {
            Some(_) => (link.board.channel(rank, link.rank).proxy_socket).load(SeqCst) != 0,
            None => {
                !closes_sockets
                    && connections.reach(rank)
                    && slot.life.load(SeqCst) & (DEAD | FREED) == 0
            }
        }
    };
    let bell = &link.board.header().bell;
    while !bell.sleep_for(TICK, || !(0..link.size()).any(holds_on)) {
        link.probe(holds_on);
    }
}
