//! One rank's place among its peers, and how ranks learn that another has stopped.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

use nccl_sys::{ncclInternalError, ncclInvalidArgument, ncclInvalidUsage};

use super::board::{Board, Slot};
use super::siblings::Siblings;
use super::{Failure, Result};
use crate::os::{self, Address, View};

/// A look at whether a process lives is a system call, and there may be hundreds of waiters.
const PROBES_PER_TICK: usize = 8;

/// Bits of [`Slot::life`]: destroy or abort has been called, it has been called on all the
/// siblings and has freed them, the process is gone.
pub(super) const CLOSED: u32 = 1;
pub(super) const FREED: u32 = 2;
pub(super) const DEAD: u32 = 4;

/// Why a rank takes no further part in collectives, sends and receives.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stop {
    Aborted = 1,
    Revoked,
    Destroyed,
    /// By a shrink, or by the abort of a communicator that shares its flag.
    Interrupted,
    Dead,
    Failed,
}

impl Board {
    /// The first reason stays.
    pub fn stop(&self, rank: usize, why: Stop) {
        let news = self
            .slot(rank)
            .stop
            .compare_exchange(0, why as u32, SeqCst, SeqCst)
            .is_ok();
        let _ = self
            .header()
            .first_stopped
            .compare_exchange(0, rank as u32 + 1, SeqCst, SeqCst);
        if news {
            self.ring_all();
        }
    }
}

pub(super) struct Peer {
    /// Its arena. While the process has that open, it is alive.
    pub address: Address,
    /// Mapped at its first use, or init would cost every rank system calls for every other.
    memory: OnceLock<View>,
    /// The index of its device, if it is on this rank's machine.
    pub sibling: Option<usize>,
}

impl Peer {
    pub fn new(address: Address, sibling: Option<usize>) -> Peer {
        Peer {
            address,
            memory: OnceLock::new(),
            sibling,
        }
    }
}

pub(super) struct Link {
    pub board: Board,
    pub rank: usize,
    /// One per rank, this one included.
    pub peers: Vec<Peer>,
    pub prober: Prober,
    pub siblings: Arc<Siblings>,
    /// Whether `NCCL_CUMEM_HOST_ENABLE` was on at init.
    pub cumem_host: bool,
    /// The same for `NCCL_GRAPH_REGISTER`.
    pub graph_register: bool,
    /// Whether every rank has compute capability 9.0 or more.
    pub all_sm90: bool,
}

impl Link {
    pub fn size(&self) -> usize {
        self.peers.len()
    }

    pub fn slot(&self) -> &Slot {
        self.board.slot(self.rank)
    }

    /// Bytes that `rank` has offered, as this process sees them.
    pub fn memory(&self, rank: usize, offset: u64, len: usize) -> Result<*const u8> {
        let outside = || {
            Failure::new(
                ncclInternalError,
                format!("rank {rank} offered memory outside its device"),
            )
        };
        let mapped = self.peers[rank].memory.get();
        let view = mapped.map_or_else(|| self.map(rank), Ok)?;
        view.at(offset, len).ok_or_else(outside)
    }

    #[cold]
    fn map(&self, rank: usize) -> Result<&View> {
        let peer = &self.peers[rank];
        let view = View::open(peer.address).map_err(|error| {
            self.probe(|other| other == rank);
            let own = || Failure::system(&format!("map the memory of rank {rank}"), error);
            self.blame(rank).unwrap_or_else(own)
        })?;
        Ok(peer.memory.get_or_init(|| view))
    }

    pub fn has_stopped(&self, rank: usize) -> bool {
        self.board.slot(rank).stop.load(SeqCst) != 0
    }

    /// A rank must do this before it lets go of buffers that it has offered: a peer that reads
    /// them and then finds it has not stopped knows that what it read was right.
    pub fn stop(&self, why: Stop) {
        self.board.stop(self.rank, why);
    }

    pub fn fail(&self, failure: &Failure) {
        self.slot().note.set(failure);
        self.stop(Stop::Failed);
    }

    pub fn mark_life(&self, bit: u32) {
        self.slot().life.fetch_or(bit, SeqCst);
        self.board.header().bell.ring();
    }

    /// The error of work that needs `rank`, if that has stopped.
    pub fn blame(&self, rank: usize) -> Option<Failure> {
        let slot = self.board.slot(rank);
        let what = match slot.stop.load(SeqCst) {
            0 => return None,
            why if why == Stop::Aborted as u32 => "aborted its communicator",
            why if why == Stop::Revoked as u32 => "revoked its communicator",
            why if why == Stop::Destroyed as u32 => {
                "destroyed its communicator without a matching op"
            }
            why if why == Stop::Dead as u32 => return Some(self.death_of(rank)),
            _ => match slot.note.get() {
                Some(cause) => return Some(passed_on(rank, cause)),
                None => "had its kernels stopped",
            },
        };
        Some(Failure::remote(format!("rank {rank} {what}")))
    }

    /// The error of work that needs every rank, if one has stopped.
    pub fn blame_any(&self) -> Option<Failure> {
        self.blame((self.board.header().first_stopped.load(SeqCst) as usize).checked_sub(1)?)
    }

    pub fn death_of(&self, rank: usize) -> Failure {
        death_of(rank, self.peers[rank].address)
    }

    /// Whether `rank` has closed the socket on which NCCL's bootstrap listens.
    pub fn is_gone(&self, rank: usize) -> bool {
        let address = self.peers[rank].address;
        self.board.slot(rank).life.load(SeqCst) & (FREED | DEAD) != 0
            || address.pid != std::process::id() && !os::is_open(address)
    }

    /// The error of an exchange with the `awaited` ranks, if one is gone. It looks at a few
    /// processes each time, and tells nobody else.
    pub fn find_gone(&self, awaited: impl Fn(usize) -> bool) -> Option<Failure> {
        let life = |rank| self.board.slot(rank).life.load(SeqCst);
        if let Some(rank) = (0..self.size()).find(|&rank| awaited(rank) && life(rank) & FREED != 0)
        {
            return Some(Failure::remote(format!(
                "rank {rank} has freed its communicator"
            )));
        }
        let address = |rank: usize| awaited(rank).then(|| self.peers[rank].address);
        let (rank, address) = self.prober.find_dead(self.size(), address)?;
        Some(death_of(rank, address))
    }

    /// Looks whether some of the `awaited` ranks have died, and if so tells everyone.
    pub fn probe(&self, awaited: impl Fn(usize) -> bool) {
        let address = |rank: usize| awaited(rank).then(|| self.peers[rank].address);
        if let Some((rank, _)) = self.prober.find_dead(self.size(), address) {
            self.board.slot(rank).life.fetch_or(DEAD, SeqCst);
            self.board.stop(rank, Stop::Dead);
            self.board.ring_all();
        }
    }
}

/// Misuse is an error of the whole program; anything else is remote to the ranks that hear of it.
fn passed_on(rank: usize, cause: Failure) -> Failure {
    let message = format!("rank {rank} failed: {}", cause.message);
    if [ncclInvalidArgument, ncclInvalidUsage].contains(&cause.code) {
        Failure::usage(message)
    } else {
        Failure::remote(message)
    }
}

pub(super) fn death_of(rank: usize, address: Address) -> Failure {
    Failure::remote(format!(
        "rank {rank} is dead: process {} has exited or was killed",
        address.pid
    ))
}

/// Goes round the ranks in other processes, a few at a time.
pub(super) struct Prober(AtomicUsize);

impl Prober {
    pub fn starting_at(rank: usize) -> Prober {
        Prober(AtomicUsize::new(rank))
    }

    pub fn find_dead(
        &self,
        ranks: usize,
        awaited: impl Fn(usize) -> Option<Address>,
    ) -> Option<(usize, Address)> {
        let (last, pid) = (self.0.load(Relaxed), std::process::id());
        (1..=ranks)
            .map(|step| (last + step) % ranks)
            .filter_map(|rank| Some((rank, awaited(rank).filter(|address| address.pid != pid)?)))
            .take(PROBES_PER_TICK)
            .inspect(|(rank, _)| self.0.store(*rank, Relaxed))
            .find(|(_, address)| !os::is_open(*address))
    }
}
