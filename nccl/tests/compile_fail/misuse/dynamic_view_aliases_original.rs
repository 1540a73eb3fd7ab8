//! A view is used beside the dynamic view that it became.

use nccl::*;

fn misuse(comm: &Communicator, x: DeviceSliceMut<f32>) -> Result<()> {
    let erased = x.into_dyn();
    group([comm.recv(erased, 0), comm.recv(x, 1)])
}

fn main() {}
