//! Telling the first failure from its echoes.
//!
//! The order of exits is not enough. A failing rank closes its connections before it is gone, and
//! the others may notice and exit while it still unwinds or frees its memory.

use std::fmt::{self, Display};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Exit {
    Code(u8),
    Signal(i32),
}

impl From<ExitStatus> for Exit {
    fn from(status: ExitStatus) -> Self {
        status
            .signal()
            .map_or(Self::Code(status.code().unwrap_or(1) as u8), Self::Signal)
    }
}

impl Exit {
    /// As a shell reports it.
    pub fn code(self) -> u8 {
        match self {
            Self::Code(code) => code,
            Self::Signal(number) => (128 + number) as u8,
        }
    }
}

impl Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Code(code) => write!(f, "exited with code {code}"),
            Self::Signal(number) => match Signal::try_from(number) {
                Ok(signal) => write!(f, "was killed by {signal}"),
                Err(_) => write!(f, "was killed by signal {number}"),
            },
        }
    }
}

/// How one rank ended.
pub struct End {
    pub rank: usize,
    pub pid: i32,
    pub exit: Exit,
    /// Whether it was still running when it was signalled to stop.
    pub told_to_stop: bool,
}

/// Why a failure may be the first, from the best reason down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Evidence {
    /// It is not a rank's: a node was interrupted or lost, or the program cannot be started.
    Node,
    /// The other ranks named this one.
    Named,
    /// No echo is a SIGKILL or a SIGSEGV.
    Killed,
    /// Only its place in the order of exits.
    Order,
    /// It was told to stop.
    Stopped,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub evidence: Evidence,
    pub code: u8,
    pub message: String,
}

impl Failure {
    pub fn of_node(code: u8, message: String) -> Self {
        Self {
            evidence: Evidence::Node,
            code,
            message,
        }
    }

    /// The likeliest cause among one node's ranks. `ends` are in the order of exit, and `named` is
    /// the rank that the job itself found dead first.
    pub fn first(ends: &[End], named: Option<usize>, host: &str) -> Option<Self> {
        let failure = |end: &End| {
            let End {
                rank,
                pid,
                exit,
                told_to_stop,
            } = *end;
            let who = format!("rank {rank} (process {pid} on {host})");
            let by = |signals: [Signal; 2]| signals.iter().any(|&s| exit == Exit::Signal(s as i32));
            let evidence = match exit {
                Exit::Code(0) => return None,
                _ if named == Some(rank)
                    && told_to_stop
                    && by([Signal::SIGTERM, Signal::SIGKILL]) =>
                {
                    let message =
                        format!("{who} was lost to the other ranks, and had to be stopped");
                    return Some(Self {
                        evidence: Evidence::Named,
                        code: exit.code(),
                        message,
                    });
                }
                _ if named == Some(rank) => Evidence::Named,
                _ if told_to_stop => Evidence::Stopped,
                // These two are how some programs answer a lost peer.
                Exit::Signal(_) if !by([Signal::SIGABRT, Signal::SIGPIPE]) => Evidence::Killed,
                _ => Evidence::Order,
            };
            Some(Self {
                evidence,
                code: exit.code(),
                message: format!("{who} {exit}"),
            })
        };
        ends.iter()
            .filter_map(failure)
            .min_by_key(|failure| failure.evidence)
    }
}
