//! Safe code makes dynamic views from any address.

use nccl::*;

fn misuse(stream: &Stream, address: *mut std::ffi::c_void) {
    DynSlice::from_raw_parts_of(stream, DataType::F32, address, 8);
    DynSliceMut::from_raw_parts_of(stream, DataType::F32, address, 8);
}

fn main() {}
