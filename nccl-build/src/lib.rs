//! nccl-build
