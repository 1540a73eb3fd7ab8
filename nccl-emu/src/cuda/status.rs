//! Error codes, their texts, and each thread's last one.

use std::cell::Cell;
use std::ffi::{CStr, c_char};

use cuda_sys::*;

use super::Result;

thread_local!(static LAST: Cell<cudaError_t> = const { Cell::new(cudaSuccess) });

/// Turns a result into what the C function returns.
pub(crate) fn report(result: Result) -> cudaError_t {
    let code = result.err().unwrap_or(cudaSuccess);
    if code != cudaSuccess && code != cudaErrorNotReady {
        LAST.set(code);
    }
    code
}

pub(crate) fn take_last() -> cudaError_t {
    LAST.replace(cudaSuccess)
}

pub(crate) fn peek_at_last() -> cudaError_t {
    LAST.get()
}

/// The name and text of each code that the emulator gives.
const CODES: [(cudaError_t, &CStr, &CStr); 16] = [
    (cudaSuccess, c"cudaSuccess", c"no error"),
    (
        cudaErrorInvalidValue,
        c"cudaErrorInvalidValue",
        c"invalid argument",
    ),
    (
        cudaErrorMemoryAllocation,
        c"cudaErrorMemoryAllocation",
        c"out of memory",
    ),
    (
        cudaErrorInitializationError,
        c"cudaErrorInitializationError",
        c"initialization error",
    ),
    (
        cudaErrorCudartUnloading,
        c"cudaErrorCudartUnloading",
        c"driver shutting down",
    ),
    (
        cudaErrorInvalidMemcpyDirection,
        c"cudaErrorInvalidMemcpyDirection",
        c"invalid copy direction for memcpy",
    ),
    (
        cudaErrorNoDevice,
        c"cudaErrorNoDevice",
        c"no CUDA-capable device is detected",
    ),
    (
        cudaErrorInvalidDevice,
        c"cudaErrorInvalidDevice",
        c"invalid device ordinal",
    ),
    (
        cudaErrorOperatingSystem,
        c"cudaErrorOperatingSystem",
        c"OS call failed or operation not supported on this OS",
    ),
    (
        cudaErrorInvalidResourceHandle,
        c"cudaErrorInvalidResourceHandle",
        c"invalid resource handle",
    ),
    (cudaErrorNotReady, c"cudaErrorNotReady", c"device not ready"),
    (
        cudaErrorIllegalAddress,
        c"cudaErrorIllegalAddress",
        c"an illegal memory access was encountered",
    ),
    (
        cudaErrorPeerAccessAlreadyEnabled,
        c"cudaErrorPeerAccessAlreadyEnabled",
        c"peer access is already enabled",
    ),
    (
        cudaErrorPeerAccessNotEnabled,
        c"cudaErrorPeerAccessNotEnabled",
        c"peer access has not been enabled",
    ),
    (
        cudaErrorLaunchFailure,
        c"cudaErrorLaunchFailure",
        c"unspecified launch failure",
    ),
    (cudaErrorUnknown, c"cudaErrorUnknown", c"unknown error"),
];

const UNRECOGNIZED: &CStr = c"unrecognized error code";

pub(crate) fn text(code: cudaError_t) -> &'static CStr {
    CODES
        .iter()
        .find(|entry| entry.0 == code)
        .map_or(UNRECOGNIZED, |entry| entry.2)
}

pub(crate) fn string(code: cudaError_t) -> *const c_char {
    text(code).as_ptr()
}

pub(crate) fn name(code: cudaError_t) -> *const c_char {
    CODES
        .iter()
        .find(|entry| entry.0 == code)
        .map_or(UNRECOGNIZED, |entry| entry.1)
        .as_ptr()
}
