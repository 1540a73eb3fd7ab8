//! A buffer is freed while a group that was not yet launched holds it.

use nccl::*;

fn misuse(comm: &Communicator, mut x: DeviceBuffer<f32>) -> Result<()> {
    let ops = [comm.all_reduce_in_place(&mut x, ReduceOp::Sum)];
    drop(x);
    group(ops)
}

fn main() {}
