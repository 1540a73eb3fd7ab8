//! The emulator at the level of its C ABI.

mod capture;
mod checker;
mod collectives;
mod faults;
mod graphs;
mod groups;
mod ids;
mod memory;
mod poses;
#[cfg(shared_memory)]
mod processes;
#[cfg(shared_memory)]
mod resources;
mod split;
mod streams;
mod support;
mod teardown;
