//! The three ways to give every rank the same gradients, behind one trait.

mod backend;
mod buckets;
mod distributed;
mod mail;
mod on_nccl;
mod roster;
mod single;
mod staging;

use std::any::Any;
use std::fmt::Debug;

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor};
use candle_nn::VarMap;
use nccl_train::Metrics;

pub use backend::Backend;
pub(crate) use buckets::Buckets;
pub use distributed::Distributed;
pub(crate) use on_nccl::Nccl;

use crate::Collectives;
use crate::error::invalid;

/// One rank's part in data-parallel training. [`Distributed`] makes one.
///
/// All ranks must make the same calls in the same order, each on its own thread. A call fails, and
/// does not hang, if a rank is lost or late. Then [`recover`](crate::recover) and make new
/// synchronisers.
pub trait GradientSynchronizer: Any + Debug + Send {
    /// This rank's number, from 0.
    fn rank(&self) -> usize;

    /// The number of ranks.
    #[doc(alias = "size")]
    fn world_size(&self) -> usize;

    /// Waits until every rank has called this.
    ///
    /// # Errors
    ///
    /// If a rank is lost or late.
    fn barrier(&mut self) -> Result<()>;

    /// Overwrites every variable with the root's. candle seeds no two ranks alike, so call this
    /// before the first step.
    ///
    /// # Errors
    ///
    /// If `root` is no rank, if the ranks' variables differ in a name, a shape or a type, or if a
    /// rank is lost or late.
    fn broadcast(&mut self, vars: &VarMap, root: usize) -> Result<()>;

    /// Replaces the gradient of each variable by its mean over the ranks, with the same bits on
    /// all. A rank that has none counts as zero; if no rank has one, it stays absent.
    ///
    /// # Errors
    ///
    /// If the ranks' variables differ, if a gradient's shape is not its variable's, or if a rank is
    /// lost or late. On NCCL, also if the variables are not those of the first call.
    fn synchronize(&mut self, vars: &VarMap, grads: &mut GradStore) -> Result<()>;

    /// The mean over the ranks of a float tensor, such as a loss.
    ///
    /// # Errors
    ///
    /// If it is not of floats, if the ranks' differ in shape or type, or if a rank is lost or late.
    fn average(&mut self, tensor: &Tensor) -> Result<Tensor>;

    /// Other collectives among the same ranks, if the back end is NCCL.
    fn collectives(&self) -> Option<&Collectives> {
        None
    }

    /// What the calls of [`synchronize`](Self::synchronize) have cost, if there has been one and
    /// the back end is NCCL. A [`DistributedAdamW`](crate::DistributedAdamW) counts its own.
    ///
    /// # Errors
    ///
    /// If one of those calls has failed.
    fn metrics(&self) -> Result<Option<Metrics>> {
        Ok(None)
    }
}

fn check_root(root: usize, ranks: usize) -> Result<()> {
    if root < ranks {
        return Ok(());
    }
    Err(invalid(format!(
        "the root is {root}, but must be from 0 to {}",
        ranks - 1
    )))
}

fn expect_float(tensor: &Tensor) -> Result<()> {
    if tensor.dtype().is_float() {
        return Ok(());
    }
    Err(invalid(format!(
        "only floats are averaged, not {:?}",
        tensor.dtype()
    )))
}

/// The gradient of `var`, if it has one that fits.
fn gradient_of<'a>(name: &str, var: &Tensor, grads: &'a GradStore) -> Result<Option<&'a Tensor>> {
    match grads.get(var) {
        Some(grad) if grad.shape() != var.shape() => Err(invalid(format!(
            "the gradient of {name} is {:?}, but the variable is {:?}",
            grad.shape(),
            var.shape()
        ))),
        grad => Ok(grad),
    }
}
