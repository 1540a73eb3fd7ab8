//! CUDA graphs that keep alive what they captured.
