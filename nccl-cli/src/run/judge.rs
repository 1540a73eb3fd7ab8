//! Node 0's part: it watches the other nodes, and gives the verdict on an attempt.

use std::time::{Duration, Instant};

use anyhow::Result;
use nccl_launch::Store;

use super::failure::Failure;

/// The alarm holds the first node that raised it.
pub fn raise_alarm(store: &Store, node: usize) -> Result<()> {
    store.compare_set("alarm", b"", node.to_string().as_bytes())?;
    Ok(())
}

pub struct Judge {
    /// Each node's last heartbeat and when it was seen, while the node is not lost.
    beats: Vec<Option<(Option<Vec<u8>>, Instant)>>,
    limit: Duration,
    next_count: Instant,
}

impl Judge {
    pub fn new(nodes: usize, limit: Duration) -> Self {
        let now = Instant::now();
        Self {
            beats: vec![Some((None, now)); nodes],
            limit,
            next_count: now,
        }
    }

    /// Sets the verdict once every node has ended or is lost.
    pub fn look(&mut self, store: &Store) -> Result<()> {
        if Instant::now() >= self.next_count {
            self.find_the_silent(store)?;
            self.next_count = Instant::now() + self.limit / 10;
        }
        let nodes = self.beats.len();
        let lost = self.beats.iter().filter(|beat| beat.is_none()).count();
        if store.add("ended", 0)? as usize + lost < nodes {
            return Ok(());
        }
        let first = store
            .try_get("alarm")?
            .and_then(|node| serde_json::from_slice(&node).ok());
        let mut failures = Vec::new();
        for node in 0..nodes {
            let outcome = match store.try_get(&format!("outcome/{node}"))? {
                Some(outcome) => serde_json::from_slice(&outcome)?,
                None if self.beats[node].is_some() => return Ok(()),
                None => Some(Failure::of_node(
                    1,
                    format!("node {node} was silent for {:?}", self.limit),
                )),
            };
            failures.extend(outcome.map(|failure: Failure| (Some(node) != first, failure)));
        }
        let verdict = failures
            .into_iter()
            .min_by_key(|(later, failure)| (failure.evidence, *later));
        Ok(store.set(
            "verdict",
            &serde_json::to_vec(&verdict.map(|(_, failure)| failure))?,
        )?)
    }

    fn find_the_silent(&mut self, store: &Store) -> Result<()> {
        for (node, slot) in self.beats.iter_mut().enumerate().skip(1) {
            let Some((last, seen)) = slot else { continue };
            let beat = store.try_get(&format!("beat/{node}"))?;
            if beat != *last {
                *slot = Some((beat, Instant::now()));
            } else if seen.elapsed() > self.limit
                && store.try_get(&format!("outcome/{node}"))?.is_none()
            {
                *slot = None;
                raise_alarm(store, node)?;
            }
        }
        Ok(())
    }
}
