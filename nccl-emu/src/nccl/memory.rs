//! NCCL's allocator and buffer registration. Peers can read all device memory here, so these
//! only keep the books.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use nccl_sys::{ncclComm_t, ncclWindow_t};

use super::comm::Comm;
use super::{Failure, Result, not_null, put};
use crate::cuda;

pub(crate) unsafe fn alloc(out: *mut *mut c_void, len: usize) -> Result {
    // SAFETY: the C caller's out-pointer.
    Ok(
        unsafe {
            cuda::memory::allocate(out, cuda::Device::current()?, len, cuda::Origin::Mapped)
        }?,
    )
}

pub(crate) fn free(ptr: *mut c_void) -> Result {
    Ok(cuda::memory::release(ptr, false)?)
}

pub(crate) unsafe fn register(
    comm: ncclComm_t,
    _: *mut c_void,
    _: usize,
    out: *mut *mut c_void,
) -> Result {
    Comm::with(comm, |comm| {
        not_null(out, "handle")?;
        // SAFETY: the C caller's out-pointer.
        unsafe { put(out, "handle", comm.registrations.insert(Arc::new(()))) }
    })
}

pub(crate) fn deregister(comm: ncclComm_t, handle: *mut c_void) -> Result {
    Comm::with(comm, |comm| {
        let known = handle.is_null() || comm.registrations.remove(handle).is_some();
        known
            .then_some(())
            .ok_or_else(|| Failure::usage("Deregister: Could not find handle"))
    })
}

/// Success and a null window, as NCCL answers where windows are unsupported.
pub(crate) unsafe fn window_register(
    comm: ncclComm_t,
    _: *mut c_void,
    _: usize,
    out: *mut ncclWindow_t,
    _: c_int,
) -> Result {
    Comm::with(comm, |comm| {
        comm.ready()?;
        // SAFETY: the C caller's out-pointer.
        unsafe { put(out, "win", std::ptr::null_mut()) }
    })
}

pub(crate) fn window_deregister(comm: ncclComm_t, window: ncclWindow_t) -> Result {
    Comm::with(comm, |_| {
        window
            .is_null()
            .then_some(())
            .ok_or_else(|| Failure::argument("unknown window"))
    })
}
