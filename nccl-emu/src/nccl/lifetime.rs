//! Who is using a communicator, so that the checker can tell when it or its job is freed too soon.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use nccl_sys::{ncclComm_t, ncclInProgress, ncclSuccess};

use super::comm::Comm;
use super::{Failure, Result, memory_error};
use crate::sync::lock;

/// How many freed handles are remembered.
const REMEMBERED: usize = 1024;

/// The latest freed handles, each with the first ordinal of its machine.
static FREED: Mutex<VecDeque<(usize, i32)>> = Mutex::new(VecDeque::new());

/// Values of [`Comm::group_job`], which is the thread of the latest non-blocking call.
const NO_JOB: u8 = 0;
const UNJOINED: u8 = 1;
/// NCCL has joined and freed it, and has kept the pointer.
const DANGLING: u8 = 2;

/// A call that is running on the communicator, or its work in a group that has not ended.
pub(super) struct InUse(pub Arc<Comm>);

impl InUse {
    #[inline]
    pub fn new(comm: Arc<Comm>) -> InUse {
        comm.calls.fetch_add(1, SeqCst);
        if comm.closing.load(SeqCst) {
            comm.memory_error("a call used the communicator while it was being freed");
        }
        InUse(comm)
    }
}

impl Drop for InUse {
    fn drop(&mut self) {
        self.0.calls.fetch_sub(1, SeqCst);
    }
}

pub(super) fn remember_freed(comm: &Comm, handle: ncclComm_t) {
    let mut freed = lock(&FREED);
    freed.truncate(REMEMBERED - 1);
    freed.push_front((handle.addr(), comm.device.machine.start));
}

/// For a handle that is not a live communicator's.
pub(super) fn check_not_freed(handle: ncclComm_t) {
    if let Some(&(_, machine)) = lock(&FREED).iter().find(|it| it.0 == handle.addr()) {
        let message = format!("a call used comm {handle:p} after it was destroyed or aborted");
        memory_error::report(machine, message);
    }
}

impl Comm {
    pub fn check_unused(&self) {
        if self.calls.load(SeqCst) > 0 {
            self.memory_error(
                "the communicator was freed while a call was still running on it, or had work in \
                 an open group",
            );
        }
    }

    pub fn set_group_job(&self) {
        let _ = (self.group_job).compare_exchange(NO_JOB, UNJOINED, SeqCst, SeqCst);
    }

    pub fn has_group_job(&self) -> bool {
        self.group_job.load(SeqCst) != NO_JOB
    }

    /// Joins it. For a caller that has reported the pointer which NCCL would keep.
    pub fn forget_group_job(&self) {
        if self.group_job.swap(NO_JOB, SeqCst) != NO_JOB {
            self.wait_for_jobs();
        }
    }

    fn report_dangling_job(&self) {
        self.memory_error(
            "a call read the freed job of a non-blocking call: an abort flag was raised before \
             ncclCommGetAsyncError had given ncclSuccess for it, and NCCL keeps the pointer",
        );
    }

    /// NCCL's `ncclCommGetAsyncError`, which joins the job once that has succeeded.
    #[inline]
    pub fn poll(&self) -> nccl_sys::ncclResult_t {
        let state = self.state();
        if state == ncclSuccess
            && self.has_group_job()
            && self.group_job.swap(NO_JOB, SeqCst) == DANGLING
        {
            self.report_dangling_job();
        }
        state
    }

    pub fn state_as_result(&self) -> Result {
        match self.poll() {
            state if state == ncclSuccess => Ok(()),
            state if state == ncclInProgress => Err(Failure::IN_PROGRESS),
            state => Err(Failure::new(state, self.message().unwrap_or_default())),
        }
    }

    /// NCCL's `ncclCommEnsureReady`. With the abort flag up it ends the job and ignores the state.
    #[inline]
    pub fn ensure_ready(&self) -> Result {
        if self.flag.is_up() {
            match (self.group_job).compare_exchange(UNJOINED, DANGLING, SeqCst, SeqCst) {
                Ok(_) => self.wait_for_jobs(),
                Err(DANGLING) => self.report_dangling_job(),
                Err(_) => {}
            }
            return Ok(());
        }
        match self.state_as_result() {
            Err(failure) if failure.code == ncclInProgress => Err(Failure::argument(
                "Attempt to use communicator before the previous operation returned ncclSuccess",
            )),
            result => result,
        }
    }
}
