//! The ranks of one communicator that are in one process. They are freed together, and until then
//! they can write to each other's memory.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

use super::comm::Comm;
use super::link::Link;
use super::op::Op;
use crate::cuda::Allocation;
use crate::sync::lock;

/// Up to this version, siblings write straight to each other's buffers, registered or not.
pub(super) const LAST_WITH_DIRECT_WRITES: i32 = 22299;

/// The communicator's hash, and the first of the ranks.
type Key = (u64, usize);

static ALL: Mutex<BTreeMap<Key, Weak<Siblings>>> = Mutex::new(BTreeMap::new());

pub(super) struct Siblings {
    key: Key,
    count: usize,
    closed: Mutex<Vec<Arc<Comm>>>,
    exposed: Mutex<Vec<Exposed>>,
}

/// A buffer of an op that ended early, whose address the peers may have got.
struct Exposed {
    rank: usize,
    allocation: Arc<Allocation>,
    registered: bool,
}

impl Siblings {
    pub fn of(hash: u64, ranks: &[usize]) -> Arc<Siblings> {
        let (mut all, key) = (lock(&ALL), (hash, ranks[0]));
        all.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let siblings = Arc::new(Siblings {
                key,
                count: ranks.len(),
                closed: Mutex::default(),
                exposed: Mutex::default(),
            });
            all.insert(key, Arc::downgrade(&siblings));
            siblings
        })
    }

    /// Counts down. The last to close gets them all.
    pub fn close(&self, comm: &Arc<Comm>) -> Option<Vec<Arc<Comm>>> {
        let mut closed = lock(&self.closed);
        closed.push(comm.clone());
        (closed.len() == self.count).then(|| std::mem::take(&mut *closed))
    }
}

impl Drop for Siblings {
    fn drop(&mut self) {
        let mut all = lock(&ALL);
        if all.get(&self.key).is_some_and(|it| it.strong_count() == 0) {
            all.remove(&self.key);
        }
    }
}

fn write_directly(comm: &Comm, link: &Link) -> bool {
    comm.device.settings.pose.version() <= LAST_WITH_DIRECT_WRITES && link.siblings.count > 1
}

/// For an op that ended early.
pub(super) fn expose(comm: &Comm, link: &Link, op: &Op) {
    let has_sibling = op.traffic(link).is_some()
        && (!op.kind.is_transfer() || link.peers[op.root].sibling.is_some());
    for buffer in [&op.send, &op.recv] {
        let registered = buffer.shown().is_some();
        if let Some(allocation) = &buffer.allocation
            && (registered || has_sibling && write_directly(comm, link) && !allocation.is_freed())
        {
            lock(&link.siblings.exposed).push(Exposed {
                rank: link.rank,
                allocation: allocation.clone(),
                registered,
            });
        }
    }
}

/// For a kernel that started and is ending.
#[inline]
pub(super) fn check_direct_writes(comm: &Comm, link: &Link) {
    if !write_directly(comm, link) {
        return;
    }
    let exposed = lock(&link.siblings.exposed);
    if let Some(freed) = (exposed.iter()).find(|e| e.rank != link.rank && e.allocation.is_freed()) {
        comm.memory_error(&format!(
            "its kernel could still write to buffer {:p}, which rank {} freed after its own op \
             had failed",
            freed.allocation.start(),
            freed.rank
        ));
    }
}

/// For a communicator that is being freed, along with its siblings.
pub(super) fn check_registered_buffers(comm: &Comm, link: &Link) {
    let mut exposed = lock(&link.siblings.exposed);
    for own in exposed.extract_if(.., |exposed| exposed.rank == link.rank) {
        if own.registered && own.allocation.is_freed() {
            comm.memory_error(&format!(
                "buffer {:p} was freed while a peer could still write to it: the registered or \
                 captured memory of a failed op must outlive the communicator on all ranks of \
                 the process",
                own.allocation.start()
            ));
        }
    }
}
