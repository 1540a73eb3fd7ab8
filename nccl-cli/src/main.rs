//! The `nccl-rs` command.

mod bench;
mod doctor;
mod emulator;
mod exchange;
mod parse;
mod run;
#[cfg(test)]
mod tests;
mod text;
mod variables;

use std::io::Write;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Tools for jobs that use NCCL.
#[derive(Parser)]
#[command(name = "nccl-rs", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start a program once per rank, and stop all ranks when one fails
    Run(Box<run::Args>),
    /// Time a collective and check its data, with the flags and the table of nccl-tests
    Bench(Box<bench::Args>),
    /// Check the libraries, devices, network and settings, and try an all-reduce
    Doctor(doctor::Args),
}

fn main() -> ExitCode {
    let outcome = match Cli::parse().command {
        Command::Run(args) => run::run(*args),
        Command::Bench(args) => bench::run(*args),
        Command::Doctor(args) => doctor::run(args),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        say(format_args!("{error:#}"));
        1
    }))
}

/// Writes a line of the command's own to standard error, which may have been closed.
fn say(message: impl std::fmt::Display) {
    let _ = std::io::stderr().write_all(format!("nccl-rs: {message}\n").as_bytes());
}
