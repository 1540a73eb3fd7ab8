//! What the examples, benchmarks and cross-crate tests share.

mod job;

pub use job::{Job, Layout, Outcome, Rank};
