//! Lent memory leaves its scope as the result.

use nccl::*;

fn misuse(
    comm: &Communicator,
    main: &Stream,
    side: &Stream,
    mut x: DeviceBuffer<f32>,
) -> Result<()> {
    let view = x.view_mut();
    let lent = main.overlap(side, |o| o.lend_mut(view))?;
    comm.recv(lent, 1).enqueue()
}

fn main() {}
