//! AdamW on the gradients of a `GradientSync`.

mod config;
mod state;

use std::fmt;
use std::sync::Arc;

pub use config::AdamWConfig;
use config::amount;
use nccl::{DataType, DynBuffer, Result, Stream};

use crate::kernels::{AdamWSettings, AdamWSteps, AdamWTensor};
use crate::sync::layout::Layout;
use crate::{GradientSync, Weight, invalid};

/// AdamW, as `torch.optim.AdamW` computes it, on the device.
///
/// If its [`GradientSync`] is [sharded](crate::SyncConfig::sharded), each rank keeps the moments of
/// only its share, updates that share, and gathers the rest. Moments are `f32`, or `f64` for a
/// parameter of `f64`.
///
/// All ranks must start from the same weights, and later change the settings alike. Nothing checks
/// either, and ranks that differ drift apart. Every call that takes the `GradientSync` can also give
/// its final error.
pub struct AdamW {
    layout: Arc<Layout>,
    config: AdamWConfig,
    steps: AdamWSteps,
    /// By parameter.
    states: Vec<State>,
}

struct State {
    /// The first and the second, for this rank's share.
    moments: [DynBuffer; 2],
    weight_decay: f64,
}

impl AdamW {
    /// An optimiser for the parameters of `sync`, and for no other. All ranks must call it, between
    /// steps, and it waits for them.
    ///
    /// # Errors
    ///
    /// On every rank: [`InvalidArgument`](nccl::ErrorKind::InvalidArgument) for a setting that is out
    /// of range or differs between ranks, and [`OutOfMemory`](nccl::ErrorKind::OutOfMemory) if any
    /// rank has no room.
    pub fn new(sync: &GradientSync, config: &AdamWConfig) -> Result<Self> {
        const CALL: &str = "AdamW::new";
        sync.expect_between_steps(CALL)?;
        let made = config.check().and_then(|()| Self::allocate(sync, config));
        sync.ranks().meet(CALL, &config.shared(), made)
    }

    fn allocate(sync: &GradientSync, config: &AdamWConfig) -> Result<Self> {
        let (config, layout) = (config.clone(), sync.layout.clone());
        let state = |index: usize| {
            let data_type = match layout.parameters[index].data_type() {
                DataType::F64 => DataType::F64,
                _ => DataType::F32,
            };
            let len = layout.share_of(index).0.len();
            let zeros = || DynBuffer::zeros_of(sync.stream(), data_type, len);
            Ok(State {
                moments: [zeros()?, zeros()?],
                weight_decay: config.weight_decay,
            })
        };
        Ok(Self {
            states: (0..layout.order.len()).map(state).collect::<Result<_>>()?,
            steps: AdamWSteps::new(&sync.kernels, sync.stream(), layout.order.len())?,
            layout,
            config,
        })
    }

    /// The learning rate of the next step.
    pub fn learning_rate(&self) -> f64 {
        self.config.learning_rate
    }

    /// Sets the learning rate. It sends nothing, and all ranks must set the same.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](nccl::ErrorKind::InvalidArgument) if it is negative or not finite.
    pub fn set_learning_rate(&mut self, rate: f64) -> Result<()> {
        self.config.learning_rate = amount("learning rate", rate)?;
        Ok(())
    }

    /// Gives parameter `index` its own weight decay, such as none for a bias. It sends nothing, and
    /// all ranks must set the same.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](nccl::ErrorKind::InvalidArgument) for a wrong index, or a decay that is
    /// negative or not finite.
    pub fn set_weight_decay(&mut self, index: usize, decay: f64) -> Result<()> {
        let decay = amount("weight decay", decay)?;
        self.layout.parameter(index)?;
        self.states[index].weight_decay = decay;
        Ok(())
    }

    /// Updates `weights`, which are by parameter index and on one stream, with the gradients of
    /// the step that `sync` has just finished. All ranks must call it. It does not wait.
    ///
    /// A parameter for which no rank had a gradient stays as it is, with its moments and its count
    /// of steps. If any gradient is NaN or infinite, all do, on every rank.
    ///
    /// If the step then fails, the weights and moments are garbage, which their streams refuse to
    /// download. To keep them through a failure, wait for the event of
    /// [`finish`](GradientSync::finish) first.
    ///
    /// # Errors
    ///
    /// [`InvalidArgument`](nccl::ErrorKind::InvalidArgument) for weights that do not fit, for
    /// another `sync` than its own, or unless there is a finished step that has not been applied.
    pub fn step(&mut self, sync: &mut GradientSync, weights: &mut [impl Weight]) -> Result<()> {
        self.expect_own(sync)?;
        sync.expect_unapplied()?;
        let stream = sync.expect_writable(weights)?;
        sync.mark_applied();
        sync.irrevocably(|sync| {
            sync.measure()?;
            self.update(sync, weights, &stream)?;
            if sync.config.sharded {
                sync.gather_shares(weights, &stream)?;
            }
            Ok(())
        })
    }

    fn update(
        &mut self,
        sync: &GradientSync,
        weights: &mut [impl Weight],
        stream: &Stream,
    ) -> Result<()> {
        let settings = AdamWSettings {
            lr: self.config.learning_rate,
            beta1: self.config.betas[0],
            beta2: self.config.betas[1],
            eps: self.config.epsilon,
        };
        let (layout, mut refusal) = (&self.layout, None);
        stream.overlap(sync.stream(), |overlap| {
            let tensors = (weights.iter_mut().zip(&mut self.states).enumerate())
                .filter(|(_, (_, state))| !state.moments[0].is_empty())
                .map_while(|(index, (weight, state))| {
                    let (place, (own, in_bucket)) = (&layout.places[index], layout.share_of(index));
                    let mut param = weight.values_mut().slice(own);
                    if stream != sync.stream() {
                        let lent = overlap.lend_mut(param);
                        param = lent.map_err(|error| refusal = Some(error)).ok()?;
                    }
                    let [exp_avg, exp_avg_sq] = state.moments.each_mut().map(DynBuffer::view_mut);
                    Some(AdamWTensor {
                        slot: place.slot,
                        param,
                        grad: sync.buckets[place.bucket].view().slice(in_bucket),
                        exp_avg,
                        exp_avg_sq,
                        weight_decay: state.weight_decay,
                    })
                });
            let (skip, present) = (sync.judge.verdict.skip(), sync.tally.present());
            self.steps.step(&settings, skip, present, tensors)
        })?;
        refusal.map_or(Ok(()), Err)
    }

    fn expect_own(&self, sync: &GradientSync) -> Result<()> {
        if Arc::ptr_eq(&self.layout, &sync.layout) {
            return Ok(());
        }
        Err(invalid(
            "the optimiser was made for another GradientSync; make a new one and load its state",
        ))
    }
}

impl fmt::Debug for AdamW {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AdamW")
            .field("config", &self.config)
            .field("parameters", &self.states.len())
            .finish_non_exhaustive()
    }
}
