//! What counts against a device's capacity.
//!
//! A pool keeps the memory that is freed into it. Its own allocations can have that memory at once,
//! but to everyone else it is in use until a trim or a synchronize.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Origin;
use super::pool::Access;

#[derive(Default)]
pub(super) struct Usage {
    /// The bytes of device memory, with those that pools keep.
    pub device: usize,
    pinned: usize,
    pub pending_frees: usize,
    /// The pools that have not been destroyed, by the address of their `Access`.
    pools: BTreeMap<usize, Kept>,
}

#[derive(Default)]
struct Kept {
    /// The bytes that no allocation has.
    unused: usize,
    /// The bytes of frees that have not run yet, which the pool cannot give back.
    pending: usize,
    allocated: usize,
    release_threshold: usize,
}

impl Kept {
    /// Gives up unused bytes until the pool holds `keep` in all, and returns how many.
    fn trim_to(&mut self, keep: usize) -> usize {
        let excess = (self.allocated + self.unused).saturating_sub(keep);
        let released = excess.min(self.unused.saturating_sub(self.pending));
        self.unused -= released;
        released
    }
}

fn key(pool: &Arc<Access>) -> usize {
    Arc::as_ptr(pool).addr()
}

impl Usage {
    fn kept_for(&mut self, origin: &Origin) -> Option<&mut Kept> {
        match origin {
            Origin::Pool(pool) => self.pools.get_mut(&key(pool)),
            _ => None,
        }
    }

    fn total_for(&mut self, origin: &Origin) -> &mut usize {
        match origin {
            Origin::Pinned => &mut self.pinned,
            _ => &mut self.device,
        }
    }

    /// Counts an allocation. Returns `false`, and counts nothing, if it does not fit.
    pub fn allocate(&mut self, origin: &Origin, len: usize, capacity: usize) -> bool {
        let reused = self.kept_for(origin).map_or(0, |kept| kept.unused.min(len));
        let total = self.total_for(origin);
        if len - reused > capacity - *total {
            return false;
        }
        *total += len - reused;
        if let Some(kept) = self.kept_for(origin) {
            kept.unused -= reused;
            kept.allocated += len;
        }
        true
    }

    /// Counts a free that has been called, and may not run for a while.
    pub fn begin_free(&mut self, origin: &Origin, len: usize) {
        self.pending_frees += 1;
        match self.kept_for(origin) {
            Some(kept) => {
                kept.allocated -= len;
                kept.unused += len;
                kept.pending += len;
            }
            None => *self.total_for(origin) -= len,
        }
    }

    pub fn finish_free(&mut self, origin: &Origin, len: usize) {
        self.pending_frees -= 1;
        if let Some(kept) = self.kept_for(origin) {
            kept.pending -= len;
        }
    }

    pub fn add_pool(&mut self, pool: &Arc<Access>) {
        self.pools.insert(key(pool), Kept::default());
    }

    pub fn remove_pool(&mut self, pool: &Arc<Access>) {
        self.device -= self.pools.remove(&key(pool)).map_or(0, |kept| kept.unused);
    }

    pub fn set_release_threshold(&mut self, pool: &Arc<Access>, bytes: usize) {
        if let Some(kept) = self.pools.get_mut(&key(pool)) {
            kept.release_threshold = bytes;
        }
    }

    pub fn trim(&mut self, pool: &Arc<Access>, keep: usize) {
        self.device -= self
            .pools
            .get_mut(&key(pool))
            .map_or(0, |kept| kept.trim_to(keep));
    }

    /// What a synchronize of a stream, an event or the device does.
    pub fn trim_to_thresholds(&mut self) {
        for kept in self.pools.values_mut() {
            self.device -= kept.trim_to(kept.release_threshold);
        }
    }
}
