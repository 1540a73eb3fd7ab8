//! The memory that a communicator knows by address: registered buffers, windows and what its graphs
//! have captured. Such memory is not freed until NCCL and the peers are done with it.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicPtr;

use nccl_sys::{ncclWindow, ncclWindow_t};

use super::captured::{Captured, GraphLife};
use crate::comm::{Core, Turn};
use crate::native::{Ptr, nccl, require};
use crate::sync::{Mutex, lock};
use crate::{AnyElement, Communicator, DeviceBuffer, Error, Result};

/// Those of a failed communicator stay listed, to hold their memory back from its peers' writes.
#[derive(Default)]
pub(crate) struct Registrations {
    pub(super) all: Mutex<Vec<Registration>>,
    /// Where NCCL puts a new window. On a non-blocking communicator its own thread does, even after
    /// the caller has given up.
    pub(super) new_window: AtomicPtr<ncclWindow>,
}

pub(super) struct Registration {
    /// A whole allocation.
    pub(super) range: Range<usize>,
    pub(super) handle: Handle,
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
    pub(super) fn is_captured(&self) -> bool {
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
    pub(super) fn take_last(&self, select: impl Fn(&Registration) -> bool) -> Option<Handle> {
        let mut all = lock(&self.all);
        let index = all.iter().rposition(select)?;
        Some(all.remove(index).handle)
    }

    /// Forgets what graphs have captured at `address`, if NCCL has.
    pub(super) fn forget_ended_captures(&self, address: usize, turn: &mut Turn<'_>) {
        lock(&self.all).retain_mut(|r| match &mut r.handle {
            Handle::Captured { state, .. } if r.range.start == address => !state.has_ended(turn),
            _ => true,
        });
    }
}

impl Core {
    /// # Safety
    ///
    /// `range` must be an allocation from NCCL's allocator that outlives the registration.
    pub(super) unsafe fn register_range(&self, turn: &Turn<'_>, range: Range<usize>) -> Result<()> {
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
