//! A copy to host memory is captured, so that a replay would write it while the host reads it.

use nccl::*;

fn misuse(x: &DeviceBuffer<f32>, host: &mut PinnedBuffer<f32>) -> Result<()> {
    Capture::new().copy(x, host.wait()?)
}

fn main() {}
