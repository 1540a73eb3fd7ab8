use std::ffi::c_int;
use std::sync::Arc;

use cuda_sys::{cudaEvent_t, cudaStreamCaptureModeRelaxed};

use super::{Libs, Ptr, cuda};
use crate::sync::Mutex;
use crate::{Error, Result};

/// What it takes to make calls on one device.
pub(crate) struct Context {
    pub libs: Arc<Libs>,
    /// cudart's number for the device, which under the emulator is not the one that users see.
    pub ordinal: c_int,
    /// The number that users see.
    pub index: usize,
    pub(super) spare_events: Mutex<Vec<Ptr<cudaEvent_t>>>,
}

impl Context {
    pub fn new(libs: Arc<Libs>, ordinal: c_int, index: usize) -> Self {
        Self {
            index,
            libs,
            ordinal,
            spare_events: Mutex::default(),
        }
    }

    /// Makes this device current until the guard drops.
    pub fn enter(&self) -> Result<Entered<'_>> {
        self.libs.epoch.check()?;
        let mut previous = 0;
        // SAFETY: the out-pointer is valid.
        unsafe { cuda!(self.libs, cudaGetDevice(&mut previous)) }?;
        let mut entered = Entered {
            libs: &self.libs,
            previous,
            current: Some(previous),
        };
        entered.switch_to(self)?;
        Ok(entered)
    }

    pub fn make_current(&self) -> Result<()> {
        self.libs.epoch.check()?;
        // SAFETY: takes any number.
        unsafe { cuda!(self.libs, cudaSetDevice(self.ordinal)) }
    }

    /// Refuses unless `other`, the device of `theirs`, is in the runtime of this, that of `ours`.
    pub fn expect_runtime(&self, ours: &str, other: &Self, theirs: &str) -> Result<()> {
        if Arc::ptr_eq(&self.libs, &other.libs) {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "{theirs} and {ours} belong to different runtimes"
        )))
    }

    /// Refuses unless `other`, the device of `theirs`, is this, that of `ours`.
    pub fn expect_same(&self, ours: &str, other: &Self, theirs: &str) -> Result<()> {
        self.expect_runtime(ours, other, theirs)?;
        if self.index == other.index {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "{theirs} is on device {}, but {ours} is on device {}",
            other.index, self.index
        )))
    }

    /// Prepares a thread of this crate's own. In the default capture mode, its queries and frees
    /// would ruin a graph that any other thread is capturing.
    pub fn adopt_thread(&self) -> Result<()> {
        self.make_current()?;
        if let Some(exchange) = self.libs.cuda.cudaThreadExchangeStreamCaptureMode {
            let mut mode = cudaStreamCaptureModeRelaxed;
            // SAFETY: the pointer is valid.
            unsafe { exchange(&mut mode) };
        }
        Ok(())
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if let (true, Ok(events)) = (self.libs.epoch.is_current(), self.spare_events.get_mut()) {
            for event in events.drain(..) {
                // SAFETY: the event is this context's, and nothing else holds it.
                let _ = unsafe { cuda!(self.libs, cudaEventDestroy(event.0)) };
            }
        }
    }
}

/// Gives the thread its device back when dropped.
pub(crate) struct Entered<'a> {
    libs: &'a Libs,
    previous: c_int,
    current: Option<c_int>,
}

impl Entered<'_> {
    pub fn switch_to(&mut self, context: &Context) -> Result<()> {
        if self.current != Some(context.ordinal) {
            context.make_current()?;
            self.current = Some(context.ordinal);
        }
        Ok(())
    }

    /// A failed NCCL launch leaves some communicator's device current.
    pub fn forget_current(&mut self) {
        self.current = None;
    }
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        if self.current != Some(self.previous) {
            // SAFETY: takes any number.
            let _ = unsafe { cuda!(self.libs, cudaSetDevice(self.previous)) };
        }
    }
}
