//! A mutable slice is used next to its own halves.

use nccl::*;

fn misuse(comm: &Communicator, whole: DeviceSliceMut<f32>) -> Result<()> {
    let (low, _high) = whole.split_at(4);
    group([comm.recv(low, 1), comm.recv(whole, 2)])
}

fn main() {}
