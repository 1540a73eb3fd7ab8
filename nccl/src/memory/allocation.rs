//! Who owns a piece of device memory: one buffer, and the graphs that captured it.

use std::collections::HashMap;
use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use super::{Pool, registrable};
use crate::comm::Core;
use crate::native::{Ptr, cuda};
use crate::sync::{Mutex, lock};
use crate::{Error, Result, Stream};

/// The allocations that belong to a stream, by address. A view does not know its allocation, so
/// this is how a graph finds it.
#[derive(Default)]
pub(crate) struct Ledger(Mutex<HashMap<usize, Entry>>);

struct Entry {
    ptr: Ptr<*mut u8>,
    bytes: usize,
    /// How many [`Allocation`]s stand for it.
    holders: usize,
    source: Source,
}

enum Source {
    Pool,
    /// NCCL's allocator, with the communicators that may have it registered.
    Nccl(Vec<Arc<Core>>),
}

/// A hold on device memory. When the last goes, it is freed after the work on its stream.
pub(crate) struct Allocation {
    /// Null if empty.
    pub ptr: Ptr<*mut u8>,
    pub stream: Stream,
}

impl Allocation {
    /// The contents are unspecified. On the per-thread default stream, the allocation must be
    /// dropped on this thread, or it leaks.
    pub fn new(stream: &Stream, bytes: usize) -> Result<Self> {
        Self::make(stream, bytes, Source::Pool, || {
            // SAFETY: the stream is live, and of the pool's device.
            let allocate = |_: &_, raw| unsafe { Pool::of(stream.device())?.allocate(bytes, raw) };
            stream.state.enqueue(allocate)
        })
    }

    /// Like [`new`](Self::new), from NCCL's allocator.
    pub(super) fn registrable(stream: &Stream, bytes: usize) -> Result<Self> {
        Self::make(stream, bytes, Source::Nccl(Vec::new()), || {
            registrable::allocate(stream.device(), bytes)
        })
    }

    fn make(
        stream: &Stream,
        bytes: usize,
        source: Source,
        allocate: impl FnOnce() -> Result<*mut u8>,
    ) -> Result<Self> {
        let mut ptr = Ptr(ptr::null_mut());
        if bytes > 0 {
            let ordinal = stream.device().ordinal();
            ptr.0 = allocate().map_err(|error| {
                error.during(format!("allocating {bytes} bytes on device {ordinal}"))
            })?;
            let entry = Entry {
                ptr,
                bytes,
                holders: 1,
                source,
            };
            lock(&stream.state.ledger.0).insert(ptr.0.addr(), entry);
        }
        Ok(Self {
            ptr,
            stream: stream.clone(),
        })
    }

    /// Another hold on the allocation of `stream` that contains `range`, if there is one.
    pub fn around(stream: &Stream, range: &Range<usize>) -> Option<Self> {
        let mut ledger = lock(&stream.state.ledger.0);
        let (_, entry) = ledger.iter_mut().find(|&(&start, ref entry)| {
            start <= range.start && range.end <= start + entry.bytes
        })?;
        entry.holders += 1;
        Some(Self {
            ptr: entry.ptr,
            stream: stream.clone(),
        })
    }

    /// Another hold on the same memory.
    pub(super) fn share(&self) -> Self {
        self.with_entry(|entry| entry.holders += 1);
        Self {
            ptr: self.ptr,
            stream: self.stream.clone(),
        }
    }

    /// `None` if the allocation is empty, or the process's runtime is gone.
    fn with_entry<R>(&self, access: impl FnOnce(&mut Entry) -> R) -> Option<R> {
        self.stream.device().context().libs.epoch.check().ok()?;
        lock(&self.stream.state.ledger.0)
            .get_mut(&self.ptr.0.addr())
            .map(access)
    }

    pub fn is_shared(&self) -> bool {
        self.with_entry(|entry| entry.holders > 1) == Some(true)
    }

    /// Refuses if a graph holds the memory, since its replays run on the present stream.
    pub(super) fn expect_movable(&self) -> Result<()> {
        if self.is_shared() {
            return Err(Error::invalid(
                "a buffer cannot be released while a graph that captured it lives; drop the graph first",
            ));
        }
        Ok(())
    }

    /// This must be the only hold, and `stream` must be ordered after all use of the memory.
    pub(super) fn move_to(&mut self, stream: &Stream) {
        let address = self.ptr.0.addr();
        let entry = lock(&self.stream.state.ledger.0).remove(&address);
        lock(&stream.state.ledger.0).extend(entry.map(|entry| (address, entry)));
        self.stream = stream.clone();
    }

    pub(super) fn is_registrable(&self) -> bool {
        self.with_entry(|entry| matches!(entry.source, Source::Nccl(_))) == Some(true)
    }

    /// Makes the free wait until `core` no longer has the memory registered.
    pub(super) fn outlive_registration(&self, core: &Arc<Core>) {
        let address = self.ptr.0.addr();
        self.with_entry(|entry| {
            if let Source::Nccl(cores) = &mut entry.source {
                let matters =
                    |known: &Core| !known.gate.is_freed() || known.registrations.has(address);
                cores.retain(|known| matters(known) && !Arc::ptr_eq(known, core));
                cores.push(core.clone());
            }
        });
    }

    /// Gives up this hold, and returns the entry if it was the last.
    fn let_go(&self) -> Option<Entry> {
        let left = self.with_entry(|entry| {
            entry.holders -= 1;
            entry.holders
        });
        // With no holder left there is no view either, so nothing can take a new hold meanwhile.
        left.filter(|&left| left == 0)
            .and_then(|_| lock(&self.stream.state.ledger.0).remove(&self.ptr.0.addr()))
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let stream = &self.stream.state;
        match self.let_go().map(|entry| entry.source) {
            Some(Source::Nccl(cores)) => registrable::free(&self.stream, self.ptr, cores),
            Some(Source::Pool) if !stream.is_lost() => {
                // SAFETY: all use of the memory is ordered before this point of its stream.
                let _ = stream.enqueue(|context, raw| unsafe {
                    cuda!(context.libs, cudaFreeAsync(self.ptr.0.cast(), raw))
                });
            }
            _ => {}
        }
    }
}
