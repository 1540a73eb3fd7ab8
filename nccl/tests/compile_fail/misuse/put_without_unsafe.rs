//! Safe code writes into another rank's memory.

use nccl::*;

fn misuse(comm: &Communicator, window: DeviceSlice<f32>) -> Result<()> {
    comm.put(window, window, 1).enqueue()
}

fn main() {}
