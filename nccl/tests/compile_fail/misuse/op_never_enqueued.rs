//! An op is made and dropped, so that the other ranks would wait for it.

#![deny(unused_must_use)]

use nccl::*;

fn misuse(comm: &Communicator, mut x: DeviceBuffer<f32>) -> Result<()> {
    comm.all_reduce_in_place(&mut x, ReduceOp::Sum);
    Ok(())
}

fn main() {}
