//! What all ways to make a communicator share. A blocking one cannot be cancelled, so each runs on a
//! thread that is abandoned at the deadline, and that aborts whatever it still makes.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use nccl_sys::ncclComm_t;

use super::core::{Place, Terms, state_of};
use super::{Communicator, Core, Observer};
use crate::backoff::poll_for;
use crate::native::{NcclFailure, log, nccl};
use crate::{Config, Device, Error, ErrorKind, Result};

/// How often a thread that waits for a task looks at what else could end the wait.
pub(super) const GLANCE: Duration = Duration::from_millis(10);

/// A handle that only this thread knows, or null. A failed call can leave one too; it is aborted
/// unless it is adopted.
pub(super) struct Newborn<'a> {
    pub comm: ncclComm_t,
    pub device: &'a Device,
}

impl Newborn<'_> {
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
    pub fn settle(&self, called: Result<(), NcclFailure>, config: &Config) -> Result<bool> {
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
            Ok(ready)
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
