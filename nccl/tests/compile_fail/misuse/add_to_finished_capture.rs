//! An op is captured after the capture has become a graph.

use nccl::*;

fn misuse(comm: &Communicator, x: &DeviceBuffer<f32>) -> Result<()> {
    let mut capture = Capture::new();
    let _graph = capture.finish()?;
    capture.add(comm.send(x, 1))
}

fn main() {}
