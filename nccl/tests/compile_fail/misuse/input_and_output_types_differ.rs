//! The input and the output have different element types.

use nccl::*;

fn misuse(comm: &Communicator, x: DeviceSlice<f32>, y: DeviceSliceMut<f64>) -> Result<()> {
    comm.all_reduce::<f32>(x, y, ReduceOp::Sum).enqueue()
}

fn main() {}
