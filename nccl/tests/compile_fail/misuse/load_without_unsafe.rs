//! Safe code runs any shared library as NCCL.

use nccl::*;

fn misuse() -> Result<()> {
    Runtime::load("libother.so", "libother.so")?;
    Ok(())
}

fn main() {}
