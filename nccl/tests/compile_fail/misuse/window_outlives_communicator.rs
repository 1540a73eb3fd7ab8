//! A window is used after its communicator was closed.

use nccl::*;

fn misuse(comm: Communicator, x: &DeviceBuffer<f32>) -> Result<()> {
    let window = comm.window_of(x).unwrap();
    comm.close()?;
    window.user_ptr().map(drop)
}

fn main() {}
