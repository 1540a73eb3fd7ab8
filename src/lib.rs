//! What the examples, benchmarks and cross-crate tests share.

mod cache;
mod job;
mod rig;

pub use cache::torch_bin;
pub use job::{Job, Layout, Outcome, Rank};
pub use rig::{PATIENCE, Rig, eventually, expect_error};

/// Runs the manual's programs as doctests.
#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../docs/profiler.md")]
struct Profiler;
