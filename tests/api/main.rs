//! The safe API while nothing fails: what it refuses, and how it orders memory.

mod any_runtime;
mod foreign;
mod groups;
#[cfg(target_os = "linux")]
mod library_errors;
mod memory;
#[cfg(target_os = "linux")]
#[path = "../mock/mod.rs"]
mod mock;
mod refusals;
mod setup;
mod values;
