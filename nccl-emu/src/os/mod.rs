//! The platform layer: memory that peers can reach, and sleeping on a word of it.
//!
//! Linux has memfds and futexes, which serve threads and processes. Elsewhere the heap and
//! condition variables serve threads.

#[cfg(shared_memory)]
mod free_list;
#[cfg(shared_memory)]
mod huge;
#[cfg(shared_memory)]
mod linux;
#[cfg(not(shared_memory))]
mod portable;
mod segment;

#[cfg(shared_memory)]
use linux as imp;
#[cfg(not(shared_memory))]
use portable as imp;

pub(crate) use imp::{Arena, View, is_open, prepare, sleep_while, wake_all};
pub(crate) use segment::{Address, Segment, random};

/// CUDA aligns every allocation to this.
pub(crate) const ALIGNMENT: usize = 256;
