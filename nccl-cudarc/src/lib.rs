//! NCCL collectives on cudarc's slices and streams.
