//! Safe code claims that a one-byte type is an eight-byte element.

#[derive(Clone, Copy)]
struct Byte(u8);

impl nccl::Element for Byte {
    const TYPE: nccl::DataType = nccl::DataType::F64;
}

fn main() {}
