//! Released memory is used before a stream has acquired it.

use nccl::*;

fn misuse(x: DeviceBuffer<f32>) -> Result<()> {
    x.release()?.to_vec()?;
    Ok(())
}

fn main() {}
