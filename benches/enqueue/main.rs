//! What an enqueue costs over the raw call, against libraries that do nothing.
//!
//! `cargo bench --bench enqueue` needs valgrind. It fails if a case takes more instructions over
//! the raw call than its limit, any allocation, or more than one CUDA call per op. The profiles
//! stay in `target/tmp`, for `callgrind_annotate`. With `-p nccl-cudarc` it adds cudarc's figures.

mod cases;
#[path = "../../tests/mock/mod.rs"]
mod mock;
mod report;
#[path = "../../tests/cost/rig.rs"]
mod rig;

fn main() -> std::process::ExitCode {
    report::main(&[])
}
