//! A communicator's registered buffers and windows. Each lasts until its allocation is freed or the
//! communicator is, whichever comes first.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::AtomicPtr;

use nccl_sys::{ncclWindow, ncclWindow_t};

use crate::comm::Core;
use crate::native::{Ptr, log, nccl, require};
use crate::sync::{Mutex, lock};
use crate::{AnyElement, Communicator, DeviceBuffer, Error, Result};

/// Changed only under the communicator's turn, or by its freer.
#[derive(Default)]
pub(crate) struct Registrations {
    all: Mutex<Vec<Registration>>,
    /// Where NCCL puts a new window. On a non-blocking communicator its own thread does, even after
    /// the caller has given up.
    pub(super) new_window: AtomicPtr<ncclWindow>,
}

struct Registration {
    /// A whole allocation.
    range: Range<usize>,
    handle: Handle,
    /// The allocation has been dropped, and waits for its stream.
    retired: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Handle {
    /// Null if NCCL chose not to register.
    Buffer(Ptr<*mut c_void>),
    Window {
        raw: Ptr<ncclWindow_t>,
        symmetric: bool,
    },
}

/// Where some memory lies in a window. `raw` is valid under the communicator's turn, for as long as
/// the memory is borrowed.
#[derive(Clone, Copy)]
pub(crate) struct WindowPlace {
    pub raw: Ptr<ncclWindow_t>,
    /// In bytes.
    pub offset: usize,
    pub symmetric: bool,
}

impl WindowPlace {
    /// The window of `core` that holds all `bytes` from `ptr`. No bytes lie in none: their address
    /// may be that of a neighbouring buffer, which they do not keep alive.
    pub fn find(core: &Core, ptr: *const u8, bytes: usize) -> Option<Self> {
        if bytes == 0 || !core.libs().epoch.is_current() {
            return None;
        }
        lock(&core.registrations.all).iter().find_map(|entry| {
            let Handle::Window { raw, symmetric } = entry.handle else {
                return None;
            };
            let offset = ptr.addr().checked_sub(entry.range.start)?;
            (!entry.retired && offset + bytes <= entry.range.len()).then_some(Self {
                raw,
                offset,
                symmetric,
            })
        })
    }
}

impl Registrations {
    pub(super) fn add(&self, range: Range<usize>, handle: Handle) {
        lock(&self.all).push(Registration {
            range,
            handle,
            retired: false,
        });
    }

    pub(super) fn has(&self, address: usize) -> bool {
        lock(&self.all).iter().any(|r| r.range.start == address)
    }

    pub(super) fn retire(&self, address: usize) {
        lock(&self.all)
            .iter_mut()
            .for_each(|r| r.retired |= r.range.start == address);
    }

    pub(super) fn has_retired_window(&self) -> bool {
        lock(&self.all)
            .iter()
            .any(|r| r.retired && matches!(r.handle, Handle::Window { .. }))
    }

    /// Removes those that `select` picks, the newest first.
    fn take(&self, select: impl Fn(&Registration) -> bool) -> Vec<Handle> {
        let mut all = lock(&self.all);
        let mut taken: Vec<_> = all
            .extract_if(.., |r| select(r))
            .map(|r| r.handle)
            .collect();
        taken.reverse();
        taken
    }
}

impl Core {
    /// Deregisters the idle allocation at `address`. Returns `false` if that must wait: for another
    /// thread's call, or for the teardown of a communicator that takes no more calls.
    pub(super) fn try_deregister(&self, address: usize) -> bool {
        // The owner of a borrowed communicator may be calling it just now.
        if self.is_borrowed() {
            return self.gate.is_freed();
        }
        let Some(_turn) = self.turn_if_free() else {
            return self.gate.is_freed();
        };
        for handle in self.registrations.take(|r| r.range.start == address) {
            // SAFETY: the turn keeps the handle live, and the memory is idle.
            unsafe { self.deregister(handle) };
        }
        true
    }

    /// Ends all registrations, or leaves that to NCCL's teardown if ops may still be running. A
    /// borrowed communicator has no teardown here, so they then stay, and their memory leaks.
    ///
    /// # Safety
    ///
    /// The caller must be the freer.
    pub(crate) unsafe fn end_registrations(&self) {
        if self.is_idle() {
            for handle in self.registrations.take(|_| true) {
                // SAFETY: a freer's handle is live, and no op is left to use the memory.
                unsafe { self.deregister(handle) };
            }
        } else if !self.is_borrowed() {
            lock(&self.registrations.all).clear();
        }
    }

    /// # Safety
    ///
    /// The caller must have the live communicator to itself, and no op may be using the memory.
    unsafe fn deregister(&self, handle: Handle) {
        let (libs, comm) = (self.libs(), self.handle.0);
        // SAFETY: the caller vouches for the communicator, whose registration this is.
        let called = unsafe {
            match handle {
                Handle::Buffer(raw) if raw.0.is_null() => Ok(()),
                Handle::Buffer(raw) => nccl!(libs, ncclCommDeregister(comm, raw.0)),
                Handle::Window { raw, .. } => nccl!(libs, ncclCommWindowDeregister(comm, raw.0)),
            }
        };
        if let Err(failure) = called {
            let (rank, error) = (self.rank, libs.explain(failure));
            log(move || tracing::warn!(rank, %error, "deregistering failed"));
        }
    }
}

impl Communicator {
    /// Registers a [`registrable`](DeviceBuffer::registrable) buffer, so that this communicator's
    /// ops can skip NCCL's staging copies. It concerns this rank alone and does not wait. A buffer
    /// that is already registered here, or is a window, stays as it is.
    ///
    /// The registration belongs to the buffer, and ends with it or with the communicator. Peers
    /// access only the views of an op, and only while it runs. But **the ranks must agree** on this
    /// as on counts: where one passes registered buffers to an op, all do. After a failure a
    /// peer may still be writing, so drop the buffer rather than reuse it.
    ///
    /// ```
    /// # use nccl::{Communicator, Config, DeviceBuffer, ReduceOp::Sum, Runtime, Stream};
    /// # let device = Runtime::emulated(1)?.device(0)?;
    /// # let comm = Communicator::init_all(&[device.clone()], &Config::default())?.remove(0);
    /// let mut grads = DeviceBuffer::<f32>::registrable(&Stream::new(&device)?, 1 << 20)?;
    /// comm.register(&mut grads)?;
    /// comm.all_reduce_in_place(&mut grads, Sum).wait()?;
    /// # Ok::<(), nccl::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if the buffer is empty, from another
    /// allocator or on another device; the communicator's failure; or NCCL's own error.
    #[doc(alias = "ncclCommRegister", alias = "ncclCommDeregister")]
    pub fn register<T: AnyElement>(&self, buffer: &mut DeviceBuffer<T>) -> Result<()> {
        let (core, libs) = (&self.core, self.core.libs());
        let register = || -> Result<()> {
            require!(libs, ncclCommRegister)?;
            let range = registrable_range(core, buffer)?;
            let _entered = core.context().enter()?;
            let turn = core.turn()?;
            if core.registrations.has(range.start) {
                return Ok(());
            }
            // NCCL can succeed without writing the handle.
            let (start, mut raw) = (buffer.allocation.ptr.0.cast(), ptr::null_mut());
            // SAFETY: the turn keeps the handle live, and the memory outlives the registration.
            unsafe {
                nccl!(
                    libs,
                    ncclCommRegister(turn.handle(), start, range.len(), &mut raw)
                )
            }
            .map_err(|failure| turn.explain(failure).fatal(false))?;
            core.registrations.add(range, Handle::Buffer(Ptr(raw)));
            buffer.allocation.outlive_registration(core);
            Ok(())
        };
        register().map_err(|error| error.during(format!("register on {}", core.name())))
    }
}

/// The addresses of `buffer`, if `core` can register it.
pub(super) fn registrable_range<T: AnyElement>(
    core: &Core,
    buffer: &DeviceBuffer<T>,
) -> Result<Range<usize>> {
    core.libs().epoch.check()?;
    let device = buffer.stream().device().context();
    core.context()
        .expect_same("the communicator", device, "the buffer")?;
    if buffer.is_empty() {
        return Err(Error::invalid("an empty buffer cannot be registered"));
    }
    if !buffer.allocation.is_registrable() {
        return Err(Error::invalid(
            "the buffer is not from NCCL's allocator; make it with DeviceBuffer::registrable",
        ));
    }
    let start = buffer.allocation.ptr.0.addr();
    Ok(start..start + buffer.view().as_bytes().len())
}
