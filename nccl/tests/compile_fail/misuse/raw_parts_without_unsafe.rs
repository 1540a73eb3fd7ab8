//! Safe code makes slices from any address.

use nccl::*;

fn misuse(stream: &Stream, address: *mut f32) -> Result<()> {
    DeviceSlice::from_raw_parts(stream, address.cast_const(), 8);
    DeviceSliceMut::from_raw_parts(stream, address, 8);
    Ok(())
}

fn main() {}
