//! The macros that bindgen cannot translate.

#![allow(non_upper_case_globals)]

use std::ptr;

use crate::cudaStream_t;

/// The default stream that synchronises with every blocking stream of its device.
pub const cudaStreamLegacy: cudaStream_t = ptr::without_provenance_mut(1);

/// The default stream of the calling thread: on each thread this handle means another stream.
pub const cudaStreamPerThread: cudaStream_t = ptr::without_provenance_mut(2);
