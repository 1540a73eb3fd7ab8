//! A shared slice is the output of an op.

use nccl::*;

fn misuse(comm: &Communicator, x: DeviceSlice<f32>) -> Result<()> {
    comm.recv(x, 1).enqueue()
}

fn main() {}
