use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use candle_core::{Device, DeviceLocation, Error, Result};
use nccl::{Communicator, Config, Runtime};
use nccl_launch::{HostJob, Job};
use nccl_train::SyncConfig;

use super::{CpuStaging, GradientSynchronizer, Nccl, Single};
use crate::error::{InCandle, invalid};

/// Ranks as threads have a channel for each pair.
const MAX_THREADS: usize = 1024;

/// How gradients travel. It parses from `single`, `cpu-staging` or `nccl`, in any letter case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// [`Single`]: there is one rank.
    Single,
    /// [`CpuStaging`]: through host memory.
    CpuStaging,
    /// [`Nccl`]: on NCCL, or on its emulator for CPU tensors.
    Nccl,
}

/// Makes a [`GradientSynchronizer`] for each rank.
#[derive(Clone, Debug)]
pub struct Distributed {
    backend: Option<Backend>,
    sync: SyncConfig,
    communicator: Config,
    timeout: Duration,
    runtime: Option<Runtime>,
}

impl Default for Distributed {
    fn default() -> Self {
        Self {
            backend: None,
            sync: SyncConfig::default(),
            communicator: Config::default(),
            timeout: Duration::from_secs(300),
            runtime: None,
        }
    }
}

impl Distributed {
    /// The back end. By default it is `Single` for one rank, and `Nccl` for more.
    pub fn backend(self, backend: Backend) -> Self {
        Self {
            backend: Some(backend),
            ..self
        }
    }

    /// The buckets, compression and sharding of the `Nccl` back end.
    pub fn sync(self, sync: SyncConfig) -> Self {
        Self { sync, ..self }
    }

    /// The communicator's settings, for the `Nccl` back end. Its timeout is replaced by
    /// [`timeout`](Self::timeout), and `watch_each_op` is turned on.
    pub fn communicator(self, communicator: Config) -> Self {
        Self {
            communicator,
            ..self
        }
    }

    /// How long a rank waits for the others: 300 s by default.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The runtime of [`for_devices`](Self::for_devices). By default it is [`Runtime::cuda`] for
    /// CUDA devices, and an emulator for others.
    pub fn runtime(self, runtime: Runtime) -> Self {
        Self {
            runtime: Some(runtime),
            ..self
        }
    }

    /// A rank for each of `devices`, in order, to be moved to a thread each. `Device::Cpu` may repeat.
    ///
    /// # Errors
    ///
    /// For no devices or over 1,024, for `Single` with several, for `Nccl` with a GPU twice or GPUs
    /// beside CPUs, or as [`Communicator::init_all`] fails.
    pub fn for_devices(&self, devices: &[Device]) -> Result<Vec<Box<dyn GradientSynchronizer>>> {
        if !(1..=MAX_THREADS).contains(&devices.len()) {
            return Err(invalid(format!(
                "there must be from 1 to {MAX_THREADS} devices, not {}",
                devices.len()
            )));
        }
        match self.backend_for(devices.len())? {
            Backend::Single => Ok(vec![boxed(Single)]),
            Backend::CpuStaging => Ok(CpuStaging::for_threads(devices.len(), self.timeout)
                .map(boxed)
                .collect()),
            Backend::Nccl => {
                let comms =
                    Communicator::init_all(&self.place(devices)?, &self.config()).in_candle()?;
                comms
                    .into_iter()
                    .map(|comm| Nccl::new(comm, &self.sync).map(boxed))
                    .collect()
            }
        }
    }

    /// This process's rank of `job`. All ranks must call it. For CUDA tensors, use the GPU whose
    /// ordinal is that of [`Job::device`].
    ///
    /// # Errors
    ///
    /// For `Single` with several ranks, or as [`Job::communicator`] fails.
    #[track_caller]
    pub fn for_job(&self, job: &Job) -> Result<Box<dyn GradientSynchronizer>> {
        match self.backend_for(job.size())? {
            Backend::Single => Ok(boxed(Single)),
            Backend::CpuStaging => {
                let store = job.store().in_candle()?.with_timeout(self.timeout);
                CpuStaging::for_processes(store, (job.rank(), job.size()), |own| {
                    job.all_gather(own)
                })
                .map(boxed)
            }
            Backend::Nccl => {
                Nccl::new(job.communicator(&self.config()).in_candle()?, &self.sync).map(boxed)
            }
        }
    }

    /// Like [`for_job`](Self::for_job), for ranks that have no NCCL, on any number of machines. The
    /// back end is `CpuStaging` or `Single`.
    pub fn for_hosts(&self, hosts: &HostJob) -> Result<Box<dyn GradientSynchronizer>> {
        if self.backend == Some(Backend::Nccl) {
            return Err(invalid("the nccl back end needs a Job, with devices"));
        }
        if self.backend_for(hosts.size())? == Backend::Single {
            return Ok(boxed(Single));
        }
        let store = hosts.store().in_candle()?.with_timeout(self.timeout);
        CpuStaging::for_processes(store, (hosts.rank(), hosts.size()), |own| {
            hosts.all_gather(own)
        })
        .map(boxed)
    }

    fn backend_for(&self, ranks: usize) -> Result<Backend> {
        match (self.backend, ranks) {
            (Some(Backend::Single), 2..) => Err(invalid(format!(
                "the single back end would leave the gradients of {ranks} ranks apart; use nccl or cpu-staging"
            ))),
            (Some(backend), _) => Ok(backend),
            (None, 1) => Ok(Backend::Single),
            (None, _) => Ok(Backend::Nccl),
        }
    }

    fn config(&self) -> Config {
        self.communicator
            .clone()
            .timeout(self.timeout)
            .watch_each_op(true)
    }

    fn place(&self, devices: &[Device]) -> Result<Vec<nccl::Device>> {
        let gpus: Vec<_> = devices.iter().filter_map(gpu_of).collect();
        if !gpus.is_empty() && gpus.len() < devices.len() {
            return Err(invalid(
                "the nccl back end takes only CUDA devices or none; cpu-staging takes a mix",
            ));
        }
        let runtime = match &self.runtime {
            Some(runtime) => runtime.clone(),
            None if gpus.is_empty() => Runtime::emulated(devices.len()).in_candle()?,
            None => Runtime::cuda().in_candle()?,
        };
        let ordinal = |rank| gpus.get(rank).copied().unwrap_or(rank);
        (0..devices.len())
            .map(|rank| runtime.device(ordinal(rank)).in_candle())
            .collect()
    }
}

pub(crate) fn gpu_of(device: &Device) -> Option<usize> {
    match device.location() {
        DeviceLocation::Cuda { gpu_id } => Some(gpu_id),
        _ => None,
    }
}

fn boxed(sync: impl GradientSynchronizer + 'static) -> Box<dyn GradientSynchronizer> {
    Box::new(sync)
}

impl FromStr for Backend {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text
            .trim()
            .to_lowercase()
            .replace(['-', '_', ' '], "")
            .as_str()
        {
            "single" => Ok(Self::Single),
            "cpustaging" => Ok(Self::CpuStaging),
            "nccl" => Ok(Self::Nccl),
            _ => Err(invalid(format!(
                "{text:?} is no back end; they are single, cpu-staging and nccl"
            ))),
        }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Single => "single",
            Self::CpuStaging => "cpu-staging",
            Self::Nccl => "nccl",
        })
    }
}
