//! Waiting for peers in a way that an abort, and the checker, can end.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::SeqCst};

use nccl_sys::ncclInternalError;

use super::Failure;
use crate::sync::{Bell, TICK, leave_unless};

/// NCCL's abort flag. Communicators that share resources share it.
#[derive(Default)]
pub(super) struct AbortFlag {
    level: AtomicU8,
    /// How often it has been lowered. Work that began before that stays cancelled.
    pulses: AtomicU64,
}

const DOWN: u8 = 0;
/// A revoke or a shrink has raised it, and will lower it again.
const UP_BRIEFLY: u8 = 1;
const STAYS_UP: u8 = 2;

impl AbortFlag {
    pub fn raise(&self, briefly: bool) {
        let level = if briefly { UP_BRIEFLY } else { STAYS_UP };
        self.level.fetch_max(level, SeqCst);
    }

    /// As in NCCL, this also undoes an abort's raise.
    pub fn lower(&self) {
        self.pulse();
        self.level.store(DOWN, SeqCst);
    }

    /// Ends only what has begun.
    pub fn pulse(&self) {
        self.pulses.fetch_add(1, SeqCst);
    }

    pub fn is_up(&self) -> bool {
        self.level.load(SeqCst) != DOWN
    }
}

/// Why work ended early.
pub(super) enum Halt {
    /// By this rank's abort flag.
    Cancelled,
    Failed(Failure),
}

impl From<Failure> for Halt {
    fn from(failure: Failure) -> Halt {
        Halt::Failed(failure)
    }
}

impl From<Halt> for Failure {
    fn from(halt: Halt) -> Failure {
        match halt {
            Halt::Cancelled => Failure::new(
                ncclInternalError,
                "the call was ended by an abort or a revoke",
            ),
            Halt::Failed(failure) => failure,
        }
    }
}

/// Whether a look for trouble may be slow.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Look {
    /// While spinning: a few loads.
    Quick,
    /// Once per tick: system calls are fine.
    Thorough,
}

/// Goes with a piece of work from the call that started it.
#[derive(Clone)]
pub(super) struct Watch {
    flag: Arc<AbortFlag>,
    pulses: u64,
    pub checking: bool,
}

impl Watch {
    pub fn new(flag: &Arc<AbortFlag>, checking: bool) -> Watch {
        Watch {
            flag: flag.clone(),
            pulses: flag.pulses.load(SeqCst),
            checking,
        }
    }

    pub fn is_cancelled(&self) -> bool {
        self.flag.is_up() || self.flag.pulses.load(SeqCst) != self.pulses
    }

    pub fn go_on(&self) -> Result<(), Halt> {
        if self.is_cancelled() {
            Err(Halt::Cancelled)
        } else {
            Ok(())
        }
    }

    /// Waits until `ready`, a cancellation or, when checking, `trouble`.
    ///
    /// `ready` is read again after trouble is seen, so a peer that did its part and then left
    /// is no trouble.
    pub fn wait(
        &self,
        bell: &Bell,
        ready: impl Fn() -> bool,
        trouble: impl Fn(Look) -> Option<Failure>,
    ) -> Result<(), Halt> {
        let trouble = |look| if self.checking { trouble(look) } else { None };
        let wake = || ready() || self.is_cancelled() || trouble(Look::Quick).is_some();
        let mut woken = bell.wait_for(TICK, wake);
        loop {
            if ready() {
                return Ok(());
            }
            let found = trouble(if woken { Look::Quick } else { Look::Thorough });
            self.go_on()?;
            if let Some(failure) = found {
                return if ready() { Ok(()) } else { Err(failure.into()) };
            }
            woken = bell.sleep_for(TICK, wake);
        }
    }

    /// As `wait`, for an exchange over NCCL's bootstrap sockets. Those notice a peer that has closed
    /// its own, so silent mode looks for one that is `gone`.
    pub fn wait_on_sockets(
        &self,
        bell: &Bell,
        ready: impl Fn() -> bool,
        trouble: impl Fn(Look) -> Option<Failure>,
        gone: impl Fn() -> Option<Failure>,
    ) -> Result<(), Halt> {
        let listening = Watch {
            checking: true,
            ..self.clone()
        };
        listening.wait(bell, ready, |look| match look {
            _ if self.checking => trouble(look),
            Look::Thorough => gone(),
            Look::Quick => None,
        })
    }

    /// As `wait`, in a task that a query may be running. `ready` must stay true once it is.
    pub async fn wait_or_leave(
        &self,
        bell: &Bell,
        ready: impl Fn() -> bool,
        trouble: impl Fn(Look) -> Option<Failure>,
    ) -> Result<(), Halt> {
        leave_unless(&ready).await;
        self.wait(bell, ready, trouble)
    }

    /// As `hang`, for a call that sleeps for so long that it misses a flag which is lowered again.
    pub fn hang_asleep(&self, bell: &Bell) -> Halt {
        while !bell.sleep_for(TICK, || self.flag.level.load(SeqCst) == STAYS_UP) {}
        Halt::Cancelled
    }

    /// What silent mode does in place of an error.
    pub fn hang(&self, bell: &Bell) -> Halt {
        while !bell.sleep_for(TICK, || self.is_cancelled()) {}
        Halt::Cancelled
    }
}
