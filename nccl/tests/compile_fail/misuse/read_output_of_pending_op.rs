//! An output is downloaded before its op is enqueued.

use nccl::*;

fn misuse(comm: &Communicator, mut x: DeviceBuffer<f32>) -> Result<()> {
    let op = comm.recv(&mut x, 1);
    x.to_vec()?;
    op.enqueue()
}

fn main() {}
