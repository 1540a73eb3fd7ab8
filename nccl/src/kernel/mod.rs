//! Launching a kernel of a crate above this one.

/// How a runtime loads and launches kernels.
#[derive(Default)]
pub(crate) struct Table {}
