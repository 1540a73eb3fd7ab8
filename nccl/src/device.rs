use std::ffi::c_int;
use std::fmt;
use std::sync::Arc;

use cuda_sys::{cudaDevAttrComputeCapabilityMajor, cudaDevAttrComputeCapabilityMinor};
use once_cell::sync::OnceCell;

use crate::memory::{HostPool, Pool};
use crate::native::{Context, Libs, cuda};
use crate::stream::Registry;
use crate::sync::{Mutex, lock};
use crate::{Result, Runtime, UniqueId};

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
    /// The id of the last init, and how often in a row it was used.
    last_init: Mutex<Option<(UniqueId, u64)>>,
}

impl DeviceState {
    pub fn new(libs: Arc<Libs>, ordinal: c_int, index: usize) -> Self {
        let context = Arc::new(Context::new(libs, ordinal, index));
        Self {
            host_pool: HostPool::new(context.clone()),
            context,
            pool: OnceCell::new(),
            streams: Registry::default(),
            last_init: Mutex::default(),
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

    /// Tells communicators apart under `NCCL_COMM_ID`, which makes every id the same.
    pub(crate) fn count_init(&self, id: UniqueId) -> u64 {
        let mut last = lock(&self.state().last_init);
        let repeats = last
            .filter(|(last, _)| *last == id)
            .map_or(0, |(_, repeats)| repeats + 1);
        *last = Some((id, repeats));
        repeats
    }

    pub(crate) fn state(&self) -> &DeviceState {
        &self.runtime.0.devices[self.ordinal]
    }

    pub(crate) fn context(&self) -> &Arc<Context> {
        &self.state().context
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({})", self.ordinal)
    }
}
