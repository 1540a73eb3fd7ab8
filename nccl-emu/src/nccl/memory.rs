//! NCCL's allocator and buffer registration. Peers can read all device memory here, so a
//! registration only gives the checker something to check.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use cuda_sys::cudaErrorInvalidValue;
use nccl_sys::ncclComm_t;

use super::comm::Comm;
use super::{Failure, Result, not_null, put};
use crate::cuda::{self, Allocation, Device, Origin};
use crate::sync::lock;

pub(crate) unsafe fn alloc(out: *mut *mut c_void, len: usize) -> Result {
    // SAFETY: the C caller's out-pointer.
    Ok(unsafe { cuda::memory::allocate(out, Device::current()?, len, Origin::Mapped) }?)
}

pub(crate) fn free(ptr: *mut c_void) -> Result {
    Ok(cuda::memory::release(ptr, false)?)
}

pub(super) struct Registration {
    pub range: Range<usize>,
    /// Held so that the pages outlast an early free, as they do in NCCL.
    pub allocation: Arc<Allocation>,
    handle: usize,
    references: AtomicUsize,
    /// Those of them that are not a window's.
    calls: AtomicU64,
}

impl Registration {
    pub fn is_live(&self) -> bool {
        self.references.load(SeqCst) > 0
    }

    fn holds(&self, range: &Range<usize>) -> bool {
        self.range.start <= range.start && range.end <= self.range.end
    }
}

#[derive(Default)]
pub(super) struct Registrations {
    /// Keeps the lock off the ops of a communicator that never had one.
    used: AtomicBool,
    list: Mutex<Vec<Arc<Registration>>>,
}

impl Registrations {
    /// The one that holds these bytes.
    #[inline]
    pub fn find(&self, ptr: *const u8, len: usize) -> Option<Arc<Registration>> {
        if !self.used.load(SeqCst) || len == 0 {
            return None;
        }
        let range = ptr.addr()..ptr.addr().saturating_add(len);
        lock(&self.list).iter().find(|r| r.holds(&range)).cloned()
    }

    /// As in NCCL, a range within an earlier one is another reference to that.
    pub fn add(&self, allocation: Arc<Allocation>, range: Range<usize>) -> Arc<Registration> {
        static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
        self.used.store(true, SeqCst);
        let mut list = lock(&self.list);
        if let Some(earlier) = list.iter().find(|r| r.holds(&range)) {
            earlier.references.fetch_add(1, SeqCst);
            return earlier.clone();
        }
        let registration = Arc::new(Registration {
            range,
            allocation,
            handle: NEXT.fetch_add(16, SeqCst),
            references: 1.into(),
            calls: 0.into(),
        });
        list.push(registration.clone());
        registration
    }

    /// Fails, having removed it all the same, if the checker finds that its memory was freed.
    pub fn remove(&self, registration: &Registration, checking: bool) -> Result {
        let mut list = lock(&self.list);
        registration.references.fetch_sub(1, SeqCst);
        list.retain(|other| other.is_live());
        if checking && registration.allocation.is_freed() {
            return Err(Failure::usage(format!(
                "buffer {:#x} was freed before it was deregistered",
                registration.range.start
            )));
        }
        Ok(())
    }

    /// Teardown releases what is left.
    pub fn clear(&self, device: &Device) {
        for registration in lock(&self.list).drain(..) {
            let calls = registration.calls.swap(0, SeqCst);
            device.counters.registrations.sub(calls);
        }
    }
}

/// The allocation on the communicator's device that holds all these bytes.
pub(super) fn owner(comm: &Comm, ptr: *mut c_void, len: usize) -> Result<Arc<Allocation>> {
    let allocation = Allocation::find(ptr.addr()).ok_or(cudaErrorInvalidValue)?;
    let room = allocation.room_from(ptr.addr());
    let flaw = if allocation.device.ordinal != comm.device.ordinal {
        "is not on the communicator's device".into()
    } else if room < len {
        format!("is to have {len} bytes, but its allocation ends after {room}")
    } else {
        return Ok(allocation);
    };
    Err(Failure::argument(format!("buffer {ptr:p} {flaw}")))
}

pub(crate) unsafe fn register(
    comm: ncclComm_t,
    ptr: *mut c_void,
    len: usize,
    out: *mut *mut c_void,
) -> Result {
    Comm::with(comm, |comm| {
        not_null(out, "handle")?;
        let allocation = owner(comm, ptr, len)?;
        // NCCL skips host memory, and doesn't even write the handle.
        if allocation.is_pinned() {
            return Ok(());
        }
        let range = ptr.addr()..ptr.addr() + len;
        let registration = comm.registrations.add(allocation, range);
        registration.calls.fetch_add(1, SeqCst);
        let handle = registration.handle;
        comm.device.counters.registrations.add(1);
        // SAFETY: the C caller's out-pointer.
        unsafe { put(out, "handle", std::ptr::without_provenance_mut(handle)) }
    })
}

pub(crate) fn deregister(comm: ncclComm_t, handle: *mut c_void) -> Result {
    Comm::with(comm, |comm| {
        if handle.is_null() {
            return Ok(());
        }
        let list = lock(&comm.registrations.list);
        let found = list.iter().find(|r| r.handle == handle.addr()).cloned();
        drop(list);
        let one_less = |calls: u64| calls.checked_sub(1);
        let found = found.filter(|r| r.calls.fetch_update(SeqCst, SeqCst, one_less).is_ok());
        let found = found.ok_or_else(|| Failure::usage("Deregister: Could not find handle"))?;
        comm.device.counters.registrations.sub(1);
        comm.registrations
            .remove(&found, !comm.device.settings.silent)
    })
}
