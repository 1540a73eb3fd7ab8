//! Devices, and the functions that choose and describe them.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint};
use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock, RwLock, Weak};

use cuda_sys::*;

use super::pool::DefaultPool;
use super::stream::Streams;
use super::usage::Usage;
use super::{Result, capture, context, put};
use crate::Machine;
use crate::fault::Faults;
use crate::os::Arena;
use crate::settings::{MAX_DEVICES, Settings};
use crate::stats::Counters;
use crate::sync::{lock, read, write};

pub(crate) struct Device {
    pub ordinal: i32,
    /// The ordinals of all devices of its machine.
    pub machine: Range<i32>,
    pub settings: Settings,
    pub faults: Faults,
    pub counters: Counters,
    /// A digest of the key from `ncclSetEncryption`, or 0.
    pub key: AtomicU64,
    pub(super) has_context: AtomicBool,
    pub(super) streams: Streams,
    pub(super) usage: Mutex<Usage>,
    pub(super) default_pool: DefaultPool,
    arena: OnceLock<Arena>,
    enabled_peers: Mutex<Vec<i32>>,
}

static DEVICES: RwLock<BTreeMap<i32, Weak<Device>>> = RwLock::new(BTreeMap::new());

thread_local!(static CURRENT: Cell<i32> = const { Cell::new(0) });

impl Device {
    pub fn new(ordinal: i32, machine: Range<i32>, settings: Settings) -> Arc<Device> {
        let device = Arc::new(Device {
            ordinal,
            machine,
            settings,
            faults: Faults::default(),
            counters: Counters::default(),
            key: AtomicU64::new(0),
            has_context: AtomicBool::new(false),
            streams: Streams::default(),
            usage: Mutex::default(),
            default_pool: DefaultPool::default(),
            arena: OnceLock::new(),
            enabled_peers: Mutex::default(),
        });
        write(&DEVICES).insert(ordinal, Arc::downgrade(&device));
        device
    }

    pub fn get(ordinal: i32) -> Result<Arc<Device>> {
        if ordinal < MAX_DEVICES as i32 {
            standard_count()?;
        }
        Device::find(ordinal).ok_or(cudaErrorInvalidDevice)
    }

    /// As `get`, but it does not build the machine of C programs.
    pub(super) fn find(ordinal: i32) -> Option<Arc<Device>> {
        read(&DEVICES).get(&ordinal).and_then(Weak::upgrade)
    }

    pub fn current() -> Result<Arc<Device>> {
        Device::get(current_ordinal())
    }

    /// Its number within its machine.
    pub fn index(&self) -> usize {
        (self.ordinal - self.machine.start) as usize
    }

    /// Lets its pools give back what they keep, as CUDA does at every synchronize.
    pub(super) fn trim_pools(&self) {
        lock(&self.usage).trim_to_thresholds();
    }

    pub fn arena(&self) -> io::Result<&Arena> {
        if let Some(arena) = self.arena.get() {
            return Ok(arena);
        }
        // Room for device memory, pinned memory, and as much again of gaps and pending frees.
        let span = 3 * self.settings.capacity + (64 << 20);
        let arena = Arena::new(span).map_err(|error| {
            io::Error::other(format!(
                "{error}; each device needs a descriptor and {} MiB of address space and file size, \
                 so raise ulimit -n, -v or -f, or lower NCCL_EMU_MEMORY",
                span >> 20
            ))
        })?;
        Ok(self.arena.get_or_init(|| arena))
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        write(&DEVICES).remove(&self.ordinal);
    }
}

pub(crate) fn current_ordinal() -> i32 {
    CURRENT.get()
}

/// The device count of the machine that C programs see.
pub(crate) fn standard_count() -> Result<c_int> {
    match Machine::standard()
        .ok_or(cudaErrorInitializationError)?
        .ordinals()
        .end
    {
        0 => Err(cudaErrorNoDevice),
        count => Ok(count),
    }
}

pub(crate) unsafe fn count(count: *mut c_int) -> Result {
    // SAFETY: the C caller's out-pointer.
    unsafe { put(count, standard_count()?) }
}

pub(crate) unsafe fn get(device: *mut c_int) -> Result {
    // SAFETY: the C caller's out-pointer.
    unsafe { put(device, current_ordinal()) }
}

pub(crate) fn set(device: c_int) -> Result {
    if device == 0 {
        // Every thread starts at 0, so it can always go back there.
        context::bind_device_zero();
        if let Some(previous) = Device::find(CURRENT.replace(0)) {
            previous.count_context_on_device_zero();
        }
    } else {
        let chosen = Device::get(device)?;
        chosen.count_context_on_device_zero();
        chosen.count_context();
        CURRENT.set(device);
    }
    Ok(())
}

pub(crate) fn synchronize() -> Result {
    let device = Device::current()?;
    capture::none_on(&device)?;
    capture::unsafe_call(&device)?;
    let outcome = device.streams.synchronize();
    device.trim_pools();
    outcome
}

pub(crate) unsafe fn can_access_peer(can: *mut c_int, device: c_int, peer: c_int) -> Result {
    let same_machine = Device::get(device)?.machine == Device::get(peer)?.machine;
    // SAFETY: the C caller's out-pointer.
    unsafe { put(can, c_int::from(same_machine && device != peer)) }
}

pub(crate) fn enable_peer_access(peer: c_int, flags: c_uint) -> Result {
    let device = Device::current()?;
    let mut enabled = lock(&device.enabled_peers);
    if flags != 0 {
        Err(cudaErrorInvalidValue)
    } else if peer == device.ordinal || !device.machine.contains(&peer) {
        Err(cudaErrorInvalidDevice)
    } else if enabled.contains(&peer) {
        Err(cudaErrorPeerAccessAlreadyEnabled)
    } else {
        enabled.push(peer);
        Ok(())
    }
}

pub(crate) fn disable_peer_access(peer: c_int) -> Result {
    let device = Device::current()?;
    let mut enabled = lock(&device.enabled_peers);
    let index = enabled
        .iter()
        .position(|&p| p == peer)
        .ok_or(cudaErrorPeerAccessNotEnabled)?;
    enabled.remove(index);
    Ok(())
}
