//! The CUDA runtime: devices, memory, streams, events and graphs.
//!
//! An `unsafe fn` that `abi` lists has the contract of the C function that it stands for.

mod blocking;
mod call;
pub(crate) mod capture;
pub(crate) mod context;
pub(crate) mod copy;
pub(crate) mod device;
pub(crate) mod event;
pub(crate) mod graph;
pub(crate) mod host;
pub(crate) mod launch;
pub(crate) mod memory;
pub(crate) mod pool;
pub(crate) mod properties;
mod queue;
mod reservation;
pub(crate) mod status;
pub(crate) mod stream;
mod usage;
pub(crate) mod user_object;

pub(crate) use call::Call;
pub(crate) use device::Device;
pub(crate) use memory::{Allocation, Origin};
pub(crate) use queue::Mark;
pub(crate) use stream::Stream;

pub(crate) type Result<T = ()> = std::result::Result<T, cuda_sys::cudaError_t>;

/// # Safety
/// `out` is null or valid for a write.
unsafe fn put<T>(out: *mut T, value: T) -> Result {
    if out.is_null() {
        return Err(cuda_sys::cudaErrorInvalidValue);
    }
    // SAFETY: the caller's promise.
    unsafe { out.write(value) };
    Ok(())
}

/// A C caller's pointer, on its way to the thread that does the work.
#[repr(transparent)]
pub(crate) struct SendPtr<T>(pub *mut T);

// SAFETY: it is only an address. Each dereference gives its own reasons.
unsafe impl<T> Send for SendPtr<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for SendPtr<T> {}

impl<T> Clone for SendPtr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for SendPtr<T> {}

impl<T> SendPtr<T> {
    /// A method, so that a closure captures the wrapper and not its field.
    pub fn get(&self) -> *mut T {
        self.0
    }
}
