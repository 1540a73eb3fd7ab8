//! A communicator: its state, its errors, and the questions that it answers.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock};

use nccl_sys::*;

use super::algorithm::Ban;
use super::config::Config;
use super::connect::Connections;
use super::graphs::Graphs;
use super::ledger::Ledger;
use super::lifetime::{self, InUse};
use super::link::{Link, Stop};
use super::proxy::Proxy;
use super::redop::RedOps;
use super::registration::Registrations;
use super::watch::{AbortFlag, Watch};
use super::window::Windows;
use super::work_queue::WorkQueue;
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
    /// That of a child whose split or shrink has not succeeded yet.
    pub child_flag: Mutex<Option<Arc<AbortFlag>>>,
    pub proxy: Arc<Proxy>,
    /// Why this rank itself last raised its flag.
    pub own_stop: Mutex<Option<Stop>>,
    pub revoked: AtomicBool,
    pub finalized: AtomicBool,
    /// Destroy or abort has been called.
    pub destroying: AtomicBool,
    /// That call's work has begun. Inside a group, it does so at the group's end.
    pub closing: AtomicBool,
    /// How many [`InUse`] there are.
    pub calls: AtomicUsize,
    pub group_job: AtomicU8,
    pub graphs: Graphs,
    pub work_queue: WorkQueue,
    pub connections: Mutex<Connections>,
    pub red_ops: Mutex<RedOps>,
    /// The end of the latest kernel. Each waits for the one before, whatever their streams.
    pub last_kernel: Mutex<Option<Mark>>,
    /// How many splits there have been, and shrinks to each set of ranks.
    pub children: Mutex<BTreeMap<u64, u64>>,
    pub registrations: Registrations,
    pub windows: Mutex<Windows>,
    /// Set by the first window or one-sided op, or by an eager init.
    pub ledger: OnceLock<Ledger>,
    /// Whether all ranks have made a first one-sided op, in the versions that wait for that.
    pub signals_ready: AtomicBool,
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
    /// `sharer` is the parent whose resources it shares, if any.
    pub fn new(device: Arc<Device>, config: Config, sharer: Option<&Comm>) -> Arc<Comm> {
        Arc::new(Comm {
            device,
            config,
            link: OnceLock::new(),
            flag: sharer.map_or_else(Arc::default, |parent| parent.flag.clone()),
            child_flag: Mutex::default(),
            proxy: sharer.map_or_else(Arc::default, |parent| parent.proxy.clone()),
            own_stop: Mutex::default(),
            revoked: false.into(),
            finalized: false.into(),
            destroying: false.into(),
            closing: false.into(),
            calls: 0.into(),
            group_job: 0.into(),
            graphs: Graphs::default(),
            work_queue: WorkQueue::default(),
            connections: Mutex::default(),
            red_ops: Mutex::default(),
            last_kernel: Mutex::default(),
            children: Mutex::default(),
            registrations: Registrations::default(),
            windows: Mutex::default(),
            ledger: OnceLock::new(),
            signals_ready: false.into(),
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
        lifetime::remember_freed(self, handle);
        COMMS.remove(handle);
        self.device.counters.communicators.sub(1);
    }

    pub fn get(handle: ncclComm_t) -> Result<Arc<Comm>> {
        super::not_null(handle, "comm")?;
        let unknown = || {
            lifetime::check_not_freed(handle);
            Failure::argument(format!(
                "comm {handle:p} has already been destroyed, or never existed"
            ))
        };
        COMMS.get(handle).ok_or_else(unknown)
    }

    /// Runs a call, and keeps the message of its failure for `ncclGetLastError`.
    pub fn with<T>(handle: ncclComm_t, call: impl FnOnce(&Arc<Comm>) -> Result<T>) -> Result<T> {
        let InUse(comm) = &InUse::new(Comm::get(handle)?);
        call(comm).inspect_err(|failure| comm.note(failure))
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

    pub fn ready(&self) -> Result<&Link> {
        self.ensure_ready()?;
        self.link
            .get()
            .ok_or_else(|| Failure::argument("the communicator's init has not succeeded"))
    }

    /// Ends the calls and kernels that have begun, and those that begin while the flag is up.
    pub fn raise_flag(&self, why: Stop) {
        *lock(&self.own_stop) = Some(why);
        for flag in lock(&self.child_flag).iter().chain([&self.flag]) {
            flag.raise(why != Stop::Aborted);
        }
        if let Some(link) = self.link.get() {
            if why != Stop::Interrupted {
                link.stop(why);
            }
            link.slot().bell.ring();
            link.board.header().bell.ring();
        }
        self.device.faults.bell.ring();
        self.device.note_abort_flag();
    }

    pub fn lower_flag(&self) {
        for flag in lock(&self.child_flag).iter().chain([&self.flag]) {
            flag.lower();
        }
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
        }
    }

    pub fn wait_for_kernels(&self) {
        let last = lock(&self.last_kernel).clone();
        last.iter().for_each(Mark::wait);
    }
}

pub(crate) unsafe fn async_error(comm: ncclComm_t, out: *mut ncclResult_t) -> Result {
    let state = Comm::with(comm, |comm| Ok(comm.poll()))?;
    // SAFETY: the C caller's out-pointer.
    unsafe { put(out, "asyncError", state) }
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
