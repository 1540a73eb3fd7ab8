//! Registering windows, which waits for the other ranks.

use std::ops::Range;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::time::{Duration, Instant};

use super::registration::{Handle, registrable_range};
use super::{Allocation, WindowPlace};
use crate::backoff::{poll, poll_for};
use crate::comm::Core;
use crate::native::{Ptr, Task, nccl, require};
use crate::{AnyElement, Communicator, DeviceBuffer, Error, ErrorKind, Result, WindowFlags};

/// How often a waiting registration looks for a failure.
const GLANCE: Duration = Duration::from_millis(20);

/// [`Communicator::register_window`] for several ranks from one thread. Each communicator may
/// appear once. All are checked before NCCL sees any.
///
/// # Safety
///
/// As for [`Communicator::register_window`].
pub unsafe fn register_windows<'a, T: AnyElement>(
    ranks: impl IntoIterator<Item = (&'a Communicator, &'a mut DeviceBuffer<T>)>,
    flags: WindowFlags,
) -> Result<()> {
    let mut requests = Vec::new();
    for (comm, buffer) in ranks {
        let request = Request::new(&comm.core, buffer, flags, &requests);
        requests.push(request.map_err(|error| blame(&comm.core, error))?);
    }
    for request in &requests {
        request
            .settle()
            .map_err(|error| blame(&request.core, error))?;
    }
    // The call waits for the other ranks with no deadline, so each gets a thread.
    let started = Instant::now();
    let mut tasks = Vec::new();
    for request in requests {
        let core = request.core.clone();
        let task = Task::start("nccl-window", move || request.register(), drop);
        tasks.push((core, task));
    }
    let outcomes = tasks
        .into_iter()
        .map(|(core, task)| task.and_then(|task| outcome_of(&core, &task, started)));
    // All are waited for, so that none is left without a deadline.
    outcomes.collect::<Vec<_>>().into_iter().collect()
}

fn blame(core: &Core, error: Error) -> Error {
    error.during(format!("register_window on {}", core.name()))
}

fn outcome_of(core: &Arc<Core>, task: &Task<()>, started: Instant) -> Result<()> {
    loop {
        if let Some(outcome) = task.wait(GLANCE) {
            return outcome;
        }
        if started.elapsed() >= core.config.timeout {
            core.fail(blame(core, late(core, "not all ranks had called it")));
        }
        if let Some(failure) = core.gate.failure() {
            return Err(failure);
        }
    }
}

fn late(core: &Core, symptom: &str) -> Error {
    let message = format!("timed out, as after {:?} {symptom}", core.config.timeout);
    Error::new(ErrorKind::Timeout, message)
}

/// One rank's registration. It holds the memory, since its thread may be abandoned.
struct Request {
    core: Arc<Core>,
    memory: Allocation,
    range: Range<usize>,
    flags: WindowFlags,
}

impl Request {
    fn new<T: AnyElement>(
        core: &Arc<Core>,
        buffer: &DeviceBuffer<T>,
        flags: WindowFlags,
        earlier: &[Self],
    ) -> Result<Self> {
        let libs = core.libs();
        require!(libs, ncclCommWindowRegister)?;
        flags.expect_known_to(libs.version)?;
        let range = registrable_range(core, buffer)?;
        if WindowPlace::find(core, buffer.allocation.ptr.0, range.len()).is_some() {
            return Err(Error::invalid("the buffer is a window already"));
        }
        if earlier.iter().any(|other| Arc::ptr_eq(&other.core, core)) {
            return Err(Error::invalid("the communicator appears twice"));
        }
        Ok(Self {
            core: core.clone(),
            memory: buffer.allocation.share(),
            range,
            flags,
        })
    }

    /// Waits for what must come before the window exists.
    fn settle(&self) -> Result<()> {
        let core = &self.core;
        // Peers may write as soon as the call returns, so earlier writes must have run.
        self.memory.stream.synchronize()?;
        core.drain()?;
        // Each rank places the window in its own copy of a shared address space, and multicast
        // needs them to choose alike. So dropped windows must have left it.
        let gone = || {
            let failure = core.gate.failure();
            failure.map_or(Ok(!core.registrations.has_retired_window()), Err)
        };
        if !poll_for(core.config.timeout, gone)? {
            core.fail(late(core, "the stream of a dropped window was still busy"));
            return Err(core.why_shut());
        }
        Ok(())
    }

    fn register(self) -> Result<()> {
        let (core, libs) = (&self.core, self.core.libs());
        core.context().adopt_thread()?;
        // On a non-blocking communicator, a thread of NCCL's writes this after the call.
        let slot = AtomicPtr::new(ptr::null_mut());
        let turn = core.turn().map_err(|error| blame(core, error))?;
        self.memory.outlive_registration(core);
        core.self_timed.store(true, Ordering::Relaxed);
        let (start, bytes) = (self.memory.ptr.0.cast(), self.range.len());
        // SAFETY: the turn keeps the handle live, and the memory outlives the registration. The
        // slot stays until NCCL has settled or is aborted.
        let called = unsafe {
            nccl!(
                libs,
                ncclCommWindowRegister(turn.handle(), start, bytes, slot.as_ptr(), self.flags.0)
            )
        };
        let outcome = match called {
            Err(failure) if !failure.is_in_progress() => Err(turn.explain(failure)),
            // A pending call says success, so the state is polled whatever it returned.
            _ => poll(|| core.read_state().unwrap_or_else(|| Err(core.why_shut()))),
        };
        core.self_timed.store(false, Ordering::Relaxed);
        if let Err(error) = outcome {
            drop(turn);
            core.fail_and_blame(blame(core, error));
            // This joins NCCL's thread, which may still write the slot.
            let _ = core.free();
            return Err(core.why_shut());
        }
        let raw = Ptr(slot.load(Ordering::Acquire));
        if raw.0.is_null() {
            let message = "NCCL makes no windows on this communicator; they need GPUs that all reach each other directly, CUDA's virtual memory management, and NCCL_WIN_ENABLE not to be 0";
            return Err(blame(core, Error::new(ErrorKind::Unsupported, message)));
        }
        let symmetric = self.flags.contains(WindowFlags::SYMMETRIC);
        let window = Handle::Window { raw, symmetric };
        core.registrations.add(self.range.clone(), window);
        Ok(())
    }
}
