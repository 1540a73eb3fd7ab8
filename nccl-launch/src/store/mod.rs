//! A key-value store that speaks the protocol of PyTorch's TCPStore.

pub(crate) mod auth;
mod client;
mod greeting;
mod options;
mod server;
#[cfg(test)]
mod tests;
mod wire;

pub use client::Store;
pub use options::StoreOptions;
pub use server::StoreServer;
