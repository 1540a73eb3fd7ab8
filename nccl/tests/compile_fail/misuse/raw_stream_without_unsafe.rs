//! Safe code makes a stream from any handle.

use nccl::*;

fn misuse(device: &Device, handle: *mut std::ffi::c_void) -> Result<()> {
    let _ = Stream::from_raw(device, handle, ());
    Ok(())
}

fn main() {}
