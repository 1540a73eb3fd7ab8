//! A key-value store that speaks the protocol of PyTorch's TCPStore.

mod auth;
mod client;
mod config;
mod greeting;
mod server;
#[cfg(test)]
mod tests;
mod wire;

pub use client::Store;
pub use config::StoreConfig;
pub use server::StoreServer;
