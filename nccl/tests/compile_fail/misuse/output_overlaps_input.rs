//! An out-of-place op gets overlapping parts of one buffer.

use nccl::*;

fn misuse(comm: &Communicator, mut x: DeviceBuffer<f32>) -> Result<()> {
    let (input, output) = (x.view().slice(0..8), x.view_mut().slice(4..12));
    comm.all_reduce(input, output, ReduceOp::Sum).enqueue()
}

fn main() {}
