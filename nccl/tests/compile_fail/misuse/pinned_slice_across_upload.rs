//! The host writes pinned memory while the device reads it.

use nccl::*;

fn misuse(mut pinned: PinnedBuffer<f32>, mut x: DeviceBuffer<f32>) -> Result<()> {
    let host = pinned.wait()?;
    pinned.upload(&mut x)?;
    host[0] = 1.0;
    Ok(())
}

fn main() {}
