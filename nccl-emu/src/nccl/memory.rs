//! NCCL's allocator.

use std::ffi::c_void;

use super::Result;
use crate::cuda::{self, Device, Origin};

/// NCCL's unit of allocation.
pub(super) const GRANULE: usize = 2 << 20;

pub(crate) unsafe fn alloc(out: *mut *mut c_void, len: usize) -> Result {
    // SAFETY: the C caller's out-pointer.
    Ok(unsafe { cuda::memory::allocate(out, Device::current()?, len, Origin::Mapped) }?)
}

pub(crate) fn free(ptr: *mut c_void) -> Result {
    Ok(cuda::memory::release(ptr, false)?)
}

// The C functions of both modules are listed under this one.
pub(crate) use super::registration::{deregister, register};
