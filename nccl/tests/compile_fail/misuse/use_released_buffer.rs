//! A buffer is used after it was released to another stream.

use nccl::*;

fn misuse(comm: &Communicator, x: DeviceBuffer<f32>) -> Result<()> {
    let _released = x.release()?;
    comm.send(&x, 1).enqueue()
}

fn main() {}
