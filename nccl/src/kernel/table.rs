//! The third table, load and launch, and the code that picks it.

use std::collections::HashMap;
use std::ffi::c_void;

use cuda_sys::cudaStream_t;
use once_cell::sync::OnceCell;

use super::driver::Driver;
use super::{Grid, Kernel};
use crate::native::{Context, Origin, Ptr};
use crate::sync::Mutex;
use crate::{Device, Result};

/// A kernel as one device knows it.
pub(super) type Function = Ptr<*mut c_void>;

/// What the driver or the emulator does for a kernel, on the device of `context`.
pub(super) trait Entries: Send + Sync {
    /// May wait for all the work on the device.
    ///
    /// # Safety
    ///
    /// The device is current, and the kernel is as [`Kernel::new`] requires.
    unsafe fn load(&self, context: &Context, kernel: &Kernel) -> Result<Function>;

    /// # Safety
    ///
    /// The device is current, `function` is from its `load`,
    /// `stream` is live, and `args` is as
    /// [`LoadedKernel::launch`](super::LoadedKernel::launch) requires.
    unsafe fn launch(
        &self,
        context: &Context,
        function: Function,
        grid: Grid,
        args: *const [u8],
        stream: cudaStream_t,
    ) -> Result<()>;
}

/// How a runtime loads and launches kernels, and those that it has loaded.
#[derive(Default)]
pub(crate) struct Table {
    /// Filled at the first load, so that a program with no kernels needs none of it.
    entries: OnceCell<Box<dyn Entries>>,
    /// By the device's number and the kernel's addresses.
    pub(super) loaded: Mutex<HashMap<(usize, [usize; 3]), Function>>,
}

impl Table {
    pub(super) fn of(device: &Device) -> &Self {
        &device.runtime().0.kernels
    }

    pub(super) fn entries(device: &Device) -> Result<&dyn Entries> {
        let libs = &device.context().libs;
        let pick = || -> Result<Box<dyn Entries>> {
            Ok(match &libs.origin {
                Origin::Loaded { .. } => Box::new(Driver::find()?),
                #[cfg(feature = "emu")]
                Origin::Emulated(machine) => Box::new(super::emulated::Emulated::find(machine)?),
            })
        };
        Ok(&**Self::of(device).entries.get_or_try_init(pick)?)
    }
}
