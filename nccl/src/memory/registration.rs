//! The memory that a communicator knows by address: registered buffers, windows and what its graphs
//! have captured. Such memory is not freed until NCCL and the peers are done with it.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicPtr;

use nccl_sys::{ncclWindow, ncclWindow_t};

use super::captured::{Captured, GraphLife};
use crate::comm::{Core, State, Turn};
use crate::native::{Ptr, log, nccl, require};
use crate::sync::{Mutex, lock};
use crate::{AnyElement, Communicator, DeviceBuffer, Error, Result, Version};

/// NCCL's allocator rounds each mapping up to a multiple of this.
const GRANULE: usize = 2 << 20;

/// Those of a failed communicator stay listed, to hold their memory back from its peers' writes.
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

pub(super) enum Handle {
    /// Null if NCCL chose not to register.
    Buffer(Ptr<*mut c_void>),
    Window {
        raw: Ptr<ncclWindow_t>,
        symmetric: bool,
    },
    /// NCCL keeps the handle. It can show `registrable` memory to the other GPUs of a host, and any
    /// memory to a network card.
    Captured { registrable: bool, state: Captured },
}

impl Handle {
    fn is_captured(&self) -> bool {
        matches!(self, Self::Captured { .. })
    }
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

    fn any_at(&self, address: usize, select: impl Fn(&Handle) -> bool) -> bool {
        lock(&self.all)
            .iter()
            .any(|r| r.range.start == address && select(&r.handle))
    }

    pub(super) fn has(&self, address: usize) -> bool {
        self.any_at(address, |_| true)
    }

    /// Whether the peers may have been given the address outside a window.
    pub(super) fn may_have_shown(&self, address: usize) -> bool {
        self.any_at(address, |handle| match handle {
            Handle::Buffer(raw) => !raw.0.is_null(),
            Handle::Window { .. } => false,
            Handle::Captured { .. } => true,
        })
    }

    pub(super) fn add_captured(&self, range: Range<usize>, registrable: bool, graph: &GraphLife) {
        let mut all = lock(&self.all);
        let known = all.iter_mut().find_map(|r| match &mut r.handle {
            Handle::Captured { state, .. } if r.range == range => Some(state),
            _ => None,
        });
        match known {
            Some(state) => state.add(graph),
            None => {
                let state = Captured::InGraphs(vec![Arc::downgrade(graph)]);
                drop(all);
                self.add(range, Handle::Captured { registrable, state });
            }
        }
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

    /// Removes the newest of those that `select` picks.
    fn take_last(&self, select: impl Fn(&Registration) -> bool) -> Option<Handle> {
        let mut all = lock(&self.all);
        let index = all.iter().rposition(select)?;
        Some(all.remove(index).handle)
    }

    /// Forgets what graphs have captured at `address`, if NCCL has.
    fn forget_ended_captures(&self, address: usize, turn: &mut Turn<'_>) {
        lock(&self.all).retain_mut(|r| match &mut r.handle {
            Handle::Captured { state, .. } if r.range.start == address => !state.has_ended(turn),
            _ => true,
        });
    }
}

impl Core {
    /// Ends the registrations of the idle allocation at `address`. Returns `false` if that must wait:
    /// for another thread's call, for NCCL to forget a graph, or for the teardown of a communicator
    /// that takes no more calls. A registration that is left after `true` never ends.
    pub(super) fn try_deregister(&self, address: usize) -> bool {
        let at_address = |r: &Registration| r.range.start == address;
        if self.gate.state().is_final() {
            let failed = self.gate.failure().is_some();
            let fate = match failed && !self.is_borrowed() {
                true => self.fate_of_siblings(),
                false => Some(State::Freed),
            };
            // What is still registered with a borrowed communicator stays so.
            let ended = |r: &Registration| !self.is_borrowed() || !failed && r.handle.is_captured();
            if fate == Some(State::Freed) {
                lock(&self.registrations.all).retain(|r| !(at_address(r) && ended(r)));
            }
            return fate.is_some();
        }
        let Some(mut turn) = self.turn_if_free() else {
            return false;
        };
        // The owner of a borrowed communicator may be calling it just now.
        if !self.is_borrowed() {
            let select = |r: &Registration| at_address(r) && !r.handle.is_captured();
            // SAFETY: the memory is idle.
            unsafe { self.deregister_while_healthy(&turn, select) };
        }
        self.registrations.forget_ended_captures(address, &mut turn);
        !self.registrations.has(address)
    }

    /// Ends the registered buffers and windows of a healthy communicator that is closing.
    ///
    /// # Safety
    ///
    /// All its ops must have ended.
    pub(crate) unsafe fn end_registrations(&self, turn: &Turn<'_>) {
        // SAFETY: the caller vouches that the memory is idle.
        unsafe { self.deregister_while_healthy(turn, |r| !r.handle.is_captured()) };
    }

    /// A healthy communicator waits for each peer's answer. It stops at a failure, since the abort
    /// flag would cut the requests short.
    ///
    /// # Safety
    ///
    /// No op may be using the memory that `select` picks.
    unsafe fn deregister_while_healthy(
        &self,
        turn: &Turn<'_>,
        select: impl Fn(&Registration) -> bool,
    ) {
        while self.gate.failure().is_none()
            && let Some(handle) = self.registrations.take_last(&select)
        {
            // SAFETY: the caller vouches for the memory.
            unsafe { self.deregister(turn, &handle) };
        }
    }

    /// Whether NCCL's teardown would end `handle` through state that it has just freed.
    fn must_deregister(&self, handle: &Handle) -> bool {
        let version = self.libs().version;
        match *handle {
            _ if version.minor() < 23 => false,
            Handle::Buffer(raw) => !raw.0.is_null(),
            Handle::Window { .. } => version < Version::new(2, 29, 7),
            Handle::Captured { registrable, .. } => registrable,
        }
    }

    /// How many registrations must be ended before a failed communicator is freed.
    pub(crate) fn registrations_to_end(&self) -> usize {
        let all = lock(&self.registrations.all);
        all.iter()
            .filter(|r| self.must_deregister(&r.handle))
            .count()
    }

    /// Takes over NCCL's own registrations of captured memory. NCCL would otherwise end them under the
    /// abort flag while its sockets are still open.
    ///
    /// # Safety
    ///
    /// The handle must not have been freed.
    pub(crate) unsafe fn register_captured_buffers(&self, turn: &Turn<'_>) {
        let captured: Vec<_> = (lock(&self.registrations.all).iter())
            .filter(|r| {
                matches!(
                    r.handle,
                    Handle::Captured {
                        registrable: true,
                        ..
                    }
                )
            })
            .map(|r| r.range.clone())
            .collect();
        for range in captured {
            // A graph's registration covers the whole mapping, and NCCL picks the first that is large
            // enough. So a range that the user has registered too would find only the user's.
            let mapping = range.start..range.start + range.len().next_multiple_of(GRANULE);
            for range in [range, mapping] {
                // SAFETY: the list holds the memory back until the communicator is freed. If NCCL's
                // allocator has not rounded it up, NCCL refuses the larger range or never uses it.
                let _ = unsafe { self.register_range(turn, range) };
            }
        }
    }

    /// Ends those registrations of a failed communicator. They stay listed.
    ///
    /// # Safety
    ///
    /// The handle must not have been freed, its kernels must have ended, and this must be done once.
    pub(crate) unsafe fn deregister_buffers(&self, turn: &Turn<'_>) {
        let buffers: Vec<_> = (lock(&self.registrations.all).iter().rev())
            .filter(|r| self.must_deregister(&r.handle))
            .filter_map(|r| match r.handle {
                Handle::Buffer(raw) => Some(Handle::Buffer(raw)),
                Handle::Window { raw, symmetric } => Some(Handle::Window { raw, symmetric }),
                Handle::Captured { .. } => None,
            })
            .collect();
        for handle in buffers {
            // SAFETY: the caller vouches for the kernels.
            unsafe { self.deregister(turn, &handle) };
        }
    }

    /// # Safety
    ///
    /// `range` must be an allocation from NCCL's allocator that outlives the registration.
    unsafe fn register_range(&self, turn: &Turn<'_>, range: Range<usize>) -> Result<()> {
        // NCCL can succeed without writing the handle.
        let (start, mut raw) = (
            ptr::with_exposed_provenance_mut(range.start),
            ptr::null_mut(),
        );
        // SAFETY: the turn keeps the handle live, and the caller vouches for the memory.
        unsafe {
            nccl!(
                self.libs(),
                ncclCommRegister(turn.handle(), start, range.len(), &mut raw)
            )
        }
        .map_err(|failure| turn.explain(failure).fatal(false))?;
        self.registrations.add(range, Handle::Buffer(Ptr(raw)));
        Ok(())
    }

    /// # Safety
    ///
    /// No op may be using the memory.
    unsafe fn deregister(&self, turn: &Turn<'_>, handle: &Handle) {
        let (libs, comm) = (self.libs(), turn.handle());
        // SAFETY: the turn keeps the communicator live, whose registration this is.
        let called = unsafe {
            match *handle {
                Handle::Buffer(raw) if !raw.0.is_null() => {
                    nccl!(libs, ncclCommDeregister(comm, raw.0))
                }
                Handle::Window { raw, .. } => nccl!(libs, ncclCommWindowDeregister(comm, raw.0)),
                _ => Ok(()),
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
    /// peer may still be writing, so [`recover`](crate::Stream::recover) requires that the buffer has
    /// been dropped.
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
            let registered = |handle: &Handle| !handle.is_captured();
            if core.registrations.any_at(range.start, registered) {
                return Ok(());
            }
            // SAFETY: the memory is from NCCL's allocator, and its free waits for the registration.
            unsafe { core.register_range(&turn, range) }?;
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
    let start = buffer.allocation.ptr.0.expose_provenance();
    Ok(start..start + buffer.view().as_bytes().len())
}
