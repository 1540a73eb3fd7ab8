//! The factor of a PreMulSum has another type than the elements.

use nccl::*;

fn misuse(comm: &Communicator, mut x: DeviceBuffer<f32>) -> Result<()> {
    comm.all_reduce_in_place::<f32>(&mut x, PreMulSum(0.5f64))
        .enqueue()
}

fn main() {}
