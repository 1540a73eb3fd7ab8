//! nccl-emu
