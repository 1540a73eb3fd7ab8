//! Grow. The existing ranks learn the id from the one that made it, and then all join afresh.

use std::ffi::c_int;
use std::sync::Arc;

use nccl_sys::*;

use super::comm::Comm;
use super::config::Config;
use super::exchange::{Purpose, all_gather};
use super::group::{self, Job};
use super::link::Link;
use super::watch::Watch;
use super::{Failure, Id, Result, init, not_null, put};
use crate::cuda::{Device, SendPtr};
use crate::sync::lock;

pub(crate) unsafe fn unique_id(comm: ncclComm_t, out: *mut ncclUniqueId) -> Result {
    Comm::with(comm, |comm| {
        comm.ready()?;
        not_null(out, "uniqueId")?;
        let mut pending = lock(&comm.grow_id);
        if pending.is_some() {
            return Err(Failure::usage(
                "the communicator's previous id has not been used by ncclCommGrow",
            ));
        }
        // SAFETY: the C caller's out-pointer.
        unsafe { put(out, "uniqueId", pending.insert(Id::new()?).encode()) }
    })
}

pub(crate) unsafe fn grow(
    comm: ncclComm_t,
    size: c_int,
    id: *const ncclUniqueId,
    rank: c_int,
    out: *mut ncclComm_t,
    config: *mut ncclConfig_t,
) -> Result {
    // SAFETY: the C caller's pointers are null or valid.
    group::pending_is_success(group::call(|| unsafe {
        put(out, "newcomm", std::ptr::null_mut())?;
        let id = id.as_ref().map(Id::decode).transpose()?;
        if !comm.is_null() {
            return Comm::with(comm, |parent| extend(parent, size, id, rank, out, config));
        }
        let missing = || Failure::argument("ncclCommGrow: new ranks must pass non-NULL uniqueId");
        init::start(
            out,
            Device::current()?,
            size,
            &id.ok_or_else(missing)?,
            rank,
            config,
        )
    }))
}

/// # Safety
/// `config` is null or valid. `out` is valid until the new communicator's state settles.
unsafe fn extend(
    parent: &Arc<Comm>,
    size: c_int,
    id: Option<Id>,
    rank: c_int,
    out: *mut ncclComm_t,
    config: *const ncclConfig_t,
) -> Result {
    let link = parent.ready()?;
    if size <= link.size() as c_int {
        return Err(Failure::argument(format!(
            "ncclCommGrow: total ranks {size} is less than current ranks {}",
            link.size()
        )));
    }
    if rank != -1 {
        return Err(Failure::argument(format!(
            "ncclCommGrow: existing ranks must pass rank=-1, got {rank}"
        )));
    }
    let (rank, size) = init::place(link.rank as c_int, size)?;
    // SAFETY: the caller's promise.
    let config = unsafe { Config::of_child(parent, config) }?;
    let comm = Comm::new(parent.device.clone(), config, None);
    group::keep_in_use(parent);
    let handle = comm.publish();
    let (watch, parent, joining) = (comm.watch(), parent.clone(), comm.clone());
    let (later, again) = (SendPtr(out), SendPtr(handle));
    let job = Job::new(&comm, move || {
        let Some(link) = parent.link.get() else {
            return Ok(());
        };
        let id = agree_on_id(&parent, link, &watch, id)?;
        init::join(&joining, &watch, &id, rank, size)?;
        // SAFETY: the caller's promise. NCCL too writes the handle a second time.
        unsafe { put(later.get(), "newcomm", again.get()) }
    });
    group::add_job(job).inspect_err(|_| comm.withdraw(handle))?;
    // SAFETY: the caller's promise.
    unsafe { put(out, "newcomm", handle) }
}

fn agree_on_id(parent: &Comm, link: &Link, watch: &Watch, given: Option<Id>) -> Result<Id> {
    let made = lock(&parent.grow_id).take();
    let words = made.map_or([0; 3], Id::to_words);
    let agree = || {
        let all = all_gather(link, watch, Purpose::Grow, words)?;
        let offers: Vec<_> = all.into_iter().filter(|words| *words != [0; 3]).collect();
        match offers[..] {
            [offer] if given.is_none_or(|given| given.to_words() == offer) => {
                Ok(Id::from_words(offer))
            }
            [_] => Err(Failure::argument(
                "ncclCommGrow: the id is not the one from ncclCommGetUniqueId",
            )),
            _ => Err(Failure::usage(format!(
                "ncclCommGrow: one existing rank must call ncclCommGetUniqueId first, but {} did",
                offers.len()
            ))),
        }
    };
    // The new ranks would wait for good.
    agree().inspect_err(|_| made.iter().for_each(Id::retire))
}
