//! Which machine a process is on, whatever its launcher calls it.

use std::fs;

use serde::{Deserialize, Serialize};

use super::record::Text;

/// What a system does not tell is empty.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Machine {
    /// Shared by the containers of one kernel.
    pub boot_id: Text,
    pub hostname: Text,
    pub pid_namespace: Text,
}

impl Machine {
    pub fn this() -> Self {
        let read = |path| Text::of(fs::read_to_string(path).unwrap_or_default().trim());
        Self {
            boot_id: read("/proc/sys/kernel/random/boot_id"),
            hostname: read("/proc/sys/kernel/hostname"),
            pid_namespace: Text::of(
                fs::read_link("/proc/self/ns/pid")
                    .unwrap_or_default()
                    .display(),
            ),
        }
    }

    /// The emulator reaches its peers' memory through `/proc/PID`.
    pub fn sees_processes_of(&self, other: &Self) -> bool {
        self.boot_id == other.boot_id && self.pid_namespace == other.pid_namespace
    }
}
