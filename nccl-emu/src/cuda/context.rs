//! Which devices have a context, and which threads have one bound. As in CUDA 12, `cudaSetDevice`
//! makes one at once, and so does the first call that needs one on a thread that has none.
//!
//! Such a thread is on ordinal 0, which only the machine of C programs has. For a machine that was
//! built from Rust, that context counts on the machine's first device, as soon as a call of the
//! thread shows which machine it works with.

use std::cell::Cell;
use std::ffi::{c_uint, c_void};
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;

use super::Device;
use super::device::current_ordinal;

thread_local!(static BOUND_TO_ZERO: Cell<bool> = const { Cell::new(false) });

/// Whether a C function needs a context on the current device. Most of NCCL's do, as they end by
/// passing the device that they found to `cudaSetDevice`. What is not known to need none needs one.
pub(super) fn is_needed_by(function: &str) -> bool {
    let needs_none = matches!(
        function,
        "cudaGetDeviceCount"
            | "cudaGetDevice"
            | "cudaSetDevice"
            | "cudaDeviceCanAccessPeer"
            | "cudaDeviceGetAttribute"
            | "cudaDeviceGetPCIBusId"
            | "cudaGetDeviceProperties"
            | "cudaGetDeviceProperties_v2"
            | "cudaRuntimeGetVersion"
            | "cudaDriverGetVersion"
            | "ncclGetUniqueId"
            | "ncclGroupStart"
            | "ncclCommGetAsyncError"
            | "ncclCommCount"
            | "ncclCommUserRank"
            | "ncclCommCuDevice"
            | "ncclCommMemStats"
            | "ncclWinGetUserPtr"
            | "ncclSetEncryption"
    );
    // In a group, an abort only raises its flag.
    let deferred = function == "ncclCommAbort" && crate::nccl::group::is_open();
    !needs_none && !deferred && !function.starts_with("ncclParam")
}

pub(super) fn bind_device_zero() {
    BOUND_TO_ZERO.set(true);
}

impl Device {
    pub(super) fn count_context(&self) {
        if !self.has_context.load(SeqCst) && !self.has_context.swap(true, SeqCst) {
            self.counters.contexts.add(1);
        }
    }

    /// Counts a context on the first device of this one's machine, if the thread is on ordinal 0
    /// and has made one there.
    pub(super) fn count_context_on_device_zero(&self) {
        if current_ordinal() == 0
            && BOUND_TO_ZERO.get()
            && let Some(first) = Device::find(self.machine.start)
        {
            first.count_context();
        }
    }
}

/// The driver's `cuCtxGetCurrent`. The handle that it gives is only good for a test against null.
///
/// # Safety
/// `out` is null or valid for a write.
pub(crate) unsafe extern "system" fn get_current(out: *mut *mut c_void) -> c_uint {
    let context = match current_ordinal() {
        0 if !BOUND_TO_ZERO.get() => ptr::null_mut(),
        ordinal => ptr::without_provenance_mut(ordinal as usize + 1),
    };
    // SAFETY: the caller's promise. The driver's code for an invalid value is the runtime's too.
    unsafe { super::put(out, context) }.map_or_else(|error| error.0, |()| 0)
}
