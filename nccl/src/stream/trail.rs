use std::sync::Arc;

use crate::comm::{Core, Lane, Pending};
use crate::{Error, Result};

/// The entries that a list of unconfirmed ops starts with room for. How many there are depends on
/// timing, so a list that grew on demand could allocate in any round of a loop.
pub(super) const ROOM: usize = 32;

/// The collectives that a stream's data depends on, and that are not yet known to have succeeded.
#[derive(Default)]
pub(super) struct Trail {
    /// The communicators that enqueue here. Each counts its own ops, without this lock.
    lanes: Vec<(Arc<Core>, Arc<Lane>)>,
    /// Ops on other streams, whose events this one waited for. Few entries per lane.
    inherited: Vec<Pending>,
    lost: Option<Error>,
}

impl Trail {
    pub fn follow(&mut self, core: &Arc<Core>, lane: &Arc<Lane>) {
        self.prune();
        if !self.lanes.iter().any(|(_, known)| Arc::ptr_eq(known, lane)) {
            self.lanes.push((core.clone(), lane.clone()));
        }
    }

    /// Returns whether any of `upstream` has already failed.
    pub fn inherit(&mut self, upstream: &[Pending]) -> bool {
        self.prune();
        self.inherited
            .reserve(ROOM.saturating_sub(self.inherited.len()));
        for new in upstream.iter().filter(|pending| !pending.is_confirmed()) {
            match self
                .inherited
                .iter_mut()
                .find(|old| old.covers(new) || new.covers(old))
            {
                Some(old) if old.covers(new) => {}
                Some(old) => *old = new.clone(),
                None => self.inherited.push(new.clone()),
            }
        }
        upstream.iter().any(|pending| pending.failure().is_some())
    }

    /// Appends what an event recorded now must vouch for.
    pub fn list_pending(&mut self, pending: &mut Vec<Pending>) -> Result<()> {
        if let Some(cause) = &self.lost {
            return Err(cause.clone());
        }
        self.prune();
        let own = self
            .lanes
            .iter()
            .filter_map(|(core, lane)| Pending::on(core, lane));
        pending.extend(self.inherited.iter().cloned().chain(own));
        Ok(())
    }

    /// See [`Pending::add_racing`].
    pub fn add_racing(&self, pending: &mut Vec<Pending>) {
        self.lanes
            .iter()
            .for_each(|(core, lane)| Pending::add_racing(core, lane, pending));
    }

    pub fn failure(&self) -> Option<Error> {
        let own = || {
            self.lanes
                .iter()
                .find_map(|(core, lane)| core.gate.failure().filter(|_| !lane.is_confirmed()))
        };
        self.lost
            .clone()
            .or_else(|| self.inherited.iter().find_map(Pending::failure))
            .or_else(own)
    }

    /// Forgets those of `drained` that failed.
    pub fn forgive(&mut self, drained: &[Pending]) {
        let forgiven = |pending: &Pending| {
            pending.obstacle().is_some() && drained.iter().any(|d| d.covers(pending))
        };
        self.inherited.retain(|pending| !forgiven(pending));
        self.lanes.retain(|(core, lane)| {
            !Pending::on(core, lane).is_some_and(|pending| forgiven(&pending))
        });
    }

    pub fn lose(&mut self, cause: Error) {
        self.lost.get_or_insert(cause);
    }

    pub fn is_lost(&self) -> bool {
        self.lost.is_some()
    }

    pub fn lanes(&self) -> Vec<(Arc<Core>, Arc<Lane>)> {
        self.lanes.clone()
    }

    /// Whether a stream that nothing wraps any more can be forgotten.
    pub fn is_blank(&mut self) -> bool {
        self.prune();
        self.lanes.is_empty() && self.inherited.is_empty() && self.lost.is_none()
    }

    fn prune(&mut self) {
        self.inherited.retain(|pending| !pending.is_confirmed());
        self.lanes.retain(|(core, lane)| {
            !((core.gate.is_deserted() || lane.stream.strong_count() == 0) && lane.is_confirmed())
        });
    }
}
