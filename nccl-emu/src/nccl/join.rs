//! How ranks with one id become a communicator.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use super::board::Board;
use super::id::Meeting;
use super::link::{CLOSED, Link, Peer, Prober, Stop, death_of};
use super::siblings::Siblings;
use super::watch::{Halt, Look, Watch};
use super::{Failure, Id, Result};
use crate::cuda::Device;
use crate::os::Address;

/// What a rank tells the others about itself.
#[derive(Clone, Copy)]
struct Member {
    arena: Address,
    /// With the pid, it tells machines apart, also those of two copies of the emulator.
    machine: (u64, u32),
    index: u32,
    version: u32,
    is_sm90: bool,
}

impl Member {
    fn of(device: &Device) -> Result<Member> {
        static THIS_COPY: AtomicU32 = AtomicU32::new(0);
        let arena = device
            .arena()
            .map_err(|error| Failure::system("map device memory", error))?;
        Ok(Member {
            arena: arena.address(),
            machine: (
                THIS_COPY.as_ptr().addr() as u64,
                device.machine.start as u32,
            ),
            index: device.index() as u32,
            version: device.settings.pose.version() as u32,
            is_sm90: device.settings.compute_capability >= (9, 0),
        })
    }

    fn to_words(self) -> [u64; 5] {
        let device = u64::from(self.machine.1) << 32 | u64::from(self.index);
        [
            self.arena.place(),
            self.arena.token,
            self.machine.0,
            device,
            u64::from(self.is_sm90) << 32 | u64::from(self.version),
        ]
    }

    fn from_words([place, token, copy, device, version]: [u64; 5]) -> Member {
        Member {
            arena: Address::at(place, token),
            machine: (copy, (device >> 32) as u32),
            index: device as u32,
            version: version as u32,
            is_sm90: version >> 32 != 0,
        }
    }

    fn is_sibling_of(&self, other: &Member) -> bool {
        (self.arena.pid, self.machine) == (other.arena.pid, other.machine)
    }
}

/// For a switch of NCCL's that is on unless its variable is 0.
fn is_on(variable: &str) -> bool {
    !std::env::var(variable).is_ok_and(|value| value.trim() == "0")
}

pub(super) struct Join<'a> {
    pub device: &'a Device,
    pub rank: usize,
    pub size: usize,
    pub watch: &'a Watch,
    /// For a split or shrink: trouble that only the parent can see.
    pub outside_trouble: &'a dyn Fn() -> Option<Failure>,
}

impl Join<'_> {
    /// Blocks until every rank has joined.
    pub fn run(&self, id: &Id) -> Result<Link> {
        let me = Member::of(self.device)?;
        let meeting = id.open()?;
        let board = meeting.board(self.size)?;
        let peers = self.meet(&meeting, &board, me).inspect_err(|halt| {
            board.header().refusal.set(&match halt {
                Halt::Cancelled => {
                    Failure::remote(format!("rank {} aborted during init", self.rank))
                }
                Halt::Failed(failure) => failure.clone(),
            });
        });
        meeting.retire();
        board.header().bell.ring();
        let peers = peers?;
        let is_sibling = |&rank: &usize| peers[rank].sibling.is_some();
        let siblings: Vec<usize> = (0..self.size).filter(is_sibling).collect();
        let member = |rank| Member::from_words(board.slot(rank).member.get());
        Ok(Link {
            all_sm90: (0..self.size).all(|rank| member(rank).is_sm90),
            siblings: Siblings::of(board.hash(), &siblings),
            cumem_host: is_on("NCCL_CUMEM_HOST_ENABLE"),
            graph_register: is_on("NCCL_GRAPH_REGISTER"),
            peers,
            board,
            rank: self.rank,
            prober: Prober::starting_at(self.rank),
        })
    }

    fn meet(
        &self,
        meeting: &Meeting,
        board: &Board,
        me: Member,
    ) -> std::result::Result<Vec<Peer>, Halt> {
        let header = board.header();
        self.watch.go_on()?;
        if let Err(failure) = self.claim(board) {
            return Err(if self.watch.checking {
                failure.into()
            } else {
                self.watch.hang(&header.bell)
            });
        }
        let slot = board.slot(self.rank);
        slot.member.set(me.to_words());
        slot.claim.store(2, SeqCst);
        self.count(&header.joined, board, Some(meeting))?;

        let member = |rank| Member::from_words(board.slot(rank).member.get());
        let members: Vec<Member> = (0..self.size).map(member).collect();
        self.check(&members)?;
        let peer = |member: &Member| {
            let sibling = member.is_sibling_of(&me).then_some(member.index as usize);
            Peer::new(member.arena, sibling)
        };
        let peers = members.iter().map(peer).collect();
        // What one rank's check finds must fail them all.
        self.count(&header.checked, board, None).inspect_err(|_| {
            // This rank has been counted, so the others may yet succeed.
            board.stop(self.rank, Stop::Aborted);
            slot.life.fetch_or(CLOSED, SeqCst);
        })?;
        Ok(peers)
    }

    fn claim(&self, board: &Board) -> Result {
        let Join { rank, size, .. } = *self;
        if board.ranks != size {
            return Err(Failure::usage(format!(
                "ranks disagree on nranks: rank {rank} passed {size}, and the first rank to join {}",
                board.ranks
            )));
        }
        if board
            .slot(rank)
            .claim
            .compare_exchange(0, 1, SeqCst, SeqCst)
            .is_err()
        {
            return Err(Failure::usage(format!(
                "two ranks passed rank {rank} with one id"
            )));
        }
        Ok(())
    }

    fn check(&self, members: &[Member]) -> Result {
        let me = &members[self.rank];
        for (rank, other) in members
            .iter()
            .enumerate()
            .filter(|(rank, _)| *rank != self.rank)
        {
            if other.version != me.version {
                return Err(Failure::usage(format!(
                    "Mismatched NCCL version detected : rank {rank} version {} rank {} version {}",
                    other.version, self.rank, me.version
                )));
            }
            let settings = &self.device.settings;
            // Earlier versions compare PCI addresses, which the partitions of a GPU share.
            let by_uuid = me.version >= 23007;
            let same_gpu = other.index == me.index || settings.partitioned && !by_uuid;
            if other.is_sibling_of(me) && same_gpu && !settings.shared_devices {
                return Err(Failure::usage(if by_uuid {
                    "Multiple Ranks are using the same GPU/Partition. \
                     Set NCCL_MULTI_RANK_GPU_ENABLE=1 to enable this configuration."
                        .to_owned()
                } else {
                    format!(
                        "Duplicate GPU detected : rank {} and rank {rank} both on CUDA device {:x}",
                        self.rank, me.index
                    )
                }));
            }
        }
        Ok(())
    }

    /// Counts this rank, and waits for the others.
    fn count(
        &self,
        counter: &AtomicU32,
        board: &Board,
        meeting: Option<&Meeting>,
    ) -> std::result::Result<(), Halt> {
        let header = board.header();
        let all = || counter.load(SeqCst) as usize == self.size;
        counter.fetch_add(1, SeqCst);
        if all() {
            header.bell.ring();
        }
        let prober = Prober::starting_at(self.rank);
        let arena = |rank| {
            let slot = board.slot(rank);
            (slot.claim.load(SeqCst) == 2).then(|| Member::from_words(slot.member.get()).arena)
        };
        let trouble = |look| {
            // A refusal is written before its id is retired.
            let retired = meeting.is_some_and(Meeting::is_retired);
            if let Some(refusal) = header.refusal.get() {
                Some(refusal)
            } else if retired {
                Some(Failure::remote(
                    "another rank gave up before all had joined",
                ))
            } else if look == Look::Thorough && self.watch.checking {
                let dead = prober.find_dead(self.size, arena);
                dead.map(|(rank, address)| death_of(rank, address))
                    .or_else(self.outside_trouble)
            } else {
                None
            }
        };
        // Once all ranks have come, NCCL's bootstrap joins them by sockets. From then on, it hears of a
        // rank that quits even in silent mode.
        let mut watch = self.watch.clone();
        watch.checking |= meeting.is_none();
        watch.wait(&header.bell, all, trouble)
    }
}
