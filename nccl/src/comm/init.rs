//! Making communicators from an id.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;
use std::time::Instant;

use super::Communicator;
use super::core::Place;
use super::newborn::{GLANCE, Newborn, discard, hash, not_all_came};
use crate::memory::open_pool_to_peers;
use crate::native::{Task, nccl, outlast_new_exit_handlers};
use crate::{Config, Device, Error, Result, UniqueId};

/// The most ranks in a communicator.
pub(crate) const MAX_RANKS: usize = 1 << 20;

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
