//! A slice of foreign memory is used after its stream was destroyed.

use nccl::*;

fn misuse(stream: Stream, address: *const f32) -> Result<()> {
    let slice = unsafe { DeviceSlice::from_raw_parts(&stream, address, 8) };
    drop(stream);
    slice.to_vec()?;
    Ok(())
}

fn main() {}
