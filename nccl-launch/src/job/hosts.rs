//! The processes of a job, joined without a runtime.

use std::fmt;
use std::sync::{Arc, Mutex};

use nccl::Result;

use super::JobBuilder;
use super::builder::connect;
use super::crew::{Company, Crew};
use super::join::Seat;
use super::membership::Membership;
use super::record::Text;
use crate::{Store, launcher};

/// This process's part in a job that has no devices, from [`JobBuilder::join_hosts`].
///
/// It loads neither NCCL nor CUDA, so ranks whose runtimes are broken or differ can still talk.
/// Ranks watch each other and leave as those of a [`Job`](super::Job) do.
pub struct Hosts {
    seat: Seat,
    crew: Crew,
}

impl JobBuilder {
    /// Joins the job with no runtime and no device, and waits until all ranks have. All ranks must
    /// join in this way.
    ///
    /// # Errors
    ///
    /// Those of [`join`](Self::join) that do not concern a runtime or a device.
    pub fn join_hosts(self) -> Result<Hosts> {
        let settings = self.choices.resolve()?;
        let placement = launcher::discover(&self.overrides)?;
        let (rank, size) = (placement.rank, placement.size);
        let membership = Arc::new(Membership::first(rank, size));
        let (company, found) = if size == 1 {
            let company = Company::Alone {
                placement: Box::new(placement.clone()),
                meeting: Mutex::default(),
            };
            let only = Seat {
                local_rank: 0,
                local_size: 1,
            };
            (company, only)
        } else {
            let (presence, found) = connect(&placement, settings, membership.clone())
                .map_err(|error| error.during(format!("joining as rank {rank} of {size}")))?;
            (Company::Others(presence), found)
        };
        Ok(Hosts {
            seat: Seat {
                local_rank: placement.local_rank.unwrap_or(found.local_rank),
                local_size: placement.local_size.unwrap_or(found.local_size),
            },
            crew: Crew::new(company, membership, Text::of(&placement.host), settings),
        })
    }
}

impl Hosts {
    /// This process's rank, from 0.
    pub fn rank(&self) -> usize {
        self.crew.membership.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.crew.membership.members.len()
    }

    /// This process's number on its host.
    pub fn local_rank(&self) -> usize {
        self.seat.local_rank
    }

    /// The number of ranks on this host.
    pub fn local_size(&self) -> usize {
        self.seat.local_size
    }

    /// Fails if a rank is lost. It does not wait.
    pub fn check(&self) -> Result<()> {
        self.crew.check()
    }

    /// The job's store. See [`Job::store`](super::Job::store).
    pub fn store(&self) -> Result<Store> {
        self.crew.user_store()
    }

    /// Returns the `bytes` of every rank, in the order of ranks.
    ///
    /// # Errors
    ///
    /// As for [`Job::all_gather`](super::Job::all_gather).
    #[track_caller]
    pub fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.crew.all_gather(bytes)
    }
}

impl fmt::Debug for Hosts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Hosts(rank {} of {})", self.rank(), self.size())
    }
}
