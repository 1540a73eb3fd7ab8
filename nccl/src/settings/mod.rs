//! What NCCL takes only from the environment.
