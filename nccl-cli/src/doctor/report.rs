//! What was found. `--json` prints these types as they are.

use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use super::{devices, host, kernel, libraries, peers, trial};
use crate::text::bytes;

/// Rises when a field changes its meaning or goes away.
pub const VERSION: u32 = 1;

#[derive(Serialize)]
pub struct Report {
    pub version: u32,
    /// Whether the all-reduce worked on every rank.
    pub ok: bool,
    pub hostname: String,
    pub driver: Outcome<libraries::Driver>,
    pub nccl: libraries::Search,
    pub cudart: libraries::Search,
    pub runtime: Outcome<devices::Runtime>,
    pub kernel: Outcome<kernel::Ran>,
    /// Pairs of PCI addresses.
    pub nvlinks: Outcome<Vec<[String; 2]>>,
    pub host: Outcome<host::Host>,
    pub all_reduce: Outcome<trial::Passed>,
    pub ranks: Vec<peers::Summary>,
    pub problems: Vec<Problem>,
}

/// In bytes.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Memory {
    pub free: u64,
    pub total: u64,
}

impl Display for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} free", bytes(self.free), bytes(self.total))
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome<T> {
    Found(T),
    Failed(Failure),
}

impl<T> Outcome<T> {
    pub fn found(&self) -> Option<&T> {
        match self {
            Self::Found(found) => Some(found),
            Self::Failed(_) => None,
        }
    }

    pub fn failure(&self) -> Option<&Failure> {
        match self {
            Self::Found(_) => None,
            Self::Failed(failure) => Some(failure),
        }
    }

    pub fn and_then<U>(self, next: impl FnOnce(T) -> Outcome<U>) -> Outcome<U> {
        match self {
            Self::Found(found) => next(found),
            Self::Failed(failure) => Outcome::Failed(failure),
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Failure {
    pub how: How,
    pub message: String,
    /// The last lines that the libraries printed.
    pub log: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum How {
    Error,
    Crashed,
    Hung,
    Skipped,
}

impl Failure {
    pub fn new(how: How, message: impl Display) -> Self {
        Self {
            how,
            message: message.to_string(),
            log: Vec::new(),
        }
    }

    pub fn skipped(reason: &str) -> Self {
        Self::new(How::Skipped, format_args!("not tried, as {reason}"))
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    /// It keeps the runtime in use from working.
    Error,
    /// It may slow or break a job.
    Warning,
    Note,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Problem {
    pub severity: Severity,
    /// A library, a variable's name or a part of the host.
    pub subject: String,
    pub message: String,
    pub advice: String,
    /// Under a launcher, the ranks that have it.
    pub ranks: Vec<usize>,
}

impl Problem {
    pub fn new(
        severity: Severity,
        subject: &str,
        message: impl Display,
        advice: impl Display,
    ) -> Self {
        Self {
            severity,
            subject: subject.to_owned(),
            message: message.to_string(),
            advice: advice.to_string(),
            ranks: Vec::new(),
        }
    }

    pub fn error(subject: &str, message: impl Display, advice: impl Display) -> Self {
        Self::new(Severity::Error, subject, message, advice)
    }

    pub fn warning(subject: &str, message: impl Display, advice: impl Display) -> Self {
        Self::new(Severity::Warning, subject, message, advice)
    }

    pub fn note(subject: &str, message: impl Display, advice: impl Display) -> Self {
        Self::new(Severity::Note, subject, message, advice)
    }
}
