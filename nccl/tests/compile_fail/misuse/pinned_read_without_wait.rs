//! The host reads pinned memory without waiting for its transfers.

use nccl::*;

fn misuse(mut pinned: PinnedBuffer<f32>, x: DeviceBuffer<f32>) -> Result<()> {
    pinned.download(&x)?;
    println!("{}", pinned[0]);
    Ok(())
}

fn main() {}
