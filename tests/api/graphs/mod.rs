//! CUDA graphs.
