//! The three ways to give every rank the same gradients, behind one trait.

mod buckets;
mod config;
mod mail;
mod on_nccl;
mod roster;
mod single;
mod staging;

use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor};
use candle_nn::VarMap;

pub(crate) use buckets::Buckets;
pub(crate) use config::gpu_of;
pub use config::{Backend, Distributed};
pub use on_nccl::Nccl;
pub use single::Single;
pub use staging::CpuStaging;

use crate::error::invalid;

/// One rank's part in data-parallel training. [`Distributed`] makes one.
///
/// All ranks must make the same calls in the same order, each on its own thread. A call fails, and
/// does not hang, if a rank is lost or late, or if the ranks' variables differ in a name, a shape or
/// a type. After a lost or late rank, [`recover`](crate::recover) and make new synchronisers.
pub trait GradientSynchronizer: Send {
    /// This rank's number, from 0.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn world_size(&self) -> usize;

    /// Waits until every rank has called this.
    fn barrier(&mut self) -> Result<()>;

    /// Overwrites every variable with the root's. candle seeds no two ranks alike, so call this
    /// before the first step.
    fn broadcast(&mut self, vars: &VarMap, root: usize) -> Result<()>;

    /// Replaces the gradient of each variable by its mean over the ranks, with the same bits on
    /// all. A rank that has none counts as zero; if no rank has one, it stays absent.
    fn synchronize(&mut self, vars: &VarMap, grads: &mut GradStore) -> Result<()>;

    /// The mean over the ranks of a float tensor, such as a loss.
    fn average(&mut self, tensor: &Tensor) -> Result<Tensor>;

    /// The synchroniser itself, if its back end is NCCL.
    fn as_nccl(&self) -> Option<&Nccl> {
        None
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
