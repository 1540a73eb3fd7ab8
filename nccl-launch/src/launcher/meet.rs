//! Hosting or reaching the job's store.

use std::net::Ipv4Addr;
use std::time::Duration;

use nccl::Result;

use super::endpoint::serve_at;
use super::{Endpoint, Placement, Route, unavailable};
use crate::store::{Store, StoreOptions, StoreServer};

/// Says which job a store at a known port belongs to.
const OWNER: &str = "nccl-rs/1/owner";
/// How long a rank leaves it to rank 0 to set [`OWNER`]. Ours does so as soon as it listens, and a
/// Python one never does.
const OWNER_WAIT: Duration = Duration::from_secs(2);

/// This rank's connection to the job's store.
pub(crate) struct Meeting {
    /// With no prefix.
    pub store: Store,
    /// The server, if this rank hosts it.
    pub server: Option<StoreServer>,
    /// False if the launcher hosts the store. A Python rank 0 counts.
    pub hosted_by_rank_0: bool,
    /// With the secret that is in force.
    pub options: StoreOptions,
    /// Tells the other ranks where the store is, so keep it until all have arrived.
    #[cfg(unix)]
    pub notice: Option<super::folder::Notice>,
}

impl Meeting {
    pub(super) fn at_rank_0(
        store: Store,
        server: Option<StoreServer>,
        options: StoreOptions,
    ) -> Self {
        Self {
            store,
            server,
            hosted_by_rank_0: true,
            options,
            #[cfg(unix)]
            notice: None,
        }
    }
}

/// Hosts the store or connects to it. Any exchange through PMI or PMIx is over when this returns.
pub(crate) fn meet(placement: &Placement, options: &StoreOptions) -> Result<Meeting> {
    match &placement.route {
        Route::Alone => {
            let options = match options.has_secret() {
                true => options.clone(),
                false => options.clone().secret(Some(&fresh_secret()?)),
            };
            let (server, store) = serve_at((Ipv4Addr::LOCALHOST, 0).into(), &options)?;
            Ok(Meeting::at_rank_0(store, Some(server), options))
        }
        Route::Agent(endpoint) => {
            let meeting = Meeting::at_rank_0(endpoint.connect(options)?, None, options.clone());
            Ok(Meeting {
                hosted_by_rank_0: false,
                ..meeting
            })
        }
        Route::Known(endpoint) => at_known_port(placement, endpoint, options),
        #[cfg(unix)]
        Route::Invited { channel, scope } => {
            super::invitation::meet(placement, channel, scope, options)
        }
        #[cfg(not(unix))]
        Route::Invited { .. } => Err(unavailable(
            "on this system a job needs MASTER_ADDR to be set",
        )),
    }
}

fn at_known_port(
    placement: &Placement,
    endpoint: &Endpoint,
    options: &StoreOptions,
) -> Result<Meeting> {
    let Placement {
        rank,
        size,
        identity,
        ..
    } = placement;
    let job = match identity.as_str() {
        "" => format!("a job of {size}"),
        identity => format!("the job {identity}, of {size}"),
    };
    let (server, store) = if *rank == 0 {
        let (server, store) = endpoint.serve(options)?;
        store.set(OWNER, job.as_bytes())?;
        (Some(server), store)
    } else {
        let store = endpoint.connect(options)?;
        if !identity.is_empty() {
            store.wait_for(&[OWNER], OWNER_WAIT.min(options.time_limit()))?;
        }
        let owner = store.compare_set(OWNER, b"", job.as_bytes())?;
        if owner != job.as_bytes() {
            let owner = String::from_utf8_lossy(&owner[..owner.len().min(200)]);
            return Err(unavailable(format!(
                "the store at {endpoint} belongs to {}, and this is rank {rank} of {job}: \
                 give each job its own MASTER_PORT, and all its ranks the same size",
                owner.escape_debug(),
            )));
        }
        (None, store)
    };
    // A Python rank 0 does not go on until every rank has done this.
    store.announce_worker()?;
    Ok(Meeting::at_rank_0(store, server, options.clone()))
}

/// 128 random bits, in hexadecimal.
pub(super) fn fresh_secret() -> Result<String> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes)
        .map_err(|error| unavailable(format!("cannot make a secret: {error}")))?;
    Ok(format!("{:032x}", u128::from_le_bytes(bytes)))
}
