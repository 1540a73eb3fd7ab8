use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

/// What a [`Machine`](crate::Machine) has been asked, and what is alive on it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Collective, send, receive and one-sided calls received, whether or not they were accepted.
    pub nccl_ops: u64,
    /// Calls of `ncclGroupStart`. A group belongs to the machine of the current device, or else
    /// to that of the first communicator used in it.
    pub group_starts: u64,
    /// Calls of `ncclGroupEnd`.
    pub group_ends: u64,
    /// Communicators that have been neither destroyed nor aborted.
    pub communicators: u64,
    /// Devices that have a CUDA context. As in CUDA 12, `cudaSetDevice` makes one, and a thread
    /// that needs one before it has chosen a device makes one on the machine's first device.
    pub contexts: u64,
    /// Streams created and not destroyed.
    pub streams: u64,
    /// Events created and not destroyed.
    pub events: u64,
    /// Graphs and executable graphs that have not been destroyed.
    pub graphs: u64,
    /// Buffer registrations of live communicators, each call counted.
    pub registrations: u64,
    /// Windows of live communicators, one per rank.
    pub windows: u64,
    /// Device allocations whose free has not yet run.
    pub allocations: u64,
    /// Pinned host allocations that have not been freed, and registered host ranges.
    pub pinned_allocations: u64,
    /// The bytes of `allocations`.
    pub bytes_allocated: u64,
    /// How often `cudaMemPoolSetAccess` has opened a pool to a device.
    pub pools_opened: u64,
    /// Streams, events and device or pinned allocations that have ever been made. It stays the
    /// same over code that reuses what it has.
    pub objects_made: u64,
}

#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, n: u64) {
        self.0.fetch_add(n, SeqCst);
    }

    pub fn get(&self) -> u64 {
        self.0.load(SeqCst)
    }

    pub fn sub(&self, n: u64) {
        self.0.fetch_sub(n, SeqCst);
    }
}

/// The live form of [`Stats`]. Each device has its own, so that ranks share no cache line.
#[derive(Default)]
pub(crate) struct Counters {
    pub nccl_ops: Counter,
    pub group_starts: Counter,
    pub group_ends: Counter,
    pub communicators: Counter,
    pub contexts: Counter,
    pub streams: Counter,
    pub events: Counter,
    pub graphs: Counter,
    pub registrations: Counter,
    pub windows: Counter,
    pub allocations: Counter,
    pub pinned_allocations: Counter,
    pub bytes_allocated: Counter,
    pub pools_opened: Counter,
    pub made: Counter,
}

impl Stats {
    pub(crate) fn sum<'a>(devices: impl Iterator<Item = &'a Counters> + Clone) -> Stats {
        let sum = |field: fn(&Counters) -> &Counter| {
            devices.clone().map(|counters| field(counters).get()).sum()
        };
        Stats {
            nccl_ops: sum(|c| &c.nccl_ops),
            group_starts: sum(|c| &c.group_starts),
            group_ends: sum(|c| &c.group_ends),
            communicators: sum(|c| &c.communicators),
            contexts: sum(|c| &c.contexts),
            streams: sum(|c| &c.streams),
            events: sum(|c| &c.events),
            graphs: sum(|c| &c.graphs),
            registrations: sum(|c| &c.registrations),
            windows: sum(|c| &c.windows),
            allocations: sum(|c| &c.allocations),
            pinned_allocations: sum(|c| &c.pinned_allocations),
            bytes_allocated: sum(|c| &c.bytes_allocated),
            pools_opened: sum(|c| &c.pools_opened),
            objects_made: sum(|c| &c.made),
        }
    }
}
