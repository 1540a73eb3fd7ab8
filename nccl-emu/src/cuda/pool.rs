//! Stream-ordered allocation. A pool's memory is closed to peers, and stays with the pool for a
//! while after its free.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock, Weak};

use cuda_sys::*;

use super::memory::{Origin, allocate};
use super::reservation::Reservation;
use super::{Device, Result, SendPtr, Stream, capture, put};
use crate::handles::Handles;
use crate::settings::MAX_DEVICES;
use crate::sync::lock;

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
    /// As they were set, to be read back.
    attributes: [AtomicU64; 4],
}

static POOLS: Handles<Pool> = Handles::new();

fn get(pool: cudaMemPool_t) -> Result<(Arc<Pool>, Arc<Device>)> {
    let pool = POOLS.get(pool).ok_or(cudaErrorInvalidValue)?;
    let device = pool.device.upgrade().ok_or(cudaErrorInvalidValue)?;
    Ok((pool, device))
}

pub(super) fn device_of(pool: cudaMemPool_t) -> Option<Arc<Device>> {
    POOLS.get(pool)?.device.upgrade()
}

fn expect_support(device: &Device) -> Result {
    (device.settings.memory_pools)
        .then_some(())
        .ok_or(cudaErrorNotSupported)
}

fn add(device: &Arc<Device>, owner: Option<Arc<Device>>) -> cudaMemPool_t {
    let access = Arc::default();
    lock(&device.usage).add_pool(&access);
    POOLS.insert(Arc::new(Pool {
        device: Arc::downgrade(device),
        owner,
        access,
        attributes: [1, 1, 1, 0].map(AtomicU64::new),
    }))
}

#[derive(Default)]
pub(super) struct DefaultPool(OnceLock<SendPtr<c_void>>);

impl DefaultPool {
    fn of(device: &Arc<Device>) -> Result<cudaMemPool_t> {
        expect_support(device)?;
        let make = || SendPtr(add(device, None).cast());
        Ok(device.default_pool.0.get_or_init(make).get().cast())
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
    unsafe { put(pool, DefaultPool::of(&Device::get(device)?)?) }
}

pub(crate) unsafe fn create(pool: *mut cudaMemPool_t, props: *const cudaMemPoolProps) -> Result {
    // SAFETY: the C caller's pointer is null or valid.
    let props = unsafe { props.as_ref() }.ok_or(cudaErrorInvalidValue)?;
    if pool.is_null() || props.allocType != cudaMemAllocationTypePinned {
        return Err(cudaErrorInvalidValue);
    }
    let device = device_at(&props.location)?;
    expect_support(&device)?;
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
    let (pool, device) = get(handle)?;
    pool.owner.as_ref().ok_or(cudaErrorInvalidValue)?;
    lock(&device.usage).remove_pool(&pool.access);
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
        let opens = entry.flags == cudaMemAccessFlagsProtReadWrite;
        pool.access.set(peer.index(), opens);
        device.counters.pools_opened.add(opens.into());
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
    let (pool, device) = get(pool)?;
    let slot = attribute(&pool, which)?;
    // SAFETY: the C caller's pointer is null, or to a value of the attribute's type.
    let value = unsafe {
        if which == cudaMemPoolAttrReleaseThreshold {
            value.cast::<u64>().as_ref().copied()
        } else {
            value.cast::<c_int>().as_ref().map(|&on| u64::from(on != 0))
        }
    };
    let value = value.ok_or(cudaErrorInvalidValue)?;
    slot.store(value, SeqCst);
    if which == cudaMemPoolAttrReleaseThreshold {
        let bytes = usize::try_from(value).unwrap_or(usize::MAX);
        lock(&device.usage).set_release_threshold(&pool.access, bytes);
    }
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

pub(crate) fn trim_to(pool: cudaMemPool_t, keep: usize) -> Result {
    let (pool, device) = get(pool)?;
    lock(&device.usage).trim(&pool.access, keep);
    Ok(())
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
            DefaultPool::of(&Stream::get(stream)?.device)?,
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
