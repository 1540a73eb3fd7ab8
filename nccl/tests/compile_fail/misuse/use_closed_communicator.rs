//! A communicator is used after it was closed.

use nccl::*;

fn misuse(comm: Communicator, stream: &Stream) -> Result<()> {
    comm.close()?;
    comm.barrier(stream).enqueue()
}

fn main() {}
