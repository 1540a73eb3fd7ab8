//! Polling. CUDA's own waits have no deadline and cannot be woken, so every wait here polls.

use std::thread;
use std::time::{Duration, Instant};

use crate::Result;

/// Short waits stay on the processor, since a sleep takes longer than a small collective.
const SPIN: Duration = Duration::from_micros(200);

/// The pause after waiting for `waited`: it adds at most a sixteenth to a long wait.
pub(crate) fn pause_after(waited: Duration) -> Duration {
    (waited / 16).clamp(Duration::from_micros(20), Duration::from_millis(2))
}

/// Polls until `done` says so or fails. Returns `false` if `limit` passes first.
pub(crate) fn poll_for(limit: Duration, mut done: impl FnMut() -> Result<bool>) -> Result<bool> {
    let start = Instant::now();
    while !done()? {
        match start.elapsed() {
            waited if waited >= limit => return Ok(false),
            waited if waited < SPIN => thread::yield_now(),
            waited => thread::sleep(pause_after(waited)),
        }
    }
    Ok(true)
}

/// Polls until `done` says so or fails. The deadline is `done`'s own.
pub(crate) fn poll(done: impl FnMut() -> Result<bool>) -> Result<()> {
    poll_for(Duration::MAX, done).map(drop)
}
