//! Suspend, resume and memory statistics. A communicator holds no device memory here, so the
//! figures are a model.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use nccl_sys::*;

use super::comm::Comm;
use super::exchange::{Purpose, all_gather};
use super::group::{self, Job};
use super::{Failure, Result, memory, put};

/// A communicator keeps one, and can release one per rank.
const GRANULE: u64 = memory::GRANULE as u64;

impl Comm {
    /// What is wrong with an op now, which NCCL would run on unmapped memory.
    #[inline]
    pub(super) fn suspension(&self) -> Option<&'static str> {
        (self.suspended.load(SeqCst)).then_some("the communicator is suspended")
    }
}

pub(crate) fn suspend(comm: ncclComm_t, flags: c_int) -> Result {
    Comm::with(comm, |comm| {
        comm.ready()?;
        if flags & NCCL_SUSPEND_MEM == 0 {
            return Ok(());
        }
        group::call(|| switch(comm, true))
    })
}

pub(crate) fn resume(comm: ncclComm_t) -> Result {
    Comm::with(comm, |comm| {
        comm.ready()?;
        group::call(|| switch(comm, false))
    })
}

fn switch(comm: &Arc<Comm>, suspend: bool) -> Result {
    let (purpose, verb, already) = if suspend {
        (Purpose::Suspend, "suspend", "Already suspended")
    } else {
        (Purpose::Resume, "resume", "Not in suspended state")
    };
    let sharers = comm.family.get().map_or(1, Arc::strong_count);
    if sharers > 1 {
        return Err(Failure::usage(format!(
            "Memory {verb} not supported with split_share communicators (refCount={sharers})"
        )));
    }
    let (watch, own) = (comm.watch(), comm.clone());
    group::add_job(Job::in_turn(comm, move |link| {
        if own.suspended.load(SeqCst) == suspend {
            return Err(Failure::usage(format!("MemManager: {already}")));
        }
        if suspend {
            own.device.drain();
        }
        all_gather(link, &watch, purpose, [])?;
        own.suspended.store(suspend, SeqCst);
        Ok(())
    }))
}

pub(crate) unsafe fn stats(comm: ncclComm_t, stat: ncclCommMemStat_t, out: *mut u64) -> Result {
    Comm::with(comm, |comm| {
        let releasable = comm.ready()?.size() as u64 * GRANULE;
        let values = [
            (ncclStatGpuMemSuspend, releasable),
            (ncclStatGpuMemSuspended, comm.suspended.load(SeqCst).into()),
            (ncclStatGpuMemPersist, GRANULE),
            (ncclStatGpuMemTotal, releasable + GRANULE),
        ];
        let found = values.into_iter().find(|(known, _)| *known == stat);
        let unknown = || Failure::argument(format!("invalid statistic {}", stat.0));
        // SAFETY: the C caller's out-pointer.
        unsafe { put(out, "value", found.ok_or_else(unknown)?.1) }
    })
}
