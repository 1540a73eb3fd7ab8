//! A buffer is written while a group that was not yet launched reads it.

use nccl::*;

fn misuse(comm: &Communicator, mut x: DeviceBuffer<f32>) -> Result<()> {
    let ops = [comm.send(&x, 1)];
    x.view_mut().fill(0.0)?;
    group(ops)
}

fn main() {}
