//! The caller's own host memory, pinned with `cudaHostRegister`.

use std::collections::BTreeMap;
use std::ffi::{c_uint, c_void};
use std::sync::{Arc, RwLock};

use cuda_sys::*;

use super::{Allocation, Device, Result, capture};
use crate::sync::{read, write};

pub(super) struct Registered {
    pub device: Arc<Device>,
    end: usize,
    /// A copy holds this for reading, so the memory is not touched once it is unregistered.
    pub live: RwLock<bool>,
}

static REGISTERED: RwLock<BTreeMap<usize, Arc<Registered>>> = RwLock::new(BTreeMap::new());

impl Registered {
    pub fn find(address: usize) -> Option<Arc<Registered>> {
        let registered = read(&REGISTERED);
        let (_, found) = registered.range(..=address).next_back()?;
        (address < found.end).then(|| found.clone())
    }

    /// The bytes from `address`, which it holds, to its end.
    pub fn room_from(&self, address: usize) -> usize {
        self.end - address
    }
}

pub(crate) fn register(ptr: *mut c_void, len: usize, flags: c_uint) -> Result {
    let device = Device::current()?;
    capture::unsafe_call(&device)?;
    let end = ptr.addr().checked_add(len).ok_or(cudaErrorInvalidValue)?;
    // Portable, mapped, I/O memory and read-only.
    if ptr.is_null() || len == 0 || flags > 15 || Allocation::find(ptr.addr()).is_some() {
        return Err(cudaErrorInvalidValue);
    }
    let mut registered = write(&REGISTERED);
    let before = registered.range(..end).next_back();
    if before.is_some_and(|(_, other)| other.end > ptr.addr()) {
        return Err(cudaErrorHostMemoryAlreadyRegistered);
    }
    if device.faults.next_allocation_fails() {
        return Err(cudaErrorMemoryAllocation);
    }
    device.counters.pinned_allocations.add(1);
    device.counters.made.add(1);
    let live = true.into();
    registered.insert(ptr.addr(), Arc::new(Registered { device, end, live }));
    Ok(())
}

pub(crate) fn unregister(ptr: *mut c_void) -> Result {
    let found = Registered::find(ptr.addr()).ok_or(cudaErrorHostMemoryNotRegistered)?;
    capture::unsafe_call(&found.device)?;
    (write(&REGISTERED).remove(&ptr.addr())).ok_or(cudaErrorHostMemoryNotRegistered)?;
    found.device.drain();
    *write(&found.live) = false;
    found.device.counters.pinned_allocations.sub(1);
    Ok(())
}
