//! Making a communicator from its parent: split and shrink.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::time::Instant;

use nccl_sys::{NCCL_SHRINK_DEFAULT, ncclInvalidArgument};

use super::newborn::{GLANCE, Newborn, discard, hash, not_all_came};
use super::{Communicator, Core};
use crate::backoff::poll;
use crate::native::{Task, nccl};
use crate::{Config, Device, Error, Result};

/// How a communicator is made from its parent.
pub(super) enum Derivation {
    Split {
        color: Option<c_int>,
        key: c_int,
    },
    /// Sorted, and not empty.
    Shrink {
        excluded: Vec<c_int>,
    },
}

pub(super) fn derive(
    parent: &Communicator,
    how: Derivation,
    config: &Config,
) -> Result<Option<Communicator>> {
    let (device, parent) = (parent.device.clone(), &parent.core);
    parent.libs().epoch.check()?;
    let subject = format!("{} on {}", how.name(), parent.name());
    let refuse = |error: Error| error.during(&subject);
    config.to_raw(parent.libs().version).map_err(refuse)?;
    // NCCL may deadlock if the parent has ops outstanding.
    parent.drain().map_err(refuse)?;

    let mut shared = config.clone();
    shared.supervisor = parent.config.supervisor.clone().or(shared.supervisor);
    let (core, shared) = (parent.clone(), Arc::new(shared));
    let task = Task::start(
        "nccl-derive",
        move || derive_child(&core, &device, how, shared),
        |child| child.map_or((), discard),
    )?;
    let started = Instant::now();
    loop {
        if let Some(outcome) = task.wait(GLANCE) {
            return outcome.map_err(|error| parent.gate.failure().unwrap_or_else(|| refuse(error)));
        }
        if started.elapsed() >= config.timeout {
            // The call still holds the parent, and only stopping the parent can end it.
            parent.fail(refuse(not_all_came(config)));
        }
        if let Some(failure) = parent.gate.failure() {
            return Err(failure);
        }
    }
}

fn derive_child(
    parent: &Arc<Core>,
    device: &Device,
    how: Derivation,
    config: Arc<Config>,
) -> Result<Option<Communicator>> {
    let libs = parent.libs();
    parent.context().adopt_thread()?;
    let mut raw = config.to_raw(libs.version)?;
    // Under a non-blocking parent, a thread of NCCL's writes this after the call has returned.
    let slot = AtomicPtr::new(ptr::null_mut());
    let mut turn = parent.turn()?;
    parent.self_timed.store(true, Ordering::Relaxed);
    let edge = u64::from(matches!(how, Derivation::Split { .. }));
    parent.split_edges.fetch_add(edge, Ordering::Relaxed);
    let (color, mut excluded) = match &how {
        Derivation::Split { color, .. } => (*color, Vec::new()),
        Derivation::Shrink { excluded } => (None, excluded.clone()),
    };
    let nth = turn
        .derivations
        .entry(excluded.clone())
        .and_modify(|nth| *nth += 1)
        .or_default();
    let family = hash((parent.family, *nth, color, &excluded));
    // If a split fails, NCCL crashes on the ranks that passed NCCL_SPLIT_NOCOLOR. So such a rank
    // makes a communicator of its own, under a color that no other has but by a 2^-31 chance.
    let lone_color = (hash((family, parent.rank)) >> 33) as c_int;
    // SAFETY: the turn keeps the handle live. All pointers stay valid until NCCL has settled or
    // the parent is aborted, and `config` outlives the child.
    let called = unsafe {
        match how {
            Derivation::Split { key, .. } => {
                nccl!(
                    libs,
                    ncclCommSplit(
                        turn.handle(),
                        color.unwrap_or(lone_color),
                        key,
                        slot.as_ptr(),
                        &mut raw
                    )
                )
            }
            Derivation::Shrink { .. } => {
                let (list, count) = (excluded.as_mut_ptr(), excluded.len() as c_int);
                nccl!(
                    libs,
                    ncclCommShrink(
                        turn.handle(),
                        list,
                        count,
                        slot.as_ptr(),
                        &mut raw,
                        NCCL_SHRINK_DEFAULT
                    )
                )
            }
        }
    };
    // Until a child is ready, its parent points at the child's abort flags, and stopping the
    // parent writes to them. NCCL frees them when it refuses the child's config.
    let refused = called.is_err_and(|failure| failure.code == Some(ncclInvalidArgument));
    parent.untouchable.store(refused, Ordering::Release);
    let outcome = match called {
        Err(failure) if !failure.is_in_progress() => Err(turn.explain(failure)),
        // A pending split says success, so the parent is polled whatever the call returned.
        _ => poll(|| {
            parent
                .read_state()
                .unwrap_or_else(|| Err(parent.why_shut()))
        }),
    };
    parent.split_edges.fetch_add(edge, Ordering::Relaxed);
    parent.self_timed.store(false, Ordering::Relaxed);
    drop(turn);
    if let Err(error) = &outcome {
        // Aborting the child frees those flags too, so the parent goes first. That also joins
        // NCCL's thread, which may still put a half-built child in the slot.
        parent.fail_and_blame(
            error
                .clone()
                .during(format!("{} on {}", how.name(), parent.name())),
        );
        let _ = parent.free();
    }
    let newborn = Newborn {
        comm: slot.load(Ordering::Acquire),
        device,
    };
    outcome?;
    newborn.ready(&config)?;
    if matches!(how, Derivation::Split { color: None, .. }) {
        return Ok(None);
    }
    let place = newborn.place(family)?;
    newborn
        .adopt(place, config, parent.is_nonblocking())
        .map(Some)
}

impl Derivation {
    fn name(&self) -> &'static str {
        match self {
            Self::Split { .. } => "split",
            Self::Shrink { .. } => "shrink",
        }
    }
}
