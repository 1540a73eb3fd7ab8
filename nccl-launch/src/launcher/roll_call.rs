//! Finds out who kept Slurm's PMI barrier from ending, which Slurm does not say. The ranks that are
//! there meet where those of a plain `srun` would.

use std::time::Duration;

use nccl::{Error, ErrorKind, Result};

use super::{Endpoint, Placement};
use crate::ranks;
use crate::store::StoreConfig;

/// The time after the deadline for finding out who is missing.
pub(super) const LIMIT: Duration = Duration::from_secs(5);
/// The part of it in which rank 0 collects answers.
const ANSWERS: Duration = Duration::from_secs(3);

/// Adds what the roll call finds to `timeout`.
pub(super) fn explain(
    timeout: Error,
    at: &Endpoint,
    placement: &Placement,
    config: &StoreConfig,
) -> Error {
    let config = config.clone().timeout(LIMIT);
    let prefix = format!("nccl-rs/1/roll-call/{}", placement.identity);
    let call = || -> Result<String> {
        let (_server, store) = at.serve(&config)?;
        let store = store.with_prefix(&prefix);
        // Always waits in full, as nobody sets this key.
        store.wait_for(&["never"], ANSWERS)?;
        let mut missing = Vec::new();
        for rank in 1..placement.size {
            if store.try_get(&rank.to_string())?.is_none() {
                missing.push(rank);
            }
        }
        let found = match missing.is_empty() {
            true => "every rank answered a roll call afterwards".to_owned(),
            false => format!("{} did not answer a roll call", ranks::name(&missing)),
        };
        store.set("found", found.as_bytes())?;
        Ok(found)
    };
    let answer = || -> Result<String> {
        let store = at.connect(&config)?.with_prefix(&prefix);
        store.set(&placement.rank.to_string(), &[])?;
        Ok(String::from_utf8_lossy(&store.get("found")?)
            .escape_debug()
            .take(500)
            .collect())
    };
    let found = match placement.rank {
        0 => call(),
        _ => answer().or_else(|_| Ok(format!("rank 0 held no roll call on {}", at.host()))),
    };
    found.map_or(timeout.clone(), |found| {
        Error::new(ErrorKind::Timeout, format!("{timeout}; {found}"))
    })
}
