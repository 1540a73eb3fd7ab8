//! A view is registered, though it cannot own the registration.

use nccl::*;

fn misuse(comm: &Communicator, mut x: DeviceSliceMut<'_, f32>) -> Result<()> {
    comm.register(&mut x)
}

fn main() {}
