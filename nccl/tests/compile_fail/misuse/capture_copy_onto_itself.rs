//! A captured copy writes what it reads.

use nccl::*;

fn misuse(mut x: DeviceBuffer<f32>) -> Result<()> {
    Capture::new().copy(&x, &mut x)
}

fn main() {}
