//! Finalize, revoke, destroy and abort, with the traps that they have in NCCL.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use nccl_sys::{ncclComm_t, ncclInProgress};

use super::comm::Comm;
use super::group::{self, Job};
use super::link::{CLOSED, DRAINED, Link, Stop};
use super::{Failure, Result};
use crate::cuda::SendPtr;
use crate::sync::{TICK, lock};

/// Each of these calls accepts a null communicator.
fn unless_null(comm: ncclComm_t, call: impl FnOnce(&Arc<Comm>) -> Result) -> Result {
    if comm.is_null() {
        Ok(())
    } else {
        Comm::with(comm, call)
    }
}

fn wait_for_kernels(comm: &Arc<Comm>) -> Result {
    let waiting = comm.clone();
    group::add_job(Job::new(comm, move || {
        waiting.wait_for_kernels();
        Ok(())
    }))
}

pub(crate) fn finalize(comm: ncclComm_t) -> Result {
    unless_null(comm, |comm| {
        group::call(|| {
            comm.ready()?;
            if comm.finalized.swap(true, SeqCst) {
                return Err(Failure::argument(
                    "the communicator has been finalized or revoked already",
                ));
            }
            wait_for_kernels(comm)
        })
    })
}

pub(crate) fn revoke(comm: ncclComm_t, flags: c_int) -> Result {
    unless_null(comm, |comm| {
        if flags != 0 {
            return Err(Failure::argument(format!("invalid revoke flags {flags}")));
        }
        if comm.closing.load(SeqCst) || comm.finalized.swap(true, SeqCst) {
            return Err(Failure::argument(
                "the communicator has been finalized or revoked already",
            ));
        }
        let in_progress = comm.state() == ncclInProgress;
        comm.revoked.store(true, SeqCst);
        comm.interrupt(Stop::Revoked);
        if in_progress {
            comm.wait_for_jobs();
            if comm.watch().checking {
                comm.set_async_error(&Failure::usage(
                    "the communicator was revoked while in progress, which in NCCL is a use after free",
                ));
            }
        }
        group::call(|| wait_for_kernels(comm))
    })
}

pub(crate) fn destroy(handle: ncclComm_t) -> Result {
    unless_null(handle, |comm| {
        group::enter();
        // As in NCCL, a communicator that is pending or has failed leaves the group open.
        if comm.state() != nccl_sys::ncclSuccess {
            comm.ready()?;
        }
        let added = close(comm, handle, true);
        group::leave().and(added)
    })
}

pub(crate) fn abort(handle: ncclComm_t) -> Result {
    unless_null(handle, |comm| {
        comm.interrupt(Stop::Aborted);
        comm.wait_for_jobs();
        group::call(|| close(comm, handle, false))
    })
}

fn close(comm: &Arc<Comm>, handle: ncclComm_t, wait_for_peers: bool) -> Result {
    if comm.closing.swap(true, SeqCst) {
        return Err(Failure::argument(format!(
            "comm {handle:p} has already been destroyed"
        )));
    }
    let (closing, handle) = (comm.clone(), SendPtr(handle));
    group::add_job(Job::teardown(comm, move || {
        closing.wait_for_jobs();
        closing.leave_if_drained();
        closing.device.faults.hang_teardown();
        if let Some(link) = closing.link.get() {
            reclaim(&closing, link, wait_for_peers);
        }
        closing.withdraw(handle.get());
        Ok(())
    }))
}

/// The ranks of one machine count down, and the last one does the waiting for all.
fn reclaim(comm: &Comm, link: &Link, wait_for_peers: bool) {
    link.mark_life(CLOSED);
    let (board, bell) = (&link.board, &link.board.header().bell);
    let (siblings, strangers): (Vec<usize>, Vec<usize>) =
        (0..link.size()).partition(|&rank| link.peers[rank].sibling.is_some());
    if board.slot(siblings[0]).closed_siblings.fetch_add(1, SeqCst) as usize + 1 < siblings.len() {
        return;
    }
    bell.wait(|| {
        siblings
            .iter()
            .all(|&rank| board.slot(rank).life.load(SeqCst) & DRAINED != 0)
    });
    if wait_for_peers && !comm.revoked.load(SeqCst) {
        let connections = lock(&comm.connections).clone();
        let holds_on = |rank: usize| {
            let slot = board.slot(rank);
            strangers.binary_search(&rank).is_ok()
                && connections.reach(rank)
                && slot.life.load(SeqCst) == 0
                && slot.stop.load(SeqCst) != Stop::Revoked as u32
        };
        while !bell.sleep_for(TICK, || !strangers.iter().any(|&rank| holds_on(rank))) {
            link.probe(holds_on);
        }
    }
    // NCCL frees pinned memory here, which waits for the whole device.
    comm.device.drain();
}
