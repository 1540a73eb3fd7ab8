//! What the build scripts and the loader of `nccl-sys` and `nccl-cuda-sys` share: the search for
//! NVIDIA's headers and libraries and, with feature `bindgen`, the generator of the bindings.
//!
//! It has no public API. Its items are hidden and may change in any release, so those two crates
//! depend on one exact version. Without `bindgen` it has no dependencies.

#![forbid(unsafe_code)]
#![cfg_attr(docsrs, feature(doc_cfg))]

mod component;
mod error;
mod folders;
#[cfg(feature = "bindgen")]
mod generator;
mod header;
mod link;
mod script;

#[cfg(feature = "bindgen")]
#[doc(hidden)]
pub use generator::{Merged, generate, merge};
#[doc(hidden)]
pub use {component::Component, error::Error, folders::path_variable, header::Header, script::run};
