//! nccl-sys
