//! nccl-rs
