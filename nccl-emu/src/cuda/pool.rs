//! Stream-ordered allocation. What sets a pool's memory apart is that it is closed to peers.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, Weak};

use cuda_sys::*;

use super::memory::{Origin, allocate};
use super::reservation::Reservation;
use super::{Device, Result, SendPtr, Stream, capture, put};
use crate::handles::Handles;
use crate::settings::MAX_DEVICES;

/// The devices of its machine, by index, to which a pool has been opened.
#[derive(Default)]
pub(crate) struct Access([AtomicU64; MAX_DEVICES / 64]);

impl Access {
    pub fn is_granted(&self, index: usize) -> bool {
        self.0[index / 64].load(SeqCst) >> (index % 64) & 1 != 0
    }

    fn set(&self, index: usize, granted: bool) {
        let (word, bit) = (&self.0[index / 64], 1 << (index % 64));
        if granted {
            word.fetch_or(bit, SeqCst)
        } else {
            word.fetch_and(!bit, SeqCst)
        };
    }
}

struct Pool {
    device: Weak<Device>,
    /// `None` for a default pool, which its device owns.
    owner: Option<Arc<Device>>,
    access: Arc<Access>,
    /// Kept only to be read back.
    attributes: [AtomicU64; 4],
}

static POOLS: Handles<Pool> = Handles::new();

fn get(pool: cudaMemPool_t) -> Result<(Arc<Pool>, Arc<Device>)> {
    let pool = POOLS.get(pool).ok_or(cudaErrorInvalidValue)?;
    let device = pool.device.upgrade().ok_or(cudaErrorInvalidValue)?;
    Ok((pool, device))
}

fn add(device: &Arc<Device>, owner: Option<Arc<Device>>) -> cudaMemPool_t {
    let (device, attributes) = (Arc::downgrade(device), [1, 1, 1, 0].map(AtomicU64::new));
    POOLS.insert(Arc::new(Pool {
        device,
        owner,
        access: Arc::default(),
        attributes,
    }))
}

#[derive(Default)]
pub(super) struct DefaultPool(OnceLock<SendPtr<c_void>>);

impl DefaultPool {
    fn of(device: &Arc<Device>) -> cudaMemPool_t {
        device
            .default_pool
            .0
            .get_or_init(|| SendPtr(add(device, None).cast()))
            .get()
            .cast()
    }
}

impl Drop for DefaultPool {
    fn drop(&mut self) {
        if let Some(handle) = self.0.get() {
            POOLS.remove(handle.get());
        }
    }
}

pub(crate) unsafe fn default(pool: *mut cudaMemPool_t, device: c_int) -> Result {
    // SAFETY: the C caller's out-pointer.
    unsafe { put(pool, DefaultPool::of(&Device::get(device)?)) }
}

pub(crate) unsafe fn create(pool: *mut cudaMemPool_t, props: *const cudaMemPoolProps) -> Result {
    // SAFETY: the C caller's pointer is null or valid.
    let props = unsafe { props.as_ref() }.ok_or(cudaErrorInvalidValue)?;
    if pool.is_null() || props.allocType != cudaMemAllocationTypePinned {
        return Err(cudaErrorInvalidValue);
    }
    let device = device_at(&props.location)?;
    // SAFETY: the C caller's out-pointer.
    unsafe { put(pool, add(&device, Some(device.clone()))) }
}

fn device_at(location: &cudaMemLocation) -> Result<Arc<Device>> {
    if location.type_ != cudaMemLocationTypeDevice {
        return Err(cudaErrorInvalidValue);
    }
    Device::get(location.id)
}

/// Its allocations stay valid until they are freed.
pub(crate) fn destroy(handle: cudaMemPool_t) -> Result {
    get(handle)?.0.owner.as_ref().ok_or(cudaErrorInvalidValue)?;
    POOLS.remove(handle).map(drop).ok_or(cudaErrorInvalidValue)
}

pub(crate) unsafe fn set_access(
    pool: cudaMemPool_t,
    list: *const cudaMemAccessDesc,
    count: usize,
) -> Result {
    let (pool, device) = get(pool)?;
    if list.is_null() && count > 0 {
        return Err(cudaErrorInvalidValue);
    }
    for i in 0..count {
        // SAFETY: the C caller's list has `count` entries.
        let entry = unsafe { &*list.add(i) };
        let peer = device_at(&entry.location)?;
        if peer.machine != device.machine {
            return Err(cudaErrorInvalidDevice);
        }
        pool.access
            .set(peer.index(), entry.flags == cudaMemAccessFlagsProtReadWrite);
    }
    Ok(())
}

/// The three reuse switches, which are ints, then the release threshold, which has 64 bits.
fn attribute(pool: &Pool, attribute: cudaMemPoolAttr) -> Result<&AtomicU64> {
    pool.attributes
        .get((attribute.0 as usize).wrapping_sub(1))
        .ok_or(cudaErrorInvalidValue)
}

pub(crate) unsafe fn set_attribute(
    pool: cudaMemPool_t,
    which: cudaMemPoolAttr,
    value: *mut c_void,
) -> Result {
    let (pool, _) = get(pool)?;
    let slot = attribute(&pool, which)?;
    // SAFETY: the C caller's pointer is null, or to a value of the attribute's type.
    let value = unsafe {
        if which == cudaMemPoolAttrReleaseThreshold {
            value.cast::<u64>().as_ref().copied()
        } else {
            value.cast::<c_int>().as_ref().map(|&on| u64::from(on != 0))
        }
    };
    slot.store(value.ok_or(cudaErrorInvalidValue)?, SeqCst);
    Ok(())
}

pub(crate) unsafe fn get_attribute(
    pool: cudaMemPool_t,
    which: cudaMemPoolAttr,
    out: *mut c_void,
) -> Result {
    let value = attribute(&get(pool)?.0, which)?.load(SeqCst);
    // SAFETY: the C caller's out-pointer, to a value of the attribute's type.
    unsafe {
        if which == cudaMemPoolAttrReleaseThreshold {
            put(out.cast(), value)
        } else {
            put(out.cast(), value as c_int)
        }
    }
}

/// A pool holds no memory but that of its live allocations.
pub(crate) fn trim_to(pool: cudaMemPool_t, _keep: usize) -> Result {
    get(pool).map(drop)
}

pub(crate) unsafe fn malloc_async(
    out: *mut *mut c_void,
    len: usize,
    stream: cudaStream_t,
) -> Result {
    // SAFETY: the same contract.
    unsafe {
        malloc_from(
            out,
            len,
            DefaultPool::of(&Stream::get(stream)?.device),
            stream,
        )
    }
}

pub(crate) unsafe fn malloc_from(
    out: *mut *mut c_void,
    len: usize,
    pool: cudaMemPool_t,
    stream: cudaStream_t,
) -> Result {
    let seat = Stream::get(stream)?.seat()?;
    let (pool, device) = get(pool)?;
    if seat.is_none() {
        capture::unsafe_call(&device)?;
    }
    // SAFETY: the C caller's out-pointer, which is then known not to be null.
    let ptr = unsafe {
        allocate(out, device, len, Origin::Pool(pool.access.clone()))?;
        out.read()
    };
    seat.map_or(Ok(()), |seat| Reservation::capture(seat, ptr))
}
