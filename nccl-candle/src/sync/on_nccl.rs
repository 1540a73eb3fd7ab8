use std::fmt;
use std::sync::Arc;

use candle_core::backprop::GradStore;
use candle_core::{DType, Device, Result, Tensor};
use candle_nn::VarMap;
use nccl::{Communicator, ReduceOp};
use nccl_train::{Metrics, SyncConfig};

use super::{Buckets, GradientSynchronizer, check_root, expect_float, roster};
use crate::error::{InCandle, invalid};
use crate::variables::Named;
use crate::{Collectives, variables};

/// [`Backend::Nccl`](super::Backend::Nccl).
pub(crate) struct Nccl {
    collectives: Collectives,
    config: SyncConfig,
    /// Made by the first `synchronize`.
    buckets: Option<Buckets>,
}

impl Nccl {
    pub fn new(comm: impl Into<Arc<Communicator>>, config: &SyncConfig) -> Result<Self> {
        Ok(Self {
            collectives: Collectives::for_communicator(comm)?,
            config: config.clone(),
            buckets: None,
        })
    }

    /// For an optimiser, which may be sharded.
    pub fn buckets_for(&self, variables: Vec<Named>) -> Result<Buckets> {
        Buckets::new(&self.collectives, variables, &self.config)
    }

    /// NCCL would overrun the shorter of two tensors that differ.
    fn agree(&self, roster: String) -> Result<()> {
        let own = Tensor::new(&[roster.len() as i64], &Device::Cpu)?;
        let lengths = self.collectives.all_gather(&own, 0)?.to_vec1::<i64>()?;
        let mut padded = roster.into_bytes();
        padded.resize(lengths.iter().copied().max().unwrap_or(0) as usize, 0);
        let own = Tensor::new(padded, &Device::Cpu)?.unsqueeze(0)?;
        let mut rosters = self.collectives.all_gather(&own, 0)?.to_vec2::<u8>()?;
        for (roster, len) in rosters.iter_mut().zip(lengths) {
            roster.truncate(len as usize);
        }
        roster::compare(&rosters)
    }
}

impl GradientSynchronizer for Nccl {
    fn rank(&self) -> usize {
        self.collectives.rank()
    }

    fn world_size(&self) -> usize {
        self.collectives.world_size()
    }

    #[track_caller]
    fn barrier(&mut self) -> Result<()> {
        self.collectives.barrier()
    }

    #[track_caller]
    fn broadcast(&mut self, vars: &VarMap, root: usize) -> Result<()> {
        check_root(root, self.world_size())?;
        let variables = variables::all(vars)?;
        self.agree(roster::of(
            &format!("broadcast from rank {root}"),
            &variables,
        ))?;
        for (_, var) in &variables {
            self.collectives.broadcast_in_place(var, root)?;
        }
        self.collectives.synchronize()
    }

    fn synchronize(&mut self, vars: &VarMap, grads: &mut GradStore) -> Result<()> {
        let variables = variables::trainable(vars)?;
        let id = |(_, var): &Named| var.id();
        let buckets = match &mut self.buckets {
            Some(buckets)
                if buckets
                    .variables
                    .iter()
                    .map(id)
                    .eq(variables.iter().map(id)) =>
            {
                buckets
            }
            Some(_) => {
                let message = "these are not the variables of the first call; use a synchroniser for each VarMap";
                return Err(invalid(message));
            }
            None => {
                // Every rank needs all of each gradient.
                let config = self.config.clone().sharded(false);
                let buckets = Buckets::new(&self.collectives, variables.clone(), &config)?;
                self.buckets.insert(buckets)
            }
        };
        buckets.add(grads, true)?;
        for ((_, var), grad) in variables.iter().zip(buckets.gradients()?) {
            if let Some(grad) = grad {
                grads.insert(var, grad);
            }
        }
        Ok(())
    }

    #[track_caller]
    fn average(&mut self, tensor: &Tensor) -> Result<Tensor> {
        expect_float(tensor)?;
        self.agree(roster::of(
            &format!("average on {}", roster::describe(tensor)),
            &[],
        ))?;
        let wide = if tensor.dtype() == DType::F64 {
            DType::F64
        } else {
            DType::F32
        };
        // NCCL does not use NVLS for `Avg`, and dividing after a sum could overflow.
        let share = (tensor.to_dtype(wide)? / self.world_size() as f64)?;
        let mean = self.collectives.all_reduce(&share, ReduceOp::Sum)?;
        self.collectives.synchronize()?;
        mean.to_dtype(tensor.dtype())
    }

    fn collectives(&self) -> Option<&Collectives> {
        Some(&self.collectives)
    }

    fn metrics(&self) -> Result<Option<Metrics>> {
        let metrics = self.buckets.as_ref().map(|buckets| buckets.sync.metrics());
        metrics.transpose().in_candle()
    }
}

impl fmt::Debug for Nccl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Nccl")
            .field("communicator", self.collectives.communicator())
            .field("config", &self.config)
            .finish_non_exhaustive()
    }
}
