//! Registering windows, which waits for the other ranks.

use std::ops::Range;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::{ptr, thread};

use super::registration::{Handle, registrable_range};
use super::{Allocation, WindowPlace};
use crate::backoff::poll_for;
use crate::comm::{Core, Turn};
use crate::native::{Ptr, nccl, require};
use crate::{AnyElement, Communicator, DeviceBuffer, Error, ErrorKind, Result, WindowFlags};

/// [`Communicator::register_window`] for several ranks from one thread. Each communicator may
/// appear once. All are checked before NCCL sees any, and if NCCL fails one, all fail.
///
/// # Errors
///
/// Those of [`Communicator::register_window`]. [`InvalidArgument`](ErrorKind::InvalidArgument) if a
/// communicator appears twice.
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
    let cores: Vec<_> = requests
        .iter()
        .map(|request| request.core.clone())
        .collect();
    // The ranks wait for each other inside NCCL, so the failure of one must end the others' calls.
    let fail_all = |error: &Error| cores.iter().for_each(|core| core.fail(error.clone()));
    thread::scope(|scope| {
        let start = |request: Request| {
            let register = || match request.register() {
                Err(error) if error.is_fatal() => Err(error).inspect_err(fail_all),
                outcome => outcome,
            };
            let thread = thread::Builder::new().name("nccl-window".to_owned());
            thread.spawn_scoped(scope, register).map_err(|why| {
                let message = format!("a thread to register a window cannot start: {why}");
                Error::new(ErrorKind::OutOfMemory, message)
            })
        };
        let threads: Result<Vec<_>> = requests.into_iter().map(start).collect();
        let mut threads = threads.inspect_err(fail_all)?.into_iter();
        threads.try_for_each(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic)))
    })
}

fn blame(core: &Core, error: Error) -> Error {
    error.during(format!("register_window on {}", core.name()))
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
        // A suspended communicator is refused before any rank has started.
        drop(core.turn()?);
        // Each rank places the window in its own copy of a shared address space, and multicast
        // needs them to choose alike. So dropped windows must have left it, unless all stay.
        let gone = || {
            let failure = core.gate.failure();
            failure.map_or(Ok(!core.registrations.has_retired_window()), Err)
        };
        if !core.is_borrowed() && !poll_for(core.config.timeout, gone)? {
            let message = format!(
                "timed out, as after {:?} the stream of a dropped window was still busy",
                core.config.timeout
            );
            core.fail(Error::new(ErrorKind::Timeout, message));
            return Err(core.why_shut());
        }
        Ok(())
    }

    fn register(self) -> Result<()> {
        let core = self.core.clone();
        core.call_with_peers("register_window", move |_, turn| self.call(turn))
    }

    fn call(self, turn: &mut Turn<'_>) -> Result<()> {
        turn.expect_active()?;
        let (core, slot) = (&self.core, &self.core.registrations.new_window);
        self.memory.outlive_registration(core);
        slot.store(ptr::null_mut(), Ordering::Release);
        let (start, bytes, flags) = (self.memory.ptr.0.cast(), self.range.len(), self.flags.0);
        let comm = turn.handle();
        // SAFETY: the turn keeps the handle live, the memory outlives the registration, and the
        // slot the handle.
        turn.call(|| unsafe {
            nccl!(
                core.libs(),
                ncclCommWindowRegister(comm, start, bytes, slot.as_ptr(), flags)
            )
        })
        .map_err(|error| error.fatal(true))?;
        let raw = Ptr(slot.load(Ordering::Acquire));
        if raw.0.is_null() {
            let message = "NCCL makes no windows on this communicator; they need GPUs that all reach each other directly, CUDA's virtual memory management, and NCCL_WIN_ENABLE not to be 0";
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let symmetric = self.flags.contains(WindowFlags::SYMMETRIC);
        let window = Handle::Window { raw, symmetric };
        core.registrations.add(self.range.clone(), window);
        Ok(())
    }
}
