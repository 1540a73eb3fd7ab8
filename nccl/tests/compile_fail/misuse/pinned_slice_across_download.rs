//! The host reads pinned memory while the device writes it.

use nccl::*;

fn misuse(mut pinned: PinnedBuffer<f32>, x: DeviceBuffer<f32>) -> Result<()> {
    let host = pinned.wait()?;
    pinned.download(&x)?;
    println!("{}", host[0]);
    Ok(())
}

fn main() {}
