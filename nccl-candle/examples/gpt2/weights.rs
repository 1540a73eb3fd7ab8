//! Reading one rank's weights.

use std::cell::Cell;
use std::path::Path;

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::var_builder::{Shard, VarBuilderArgs};
use nccl_candle::{Collectives, ShardReader};

pub struct Weights {
    file: VarBuilderArgs<'static, ShardReader>,
    rank: usize,
    ranks: usize,
    /// How many values have been read.
    pub count: Cell<usize>,
}

impl Weights {
    pub fn open(path: &Path, collectives: &Collectives, device: &Device) -> Result<Self> {
        let mut file = ShardReader::var_builder(&[path], DType::F32, device)?;
        // distilgpt2's names have this prefix, and those of the first GPT-2 none.
        if file.contains_tensor("transformer.wte.weight") {
            file = file.pp("transformer");
        }
        Ok(Self {
            file,
            rank: collectives.rank(),
            ranks: collectives.world_size(),
            count: Cell::new(0),
        })
    }

    pub fn whole(&self, name: &str, dims: &[usize]) -> Result<Tensor> {
        self.read(name, dims, Shard::default())
    }

    /// This rank's part along `dim`.
    pub fn part(&self, name: &str, dims: &[usize], dim: usize) -> Result<Tensor> {
        self.fused_parts(name, dims, dim, 1)
    }

    /// This rank's part of each of `count` tensors that are stored side by side along `dim`.
    pub fn fused_parts(
        &self,
        name: &str,
        dims: &[usize],
        dim: usize,
        count: usize,
    ) -> Result<Tensor> {
        let shard = |index| Shard {
            dim,
            rank: index * self.ranks + self.rank,
            world_size: count * self.ranks,
        };
        let parts = (0..count).map(|index| self.read(name, dims, shard(index)));
        Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, dim)
    }

    fn read(&self, name: &str, dims: &[usize], shard: Shard) -> Result<Tensor> {
        let tensor = self.file.get_with_hints(dims, name, shard)?;
        self.count.update(|count| count + tensor.elem_count());
        Ok(tensor)
    }
}
