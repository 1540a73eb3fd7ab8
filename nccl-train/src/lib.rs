//! Data-parallel training on NCCL: gradient buckets, compression and optimisers.

mod compression;
mod kernels;

pub use compression::*;
