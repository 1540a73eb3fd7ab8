//! Peers are let into a buffer with no promise about what they do there.

use nccl::*;

fn misuse(comm: &Communicator, x: &mut DeviceBuffer<f32>) -> Result<()> {
    comm.register_window(x, WindowFlags::SYMMETRIC)?;
    register_windows([(comm, x)], WindowFlags::SYMMETRIC)
}

fn main() {}
