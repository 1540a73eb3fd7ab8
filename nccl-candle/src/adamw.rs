use std::any::Any;
use std::collections::HashSet;
use std::fmt;
use std::path::Path;

use candle_core::backprop::GradStore;
use candle_core::{Device, Result, Tensor, Var};
use candle_nn::{Optimizer, VarMap};
use nccl::Config;
use nccl_train::{AdamW, AdamWConfig, Loaded, Metrics, SyncConfig};

use crate::error::{InCandle, invalid};
use crate::norm::check_max_norm;
use crate::port::Contents;
use crate::sync::{Buckets, Nccl};
use crate::variables::{self, Named};
use crate::{GradientSynchronizer, connect};

/// More than any [`AdamWConfig`] takes as text.
const SETTINGS_BYTES: usize = 512;

/// AdamW as in PyTorch, on the mean of all ranks' gradients. All ranks must take each step.
///
/// A variable that no rank has a gradient for is left alone. If any rank has a NaN or an infinity,
/// all skip the step, and [`gradient_norm`](Self::gradient_norm) is not finite. If a rank is lost
/// while the gradients travel, the step fails before it changes a variable.
///
/// With [`SyncConfig::sharded`], each rank keeps only its part of the moments.
///
/// # Errors
///
/// A step fails as [`accumulate`](Self::accumulate) does, if a rank is lost or late, and for a
/// learning rate that [`AdamW::set_learning_rate`] refuses.
pub struct DistributedAdamW {
    adamw: AdamW,
    buckets: Buckets,
    sync: Box<dyn GradientSynchronizer>,
    /// The variables, if `sync` averages their gradients and the buckets have one rank.
    averaged_first: Option<VarMap>,
    /// `Optimizer::set_learning_rate` cannot fail, so the next step checks this.
    learning_rate: f64,
    max_norm: Option<f64>,
}

/// What [`Optimizer::new`] needs to make a [`DistributedAdamW`] of only some variables. That fails as
/// [`DistributedAdamW::for_var_map`] does, and for a variable that has no name.
pub struct DistributedAdamWConfig {
    names: VarMap,
    sync: Box<dyn GradientSynchronizer>,
    settings: AdamWConfig,
}

impl DistributedAdamWConfig {
    /// `names` must hold each variable that is trained: that is how ranks match theirs.
    pub fn new(
        names: &VarMap,
        sync: Box<dyn GradientSynchronizer>,
        settings: &AdamWConfig,
    ) -> Self {
        Self {
            names: names.clone(),
            sync,
            settings: settings.clone(),
        }
    }
}

impl DistributedAdamW {
    /// An optimiser of all float variables of `vars`. All ranks must call it.
    ///
    /// # Errors
    ///
    /// If a setting is out of range or differs between ranks, or their variables differ; without NCCL
    /// the first step finds the latter. A single rank whose variables are on a GPU needs NCCL there,
    /// whatever its back end.
    pub fn for_var_map(
        vars: &VarMap,
        sync: Box<dyn GradientSynchronizer>,
        settings: &AdamWConfig,
    ) -> Result<Self> {
        Self::new(
            vars.all_vars(),
            DistributedAdamWConfig::new(vars, sync, settings),
        )
    }

    /// The synchroniser, for barriers and averages between steps.
    pub fn synchronizer(&mut self) -> &mut dyn GradientSynchronizer {
        &mut *self.sync
    }

    /// Has each step scale the gradients down to a norm of `max`, or with `None` leave them.
    ///
    /// # Errors
    ///
    /// Unless `max` is above zero.
    pub fn set_max_norm(&mut self, max: Option<f64>) -> Result<()> {
        max.map_or(Ok(()), check_max_norm)?;
        self.max_norm = max;
        Ok(())
    }

    /// Adds a micro-batch's gradients to those of the next step. On NCCL it sends nothing; with
    /// another back end all ranks must call it.
    ///
    /// # Errors
    ///
    /// For a gradient whose shape is not its variable's; then none is added. Without NCCL, also as
    /// [`GradientSynchronizer::synchronize`] does.
    pub fn accumulate(&mut self, grads: &GradStore) -> Result<()> {
        self.add(grads, false)
    }

    /// The norm of the last step's mean gradients, before clipping. It is the same on all ranks.
    ///
    /// # Errors
    ///
    /// If no step has been taken, or the last one failed.
    pub fn gradient_norm(&mut self) -> Result<f64> {
        self.buckets.sync.norm().in_candle()
    }

    /// What the steps' communication has cost, if the back end is NCCL.
    ///
    /// # Errors
    ///
    /// If a step has failed.
    pub fn metrics(&self) -> Result<Option<Metrics>> {
        let metrics = self
            .averaged_first
            .is_none()
            .then(|| self.buckets.sync.metrics());
        metrics.transpose().in_candle()
    }

    /// Has rank 0 write the state to a safetensors file, as [`AdamW::save`] does. All ranks must
    /// call it. The variables are not part of it: use `VarMap::save`.
    ///
    /// # Errors
    ///
    /// On every rank, if the file cannot be written; training can go on. Also if a rank is lost or
    /// late.
    pub fn save(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let writes = self.averaged_first.is_none() || self.sync.rank() == 0;
        let saved = if writes {
            self.adamw.save(&mut self.buckets.sync, path)
        } else {
            Ok(())
        };
        self.on_all_ranks("save", saved.in_candle())
    }

    /// Reads what [`save`](Self::save) wrote, with any back end and number of ranks, as
    /// [`AdamW::load`] does. All ranks must call it. Without NCCL, each reads the file itself.
    ///
    /// # Errors
    ///
    /// On every rank, and with nothing changed, if the file is missing, damaged, of a later version
    /// or of other variables. Also if a rank is lost or late.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<Loaded> {
        // Into a new one, so that no rank changes unless all could read the file.
        let sync = &mut self.buckets.sync;
        let mut adamw = AdamW::new(sync, &AdamWConfig::default()).in_candle()?;
        let loaded = adamw.load(sync, path).in_candle();
        let loaded = self.on_all_ranks("load", loaded)?;
        self.learning_rate = adamw.learning_rate();
        self.adamw = adamw;
        Ok(loaded)
    }

    /// Shares an outcome that `nccl-train` could not, as its communicator had one rank.
    fn on_all_ranks<T>(&mut self, call: &str, outcome: Result<T>) -> Result<T> {
        if self.averaged_first.is_none() {
            return outcome;
        }
        let has_failed = on_any_rank(&mut *self.sync, outcome.is_err());
        let value = outcome?;
        match has_failed? {
            false => Ok(value),
            true => Err(invalid(format!(
                "another rank could not {call} the optimiser's state"
            ))),
        }
    }

    fn add(&mut self, grads: &GradStore, last: bool) -> Result<()> {
        let Some(vars) = &self.averaged_first else {
            return self.buckets.add(grads, last);
        };
        let mut means = GradStore::default();
        for (_, var) in &self.buckets.variables {
            if let Some(grad) = grads.get(var) {
                means.insert(var, grad.clone());
            }
        }
        self.sync.synchronize(vars, &mut means)?;
        self.buckets.add(&means, last)
    }
}

impl Optimizer for DistributedAdamW {
    type Config = DistributedAdamWConfig;

    fn new(vars: Vec<Var>, config: Self::Config) -> Result<Self> {
        let DistributedAdamWConfig {
            names,
            mut sync,
            settings,
        } = config;
        let floats = vars.iter().filter(|var| var.dtype().is_float());
        let mut nameless: HashSet<_> = floats.map(|var| var.id()).collect();
        let mut variables = variables::trainable(&names)?;
        variables.retain(|(_, var)| nameless.remove(&var.id()));
        if !nameless.is_empty() {
            let message = format!(
                "{} of the variables are not in the VarMap that names them",
                nameless.len()
            );
            return Err(invalid(message));
        }
        let (buckets, averaged_first) = match (&*sync as &dyn Any).downcast_ref::<Nccl>() {
            Some(nccl) => (nccl.buckets_for(variables)?, None),
            None => {
                compare_settings(&mut *sync, &settings)?;
                let own = alone(&variables, sync.world_size())?;
                (own.buckets_for(variables)?, Some(names))
            }
        };
        let adamw = AdamW::new(&buckets.sync, &settings).in_candle()?;
        Ok(Self {
            learning_rate: adamw.learning_rate(),
            adamw,
            buckets,
            sync,
            averaged_first,
            max_norm: None,
        })
    }

    fn step(&mut self, grads: &GradStore) -> Result<()> {
        self.adamw
            .set_learning_rate(self.learning_rate)
            .in_candle()?;
        self.add(grads, true)?;
        let Buckets {
            variables,
            sync,
            port,
        } = &mut self.buckets;
        if let Some(max) = self.max_norm {
            sync.clip_norm(max).in_candle()?;
        }
        let weights: Vec<_> = variables.iter().map(|(_, var)| var.as_tensor()).collect();
        port.write(&weights, Contents::Values, |mut views| {
            self.adamw.step(sync, &mut views).in_candle()
        })?;
        // A sharded step has a collective of its own, whose failure candle would not notice.
        port.synchronize()
    }

    fn learning_rate(&self) -> f64 {
        self.learning_rate
    }

    fn set_learning_rate(&mut self, learning_rate: f64) {
        self.learning_rate = learning_rate;
    }
}

/// A communicator of one for the arithmetic, so that every back end has the same, and one kind of
/// state file. Only a single rank on a GPU needs NCCL for it.
fn alone(variables: &[Named], ranks: usize) -> Result<Nccl> {
    let mut devices = variables.iter().map(|(_, var)| var.device());
    let gpu = devices.find(|device| ranks == 1 && device.is_cuda());
    let device = gpu.cloned().unwrap_or(Device::Cpu);
    let comm = connect::threads(&[device], None, &Config::default())?.remove(0);
    Nccl::new(comm, &SyncConfig::default())
}

/// `nccl-train` compares them only over its own communicator. All that `sync` can do is average.
fn compare_settings(sync: &mut dyn GradientSynchronizer, settings: &AdamWConfig) -> Result<()> {
    let text = format!("{settings:?}");
    let mut own: Vec<_> = text.bytes().map(f32::from).collect();
    own.resize(SETTINGS_BYTES, 0.0);
    let means: Vec<f32> = sync
        .average(&Tensor::new(&*own, &Device::Cpu)?)?
        .to_vec1()?;
    // Of whole numbers that are not all equal, one is at least a half from their mean.
    let differs = |(own, mean): (&f32, f32)| (own - mean).abs() > 0.25;
    match on_any_rank(sync, own.iter().zip(means).any(differs))? {
        false => Ok(()),
        true => Err(invalid(format!(
            "the optimiser's settings differ between ranks; rank {} has {text}",
            sync.rank()
        ))),
    }
}

fn on_any_rank(sync: &mut dyn GradientSynchronizer, holds: bool) -> Result<bool> {
    let share = sync.average(&Tensor::new(f32::from(holds), &Device::Cpu)?)?;
    Ok(share.to_scalar::<f32>()? != 0.0)
}

impl fmt::Debug for DistributedAdamW {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DistributedAdamW")
            .field("sync", &self.sync)
            .field("learning_rate", &self.learning_rate)
            .finish_non_exhaustive()
    }
}

impl fmt::Debug for DistributedAdamWConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DistributedAdamWConfig")
            .field("sync", &self.sync)
            .field("settings", &self.settings)
            .finish_non_exhaustive()
    }
}
