//! An op on lent memory leaves its scope through a captured variable.

use nccl::*;

fn misuse(comm: &Communicator, main: &Stream, side: &Stream, x: DeviceBuffer<f32>) -> Result<()> {
    let mut later = Vec::new();
    main.overlap(side, |o| later.push(comm.send(o.lend(&x).unwrap(), 1)));
    group(later)
}

fn main() {}
