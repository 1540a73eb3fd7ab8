//! A buffer is registered between the making of its op and the enqueue.

use nccl::*;

fn misuse(comm: &Communicator, mut x: DeviceBuffer<f32>) -> Result<()> {
    let op = comm.send(&x, 1);
    comm.register(&mut x)?;
    op.enqueue()
}

fn main() {}
