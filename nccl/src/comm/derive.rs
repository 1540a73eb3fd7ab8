//! Making a communicator from its parent: split and shrink.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::time::Duration;

use nccl_sys::NCCL_SHRINK_DEFAULT;

use super::core::Terms;
use super::newborn::{Newborn, discard, hash, not_all_came};
use super::state::{State, Trigger};
use super::{Communicator, Core};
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
    parent.expect_not_approving().map_err(refuse)?;
    config.to_raw(parent.libs().version).map_err(refuse)?;
    if parent.is_borrowed() && how.shares(&parent.config) {
        return Err(refuse(Error::invalid(
            "the communicator is borrowed and would share its resources, so stopping the new one would end its owner's ops unnoticed",
        )));
    }
    // NCCL may deadlock if the parent has ops outstanding.
    parent.drain_with_kin().map_err(refuse)?;

    let mut shared = config.clone();
    shared.supervisor = parent.config.supervisor.clone().or(shared.supervisor);
    let (core, shared) = (parent.clone(), Arc::new(shared));
    let task = Task::start(
        "nccl-derive",
        move || derive_child(&core, &device, how, shared),
        |child| child.map_or((), discard),
    )?;
    parent.await_task(&task, &subject, config.timeout, || not_all_came(config))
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
    let kin = parent.kin.clone().filter(|_| how.shares(&parent.config));
    kin.iter().for_each(|kin| kin.note_sharing());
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
    let comm = turn.handle();
    // SAFETY: the turn keeps the handle live. All pointers stay valid until NCCL has settled or
    // the parent is aborted, and `config` outlives the child.
    let outcome = turn.make_child(parent, how.name(), || unsafe {
        match how {
            Derivation::Split { key, .. } => {
                nccl!(
                    libs,
                    ncclCommSplit(
                        comm,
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
                        comm,
                        list,
                        count,
                        slot.as_ptr(),
                        &mut raw,
                        NCCL_SHRINK_DEFAULT
                    )
                )
            }
        }
    });
    parent.split_edges.fetch_add(edge, Ordering::Relaxed);
    parent.self_timed.store(false, Ordering::Relaxed);
    if outcome.is_err() {
        // NCCL may have ended the kernel of an op that another thread enqueued just before.
        parent.begin_diagnosis();
    }
    drop(turn);
    let fail_parent = |error: &Error| {
        let subject = format!("{} on {}", how.name(), parent.name());
        parent.fail_and_blame(error.clone().during(subject));
    };
    if let Err(error) = &outcome {
        fail_parent(error);
        parent.free_before_child()?;
        if parent.is_borrowed() {
            // Its owner has yet to abort it, so the child must leak.
            return outcome.map(|()| None);
        }
    }
    let newborn = Newborn {
        comm: slot.load(Ordering::Acquire),
        device,
    };
    outcome?;
    // The abort of a child that is dropped here also stops a parent that it shares with.
    let (nonblocking, place) = (newborn.settle(Ok(()), &config, || false))
        .and_then(|nonblocking| Ok((nonblocking, newborn.place(family)?)))
        .inspect_err(|error| kin.iter().for_each(|_| fail_parent(error)))?;
    if matches!(how, Derivation::Split { color: None, .. }) {
        if kin.is_some() {
            let _turn = parent.turn()?;
            newborn.dismiss().inspect_err(fail_parent)?;
        }
        return Ok(None);
    }
    let mut terms = Terms::new(&config, nonblocking || parent.is_forced_nonblocking());
    terms.kin = kin.or(terms.kin);
    newborn.adopt(place, config, terms).map(Some)
}

impl Core {
    /// Frees the failed parent of a half-built child, which must go first: it points at the child's
    /// abort flags, and its abort joins NCCL's thread, which may yet put the child in its slot.
    pub(super) fn free_before_child(self: &Arc<Self>) -> Result<()> {
        self.advance(Trigger::Abort);
        self.await_state(Duration::MAX, State::is_final).map(drop)
    }
}

impl Derivation {
    fn shares(&self, parent: &Config) -> bool {
        match self {
            Self::Split { .. } => parent.shares_with_splits(),
            Self::Shrink { .. } => parent.shares_with_shrinks(),
        }
    }

    fn name(&self) -> &'static str {
        match self {
            Self::Split { .. } => "split",
            Self::Shrink { .. } => "shrink",
        }
    }
}
