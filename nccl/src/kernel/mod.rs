//! Launching a kernel of a crate above this one.
