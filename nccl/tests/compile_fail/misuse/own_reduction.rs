//! A reduction that NCCL does not have.

struct Median;

impl nccl::Reduction<f32> for Median {}

fn main() {}
