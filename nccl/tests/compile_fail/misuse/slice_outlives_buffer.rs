//! A slice is used after its buffer was freed.

use nccl::*;

fn misuse(comm: &Communicator, stream: &Stream) -> Result<()> {
    let slice = {
        let x = DeviceBuffer::<f32>::zeros(stream, 8)?;
        x.view()
    };
    comm.send(slice, 1).enqueue()
}

fn main() {}
