//! Init, split and shrink. A blocking one cannot be cancelled, so each runs on a thread that is
//! abandoned at the deadline, and that aborts whatever it still makes.

use std::ffi::c_int;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::time::{Duration, Instant};

use nccl_sys::{NCCL_SHRINK_DEFAULT, ncclComm_t, ncclInvalidArgument};

use super::core::{Place, state_of};
use super::{Communicator, Core, Observer};
use crate::backoff::{poll, poll_for};
use crate::memory::open_pool_to_peers;
use crate::native::{NcclFailure, Task, nccl, outlast_new_exit_handlers};
use crate::{Config, Device, Error, ErrorKind, Result, UniqueId};

/// The most ranks in a communicator.
const MAX_RANKS: usize = 1 << 20;
/// How often a thread that waits for a task looks at what else could end the wait.
const GLANCE: Duration = Duration::from_millis(10);

/// Starts ranks of one communicator, a thread each, and waits for them all.
pub(super) fn init(
    ranks: &[(&Device, usize)],
    id: UniqueId,
    size: usize,
    config: &Config,
) -> Result<Vec<Communicator>> {
    let started = Instant::now();
    let config = Arc::new(config.clone());
    let subject = |rank| format!("init of rank {rank} of {size}");
    for &(device, rank) in ranks {
        check_init(device, rank, size, &config).map_err(|error| error.during(subject(rank)))?;
    }
    let start = |&(device, rank): &(&Device, usize)| {
        let (device, config, place) = (
            device.clone(),
            config.clone(),
            Place {
                rank,
                size,
                family: hash((id, device.count_init(id))),
            },
        );
        Task::start(
            "nccl-init",
            move || init_rank(device, id, place, config),
            discard,
        )
    };
    let tasks = ranks.iter().map(start).collect::<Result<Vec<_>>>()?;

    // One rank's error leaves the others waiting, so all are looked at in turn.
    let mut comms: Vec<_> = tasks.iter().map(|_| None).collect();
    let glance = GLANCE / tasks.len() as u32;
    let mut gather = || {
        while let Some(late) = comms.iter().position(Option::is_none) {
            config
                .check_peers()
                .map_err(|error| error.during(subject(ranks[late].1)))?;
            if started.elapsed() >= config.timeout {
                return Err(not_all_came(&config).during(subject(ranks[late].1)));
            }
            for (i, comm) in comms
                .iter_mut()
                .enumerate()
                .filter(|(_, comm)| comm.is_none())
            {
                *comm = tasks[i]
                    .wait(glance)
                    .transpose()
                    .map_err(|error| config.cause_of(&error, || false).unwrap_or(error))
                    .map_err(|error| error.during(subject(ranks[i].1)))?;
            }
        }
        Ok(())
    };
    let gathered = gather();
    let comms = comms.into_iter().flatten().collect::<Vec<_>>();
    if gathered.is_err() {
        comms.iter().for_each(Communicator::abort);
    }
    gathered.map(|()| comms)
}

fn check_init(device: &Device, rank: usize, size: usize, config: &Config) -> Result<()> {
    let libs = &device.context().libs;
    libs.epoch.check()?;
    if !(1..=MAX_RANKS).contains(&size) {
        return Err(Error::invalid(format!(
            "the number of ranks must be from 1 to {MAX_RANKS}"
        )));
    }
    if rank >= size {
        return Err(Error::invalid(format!(
            "the rank must be from 0 to {}",
            size - 1
        )));
    }
    config.to_raw(libs.version).map(drop)
}

fn init_rank(
    device: Device,
    id: UniqueId,
    place: Place,
    config: Arc<Config>,
) -> Result<Communicator> {
    let libs = &device.context().libs;
    device.context().adopt_thread()?;
    open_pool_to_peers(&device)?;
    let mut raw = config.to_raw(libs.version)?;
    // NCCL before 2.22 crashes on a failed init unless this starts as null.
    let mut comm = ptr::null_mut();
    // SAFETY: the pointers are valid, and `config` outlives the communicator.
    let called = unsafe {
        nccl!(
            libs,
            ncclCommInitRankConfig(
                &mut comm,
                place.size as c_int,
                id.to_raw(),
                place.rank as c_int,
                &mut raw
            )
        )
    };
    let newborn = Newborn {
        comm,
        device: &device,
    };
    let nonblocking = newborn.accept(called)?;
    outlast_new_exit_handlers();
    if nonblocking {
        // Older versions keep the pending job in the calling thread, where no other can end it.
        libs.version
            .require(26, "safe support for NCCL_COMM_BLOCKING=0")?;
    }
    newborn.ready(&config)?;
    newborn.adopt(place, config, nonblocking)
}

/// How a communicator is made from its parent.
pub(super) enum Derivation {
    Split {
        color: Option<c_int>,
        key: c_int,
    },
    /// Sorted, and not empty.
    Shrink {
        excluded: Vec<c_int>,
    },
}

pub(super) fn derive(
    parent: &Communicator,
    how: Derivation,
    config: &Config,
) -> Result<Option<Communicator>> {
    let (device, parent) = (parent.device.clone(), &parent.core);
    parent.libs().epoch.check()?;
    let subject = format!("{} on {}", how.name(), parent.name());
    let refuse = |error: Error| error.during(&subject);
    config.to_raw(parent.libs().version).map_err(refuse)?;
    // NCCL may deadlock if the parent has ops outstanding.
    parent.drain().map_err(refuse)?;

    let mut shared = config.clone();
    shared.supervisor = shared
        .supervisor
        .or_else(|| parent.config.supervisor.clone());
    let (core, shared) = (parent.clone(), Arc::new(shared));
    let task = Task::start(
        "nccl-derive",
        move || derive_child(&core, &device, how, shared),
        |child| child.map_or((), discard),
    )?;
    let started = Instant::now();
    loop {
        if let Some(outcome) = task.wait(GLANCE) {
            return outcome.map_err(|error| parent.gate.failure().unwrap_or_else(|| refuse(error)));
        }
        if started.elapsed() >= config.timeout {
            // The call still holds the parent, and only stopping the parent can end it.
            parent.fail(refuse(not_all_came(config)));
        }
        if let Some(failure) = parent.gate.failure() {
            return Err(failure);
        }
    }
}

fn derive_child(
    parent: &Arc<Core>,
    device: &Device,
    how: Derivation,
    config: Arc<Config>,
) -> Result<Option<Communicator>> {
    let libs = parent.libs();
    parent.context().adopt_thread()?;
    let mut raw = config.to_raw(libs.version)?;
    // Under a non-blocking parent, a thread of NCCL's writes this after the call has returned.
    let slot = AtomicPtr::new(ptr::null_mut());
    let mut turn = parent.turn()?;
    parent.self_timed.store(true, Ordering::Relaxed);
    let edge = u64::from(matches!(how, Derivation::Split { .. }));
    parent.split_edges.fetch_add(edge, Ordering::Relaxed);
    let (color, mut excluded) = match &how {
        Derivation::Split { color, .. } => (*color, Vec::new()),
        Derivation::Shrink { excluded } => (None, excluded.clone()),
    };
    let nth = turn
        .derivations
        .entry(excluded.clone())
        .and_modify(|nth| *nth += 1)
        .or_default();
    let family = hash((parent.family, *nth, color, &excluded));
    // If a split fails, NCCL crashes on the ranks that passed NCCL_SPLIT_NOCOLOR. So such a rank
    // makes a communicator of its own, under a color that no other has but by a 2^-31 chance.
    let lone_color = (hash((family, parent.rank)) >> 33) as c_int;
    // SAFETY: the turn keeps the handle live. All pointers stay valid until NCCL has settled or
    // the parent is aborted, and `config` outlives the child.
    let called = unsafe {
        match how {
            Derivation::Split { key, .. } => {
                nccl!(
                    libs,
                    ncclCommSplit(
                        turn.handle(),
                        color.unwrap_or(lone_color),
                        key,
                        slot.as_ptr(),
                        &mut raw
                    )
                )
            }
            Derivation::Shrink { .. } => {
                let (list, count) = (excluded.as_mut_ptr(), excluded.len() as c_int);
                nccl!(
                    libs,
                    ncclCommShrink(
                        turn.handle(),
                        list,
                        count,
                        slot.as_ptr(),
                        &mut raw,
                        NCCL_SHRINK_DEFAULT
                    )
                )
            }
        }
    };
    // Until a child is ready, its parent points at the child's abort flags, and stopping the
    // parent writes to them. NCCL frees them when it refuses the child's config.
    let refused = called.is_err_and(|failure| failure.code == Some(ncclInvalidArgument));
    parent.untouchable.store(refused, Ordering::Release);
    let outcome = match called {
        Err(failure) if !failure.is_in_progress() => Err(turn.explain(failure)),
        // A pending split says success, so the parent is polled whatever the call returned.
        _ => poll(|| {
            parent
                .read_state()
                .unwrap_or_else(|| Err(parent.why_shut()))
        }),
    };
    parent.split_edges.fetch_add(edge, Ordering::Relaxed);
    parent.self_timed.store(false, Ordering::Relaxed);
    drop(turn);
    if let Err(error) = &outcome {
        // Aborting the child frees those flags too, so the parent goes first. That also joins
        // NCCL's thread, which may still put a half-built child in the slot.
        parent.fail_and_blame(
            error
                .clone()
                .during(format!("{} on {}", how.name(), parent.name())),
        );
        let _ = parent.free();
    }
    let newborn = Newborn {
        comm: slot.load(Ordering::Acquire),
        device,
    };
    outcome?;
    newborn.ready(&config)?;
    if matches!(how, Derivation::Split { color: None, .. }) {
        return Ok(None);
    }
    let place = newborn.place(family)?;
    newborn
        .adopt(place, config, parent.is_nonblocking())
        .map(Some)
}

impl Derivation {
    fn name(&self) -> &'static str {
        match self {
            Self::Split { .. } => "split",
            Self::Shrink { .. } => "shrink",
        }
    }
}

/// A handle that only this thread knows, or null. A failed call can leave one too; it is aborted
/// unless it is adopted.
struct Newborn<'a> {
    comm: ncclComm_t,
    device: &'a Device,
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

    fn ready(&self, config: &Config) -> Result<()> {
        if self.comm.is_null() {
            return Err(Error::new(
                ErrorKind::Nccl,
                "NCCL reported success but gave no communicator",
            ));
        }
        let libs = &self.device.context().libs;
        let ready = poll_for(config.timeout, || {
            libs.epoch.check()?;
            // SAFETY: the handle is live and this thread's alone.
            unsafe { state_of(libs, self.comm) }
        })?;
        if ready {
            Ok(())
        } else {
            Err(not_all_came(config))
        }
    }

    fn place(&self, family: u64) -> Result<Place> {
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

    fn adopt(
        mut self,
        place: Place,
        config: Arc<Config>,
        nonblocking: bool,
    ) -> Result<Communicator> {
        let handle = std::mem::replace(&mut self.comm, ptr::null_mut());
        let core = Arc::new(Core::new(handle, self.device, place, config, nonblocking));
        let comm = Communicator {
            core,
            device: self.device.clone(),
            closed: false,
        };
        self.device.runtime().0.watchdog.watch(&comm.core)?;
        if let Some(supervisor) = &comm.core.config.supervisor {
            let approves = supervisor.ask(|supervisor| {
                supervisor.attach(Observer::new(&comm.core));
                Ok(supervisor.approves_ops())
            })?;
            comm.core.needs_approval.store(approves, Ordering::Relaxed);
        }
        tracing::info!(
            rank = comm.rank(),
            size = comm.size(),
            device = self.device.ordinal(),
            "communicator ready"
        );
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

fn discard(comm: Communicator) {
    comm.core
        .abort("it was ready only after its caller had given up");
}

fn not_all_came(config: &Config) -> Error {
    let message = format!(
        "timed out after {:?}; a rank may be missing, have failed, or have been given another id, rank or size",
        config.timeout
    );
    Error::new(ErrorKind::Timeout, message)
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
