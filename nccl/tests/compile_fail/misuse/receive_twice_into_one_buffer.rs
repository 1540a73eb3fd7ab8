//! Two receives of one group write the same buffer.

use nccl::*;

fn misuse(comm: &Communicator, mut x: DeviceBuffer<f32>) -> Result<()> {
    group([comm.recv(&mut x, 1), comm.recv(&mut x, 2)])
}

fn main() {}
