//! The child's side of a probe: it says what it is about to do, and then what it found.

use std::io::{self, Write};
use std::process::Command;
use std::sync::mpsc;
use std::time::Duration;
use std::{env, thread};

use anyhow::Result;
use cuda_sys::loader::Component;
use serde::{Deserialize, Serialize};

use super::{devices, host, kernel, libraries, topology, trial};

/// Starts each line that is a [`Message`].
pub const MARK: &str = "@nccl-rs-probe ";

#[derive(Serialize, Deserialize)]
pub enum Probe {
    Host,
    Driver,
    Nccl,
    Cudart,
    Nvlink,
    Runtime(Option<Seat>),
    Kernel(Option<Seat>, Duration),
    Trial(Option<Seat>, Duration),
}

/// A rank's place in a job of several.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Seat {
    pub rank: usize,
    pub size: usize,
    pub local_rank: usize,
    pub local_size: usize,
}

#[derive(Serialize, Deserialize)]
pub enum Message {
    /// Names what is to blame if nothing more comes.
    Step(String),
    Found(serde_json::Value),
    Failed(String),
}

impl Probe {
    pub fn prepare(&self, command: &mut Command) {
        match self {
            // An empty entry in LD_LIBRARY_PATH would have the driver's libraries come from here.
            Self::Driver | Self::Nvlink => drop(command.current_dir("/")),
            // NCCL gives the reason for a failure in its log only.
            Self::Trial(..) if env::var_os("NCCL_DEBUG").is_none() => {
                command.env("NCCL_DEBUG", "WARN");
            }
            _ => {}
        }
    }
}

fn send(message: &Message) {
    let json = serde_json::to_string(message).expect("a message is JSON");
    // A library may have left a line open.
    let _ = io::stdout().write_all(format!("\n{MARK}{json}\n").as_bytes());
}

pub fn step(what: impl ToString) {
    send(&Message::Step(what.to_string()));
}

pub fn answer(found: impl Serialize) -> Result<()> {
    send(&Message::Found(serde_json::to_value(found)?));
    Ok(())
}

pub fn serve(probe: Probe) -> Result<u8> {
    #[cfg(unix)]
    nix::sys::resource::setrlimit(nix::sys::resource::Resource::RLIMIT_CORE, 0, 0)?;
    let (sender, told) = mpsc::channel();
    thread::Builder::new().spawn(move || {
        let lines = io::stdin().lines().map_while(Result::ok);
        lines.for_each(|line| drop(sender.send(line)));
        // SAFETY: it takes any status. The parent is gone, and an exit handler could hang.
        unsafe { libc::_exit(1) }
    })?;
    let outcome = match probe {
        Probe::Host => answer(host::probe()),
        Probe::Driver => answer(libraries::driver()),
        Probe::Nccl => libraries::probe(Component::Nccl),
        Probe::Cudart => libraries::probe(Component::Cudart),
        Probe::Nvlink => topology::nvlinks().and_then(answer),
        Probe::Runtime(seat) => devices::probe(seat).and_then(answer),
        Probe::Kernel(seat, timeout) => kernel::probe(seat, timeout).and_then(answer),
        Probe::Trial(seat, timeout) => trial::probe(seat, timeout, &told),
    };
    if let Err(error) = outcome {
        send(&Message::Failed(format!("{error:#}")));
    }
    Ok(0)
}
