//! Making communicators from an id.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use nccl_sys::*;

use super::algorithm::Ban;
use super::comm::Comm;
use super::config::Config;
use super::group::{self, Job};
use super::join::Join;
use super::ledger::Ledger;
use super::link::{CLOSED, FREED, Link, Stop};
use super::watch::Watch;
use super::{Failure, Id, Result, not_null, put};
use crate::InitFailure;
use crate::cuda::{Device, device};
use crate::settings::MAX_DEVICES;

pub(crate) unsafe fn rank_config(
    out: *mut ncclComm_t,
    size: c_int,
    id: ncclUniqueId,
    rank: c_int,
    config: *mut ncclConfig_t,
) -> Result {
    // SAFETY: the C caller's pointers.
    group::call(|| unsafe {
        start(
            out,
            Device::current()?,
            size,
            &Id::decode(&id)?,
            rank,
            config,
        )
    })
}

/// Unlike `rank_config`, it leaves no handle behind when it fails.
pub(crate) unsafe fn rank(
    out: *mut ncclComm_t,
    size: c_int,
    id: ncclUniqueId,
    rank: c_int,
) -> Result {
    // SAFETY: the C caller's out-pointer.
    unsafe {
        put(out, "newcomm", std::ptr::null_mut())?;
        rank_config(out, size, id, rank, std::ptr::null_mut())
            .inspect_err(|failure| discard(out, failure))
    }
}

/// More ids only spread the load of NCCL's bootstrap, so the first is enough.
pub(crate) unsafe fn rank_scalable(
    out: *mut ncclComm_t,
    size: c_int,
    rank: c_int,
    id_count: c_int,
    ids: *mut ncclUniqueId,
    config: *mut ncclConfig_t,
) -> Result {
    not_null(ids, "commIds")?;
    if id_count < 1 || id_count > size {
        return Err(Failure::argument(format!(
            "improper usage of ncclCommInitRank: nId = {id_count}, nranks={size}"
        )));
    }
    // SAFETY: the C caller's pointers, with at least one id.
    unsafe { rank_config(out, size, ids.read(), rank, config) }
}

pub(crate) unsafe fn all(out: *mut ncclComm_t, size: c_int, list: *const c_int) -> Result {
    not_null(out, "comms")?;
    if !(0..=MAX_DEVICES as c_int).contains(&size) {
        return Err(Failure::argument(format!(
            "Invalid device count requested : {size}"
        )));
    }
    let listed = |rank: usize| {
        // SAFETY: the C caller's list has `size` entries.
        let ordinal = unsafe { list.add(rank).read() };
        Device::get(ordinal).map_err(|_| Failure::argument(format!("Invalid device {ordinal}")))
    };
    if list.is_null() {
        device::standard_count()?;
    } else {
        (0..size as usize).try_for_each(|rank| listed(rank).map(drop))?;
    }
    let id = Id::new()?;
    group::enter();
    for rank in 0..size as usize {
        // As in NCCL, a missing device returns from here with the group still open.
        let device = if list.is_null() {
            Device::get(rank as c_int)?
        } else {
            listed(rank)?
        };
        // SAFETY: the C caller's array has `size` entries.
        let _ = group::call(|| unsafe {
            start(
                out.add(rank),
                device,
                size,
                &id,
                rank as c_int,
                std::ptr::null(),
            )
        });
    }
    group::leave().inspect_err(|failure| {
        // SAFETY: as above, and `start` has written each entry.
        (0..size as usize).for_each(|rank| unsafe { discard(out.add(rank), failure) });
    })
}

/// # Safety
/// `out` is valid, and holds null or the handle that `start` stored.
unsafe fn discard(out: *mut ncclComm_t, failure: &Failure) {
    // SAFETY: the caller's promise.
    let out = unsafe { &mut *out };
    if failure.code != ncclInProgress
        && let Ok(comm) = Comm::get(*out)
    {
        comm.withdraw(std::mem::take(out));
    }
}

/// Stores the handle at once, as NCCL does, and adds the init to the open group.
///
/// # Safety
/// `out` and `config` are null or valid.
pub(super) unsafe fn start(
    out: *mut ncclComm_t,
    device: Arc<Device>,
    size: c_int,
    id: &Id,
    rank: c_int,
    config: *const ncclConfig_t,
) -> Result {
    // SAFETY: the caller's promise.
    unsafe { put(out, "newcomm", std::ptr::null_mut()) }?;
    let (rank, size) = place(rank, size)?;
    // SAFETY: the caller's promise.
    let config = unsafe { Config::parse(config, &device.settings) }?;
    let comm = Comm::new(device, config, None);
    let (id, watch, joining) = (*id, comm.watch(), comm.clone());
    group::add_job(Job::new(&comm, move || {
        join(&joining, &watch, &id, rank, size)
    }))?;
    // SAFETY: the caller's promise.
    unsafe { put(out, "newcomm", comm.publish()) }
}

pub(super) fn place(rank: c_int, size: c_int) -> Result<(usize, usize)> {
    if rank < 0 || rank >= size {
        return Err(Failure::argument(format!(
            "Invalid rank requested : {rank}/{size}"
        )));
    }
    if size as usize > MAX_DEVICES {
        return Err(Failure::argument(format!(
            "the emulator joins at most {MAX_DEVICES} ranks, not {size}"
        )));
    }
    Ok((rank as usize, size as usize))
}

/// Blocks until every rank has joined.
pub(super) fn join(comm: &Comm, watch: &Watch, id: &Id, rank: usize, size: usize) -> Result {
    let device = &*comm.device;
    if let Some(failure) = device.faults.next_init(id) {
        return Err(in_nccls_words(failure, device.settings.pose.version()));
    }
    let meeting = id.open()?;
    if !meeting.admits(device.key.load(SeqCst)) {
        if watch.checking {
            meeting.retire();
        }
        return Err(Failure::remote(format!(
            "rank {rank} and the first rank to join differ in their key from ncclSetEncryption"
        )));
    }
    let outside_trouble = &|| None;
    let link = Join {
        device,
        rank,
        size,
        watch,
        outside_trouble,
    }
    .run(id)?;
    complete(comm, watch, link)
}

/// The part of every init that comes after the ranks have met.
pub(super) fn complete(comm: &Comm, watch: &Watch, link: Link) -> Result {
    let prepare = || {
        if let Some(name) = &comm.config.missing_network {
            return Err(Failure::usage(format!("Error: network {name} not found.")));
        }
        if link.size() > 1
            && let Some(ban) = Ban::of_environment(comm.device.settings.pose.version())?
        {
            comm.ban.get_or_init(|| ban);
        }
        if comm.config.eager_signals {
            Ledger::open(comm, &link, watch)?;
        }
        Ok(())
    };
    prepare().inspect_err(|_| {
        link.stop(Stop::Aborted);
        link.mark_life(CLOSED | FREED);
    })?;
    comm.proxy.add_user();
    comm.link.get_or_init(|| link);
    Ok(())
}

fn in_nccls_words(failure: InitFailure, version: i32) -> Failure {
    let old = version < 22700;
    match failure {
        InitFailure::OutOfMemory if old => cuda_sys::cudaErrorMemoryAllocation.into(),
        InitFailure::OutOfMemory => {
            Failure::new(ncclUnhandledCudaError, "Cuda failure 2 'out of memory'")
        }
        InitFailure::SharedMemory => {
            let cause = if old {
                ""
            } else {
                ", error: No space left on device (28)"
            };
            let message =
                format!("Error: failed to extend /dev/shm/nccl-XXXXXX to 9637892 bytes{cause}");
            Failure::new(ncclSystemError, message)
        }
        InitFailure::NoInterface => {
            let code = if old {
                ncclInternalError
            } else {
                ncclInvalidUsage
            };
            Failure::new(code, "Bootstrap : no socket interface found")
        }
    }
}
