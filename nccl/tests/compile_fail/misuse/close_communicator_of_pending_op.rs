//! A communicator is closed while an op of it waits to be enqueued.

use nccl::*;

fn misuse(comm: Communicator, stream: &Stream) -> Result<()> {
    let op = comm.barrier(stream);
    comm.close()?;
    op.enqueue()
}

fn main() {}
