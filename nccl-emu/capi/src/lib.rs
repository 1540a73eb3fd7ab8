//! nccl-emu-capi
