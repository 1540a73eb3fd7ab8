//! The counts of an uneven op change after they were checked.

use nccl::*;

fn misuse(comm: &Communicator, x: DeviceSliceMut<f32>, mut counts: Vec<usize>) -> Result<()> {
    let op = comm.all_gather_uneven_in_place(x, &counts);
    counts[0] = usize::MAX;
    op.enqueue()
}

fn main() {}
