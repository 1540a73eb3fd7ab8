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

/// A synchroniser on a communicator, with `nccl-train`'s buckets and compression. CUDA tensors stay
/// on their GPU. Its first [`synchronize`](GradientSynchronizer::synchronize) fixes the variables.
pub struct Nccl {
    collectives: Collectives,
    config: SyncConfig,
    buckets: Option<Buckets>,
}

impl Nccl {
    /// A synchroniser on a communicator of your own, such as the data axis of a mesh.
    pub fn new(comm: impl Into<Arc<Communicator>>, config: &SyncConfig) -> Result<Self> {
        Ok(Self {
            collectives: Collectives::new(comm)?,
            config: config.clone(),
            buckets: None,
        })
    }

    /// Other collectives on the same communicator.
    pub fn collectives(&self) -> &Collectives {
        &self.collectives
    }

    /// What the synchronisations have cost, once there has been one.
    pub fn metrics(&self) -> Result<Option<Metrics>> {
        let metrics = self.buckets.as_ref().map(|buckets| buckets.sync.metrics());
        metrics.transpose().in_candle()
    }

    pub(crate) fn buckets_for(
        &self,
        variables: Vec<Named>,
        sharded: Option<bool>,
    ) -> Result<Buckets> {
        let config = self.config.clone();
        let config = sharded.into_iter().fold(config, SyncConfig::sharded);
        let comm = self.collectives.communicator().clone();
        Buckets::new(comm, &self.collectives.stream(), variables, &config)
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
        self.collectives.communicator().rank()
    }

    fn world_size(&self) -> usize {
        self.collectives.communicator().size()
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
            // Every rank needs all of each gradient.
            None => self
                .buckets
                .insert(self.buckets_for(variables.clone(), Some(false))?),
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
        let mean = self
            .collectives
            .all_reduce(&tensor.to_dtype(wide)?, ReduceOp::Avg)?;
        self.collectives.synchronize()?;
        mean.to_dtype(tensor.dtype())
    }

    fn as_nccl(&self) -> Option<&Nccl> {
        Some(self)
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
