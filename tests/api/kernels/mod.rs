//! Launching kernels.
