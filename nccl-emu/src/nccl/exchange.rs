//! What NCCL's bootstrap does after init: every rank posts a few words, and waits on the host for
//! those of the others.

use std::sync::atomic::Ordering::SeqCst;

use super::link::{DEAD, Link};
use super::watch::{Look, Watch};
use super::{Failure, Result};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    Window,
    Suspend,
    Resume,
    Grow,
    Signals,
}

const CALLS: [&str; 5] = [
    "ncclCommWindowRegister",
    "ncclCommSuspend",
    "ncclCommResume",
    "ncclCommGrow",
    "a first ncclPutSignal, ncclSignal or ncclWaitSignal",
];

/// The words of each rank. A rank can be one exchange ahead of another, never two.
pub(super) fn all_gather<const N: usize>(
    link: &Link,
    watch: &Watch,
    purpose: Purpose,
    words: [u64; N],
) -> Result<Vec<[u64; N]>> {
    watch.go_on()?;
    let (slot, bell) = (|rank| link.board.slot(rank), &link.board.header().bell);
    let number = link.slot().exchanges.load(SeqCst) + 1;
    let record = |rank| &slot(rank).exchanged[number as usize % 2];
    let mut own = [purpose as u64; 8];
    own[1..=N].copy_from_slice(&words);
    record(link.rank).set(own);
    link.slot().exchanges.store(number, SeqCst);
    bell.ring();

    let missing = |&rank: &usize| slot(rank).exchanges.load(SeqCst) < number;
    let call = CALLS[purpose as usize];
    let absence = |rank| match slot(rank).life.load(SeqCst) {
        // A rank whose kernels were stopped may still grow.
        0 if purpose == Purpose::Grow => None,
        0 => link.blame(rank),
        DEAD => Some(link.death_of(rank)),
        _ => Some(Failure::remote(format!(
            "rank {rank} left without calling {call}"
        ))),
    };
    watch.wait_on_sockets(
        bell,
        || !(0..link.size()).any(|rank| missing(&rank)),
        |look| {
            (look == Look::Thorough).then(|| link.probe(|rank| missing(&rank)))?;
            (0..link.size()).filter(missing).find_map(absence)
        },
        || match purpose {
            Purpose::Window | Purpose::Signals => link.find_gone(|rank| missing(&rank)),
            _ => None,
        },
    )?;
    let read = |rank| {
        let theirs = record(rank).get();
        if theirs[0] == own[0] {
            return Ok(std::array::from_fn(|i| theirs[i + 1]));
        }
        if !watch.checking {
            return Err(watch.hang(bell).into());
        }
        Err(Failure::usage(format!(
            "ranks disagree on a collective call: rank {} is in {call}, but rank {rank} is in {}",
            link.rank,
            CALLS.get(theirs[0] as usize).unwrap_or(&"another")
        )))
    };
    (0..link.size()).map(read).collect()
}
