//! nccl-cuda-sys
