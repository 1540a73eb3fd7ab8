//! Joining a job.

mod store;

pub use store::{Store, StoreOptions, StoreServer};
