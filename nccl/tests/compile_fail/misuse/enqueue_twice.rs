//! One op is enqueued twice.

use nccl::*;

fn misuse(op: Op) -> Result<()> {
    op.enqueue()?;
    op.enqueue()
}

fn main() {}
