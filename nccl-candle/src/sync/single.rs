use candle_core::backprop::GradStore;
use candle_core::{Result, Tensor};
use candle_nn::VarMap;

use super::{GradientSynchronizer, check_root, expect_float};

/// [`Backend::Single`](super::Backend::Single).
#[derive(Debug)]
pub(super) struct Single;

impl GradientSynchronizer for Single {
    fn rank(&self) -> usize {
        0
    }

    fn world_size(&self) -> usize {
        1
    }

    fn barrier(&mut self) -> Result<()> {
        Ok(())
    }

    fn broadcast(&mut self, _: &VarMap, root: usize) -> Result<()> {
        check_root(root, 1)
    }

    fn synchronize(&mut self, _: &VarMap, _: &mut GradStore) -> Result<()> {
        Ok(())
    }

    fn average(&mut self, tensor: &Tensor) -> Result<Tensor> {
        expect_float(tensor).map(|()| tensor.detach())
    }
}
