//! What all ways to make a communicator share. Each runs on a thread that the caller leaves behind at
//! the deadline, and that then aborts whatever it has made.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread;
use std::time::Duration;

use nccl_sys::{ncclComm, ncclComm_t};

use super::core::{Place, Terms, state_of};
use super::{Communicator, Core, Observer};
use crate::backoff::poll_for;
use crate::native::{GroupedAbort, Libs, NcclFailure, Ptr, log, nccl};
use crate::{Config, Device, Error, ErrorKind, Result};

/// How often a thread that waits for a task looks at what else could end the wait.
pub(super) const GLANCE: Duration = Duration::from_millis(10);

/// A handle that only this thread knows, or null. A failed call can leave one too; it is aborted
/// unless it is adopted.
pub(super) struct Newborn<'a> {
    pub comm: ncclComm_t,
    pub device: &'a Device,
}

impl<'a> Newborn<'a> {
    /// Makes `call`, an init or a grow, and waits until its handle is ready or the caller has
    /// `given_up`. Also returns whether NCCL was seen to be non-blocking.
    ///
    /// # Safety
    ///
    /// `call` must write its handle to `slot`, which is null. The slot must outlast the result.
    pub unsafe fn make(
        device: &'a Device,
        config: &Config,
        slot: &AtomicPtr<ncclComm>,
        given_up: &(impl Fn() -> bool + Sync),
        call: impl FnOnce() -> Result<(), NcclFailure>,
    ) -> Result<(Self, bool)> {
        let libs = &device.context().libs;
        let called = if GroupedAbort::is_supported(libs) && !config.is_nonblocking() {
            // In a group, the call only makes the handle, and the end of the group waits for the
            // other ranks. So the handle is known while that waits, and an abort can end it.
            // SAFETY: takes no arguments, and is ended below.
            unsafe { nccl!(libs, ncclGroupStart()) }.map_err(|failure| libs.explain(failure))?;
            let called = call();
            let comm = called.map_or(ptr::null_mut(), |()| slot.load(Ordering::Acquire));
            // SAFETY: the group is open, and nothing else knows the handle.
            called.and(unsafe { end_group_or_abort(device, comm, given_up) }?)
        } else {
            call()
        };
        let comm = slot.load(Ordering::Acquire);
        let newborn = Self { comm, device };
        let nonblocking = newborn.settle(called, config, given_up)?;
        Ok((newborn, nonblocking))
    }

    /// Returns whether the call that made the handle is still in progress.
    fn accept(&self, called: Result<(), NcclFailure>) -> Result<bool> {
        match called {
            Ok(()) => Ok(false),
            Err(failure) if failure.is_in_progress() => Ok(true),
            Err(failure) => {
                // SAFETY: the handle is null or live.
                Err(unsafe { self.device.context().libs.explain_on(self.comm, failure) })
            }
        }
    }

    /// Waits until the handle is ready. Returns whether NCCL was seen to be non-blocking.
    pub fn settle(
        &self,
        called: Result<(), NcclFailure>,
        config: &Config,
        given_up: impl Fn() -> bool,
    ) -> Result<bool> {
        let mut nonblocking = self.accept(called)?;
        if self.comm.is_null() {
            return Err(Error::new(
                ErrorKind::Nccl,
                "NCCL reported success but gave no communicator",
            ));
        }
        let libs = &self.device.context().libs;
        if nonblocking {
            // Older versions keep the pending job in the calling thread, where no other can end it.
            libs.version
                .require(26, "safe support for NCCL_COMM_BLOCKING=0")?;
        }
        let ready = poll_for(config.timeout, || {
            libs.epoch.check()?;
            // SAFETY: the handle is live and this thread's alone.
            let ready = unsafe { state_of(libs, self.comm) }?;
            nonblocking |= !ready;
            match !ready && given_up() {
                true => Err(cancelled()),
                false => Ok(ready),
            }
        })?;
        if ready {
            Ok(nonblocking)
        } else {
            Err(not_all_came(config))
        }
    }

    pub fn place(&self, family: u64) -> Result<Place> {
        let libs = &self.device.context().libs;
        let (mut rank, mut size) = (0, 0);
        // SAFETY: the handle is live and ready, and the out-pointers are valid.
        unsafe {
            self.accept(nccl!(libs, ncclCommUserRank(self.comm, &mut rank)))?;
            self.accept(nccl!(libs, ncclCommCount(self.comm, &mut size)))?;
        }
        if !(0..size).contains(&rank) {
            return Err(Error::new(
                ErrorKind::Nccl,
                format!("NCCL made this rank {rank} of {size}"),
            ));
        }
        Ok(Place {
            rank: rank as usize,
            size: size as usize,
            family,
        })
    }

    /// Destroys a ready handle that nobody wants. An abort would also stop those that it shares
    /// resources with.
    pub fn dismiss(mut self) -> Result<()> {
        let (libs, comm) = (
            &self.device.context().libs,
            std::mem::replace(&mut self.comm, ptr::null_mut()),
        );
        // SAFETY: the handle is live and ready, and nothing else knows it.
        unsafe { nccl!(libs, ncclCommDestroy(comm)) }.map_err(|failure| libs.explain(failure))
    }

    pub fn adopt(
        mut self,
        place: Place,
        config: Arc<Config>,
        terms: Terms,
    ) -> Result<Communicator> {
        let handle = std::mem::replace(&mut self.comm, ptr::null_mut());
        let core = Arc::new(Core::new(handle, self.device, place, config, terms));
        let comm = Communicator {
            core,
            device: self.device.clone(),
            closed: false,
        };
        comm.core.siblings.add(&comm.core);
        if let Some(kin) = &comm.core.kin {
            kin.admit(&comm.core)
                .inspect_err(|failure| comm.core.fail(failure.clone()))?;
        }
        self.device.runtime().0.watchdog.watch(&comm.core)?;
        if let Some(supervisor) = &comm.core.config.supervisor {
            let approves = supervisor.ask(|supervisor| {
                supervisor.attach(Observer::new(&comm.core));
                Ok(supervisor.approves_ops())
            })?;
            comm.core.needs_approval.store(approves, Ordering::Relaxed);
        }
        let (rank, size, device) = (comm.rank(), comm.size(), self.device.ordinal());
        log(move || tracing::info!(rank, size, device, "communicator ready"));
        Ok(comm)
    }
}

impl Drop for Newborn<'_> {
    fn drop(&mut self) {
        let libs = &self.device.context().libs;
        if !self.comm.is_null() && libs.epoch.is_current() {
            // SAFETY: the handle is live, and nothing else knows it.
            let _ = unsafe { nccl!(libs, ncclCommAbort(self.comm)) };
        }
    }
}

/// Ends the group in which `comm` is being made, and returns NCCL's answer. If the caller gives up
/// first, it aborts `comm` and fails.
///
/// # Safety
///
/// The thread must be in that group. `comm` must be null, or a handle that nothing else knows.
unsafe fn end_group_or_abort(
    device: &Device,
    comm: ncclComm_t,
    given_up: &(impl Fn() -> bool + Sync),
) -> Result<Result<(), NcclFailure>> {
    let (context, comm) = (device.context(), Ptr(comm));
    let (running, ended) = channel::<()>();
    let abort_if_given_up = move || {
        let comm = { comm }.0;
        while !comm.is_null() && ended.recv_timeout(10 * GLANCE) == Err(RecvTimeoutError::Timeout) {
            if given_up() {
                // SAFETY: the handle is live, and its one call is a blocking one.
                return unsafe { GroupedAbort::begin(context, comm) }.ok();
            }
        }
        None
    };
    let (called, abort) = thread::scope(|scope| {
        let thread = thread::Builder::new().name("nccl-cancel".to_owned());
        let thread = thread.spawn_scoped(scope, abort_if_given_up);
        // SAFETY: the caller vouches for the group.
        let called = unsafe { end_creating_group(&context.libs) };
        drop(running);
        (called, thread.ok().and_then(|thread| thread.join().ok()?))
    });
    match abort {
        // SAFETY: the handle's one call has returned.
        Some(abort) => unsafe { abort.end() }.and(Err(cancelled())),
        None => Ok(called),
    }
}

/// Its error does not name the group, of which the user knows nothing.
///
/// # Safety
///
/// The thread must be in a group, whose handles must be live.
pub(super) unsafe fn end_creating_group(libs: &Libs) -> Result<(), NcclFailure> {
    let function = "connecting the ranks";
    // SAFETY: the caller vouches for the group.
    unsafe { nccl!(libs, ncclGroupEnd()) }.map_err(|failure| NcclFailure {
        function,
        ..failure
    })
}

fn cancelled() -> Error {
    Error::new(ErrorKind::Aborted, "its caller has given up")
}

pub(super) fn discard(comm: Communicator) {
    comm.core
        .abort("it was ready only after its caller had given up");
}

pub(super) fn not_all_came(config: &Config) -> Error {
    let message = format!(
        "timed out after {:?}; a rank may be missing, have failed, or have been given another id, rank or size",
        config.timeout
    );
    Error::new(ErrorKind::Timeout, message)
}

pub(super) fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
