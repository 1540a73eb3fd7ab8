//! A window is used after its buffer was dropped, which deregisters it.

use nccl::*;

fn misuse(comm: &Communicator, x: DeviceBuffer<f32>) -> Result<()> {
    let window = comm.window_of(&x).unwrap();
    drop(x);
    window.user_ptr().map(drop)
}

fn main() {}
