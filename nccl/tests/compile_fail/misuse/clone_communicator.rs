//! A communicator gets a second owner, who would free it again.

use nccl::*;

fn misuse(comm: Communicator) -> Result<()> {
    comm.clone().close()
}

fn main() {}
