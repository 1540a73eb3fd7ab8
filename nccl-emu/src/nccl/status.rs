//! Result codes and messages.

use std::cell::{Cell, UnsafeCell};
use std::ffi::{CStr, c_char, c_int};
use std::io::{self, Write};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cuda_sys::cudaError_t;
use nccl_sys::*;

use super::comm::COMMS;
use super::{Result, put};

/// Any answer but success.
#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub code: ncclResult_t,
    pub message: String,
}

impl Failure {
    pub const IN_PROGRESS: Failure = Failure {
        code: ncclInProgress,
        message: String::new(),
    };

    pub fn new(code: ncclResult_t, message: impl Into<String>) -> Failure {
        Failure {
            code,
            message: message.into(),
        }
    }

    pub fn argument(message: impl Into<String>) -> Failure {
        Failure::new(ncclInvalidArgument, message)
    }

    pub fn usage(message: impl Into<String>) -> Failure {
        Failure::new(ncclInvalidUsage, message)
    }

    pub fn remote(message: impl Into<String>) -> Failure {
        Failure::new(ncclRemoteError, message)
    }

    pub fn system(doing: &str, error: io::Error) -> Failure {
        Failure::new(ncclSystemError, format!("could not {doing}: {error}"))
    }

    /// Prints it where `NCCL_DEBUG` asks for warnings, or if `always`.
    pub fn log(&self, always: bool) {
        if always || WARNS.load(Relaxed) {
            let _ = io::stderr().write_all(format!("nccl-emu: {}\n", self.message).as_bytes());
        }
    }
}

static WARNS: LazyLock<AtomicBool> = LazyLock::new(|| warnings_wanted().into());

fn warnings_wanted() -> bool {
    let level = std::env::var("NCCL_DEBUG").unwrap_or_default();
    matches!(
        level.trim().to_ascii_lowercase().as_str(),
        "warn" | "attn" | "info" | "trace"
    )
}

/// Reads `NCCL_DEBUG` again.
pub(crate) fn reset_logging() {
    WARNS.store(warnings_wanted(), Relaxed);
}

impl From<cudaError_t> for Failure {
    fn from(error: cudaError_t) -> Failure {
        let text = crate::cuda::status::text(error).to_string_lossy();
        Failure::new(ncclUnhandledCudaError, format!("Cuda failure '{text}'"))
    }
}

/// A C string in a buffer of the size of NCCL's.
type Text = [u8; 1024];

fn to_text(message: &str) -> Text {
    let mut text = [0; size_of::<Text>()];
    let len = message.floor_char_boundary(text.len() - 1);
    text[..len].copy_from_slice(&message.as_bytes()[..len]);
    text
}

// Neither has a destructor, so both work while the thread exits.
thread_local! {
    static LAST: Cell<Text> = const { Cell::new([0; size_of::<Text>()]) };
    static RETURNED: UnsafeCell<Text> = const { UnsafeCell::new([0; size_of::<Text>()]) };
}

/// Turns a result into what the C function returns.
pub(crate) fn report(result: Result) -> ncclResult_t {
    let Err(failure) = result else {
        return ncclSuccess;
    };
    if !failure.message.is_empty() {
        failure.log(false);
        LAST.set(to_text(&failure.message));
    }
    failure.code
}

/// The communicator's message, or else the thread's. Valid until this thread asks again.
pub(crate) fn last_error(comm: ncclComm_t) -> *const c_char {
    let message = COMMS.get(comm).and_then(|comm| comm.message());
    let text = message.map_or_else(|| LAST.get(), |message| to_text(&message));
    let returned = RETURNED.with(UnsafeCell::get);
    // SAFETY: the buffer is this thread's, and no reference to it exists.
    unsafe { returned.write(text) };
    returned.cast()
}

pub(crate) fn string(version: i32, code: ncclResult_t) -> *const c_char {
    const TEXTS: [&CStr; 9] = [
        c"no error",
        c"unhandled cuda error (run with NCCL_DEBUG=INFO for details)",
        c"unhandled system error (run with NCCL_DEBUG=INFO for details)",
        c"internal error - please report this issue to the NCCL developers",
        c"invalid argument (run with NCCL_DEBUG=WARN for details)",
        c"invalid usage (run with NCCL_DEBUG=WARN for details)",
        c"remote process exited or there was a network error",
        c"NCCL operation in progress",
        c"timeout",
    ];
    let known = TEXTS
        .get(code.0 as usize)
        .filter(|_| code != ncclTimeout || version >= 23000);
    known.unwrap_or(&c"unknown result code").as_ptr()
}

pub(crate) unsafe fn version(version: i32, out: *mut c_int) -> Result {
    // SAFETY: the C caller's out-pointer.
    unsafe { put(out, "version", version) }
}
