//! A buffer is lent, and freed before the streams are joined.

use nccl::*;

fn misuse(comm: &Communicator, main: &Stream, side: &Stream) -> Result<()> {
    main.overlap(side, |o| {
        let mut x = DeviceBuffer::<f32>::zeros(main, 8)?;
        comm.recv(o.lend_mut(&mut x)?, 1).enqueue()
    })
}

fn main() {}
