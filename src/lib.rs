//! What the examples, benchmarks and cross-crate tests share.
