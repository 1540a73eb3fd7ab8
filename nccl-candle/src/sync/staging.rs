use std::fmt;
use std::ops::Range;
use std::time::Duration;

use bytemuck::{Pod, cast_slice, pod_collect_to_vec};
use candle_core::backprop::GradStore;
use candle_core::{DType, Result, Tensor, WithDType};
use candle_nn::VarMap;
use nccl::ErrorKind;
use nccl_launch::Store;

use super::mail::{Channels, Mail, ThroughStore};
use super::{GradientSynchronizer, check_root, expect_float, gradient_of, roster};
use crate::error::{InCandle, wrap};
use crate::port::host;
use crate::{nccl_cause, shard_range, variables};

/// [`Backend::CpuStaging`](super::Backend::CpuStaging).
pub(super) struct CpuStaging {
    rank: usize,
    ranks: usize,
    /// After a failure, late messages would be taken for those of a later call.
    mail: nccl::Result<Box<dyn Mail>>,
}

impl CpuStaging {
    pub fn for_threads(ranks: usize, timeout: Duration) -> impl Iterator<Item = Self> {
        let all = Channels::between(ranks, timeout).into_iter().enumerate();
        all.map(move |(rank, mail)| Self {
            rank,
            ranks,
            mail: Ok(Box::new(mail)),
        })
    }

    pub fn for_processes(
        store: Store,
        (rank, ranks): (usize, usize),
        all_gather: impl FnOnce(&[u8]) -> nccl::Result<Vec<Vec<u8>>>,
    ) -> Result<Self> {
        let mail = ThroughStore::new(store, rank, all_gather).in_candle()?;
        Ok(Self {
            rank,
            ranks,
            mail: Ok(Box::new(mail)),
        })
    }

    fn exchange(&mut self, messages: Vec<Vec<u8>>) -> Result<Vec<Vec<u8>>> {
        let mail = self.mail.as_mut().map_err(|error| wrap(error.clone()))?;
        let received = mail.exchange(messages);
        received
            .inspect_err(|error| self.mail = Err(error.clone()))
            .in_candle()
    }

    fn all_gather(&mut self, message: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.exchange(vec![message.to_vec(); self.ranks])
    }

    fn agree(&mut self, roster: &str) -> Result<()> {
        roster::compare(&self.all_gather(roster.as_bytes())?)
    }

    /// Runs the rest of a call that all ranks have agreed on. A rank that left it early would be
    /// out of step, so any error ends the synchroniser.
    fn together<R>(
        &mut self,
        roster: &str,
        rest: impl FnOnce(&mut Self) -> Result<R>,
    ) -> Result<R> {
        self.agree(roster)?;
        rest(self).inspect_err(|error| {
            let cause =
                || nccl::Error::new(ErrorKind::Aborted, error).during("an earlier call failed");
            self.mail = Err(nccl_cause(error).cloned().unwrap_or_else(cause));
        })
    }

    /// The means of this rank's tensors, given each with a tensor that it is like.
    fn means(&mut self, tensors: &[(Option<&Tensor>, &Tensor)]) -> Result<Vec<Tensor>> {
        if tensors.iter().any(|(_, like)| like.dtype() == DType::F64) {
            self.means_as::<f64>(tensors)
        } else {
            self.means_as::<f32>(tensors)
        }
    }

    fn means_as<T: WithDType + Pod>(
        &mut self,
        tensors: &[(Option<&Tensor>, &Tensor)],
    ) -> Result<Vec<Tensor>> {
        let mut flat: Vec<T> = Vec::new();
        let mut places: Vec<Range<usize>> = Vec::new();
        for (tensor, like) in tensors {
            places.push(flat.len()..flat.len() + like.elem_count());
            match tensor {
                Some(tensor) => {
                    flat.extend(tensor.to_dtype(T::DTYPE)?.flatten_all()?.to_vec1::<T>()?)
                }
                None => flat.resize(flat.len() + like.elem_count(), T::zeroed()),
            }
        }
        let part =
            |rank| Ok(cast_slice(&flat[shard_range(flat.len(), rank, self.ranks)?]).to_vec());
        let parts = (0..self.ranks).map(part).collect::<Result<_>>()?;
        let mut sums = vec![0.0; shard_range(flat.len(), self.rank, self.ranks)?.len()];
        for part in self.exchange(parts)? {
            for (sum, value) in sums.iter_mut().zip(pod_collect_to_vec::<u8, T>(&part)) {
                *sum += value.to_f64();
            }
        }
        let own: Vec<T> = sums
            .iter()
            .map(|sum| T::from_f64(sum / self.ranks as f64))
            .collect();
        let all: Vec<T> = pod_collect_to_vec(&self.all_gather(cast_slice(&own))?.concat());
        let unflatten = |(place, (_, like)): (Range<usize>, &(_, &Tensor))| {
            Tensor::from_slice(&all[place], like.shape(), like.device())?.to_dtype(like.dtype())
        };
        places.into_iter().zip(tensors).map(unflatten).collect()
    }
}

impl GradientSynchronizer for CpuStaging {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.ranks
    }

    fn barrier(&mut self) -> Result<()> {
        self.agree(&roster::of("barrier", &[]))
    }

    fn broadcast(&mut self, vars: &VarMap, root: usize) -> Result<()> {
        check_root(root, self.ranks)?;
        let variables = variables::all(vars)?;
        let roster = roster::of(&format!("broadcast from rank {root}"), &variables);
        self.together(&roster, |this| {
            for (_, var) in &variables {
                let read = || host::load(var, |bytes| Ok(bytes.to_vec()));
                let own = (this.rank == root)
                    .then(read)
                    .transpose()?
                    .unwrap_or_default();
                host::store(var, &this.all_gather(&own)?[root])?;
            }
            Ok(())
        })
    }

    fn synchronize(&mut self, vars: &VarMap, grads: &mut GradStore) -> Result<()> {
        let variables = variables::trainable(vars)?;
        let own = variables
            .iter()
            .map(|(name, var)| Ok((gradient_of(name, var, grads)?, var.as_tensor())));
        let own = own.collect::<Result<Vec<_>>>()?;
        let means = self.together(&roster::of("synchronize", &variables), |this| {
            let present: Vec<u8> = own.iter().map(|(grad, _)| grad.is_some().into()).collect();
            let present = this.all_gather(&present)?;
            let used = (0..own.len()).filter(|&i| present.iter().any(|rank| rank[i] != 0));
            let used: Vec<_> = used.collect();
            let means = this.means(&used.iter().map(|&i| own[i]).collect::<Vec<_>>())?;
            Ok(used.into_iter().zip(means))
        })?;
        for (i, mean) in means {
            grads.insert(&variables[i].1, mean);
        }
        Ok(())
    }

    fn average(&mut self, tensor: &Tensor) -> Result<Tensor> {
        expect_float(tensor)?;
        let roster = roster::of(&format!("average on {}", roster::describe(tensor)), &[]);
        self.together(&roster, |this| {
            Ok(this.means(&[(Some(tensor), tensor)])?.remove(0))
        })
    }
}

impl fmt::Debug for CpuStaging {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CpuStaging")
            .field("rank", &self.rank)
            .field("world_size", &self.ranks)
            .finish()
    }
}
