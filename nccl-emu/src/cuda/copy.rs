//! Copies and fills.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use cuda_sys::*;

use super::{Allocation, Device, Result, SendPtr, Stream};
use crate::os::Segment;

/// CUDA stages a copy of up to this size from pageable memory. A larger one waits for the stream.
const STAGED: usize = 64 << 10;

/// One side of a copy. Without an allocation it is pageable host memory.
struct Side {
    ptr: SendPtr<u8>,
    allocation: Option<Arc<Allocation>>,
}

impl Side {
    fn new(ptr: *const c_void, len: usize, on_device: bool) -> Result<Side> {
        let allocation = Allocation::find(ptr.addr());
        let valid = match &allocation {
            Some(allocation) => len <= allocation.room_from(ptr.addr()),
            None => !on_device && !ptr.is_null() && !Segment::any_contains(ptr.addr()),
        };
        let side = Side {
            ptr: SendPtr(ptr.cast_mut().cast()),
            allocation,
        };
        valid.then_some(side).ok_or(cudaErrorInvalidValue)
    }

    /// The pointer, unless a free on another stream has got there first.
    fn ptr(&self) -> Result<*mut u8> {
        match &self.allocation {
            Some(allocation) if allocation.is_freed() => Err(cudaErrorIllegalAddress),
            _ => Ok(self.ptr.get()),
        }
    }
}

pub(crate) unsafe fn copy_async(
    dst: *mut c_void,
    src: *const c_void,
    len: usize,
    kind: cudaMemcpyKind,
    stream: cudaStream_t,
) -> Result {
    let stream = Stream::get(stream)?;
    if kind.0 > cudaMemcpyDefault.0 {
        return Err(cudaErrorInvalidMemcpyDirection);
    }
    if len == 0 {
        return Ok(());
    }
    let both = kind == cudaMemcpyDeviceToDevice;
    let dst = Side::new(dst, len, both || kind == cudaMemcpyHostToDevice)?;
    let src = Side::new(src, len, both || kind == cudaMemcpyDeviceToHost)?;
    if src.allocation.is_none() && dst.allocation.is_some() && len <= STAGED {
        // SAFETY: the C caller promised `len` readable bytes of host memory.
        let staged = unsafe { std::slice::from_raw_parts(src.ptr()?, len) }.to_vec();
        stream.ordered().push(move || {
            // SAFETY: `dst` holds an allocation with room for `len` bytes.
            unsafe { dst.ptr()?.copy_from(staged.as_ptr(), len) };
            Ok(())
        });
        return Ok(());
    }
    let pageable = src.allocation.is_none() || dst.allocation.is_none();
    let mark = stream.ordered().push(move || {
        // SAFETY: each side holds an allocation with room for `len` bytes, or is the host memory
        // of a caller who waits below.
        unsafe { dst.ptr()?.copy_from(src.ptr()?, len) };
        Ok(())
    });
    if pageable { mark.synchronize() } else { Ok(()) }
}

pub(crate) unsafe fn copy(
    dst: *mut c_void,
    src: *const c_void,
    len: usize,
    kind: cudaMemcpyKind,
) -> Result {
    // SAFETY: the same contract.
    unsafe { copy_async(dst, src, len, kind, null_mut()) }?;
    let on_device = |address| Allocation::find(address).is_some_and(|found| !found.is_pinned());
    // As in CUDA, a copy within device memory doesn't hold up the host.
    if on_device(dst.addr()) && on_device(src.addr()) {
        return Ok(());
    }
    super::stream::synchronize(null_mut())
}

pub(crate) fn copy_peer_async(
    dst: *mut c_void,
    dst_device: c_int,
    src: *const c_void,
    src_device: c_int,
    len: usize,
    stream: cudaStream_t,
) -> Result {
    Device::get(dst_device).and(Device::get(src_device))?;
    // SAFETY: with this kind, both pointers are checked against the live allocations.
    unsafe { copy_async(dst, src, len, cudaMemcpyDeviceToDevice, stream) }
}

pub(crate) fn copy_peer(
    dst: *mut c_void,
    dst_device: c_int,
    src: *const c_void,
    src_device: c_int,
    len: usize,
) -> Result {
    copy_peer_async(dst, dst_device, src, src_device, len, null_mut())
}

pub(crate) fn fill_async(
    dst: *mut c_void,
    value: c_int,
    len: usize,
    stream: cudaStream_t,
) -> Result {
    let stream = Stream::get(stream)?;
    if len > 0 {
        let dst = Side::new(dst, len, true)?;
        stream.ordered().push(move || {
            // SAFETY: `dst` holds an allocation with room for `len` bytes.
            unsafe { dst.ptr()?.write_bytes(value as u8, len) };
            Ok(())
        });
    }
    Ok(())
}

/// As in CUDA, it holds up the host only for pinned memory.
pub(crate) fn fill(dst: *mut c_void, value: c_int, len: usize) -> Result {
    fill_async(dst, value, len, null_mut())?;
    if Allocation::find(dst.addr()).is_some_and(|found| found.is_pinned()) {
        super::stream::synchronize(null_mut())?;
    }
    Ok(())
}
