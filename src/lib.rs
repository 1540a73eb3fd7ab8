//! What the examples, benchmarks and cross-crate tests share.

#![allow(
    missing_debug_implementations,
    clippy::missing_errors_doc,
    clippy::missing_panics_doc,
    reason = "only our own tests call this crate, and a panic is how they fail"
)]

mod cache;
mod gpus;
mod job;
mod rig;

pub use cache::torch_bin;
pub use gpus::{devices, on_gpus, short_timeout};
pub use job::{Job, Layout, Outcome, Rank};
pub use rig::{Emulator, PATIENCE, Rig, eventually, expect_error};
