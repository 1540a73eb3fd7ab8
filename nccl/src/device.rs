use std::ffi::c_int;
use std::fmt;
use std::sync::Arc;

use cuda_sys::{cudaDevAttrComputeCapabilityMajor, cudaDevAttrComputeCapabilityMinor};
use once_cell::sync::OnceCell;

use crate::memory::{HostPool, Pool};
use crate::native::{Context, Libs, cuda};
use crate::stream::Registry;
use crate::{Error, Result, Runtime};

/// One GPU of a [`Runtime`]. Clones are cheap and equal.
#[derive(Clone, PartialEq, Eq)]
pub struct Device {
    runtime: Runtime,
    ordinal: usize,
}

/// Nothing here touches the device before its first use: a CUDA context takes hundreds of
/// megabytes, and most processes use one GPU of several.
pub(crate) struct DeviceState {
    pub context: Arc<Context>,
    pub pool: OnceCell<Pool>,
    pub host_pool: HostPool,
    pub streams: Registry,
}

impl DeviceState {
    pub fn new(libs: Arc<Libs>, ordinal: c_int) -> Self {
        let context = Arc::new(Context::new(libs, ordinal));
        Self {
            host_pool: HostPool::new(context.clone()),
            context,
            pool: OnceCell::new(),
            streams: Registry::default(),
        }
    }
}

impl Device {
    pub(crate) fn new(runtime: Runtime, ordinal: usize) -> Self {
        Self { runtime, ordinal }
    }

    /// The device's number in its runtime.
    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    /// The runtime that the device belongs to.
    pub fn runtime(&self) -> &Runtime {
        &self.runtime
    }

    /// Makes this the calling thread's current device.
    ///
    /// No call needs it: each switches to its device and back. But call it on a thread that serves
    /// one device. It saves those switches, and CUDA starts every thread on device 0, so switching
    /// back would make a context on that GPU in every process of the job.
    #[doc(alias = "cudaSetDevice")]
    pub fn make_current(&self) -> Result<()> {
        self.context().make_current()
    }

    /// The compute capability as `(major, minor)`. Reducing FP8 needs `(9, 0)`.
    pub fn compute_capability(&self) -> Result<(u32, u32)> {
        let context = self.context();
        context.libs.epoch.check()?;
        let get = |attribute| {
            let mut value = 0;
            // SAFETY: the out-pointer is valid.
            unsafe {
                cuda!(
                    context.libs,
                    cudaDeviceGetAttribute(&mut value, attribute, context.ordinal)
                )
            }
            .map(|()| value.unsigned_abs())
        };
        Ok((
            get(cudaDevAttrComputeCapabilityMajor)?,
            get(cudaDevAttrComputeCapabilityMinor)?,
        ))
    }

    /// The address on the PCI bus, such as `0000:3B:00.0`. Unlike the ordinal, it does not depend on
    /// `CUDA_VISIBLE_DEVICES`.
    #[doc(alias = "cudaDeviceGetPCIBusId")]
    pub fn pci_bus_id(&self) -> Result<String> {
        let context = self.context();
        context.libs.epoch.check()?;
        let mut text = [0u8; 32];
        // SAFETY: the buffer has the length given.
        unsafe {
            cuda!(
                context.libs,
                cudaDeviceGetPCIBusId(
                    text.as_mut_ptr().cast(),
                    text.len() as c_int,
                    context.ordinal
                )
            )
        }?;
        let digits = text.into_iter().take_while(|&byte| byte != 0);
        Ok(digits.map(char::from).collect())
    }

    pub(crate) fn state(&self) -> &DeviceState {
        &self.runtime.0.devices[self.ordinal]
    }

    pub(crate) fn context(&self) -> &Arc<Context> {
        &self.state().context
    }

    /// Refuses unless `other`, the device of `theirs`, is in the runtime of this, that of `ours`.
    pub(crate) fn expect_runtime(&self, ours: &str, other: &Self, theirs: &str) -> Result<()> {
        if self.runtime == other.runtime {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "{theirs} and {ours} belong to different runtimes"
        )))
    }

    /// Refuses unless `other`, the device of `theirs`, is this, that of `ours`.
    pub(crate) fn expect_same(&self, ours: &str, other: &Self, theirs: &str) -> Result<()> {
        self.expect_runtime(ours, other, theirs)?;
        if self.ordinal == other.ordinal {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "{theirs} is on device {}, but {ours} is on device {}",
            other.ordinal, self.ordinal
        )))
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({})", self.ordinal)
    }
}
