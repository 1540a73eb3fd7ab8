//! Collectives, synchronisers, the optimiser and the example, on CPU tensors unless it says otherwise.

mod collectives;
#[cfg(target_os = "linux")]
mod example;
#[cfg(feature = "cuda")]
mod gpu_only;
mod optimiser;
#[cfg(target_os = "linux")]
mod pytorch;
mod support;
mod synchronisers;
