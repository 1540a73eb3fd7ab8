//! The processes of a run, their devices, and how they become ranks.

use std::process;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nccl::{Communicator, Config, CtaPolicy, Device, Runtime, Supervisor, UniqueId, Version};
use nccl_launch::Job;
use serde::{Deserialize, Serialize};

use super::Args;
use super::args::Choice;
use super::case::Collective;
use super::environment::{self, group_of};
use super::threads::each;
use crate::emulator;
use crate::exchange::Exchange;
use crate::text::{self, plain};

pub struct Team {
    pub job: Arc<Job>,
    pub runtime: Runtime,
    pub emulated: bool,
    pub devices: Vec<Device>,
    /// The devices of all processes, in the order of ranks.
    pub roster: Vec<Seat>,
    /// This process's place among those of its group, and their number.
    place: usize,
    processes: usize,
}

/// One device, with the keys that nccl-tests writes.
#[derive(Clone, Serialize, Deserialize)]
pub struct Seat {
    pub rank: usize,
    pub group: usize,
    pub pid: u32,
    pub hostname: String,
    pub device: usize,
    pub device_hex: String,
    pub device_info: String,
    pub compute_capability: (u32, u32),
}

/// Fails a communicator when the job loses a process.
struct Watch(Arc<Job>);

impl Supervisor for Watch {
    fn check(&self) -> nccl::Result<()> {
        self.0.check()
    }
}

impl Team {
    pub fn join(args: &Args) -> Result<Self> {
        group_of(0)?;
        let given = environment::device()?;
        let job = given
            .into_iter()
            .fold(Job::builder(), |builder, ordinal| builder.device(ordinal));
        let job = Arc::new(job.join()?);
        let flags = job.gather(&args.shared())?;
        if let Some(odd) = flags.iter().position(|other| *other != flags[0]) {
            bail!("process {odd} was given other flags than process 0");
        }

        let own = args.ranks_per_process();
        let first = given.unwrap_or(job.local_rank() * own);
        let mut runtime = job.runtime().clone();
        if runtime.is_emulated() && runtime.device_count() < first + own {
            runtime = Runtime::emulated(first + own)?;
        }
        let count = runtime.device_count();
        // Slurm can show each task only the GPUs that are its own.
        let first = if given.is_none() && count == own {
            0
        } else {
            first
        };
        let describe = |(i, device): (usize, &Device)| {
            let address = device.pci_bus_id()?.to_lowercase();
            Ok(Seat {
                rank: job.rank() * own + i,
                group: group_of(job.rank())?,
                pid: process::id(),
                hostname: text::hostname(),
                device: device.ordinal(),
                device_hex: plain(address.split('.').next().unwrap_or_default()),
                device_info: device
                    .name()
                    .map_or("unknown".to_owned(), |name| plain(&name)),
                compute_capability: device.compute_capability()?,
            })
        };
        let devices: Vec<_> = runtime
            .devices()
            .into_iter()
            .skip(first)
            .take(own)
            .collect();
        let seats = devices
            .iter()
            .enumerate()
            .map(describe)
            .collect::<Result<Vec<_>>>();
        let seats = seats.and_then(|seats| {
            ensure!(
                seats.len() == own,
                "-t and -g need {} GPUs on this host, but {count} are visible",
                first + own
            );
            Ok(seats)
        });
        let roster = job.gather(&agreed(&job, seats)?)?.concat();
        let group = group_of(job.rank())?;
        let in_group =
            |seats: &[Seat]| seats.iter().filter(|seat| seat.group == group).count() / own;
        Ok(Self {
            place: in_group(&roster[..job.rank() * own]),
            processes: in_group(&roster),
            emulated: emulator::serves(&runtime),
            job,
            runtime,
            devices,
            roster,
        })
    }

    /// The ranks of this process's communicator.
    pub fn ranks(&self) -> usize {
        self.processes * self.devices.len()
    }

    /// With the settings that nccl-tests gives its communicators.
    fn config(&self, args: &Args) -> Config {
        let has = |minor| self.runtime.nccl_version() >= Version::new(2, minor, 0);
        let mut config = Config::default().timeout(match args.timeout {
            Duration::ZERO => Duration::MAX,
            timeout => timeout,
        });
        if let Some(policy) = args.cta_policy {
            config = config
                .cta_policy([CtaPolicy::Default, CtaPolicy::Efficiency, CtaPolicy::Zero][policy]);
        }
        if has(28) {
            config = config.nvlink_centric_scheduling(true);
        }
        if has(30) && args.collective == Choice::One(Collective::SendRecv) {
            config = config.max_p2p_peers(2);
        }
        config
    }

    pub fn connect(&self, args: &Args) -> Result<Vec<Communicator>> {
        let (config, own) = (self.config(args), self.devices.len());
        if self.job.size() == 1 {
            return Ok(Communicator::init_all(&self.devices, &config)?);
        }
        // The job explains the timeouts of a communicator that it makes itself.
        if own == 1 && self.processes == self.job.size() && *self.job.device() == self.devices[0] {
            return Ok(vec![self.job.communicator(&config)?]);
        }
        let made = (self.place == 0)
            .then(|| self.runtime.unique_id())
            .transpose();
        let ids = self
            .job
            .gather(&agreed(&self.job, made.map_err(Into::into))?.map(|id| id.to_string()))?;
        let group = self.roster[self.job.rank() * own].group;
        let leader = self.roster.iter().position(|seat| seat.group == group);
        let id = leader.and_then(|rank| ids[rank / own].as_ref());
        let id: UniqueId = id
            .context("the processes disagree on their groups")?
            .parse()?;
        let config = config.supervisor(Arc::new(Watch(self.job.clone())));
        each(self.devices.iter().enumerate().collect(), |(i, device)| {
            Communicator::init(device, &id, self.place * own + i, self.ranks(), &config)
        })
    }
}

/// Fails on every process if `outcome` is a failure on one, which keeps its own error.
pub fn agreed<T>(job: &Job, outcome: Result<T>) -> Result<T> {
    let verdict = job.verdict(outcome.as_ref()).map(drop);
    let value = outcome?;
    verdict?;
    Ok(value)
}
