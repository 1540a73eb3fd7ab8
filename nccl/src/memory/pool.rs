//! Stream-ordered allocation. Unlike `cudaFree`, its frees never wait for the device, which could
//! deadlock with a collective that waits for a rank this thread has yet to launch.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use cuda_sys::{cudaMemAccessDesc, cudaMemAccessFlagsProtReadWrite, cudaMemAllocationTypePinned};
use cuda_sys::{
    cudaMemLocation, cudaMemLocationTypeDevice, cudaMemPool_t, cudaMemPoolProps,
    cudaMemPoolReuseAllowInternalDependencies, cudaStream_t,
};

use crate::native::{Context, Ptr, cuda};
use crate::sync::lock;
use crate::{Device, Error, ErrorKind, Result};

/// A device's private pool, so that the settings of a framework's pool stay its own.
pub(crate) struct Pool {
    context: Arc<Context>,
    raw: Ptr<cudaMemPool_t>,
    /// All the device's memory, in bytes.
    capacity: usize,
    /// Peers are let into the device's current pool as well.
    shares_current: AtomicBool,
}

impl Pool {
    pub(super) fn of(device: &Device) -> Result<&Self> {
        let context = device.context();
        device.state().pool.get_or_try_init(|| {
            let _entered = context.enter()?;
            let (mut free, mut capacity, mut raw) = (0, 0, ptr::null_mut());
            let props = cudaMemPoolProps {
                allocType: cudaMemAllocationTypePinned,
                location: location(context),
                ..Default::default()
            };
            // SAFETY: all pointers are valid.
            unsafe {
                cuda!(context.libs, cudaMemGetInfo(&mut free, &mut capacity))?;
                cuda!(context.libs, cudaMemPoolCreate(&mut raw, &props))?;
            }
            let pool = Self {
                context: context.clone(),
                raw: Ptr(raw),
                capacity,
                shares_current: AtomicBool::new(false),
            };
            // Else an allocation may wait for a free on another stream, unseen and with no deadline.
            let (attribute, mut off) = (cudaMemPoolReuseAllowInternalDependencies, 0 as c_int);
            // SAFETY: the pool is live, and this attribute is an `int`.
            unsafe {
                cuda!(
                    context.libs,
                    cudaMemPoolSetAttribute(raw, attribute, (&raw mut off).cast())
                )
            }?;
            Ok(pool)
        })
    }

    /// Refuses at once what can never fit.
    pub(super) fn expect_room(&self, bytes: usize) -> Result<()> {
        if bytes <= self.capacity {
            return Ok(());
        }
        let message = format!("the device has {} bytes in all", self.capacity);
        Err(Error::new(ErrorKind::OutOfMemory, message))
    }

    /// # Safety
    ///
    /// `stream` must be a live stream of the pool's device.
    pub(super) unsafe fn allocate(&self, bytes: usize, stream: cudaStream_t) -> Result<*mut u8> {
        self.expect_room(bytes)?;
        let mut ptr = ptr::null_mut();
        // SAFETY: the pool and the stream are live, and the out-pointer is valid.
        unsafe {
            cuda!(
                self.context.libs,
                cudaMallocFromPoolAsync(&mut ptr, bytes, self.raw.0, stream)
            )
        }?;
        Ok(ptr.cast())
    }

    fn open_to(&self, peer: &Context) -> Result<()> {
        if self.shares_current.load(Acquire) {
            self.grant(self.current()?, peer)?;
        }
        self.grant(self.raw.0, peer)
    }

    /// The pool that frameworks allocate from. It is not kept, since its owner may destroy it.
    fn current(&self) -> Result<cudaMemPool_t> {
        let (context, mut pool) = (&self.context, ptr::null_mut());
        // SAFETY: the out-pointer is valid.
        unsafe {
            cuda!(
                context.libs,
                cudaDeviceGetMemPool(&mut pool, context.ordinal)
            )
        }?;
        Ok(pool)
    }

    /// Lets `peer` use `pool`, which is this one or the current one, if it can reach the device.
    fn grant(&self, pool: cudaMemPool_t, peer: &Context) -> Result<()> {
        let libs = &self.context.libs;
        let mut reachable = 0;
        // SAFETY: the out-pointer is valid.
        unsafe {
            cuda!(
                libs,
                cudaDeviceCanAccessPeer(&mut reachable, peer.ordinal, self.context.ordinal)
            )
        }?;
        if reachable == 0 {
            return Ok(());
        }
        let access = cudaMemAccessDesc {
            location: location(peer),
            flags: cudaMemAccessFlagsProtReadWrite,
        };
        // SAFETY: the pool is live, and one descriptor is passed.
        unsafe { cuda!(libs, cudaMemPoolSetAccess(pool, &access, 1)) }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        if self.context.libs.epoch.is_current() {
            // SAFETY: every allocation holds the runtime, so all are freed or queued to be, and
            // CUDA keeps the pool until they are.
            let _ = unsafe { cuda!(self.context.libs, cudaMemPoolDestroy(self.raw.0)) };
        }
    }
}

fn location(context: &Context) -> cudaMemLocation {
    cudaMemLocation {
        type_: cudaMemLocationTypeDevice,
        id: context.ordinal,
    }
}

/// Ranks of one process read and write each other's buffers directly, and a pool is closed to other
/// devices by default. This opens the pools of all devices that have had a rank to each other.
pub(crate) fn open_pool_to_peers(device: &Device) -> Result<()> {
    let mut peers = lock(&device.runtime().0.peers);
    if peers.contains(&device.ordinal()) {
        return Ok(());
    }
    for &ordinal in peers.iter() {
        let peer = device.runtime().device(ordinal)?;
        Pool::of(device)?.open_to(peer.context())?;
        Pool::of(&peer)?.open_to(device.context())?;
    }
    peers.push(device.ordinal());
    Ok(())
}

impl Device {
    /// Opens the device's current memory pool, from which `cudaMallocAsync` and `cuMemAllocAsync`
    /// allocate, to the other devices that have a rank in this process, now or later.
    ///
    /// Ranks of one process access each other's buffers directly, and a pool is closed to other
    /// devices by default. So call this before collectives on a framework's stream-ordered memory,
    /// such as cudarc's. A [`DeviceBuffer`](crate::DeviceBuffer) does not need it. Calling it again
    /// is cheap.
    ///
    /// # Errors
    ///
    /// CUDA's own error. A device that cannot reach this one is passed over.
    #[doc(alias = "cudaMemPoolSetAccess")]
    pub fn share_pool_with_peers(&self) -> Result<()> {
        self.context().libs.epoch.check()?;
        let pool = Pool::of(self)?;
        if pool.shares_current.load(Acquire) {
            return Ok(());
        }
        let peers = lock(&self.runtime().0.peers);
        if peers.contains(&self.ordinal()) {
            for &ordinal in peers.iter().filter(|&&peer| peer != self.ordinal()) {
                pool.grant(pool.current()?, self.runtime().device(ordinal)?.context())?;
            }
        }
        pool.shares_current.store(true, Release);
        Ok(())
    }
}
