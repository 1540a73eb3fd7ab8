//! An op gets memory of the host.

use nccl::*;

fn misuse(comm: &Communicator, host: &[f32]) -> Result<()> {
    comm.send(host, 1).enqueue()
}

fn main() {}
