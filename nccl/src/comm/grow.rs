//! Adding ranks to a communicator.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering};

use nccl_sys::ncclUniqueId;

use super::core::{Place, Terms};
use super::init::{self, MAX_RANKS, Meeting};
use super::newborn::{Newborn, discard, hash, not_all_came};
use super::{Communicator, Core, Turn};
use crate::native::{Task, nccl, require};
use crate::{Config, Device, Error, ErrorKind, Result, UniqueId};

impl Communicator {
    /// The id for this communicator's next [`grow`](Self::grow). **One** rank makes it, and passes it
    /// to all others, old and new. Until the grow, the call gives the same id again, and the
    /// communicator must not be split.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](ErrorKind::Unsupported) before NCCL 2.29, or if `NCCL_COMM_ID` is set.
    /// [`InvalidArgument`](ErrorKind::InvalidArgument) if this communicator has ever
    /// [shared its resources](Config::split_share). If NCCL fails, this communicator does.
    #[doc(alias = "ncclCommGetUniqueId")]
    pub fn grow_id(&self) -> Result<UniqueId> {
        let ready = || {
            self.core.libs().epoch.check()?;
            require!(self.core.libs(), ncclCommGetUniqueId)?;
            if std::env::var_os("NCCL_COMM_ID").is_some() {
                let message = "NCCL cannot grow a communicator while NCCL_COMM_ID is set";
                return Err(Error::new(ErrorKind::Unsupported, message));
            }
            self.core.drain()
        };
        ready().map_err(|error| self.during("grow_id", error))?;
        // NCCL sends the id to the first and the last rank.
        self.core.call_with_peers("grow_id", |core, turn| {
            turn.expect_active()?;
            turn.expect_never_shared()?;
            if let Some(id) = invitation(turn)? {
                return Ok(id);
            }
            let mut raw = ncclUniqueId::default();
            // SAFETY: the turn keeps the handle live, and the out-pointer is valid.
            let called =
                unsafe { nccl!(core.libs(), ncclCommGetUniqueId(turn.handle(), &mut raw)) };
            turn.settle(called)?;
            let id = UniqueId::from_raw(raw);
            turn.invitation = Some((id, core.split_edges.load(Ordering::Relaxed)));
            Ok(id)
        })
    }

    /// Makes a communicator of `size` ranks: these, which keep their numbers, and new ones, which
    /// call [`init_grown`](Self::init_grown). `id` is from [`grow_id`](Self::grow_id).
    ///
    /// All ranks must call it, each on its own thread. It first waits for the ops queued here, and
    /// this communicator still works afterwards. The new one has the supervisor of `config` alone, as
    /// this one's does not know the new ranks.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](ErrorKind::Unsupported) before NCCL 2.29.
    /// [`InvalidArgument`](ErrorKind::InvalidArgument) unless `size` is above this communicator's and
    /// at most 1048576, or if it has ever shared its resources. Other failures are as for
    /// [`split`](Self::split).
    #[doc(alias = "ncclCommGrow")]
    pub fn grow(&self, id: &UniqueId, size: usize, config: &Config) -> Result<Self> {
        let parent = &self.core;
        let subject = format!("grow on {}", parent.name());
        let ready = || {
            parent.libs().epoch.check()?;
            require!(parent.libs(), ncclCommGrow)?;
            parent.expect_not_approving()?;
            if size <= parent.size || size > MAX_RANKS {
                return Err(Error::invalid(format!(
                    "the new size is {size}, but must be above {} and at most {MAX_RANKS}",
                    parent.size
                )));
            }
            config.to_raw(parent.libs().version)?;
            parent.drain_with_kin()
        };
        ready().map_err(|error| error.during(&subject))?;
        let (core, device) = (parent.clone(), self.device.clone());
        let (id, shared) = (*id, Arc::new(config.clone()));
        let work = move || grow_child(&core, &device, id, size, shared);
        let task = Task::start("nccl-grow", work, discard)?;
        parent.await_task(&task, &subject, config.timeout, || not_all_came(config))
    }

    /// Joins a communicator that [`grow`](Self::grow)s to `size` ranks. `rank` must be one of the new
    /// ones, so at least the old size.
    ///
    /// # Errors
    ///
    /// [`Unsupported`](ErrorKind::Unsupported) before NCCL 2.29; others as for [`init`](Self::init).
    #[doc(alias = "ncclCommGrow")]
    pub fn init_grown(
        device: &Device,
        id: &UniqueId,
        rank: usize,
        size: usize,
        config: &Config,
    ) -> Result<Self> {
        init::init_one(device, rank, Meeting::Grow(*id), size, config)
    }
}

pub(super) fn family(id: UniqueId) -> u64 {
    hash(("grow", id))
}

/// The id that this rank has made, if any.
fn invitation(turn: &Turn<'_>) -> Result<Option<UniqueId>> {
    match turn.invitation {
        // The id holds the number of children so far, and the other ranks have been sent it.
        Some((_, edges)) if edges != turn.core().split_edges.load(Ordering::Relaxed) => {
            Err(Error::invalid(
                "the communicator was split after grow_id, so NCCL can no longer grow it",
            ))
        }
        invitation => Ok(invitation.map(|(id, _)| id)),
    }
}

fn grow_child(
    parent: &Arc<Core>,
    device: &Device,
    id: UniqueId,
    size: usize,
    config: Arc<Config>,
) -> Result<Communicator> {
    let libs = parent.libs();
    parent.context().adopt_thread()?;
    let mut raw = config.to_raw(libs.version)?;
    let mut turn = parent.turn()?;
    turn.expect_never_shared()?;
    let own = invitation(&turn)?;
    if own.is_some_and(|own| own != id) {
        return Err(Error::invalid(
            "the id is not the one that grow_id gave on this rank",
        ));
    }
    turn.invitation = None;
    // Only the rank that made the id passes it to NCCL.
    let own = own.map(UniqueId::to_raw);
    let own = own.as_ref().map_or(ptr::null(), ptr::from_ref);
    // For a non-blocking child, a thread of NCCL's writes this again, and reads the parent, until the
    // child is ready or aborted.
    let slot = AtomicPtr::new(ptr::null_mut());
    parent.self_timed.store(true, Ordering::Relaxed);
    // SAFETY: the turn outlasts the call, and `config` the child.
    let call = || unsafe {
        nccl!(
            libs,
            ncclCommGrow(
                turn.handle(),
                size as c_int,
                own,
                -1,
                slot.as_ptr(),
                &mut raw
            )
        )
    };
    let given_up = || parent.gate.is_shut();
    // SAFETY: the call writes to the slot, which outlasts the newborn.
    let made = unsafe { Newborn::make(device, &config, &slot, &given_up, call) };
    let (newborn, nonblocking) = made.inspect_err(|error| {
        parent.fail_and_blame(error.clone().during(format!("grow on {}", parent.name())));
    })?;
    parent.self_timed.store(false, Ordering::Relaxed);
    drop(turn);
    let place = Place {
        rank: parent.rank,
        size,
        family: family(id),
    };
    let terms = Terms::new(&config, nonblocking || parent.is_forced_nonblocking());
    newborn.adopt(place, config, terms)
}
