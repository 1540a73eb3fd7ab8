//! One group sends a buffer and receives into it.

use nccl::*;

fn misuse(comm: &Communicator, mut x: DeviceBuffer<f32>) -> Result<()> {
    group([comm.send(&x, 1), comm.recv(&mut x, 1)])
}

fn main() {}
