//! A buffer holds a type for which a peer could send invalid bits.

use nccl::*;

fn misuse(stream: &Stream) -> Result<()> {
    let _ = DeviceBuffer::from_slice(stream, &[true]);
    Ok(())
}

fn main() {}
