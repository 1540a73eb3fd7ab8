//! A mutable slice is used next to a cast of it.

use nccl::*;

fn misuse(comm: &Communicator, mut floats: DeviceSliceMut<f32>) -> Result<()> {
    let bytes = floats.view_mut().cast::<u8>()?;
    group([comm.send(&floats, 1), comm.recv(bytes, 1)])
}

fn main() {}
