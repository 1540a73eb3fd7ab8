//! What a communicator shares with its streams, its events and the watchdog.

use std::cell::UnsafeCell;
use std::collections::HashMap;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use nccl_sys::{ncclComm_t, ncclSuccess};

use super::Lane;
use super::gate::{Gate, Pass};
use super::recorder::Recorder;
use super::watch::Clocks;
use crate::graph::Dependents;
use crate::memory::Registrations;
use crate::native::{Context, Libs, NcclFailure, Ptr, nccl, spawn};
use crate::op::{Ready, Tally};
use crate::profile::Attached;
use crate::sync::Mutex;
use crate::watchdog::Watchdog;
use crate::{Config, Device, Error, ErrorKind, Result};

pub(crate) struct Core {
    pub gate: Gate<Error>,
    /// To be used only in one of the gate's roles.
    pub handle: Ptr<ncclComm_t>,
    issuer: UnsafeCell<Issuer>,
    pub recorder: Recorder,
    pub ready: Ready,
    /// The device's, one pointer closer.
    libs: Arc<Libs>,
    /// Not the `Device`: a runtime keeps the trails of foreign streams, which hold this.
    context: Arc<Context>,
    pub(super) watchdog: Arc<Watchdog>,
    pub rank: usize,
    pub size: usize,
    /// Equal for the ranks of one communicator.
    pub family: u64,
    /// Also keeps the name alive, to which NCCL holds a pointer.
    pub config: Arc<Config>,
    /// NCCL answers in-progress. It was asked not to, but `NCCL_COMM_BLOCKING` overrides that.
    pub nonblocking: AtomicBool,
    /// The caller inside the gate keeps its own deadline: a split, a shrink or a supervisor.
    pub self_timed: AtomicBool,
    pub needs_approval: AtomicBool,
    /// Grows by one when a split begins, and by one when it ends.
    pub(super) split_edges: AtomicU64,
    /// An op has timed out, and the failure waits for the supervisor's explanation.
    pub(super) explaining: AtomicBool,
    /// NCCL has reported an error, and the failure waits for the supervisor to name a rank.
    pub(super) blaming: AtomicBool,
    /// Revoking or aborting the handle would write to freed memory, so it leaks.
    pub(super) untouchable: AtomicBool,
    pub(super) lanes: Mutex<Vec<Arc<Lane>>>,
    pub(super) clocks: Mutex<Clocks>,
    pub graphs: Dependents,
    pub registrations: Registrations,
}

// SAFETY: `issuer`, the one field that is not `Sync`, is reached only through a `Turn`, of which
// the gate allows one at a time.
unsafe impl Sync for Core {}

/// The state of whoever is inside the gate.
pub(crate) struct Issuer {
    /// The lane of the last op, if the next op there needs no special care; else that of no stream.
    pub shortcut: Arc<Lane>,
    /// Lanes that were the shortcut before, and can be again while it is open.
    pub recent: Vec<Arc<Lane>>,
    pub tally: Tally,
    pub profilers: Attached,
    /// How often each split or shrink was asked for; the key is the excluded ranks.
    pub derivations: HashMap<Vec<i32>, u64>,
}

/// Where a new communicator stands among its ranks.
pub(super) struct Place {
    pub rank: usize,
    pub size: usize,
    pub family: u64,
}

impl Core {
    pub(super) fn new(
        handle: ncclComm_t,
        device: &Device,
        place: Place,
        config: Arc<Config>,
        nonblocking: bool,
    ) -> Self {
        let Place { rank, size, family } = place;
        let issuer = Issuer {
            shortcut: Lane::of_no_stream(),
            recent: Vec::new(),
            tally: Tally::new(size),
            profilers: Attached::default(),
            derivations: HashMap::new(),
        };
        Self {
            gate: Gate::new(),
            handle: Ptr(handle),
            issuer: UnsafeCell::new(issuer),
            recorder: Recorder::new(),
            libs: device.context().libs.clone(),
            ready: Ready::new(device.context(), size),
            context: device.context().clone(),
            watchdog: device.runtime().0.watchdog.clone(),
            blaming: AtomicBool::new(false),
            untouchable: AtomicBool::new(false),
            rank,
            size,
            family,
            config,
            nonblocking: AtomicBool::new(nonblocking),
            self_timed: AtomicBool::new(false),
            needs_approval: AtomicBool::new(false),
            split_edges: AtomicU64::new(0),
            explaining: AtomicBool::new(false),
            lanes: Mutex::default(),
            clocks: Mutex::default(),
            graphs: Dependents::default(),
            registrations: Registrations::default(),
        }
    }

    #[inline]
    pub fn libs(&self) -> &Libs {
        &self.libs
    }

    pub fn context(&self) -> &Context {
        &self.context
    }

    pub fn is_nonblocking(&self) -> bool {
        self.nonblocking.load(Relaxed)
    }

    #[inline]
    pub fn try_turn(&self) -> Option<Turn<'_>> {
        self.gate.try_enter().map(|pass| Turn { core: self, pass })
    }

    /// Waits for the calls of other threads to end. Fails once the communicator has.
    pub fn turn(&self) -> Result<Turn<'_>> {
        self.gate
            .enter()
            .map(|pass| Turn { core: self, pass })
            .ok_or_else(|| self.why_shut())
    }

    pub fn why_shut(&self) -> Error {
        self.gate
            .failure()
            .unwrap_or_else(|| Error::new(ErrorKind::Aborted, "the communicator is closed"))
    }

    /// Reads NCCL's asynchronous error, and fails the communicator if there is one. Returns `false`
    /// if there is no verdict just now.
    pub fn probe(self: &Arc<Self>) -> bool {
        // On a non-blocking communicator the read joins the job that a call is setting up.
        let _pass = match self.is_nonblocking().then(|| self.gate.try_enter()) {
            Some(None) => return self.gate.is_shut(),
            pass => pass,
        };
        let Some(Err(error)) = self.read_state() else {
            return true;
        };
        let error = error.during(self.suspects());
        // The watchdog must not wait for a supervisor. The error stays in NCCL meanwhile, so no
        // op is confirmed.
        if self.config.supervisor.is_none() {
            self.fail(error);
        } else if !self.blaming.swap(true, Relaxed) {
            let (core, cause) = (self.clone(), error.clone());
            if spawn("nccl-blame", move || core.fail_and_blame(cause)).is_err() {
                self.fail(error);
            }
        }
        self.gate.is_shut()
    }

    /// Fails the communicator with an error of NCCL's, or with the supervisor's if it can name the
    /// rank behind it. That can take a second.
    pub fn fail_and_blame(self: &Arc<Self>, error: Error) {
        let deeper = self.config.cause_of(&error, || self.gate.is_shut());
        self.fail(deeper.map_or(error, |deeper| deeper.during(self.suspects())));
    }

    /// Fails the communicator if its supervisor knows of a lost rank.
    pub fn check_peers(self: &Arc<Self>) {
        if let Err(error) = self.config.check_peers() {
            self.fail(error.during(self.suspects()));
        }
    }

    /// Whether NCCL has finished its last call, or its error. `None` if the gate is shut.
    pub fn read_state(&self) -> Option<Result<bool>> {
        // SAFETY: a prober's handle is live.
        self.gate
            .probe(|| unsafe { state_of(self.libs(), self.handle.0) })
    }

    pub fn name(&self) -> String {
        format!("rank {} of {}", self.rank, self.size)
    }
}

/// Whether NCCL has finished the last call on `comm`, or its error.
///
/// # Safety
///
/// `comm` must be live, and no other thread may be reading its state.
pub(super) unsafe fn state_of(libs: &Libs, comm: ncclComm_t) -> Result<bool> {
    let mut state = ncclSuccess;
    // SAFETY: the caller vouches for `comm`, and the out-pointer is valid.
    let failure = match unsafe { nccl!(libs, ncclCommGetAsyncError(comm, &mut state)) } {
        Ok(()) if state == ncclSuccess => return Ok(true),
        Ok(()) => NcclFailure {
            function: "ncclCommGetAsyncError",
            code: Some(state),
        },
        Err(failure) => failure,
    };
    if failure.is_in_progress() {
        Ok(false)
    } else {
        // SAFETY: as above.
        Err(unsafe { libs.explain_on(comm, failure) })
    }
}

/// The right to issue calls on a communicator.
pub(crate) struct Turn<'a> {
    core: &'a Core,
    pass: Pass<'a, Error>,
}

impl Turn<'_> {
    #[inline]
    pub fn handle(&self) -> ncclComm_t {
        self.core.handle.0
    }

    pub fn explain(&self, failure: NcclFailure) -> Error {
        // SAFETY: a caller's handle is live.
        unsafe { self.core.libs().explain_on(self.handle(), failure) }
    }

    /// Like dropping, but returns whether the communicator stayed healthy throughout.
    #[inline]
    pub fn leave(self) -> bool {
        self.pass.leave()
    }
}

impl Deref for Turn<'_> {
    type Target = Issuer;

    #[inline]
    fn deref(&self) -> &Issuer {
        // SAFETY: this is the only `Turn`.
        unsafe { &*self.core.issuer.get() }
    }
}

impl DerefMut for Turn<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Issuer {
        // SAFETY: this is the only `Turn`, and it is borrowed exclusively.
        unsafe { &mut *self.core.issuer.get() }
    }
}
