//! The main stream writes memory that the side stream may still read.

use nccl::*;

fn misuse(
    comm: &Communicator,
    main: &Stream,
    side: &Stream,
    mut x: DeviceBuffer<f32>,
) -> Result<()> {
    main.overlap(side, |o| {
        comm.send(o.lend(&x)?, 1).enqueue()?;
        x.view_mut().fill(0.0)
    })
}

fn main() {}
