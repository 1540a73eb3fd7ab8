//! The main stream reads memory that the side stream may still write.

use nccl::*;

fn misuse(
    comm: &Communicator,
    main: &Stream,
    side: &Stream,
    mut x: DeviceBuffer<f32>,
) -> Result<()> {
    main.overlap(side, |o| {
        comm.recv(o.lend_mut(&mut x)?, 1).enqueue()?;
        x.to_vec()?;
        Ok(())
    })
}

fn main() {}
