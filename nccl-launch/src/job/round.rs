//! Agreement through the store, on which every host-side collective is built.
//!
//! In a round each rank writes its part and counts itself in, and the last to come works out the
//! outcome. A rank that cannot wait any longer offers a failure instead. One compare-and-set picks
//! between them, so all ranks get the same. A rank makes O(1) requests, and the last reads all parts.

use std::time::{Duration, Instant};

use nccl::{Error, Result};
use serde::{Deserialize, Serialize};

use super::membership::Membership;
use super::record::{Fault, Record, Records, decode};
use super::session::Session;
use super::{GLANCE, GRACE, ranks, timeout};
use crate::store::Store;

/// The keys of a round that are no one rank's.
const SHARED_KEYS: [&str; 3] = ["count", "outcome", "late"];

/// The rounds of one set of ranks, which all go through them in the same order.
pub(super) struct Channel {
    prefix: String,
    rank: usize,
    /// What messages call each rank. `None` if it is its index.
    names: Option<[usize; 2]>,
    size: usize,
    /// The numbers of rounds that this rank has begun, seen the outcome of, and deleted.
    begun: u64,
    finished: u64,
    swept: u64,
    /// This rank could not learn how its last round ended, so the others may have had a success.
    pub in_doubt: bool,
}

#[derive(Serialize, Deserialize)]
struct Part<T> {
    finished: u64,
    value: T,
}

#[derive(Serialize, Deserialize)]
struct Outcome<R> {
    /// All ranks are done with this many rounds.
    finished: u64,
    value: Result<R, Fault>,
}

/// How long a rank waits for a round.
pub(super) struct Patience<'a> {
    pub session: &'a Session,
    pub membership: &'a Membership,
    pub timeout: Duration,
    /// A reason, besides the job's failure, why the round cannot complete.
    pub obstacle: &'a dyn Fn() -> Result<Option<Error>>,
}

impl Channel {
    pub fn new(prefix: String, rank: usize, size: usize) -> Self {
        Self {
            prefix,
            rank,
            names: None,
            size,
            begun: 0,
            finished: 0,
            swept: 0,
            in_doubt: false,
        }
    }

    /// The channel of two ranks of a larger set.
    pub fn between(prefix: String, pair: [usize; 2], me: usize) -> Self {
        Self {
            names: Some(pair),
            ..Self::new(prefix, usize::from(me == pair[1]), 2)
        }
    }

    fn key(&self, round: u64, name: impl std::fmt::Display) -> String {
        format!("{}/{round}/{name}", self.prefix)
    }

    fn part_keys(&self, round: u64) -> Vec<String> {
        (0..self.size).map(|rank| self.key(round, rank)).collect()
    }

    /// Begins the next round without waiting. `decide` runs on one rank, with one value per rank.
    pub fn arrive<T: Record, R: Record>(
        &mut self,
        patience: &Patience<'_>,
        value: T,
        decide: impl FnOnce(Vec<T>) -> Result<R>,
    ) -> Result<()> {
        let (round, store) = (self.begun, &patience.session.store);
        self.begun += 1;
        let arrive = || {
            store.put(
                &self.key(round, self.rank),
                &Part {
                    finished: self.finished,
                    value,
                },
            )?;
            if store.add(&self.key(round, "count"), 1)? != self.size as i64 {
                return Ok(());
            }
            let parts = store.fetch_all(&self.part_keys(round))?;
            let parts: Result<Vec<Part<T>>> = parts.iter().map(|bytes| decode(bytes)).collect();
            let finished = parts
                .iter()
                .flatten()
                .map(|part| part.finished)
                .min()
                .unwrap_or(0);
            let values = parts.map(|parts| parts.into_iter().map(|part| part.value).collect());
            let value = values.and_then(decide).map_err(Fault::from);
            store
                .claim(&self.key(round, "outcome"), &Outcome { finished, value })
                .map(drop)
        };
        // `finish` then finds whichever outcome stands.
        arrive().or_else(|error| self.break_off::<R>(patience, round, error).map(drop))
    }

    /// Waits for the outcome of the oldest round that has begun.
    pub fn finish<R: Record>(&mut self, patience: &Patience<'_>) -> Result<R> {
        let outcome = self
            .await_outcome(patience)
            .or_else(|error| self.break_off(patience, self.finished, error))?;
        self.in_doubt = false;
        self.finished += 1;
        // Keys that stay do no harm, and the next round meets the same error.
        let _ = self.sweep(&patience.session.store, outcome.finished.min(self.finished));
        Ok(outcome.value?)
    }

    /// Makes the next round fail on all ranks, without waiting for them.
    pub fn veto(&mut self, patience: &Patience<'_>, reason: Error) -> Error {
        let outcome = self.offer_failure::<()>(patience, self.begun, reason.clone());
        self.begun += 1;
        self.finished = self.begun;
        outcome
            .ok()
            .and_then(|outcome| outcome.value.err())
            .map_or(reason, Error::from)
    }

    /// After an error of the store. It may be only one connection's, and this rank's part may have
    /// counted, so the round is failed for all unless it has succeeded already.
    fn break_off<R: Record>(
        &mut self,
        patience: &Patience<'_>,
        round: u64,
        error: Error,
    ) -> Result<Outcome<R>> {
        let session = patience.session;
        let reason = session.blame(patience.membership, error);
        self.claim_failure(&session.hasty_store(), round, reason.clone())
            .map_err(|_| {
                (self.finished, self.in_doubt) = (self.begun, true);
                reason
            })
    }

    fn await_outcome<R: Record>(&self, patience: &Patience<'_>) -> Result<Outcome<R>> {
        let (round, store, started) = (self.finished, &patience.session.store, Instant::now());
        let (mut limit, mut asked) = (patience.timeout, false);
        let reason = loop {
            if let Err(failure) = patience.session.check(patience.membership) {
                break failure;
            }
            if let Some(outcome) = store.peek_within(&self.key(round, "outcome"), GLANCE)? {
                return Ok(outcome);
            }
            if let Some(obstacle) = (patience.obstacle)()? {
                break patience
                    .session
                    .check(patience.membership)
                    .err()
                    .unwrap_or(obstacle);
            }
            if started.elapsed() < limit {
                continue;
            }
            // One rank looks for who is missing, unless it takes too long over it.
            if asked || store.add(&self.key(round, "late"), 1)? == 1 {
                break self.lateness(store, round, patience.timeout)?;
            }
            (limit, asked) = (limit.saturating_add(GRACE), true);
        };
        self.offer_failure(patience, round, reason)
    }

    fn lateness(&self, store: &Store, round: u64, waited: Duration) -> Result<Error> {
        let mut missing = store.missing(&self.part_keys(round))?;
        missing
            .iter_mut()
            .for_each(|rank| *rank = self.names.map_or(*rank, |names| names[*rank]));
        Ok(timeout(match &missing[..] {
            [] => format!("timed out after {waited:?}, just as the last rank came"),
            missing => format!(
                "timed out, as {} had not come after {waited:?}",
                ranks::name(missing)
            ),
        }))
    }

    fn offer_failure<R: Record>(
        &self,
        patience: &Patience<'_>,
        round: u64,
        reason: Error,
    ) -> Result<Outcome<R>> {
        let session = patience.session;
        let store = if session.has_store() {
            session.store.clone()
        } else {
            session.hasty_store()
        };
        self.claim_failure(&store, round, reason)
    }

    fn claim_failure<R: Record>(
        &self,
        store: &Store,
        round: u64,
        reason: Error,
    ) -> Result<Outcome<R>> {
        let failure = Outcome {
            finished: 0,
            value: Err(reason.into()),
        };
        store.claim(&self.key(round, "outcome"), &failure)
    }

    /// Ends this rank's use of the channel. The last to do so deletes what is left of its keys.
    pub fn close(&self, store: &Store) -> Result<()> {
        let closed = format!("{}/closed", self.prefix);
        if store.add(&closed, 1)? != self.size as i64 {
            return Ok(());
        }
        let of_round = |round| {
            let shared = SHARED_KEYS.map(|name| self.key(round, name));
            self.part_keys(round).into_iter().chain(shared)
        };
        let mut keys = (self.swept..self.begun).flat_map(of_round).chain([closed]);
        keys.try_for_each(|key| store.delete(&key).map(drop))
    }

    /// Deletes the keys of the rounds before `end`.
    fn sweep(&mut self, store: &Store, end: u64) -> Result<()> {
        while self.swept < end {
            store.delete(&self.key(self.swept, self.rank))?;
            if self.rank == 0 {
                for name in SHARED_KEYS {
                    store.delete(&self.key(self.swept, name))?;
                }
            }
            self.swept += 1;
        }
        Ok(())
    }
}
