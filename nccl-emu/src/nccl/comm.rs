//! A communicator: its state, its errors, and the questions that it answers.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};

use nccl_sys::*;

use super::algorithm::Ban;
use super::config::Config;
use super::connect::Connections;
use super::ledger::Ledger;
use super::link::{DRAINED, Link, Stop};
use super::memory::Registrations;
use super::redop::RedOps;
use super::watch::{AbortFlag, Watch};
use super::window::Windows;
use super::{Failure, Id, Result, put};
use crate::cuda::{Device, Mark};
use crate::handles::Handles;
use crate::settings::MAX_DEVICES;
use crate::sync::{Bell, lock};

pub(super) struct Comm {
    pub device: Arc<Device>,
    pub config: Config,
    /// Unset until init has succeeded.
    pub link: OnceLock<Link>,
    pub flag: Arc<AbortFlag>,
    /// Why this rank itself last raised its flag.
    pub own_stop: Mutex<Option<Stop>>,
    pub revoked: AtomicBool,
    pub finalized: AtomicBool,
    pub closing: AtomicBool,
    pub connections: Mutex<Connections>,
    pub red_ops: Mutex<RedOps>,
    /// The end of the latest kernel. Each waits for the one before, whatever their streams.
    pub last_kernel: Mutex<Option<Mark>>,
    /// How many splits there have been, and shrinks to each set of ranks.
    pub children: Mutex<BTreeMap<u64, u64>>,
    pub registrations: Registrations,
    pub windows: Mutex<Windows>,
    /// Set by the first window, or by an eager init.
    pub ledger: OnceLock<Ledger>,
    pub suspended: AtomicBool,
    /// Whether its latest collective had a count of 0.
    pub after_empty: AtomicBool,
    /// Held by each of the communicators that share resources.
    pub family: OnceLock<Arc<()>>,
    /// The id that it made for the next grow.
    pub grow_id: Mutex<Option<Id>>,
    pub ban: OnceLock<Ban>,
    /// What the latest non-blocking call has come to.
    state: AtomicU32,
    /// What a kernel found. It sticks.
    async_error: OnceLock<Failure>,
    message: Mutex<Option<String>>,
    kernels: AtomicUsize,
    jobs: AtomicUsize,
    jobs_done: Bell,
}

pub(super) static COMMS: Handles<Comm> = Handles::new();

impl Comm {
    pub fn new(device: Arc<Device>, config: Config, flag: Arc<AbortFlag>) -> Arc<Comm> {
        Arc::new(Comm {
            device,
            config,
            link: OnceLock::new(),
            flag,
            own_stop: Mutex::default(),
            revoked: false.into(),
            finalized: false.into(),
            closing: false.into(),
            connections: Mutex::default(),
            red_ops: Mutex::default(),
            last_kernel: Mutex::default(),
            children: Mutex::default(),
            registrations: Registrations::default(),
            windows: Mutex::default(),
            ledger: OnceLock::new(),
            suspended: false.into(),
            after_empty: false.into(),
            family: OnceLock::new(),
            grow_id: Mutex::default(),
            ban: OnceLock::new(),
            state: AtomicU32::new(ncclSuccess.0),
            async_error: OnceLock::new(),
            message: Mutex::default(),
            kernels: AtomicUsize::new(0),
            jobs: AtomicUsize::new(0),
            jobs_done: Bell::default(),
        })
    }

    /// Gives it a handle, which only destroy or abort takes back.
    pub fn publish(self: &Arc<Self>) -> ncclComm_t {
        self.device.counters.communicators.add(1);
        COMMS.insert(self.clone())
    }

    pub fn withdraw(&self, handle: ncclComm_t) {
        COMMS.remove(handle);
        self.device.counters.communicators.sub(1);
    }

    pub fn get(handle: ncclComm_t) -> Result<Arc<Comm>> {
        super::not_null(handle, "comm")?;
        let unknown = || {
            Failure::argument(format!(
                "comm {handle:p} has already been destroyed, or never existed"
            ))
        };
        COMMS.get(handle).ok_or_else(unknown)
    }

    /// Runs a call, and keeps the message of its failure for `ncclGetLastError`.
    pub fn with<T>(handle: ncclComm_t, call: impl FnOnce(&Arc<Comm>) -> Result<T>) -> Result<T> {
        let comm = Comm::get(handle)?;
        call(&comm).inspect_err(|failure| comm.note(failure))
    }

    pub fn note(&self, failure: &Failure) {
        if !failure.message.is_empty() {
            *lock(&self.message) = Some(failure.message.clone());
        }
    }

    pub fn message(&self) -> Option<String> {
        let sticky = self
            .async_error
            .get()
            .map(|failure| failure.message.clone());
        sticky.or_else(|| lock(&self.message).clone())
    }

    pub fn watch(&self) -> Watch {
        Watch::new(&self.flag, !self.device.settings.silent)
    }

    /// Counts an op's call, and refuses it if the communicator was revoked.
    #[inline]
    pub fn admit(&self) -> Result<Watch> {
        super::group::touch(&self.device);
        self.device.counters.nccl_ops.add(1);
        // Taken first, so that a revoke either refuses this op or cancels it.
        let watch = self.watch();
        if self.revoked.load(SeqCst) {
            return Err(Failure::usage("communicator was revoked"));
        }
        Ok(watch)
    }

    pub fn state(&self) -> ncclResult_t {
        match (
            ncclResult_t(self.state.load(SeqCst)),
            self.async_error.get(),
        ) {
            (state, Some(failure)) if state == ncclSuccess => failure.code,
            (state, _) => state,
        }
    }

    /// Only a non-blocking communicator keeps the result of a call.
    pub fn settle(&self, result: &Result) {
        if let Err(failure) = result {
            self.note(failure);
        }
        if !self.config.blocking {
            self.state.store(
                result
                    .as_ref()
                    .err()
                    .map_or(ncclSuccess, |failure| failure.code)
                    .0,
                SeqCst,
            );
        }
    }

    pub fn set_in_progress(&self) {
        self.state.store(ncclInProgress.0, SeqCst);
    }

    pub fn set_async_error(&self, failure: &Failure) {
        if self.async_error.set(failure.clone()).is_ok() {
            // Few C programs ask for it, and they would only see wrong data.
            failure.log(self.device.ordinal < MAX_DEVICES as i32);
        }
    }

    /// NCCL's `ncclCommEnsureReady`.
    pub fn ready(&self) -> Result<&Link> {
        let state = self.state();
        if state == ncclInProgress {
            return Err(Failure::argument(
                "Attempt to use communicator before the previous operation returned ncclSuccess",
            ));
        }
        if state != ncclSuccess {
            return Err(Failure::new(state, self.message().unwrap_or_default()));
        }
        self.link
            .get()
            .ok_or_else(|| Failure::argument("the communicator's init has not succeeded"))
    }

    /// Ends the calls and kernels that have begun; for an abort, all later ones too.
    pub fn interrupt(&self, why: Stop) {
        *lock(&self.own_stop) = Some(why);
        if why == Stop::Aborted {
            self.flag.raise()
        } else {
            self.flag.pulse()
        }
        if let Some(link) = self.link.get() {
            if why != Stop::Interrupted {
                link.stop(why);
            }
            link.slot().bell.ring();
            link.board.header().bell.ring();
        }
        self.device.faults.bell.ring();
    }

    pub fn job_started(&self) {
        self.jobs.fetch_add(1, SeqCst);
    }

    pub fn job_ended(&self) {
        self.jobs.fetch_sub(1, SeqCst);
        self.jobs_done.ring();
    }

    pub fn wait_for_jobs(&self) {
        self.jobs_done.wait(|| self.jobs.load(SeqCst) == 0);
    }

    pub fn kernel_launched(&self) {
        self.kernels.fetch_add(1, SeqCst);
    }

    pub fn kernel_ended(&self) {
        self.kernels.fetch_sub(1, SeqCst);
        self.leave_if_drained();
    }

    /// A closed rank still does its part in the kernels that it has launched.
    pub fn leave_if_drained(&self) {
        if self.closing.load(SeqCst)
            && self.kernels.load(SeqCst) == 0
            && self.jobs.load(SeqCst) == 0
            && let Some(link) = self.link.get()
        {
            link.stop(Stop::Destroyed);
            super::window::release_all(self);
            link.mark_life(DRAINED);
        }
    }

    pub fn wait_for_kernels(&self) {
        let last = lock(&self.last_kernel).clone();
        last.iter().for_each(Mark::wait);
    }
}

pub(crate) unsafe fn async_error(comm: ncclComm_t, out: *mut ncclResult_t) -> Result {
    // SAFETY: the C caller's out-pointer.
    unsafe { put(out, "asyncError", Comm::get(comm)?.state()) }
}

pub(crate) unsafe fn count(comm: ncclComm_t, out: *mut c_int) -> Result {
    let size = Comm::with(comm, |comm| Ok(comm.ready()?.size()))?;
    // SAFETY: the C caller's out-pointer.
    unsafe { put(out, "count", size as c_int) }
}

pub(crate) unsafe fn user_rank(comm: ncclComm_t, out: *mut c_int) -> Result {
    let rank = Comm::with(comm, |comm| Ok(comm.ready()?.rank))?;
    // SAFETY: the C caller's out-pointer.
    unsafe { put(out, "rank", rank as c_int) }
}

pub(crate) unsafe fn device(comm: ncclComm_t, out: *mut c_int) -> Result {
    let ordinal = Comm::with(comm, |comm| comm.ready().map(|_| comm.device.ordinal))?;
    // SAFETY: the C caller's out-pointer.
    unsafe { put(out, "devid", ordinal) }
}
