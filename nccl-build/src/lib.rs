//! What the build scripts of `nccl-sys` and `nccl-cuda-sys` share.
//!
//! A build script calls [`run`] with its [`Component`]. That looks for the component's [`Header`]
//! and, with feature `bindgen`, generates bindings from it. The run-time loader looks for libraries
//! in the same installations, through [`Component::library_folders`]. Without `bindgen` this crate
//! has no dependencies.
//!
//! ```
//! use nccl_build::{Component, Header};
//!
//! match Header::find(Component::Nccl)? {
//!     Some(header) => println!("{header}"),
//!     None => println!("no nccl.h here, so a build uses the checked-in bindings"),
//! }
//! # Ok::<(), nccl_build::Error>(())
//! ```

#![forbid(unsafe_code)]

mod component;
mod error;
mod folders;
#[cfg(feature = "bindgen")]
mod generator;
mod header;
mod link;
mod script;

pub use component::Component;
pub use error::Error;
pub use folders::path_variable;
#[cfg(feature = "bindgen")]
pub use generator::{Merged, generate, merge};
pub use header::Header;
pub use script::run;
