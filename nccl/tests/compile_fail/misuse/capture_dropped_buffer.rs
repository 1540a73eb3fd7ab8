//! A buffer is dropped before the capture of its op could take hold of it.

use nccl::*;

fn misuse(comm: &Communicator, x: DeviceBuffer<f32>) -> Result<()> {
    let op = comm.send(&x, 1);
    drop(x);
    Capture::new().add(op)
}

fn main() {}
