//! Joining a job.

mod launcher;
mod store;

pub use launcher::{Endpoint, FIRST_FAILURE_KEY};
pub use store::{Store, StoreOptions, StoreServer};
