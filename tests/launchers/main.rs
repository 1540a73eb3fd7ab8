//! The example `job_allreduce`, and the commands `bench` and `doctor`, under the real launchers.
//!
//! As root, after `.ci/install-launchers`:
//!
//!     cargo build --workspace --bins --examples
//!     cargo test --test launchers -- --ignored

#![cfg(target_os = "linux")]

mod bare;
mod mpi;
mod own;
mod sandbox;
mod slurm;
mod tools;
mod torchrun;
