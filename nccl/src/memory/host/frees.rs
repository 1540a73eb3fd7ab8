//! When dropped blocks are freed. `cudaFreeHost` waits for the device, and launches in the process
//! can wait for it in turn. If a running collective needs one of those launches, neither ends. So a
//! free is put off while that could happen, and new allocations reuse the block meanwhile.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Usage;
use crate::comm::Core;
use crate::memory::reaper::Reaper;
use crate::native::{Context, Ptr, cuda};
use crate::sync::{Mutex, lock};
use crate::watchdog::Watchdog;

/// How long a free waits for a moment at which no communicator has unconfirmed ops.
const WAIT_FOR_IDLE: Duration = Duration::from_secs(1);
/// If this many bytes wait and an allocation can use none of them, they wait no longer.
const MOST_PUT_OFF: usize = 256 << 20;

/// A device's dropped blocks.
pub(super) struct Frees {
    reaper: Arc<Reaper>,
    watchdog: Arc<Watchdog>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The oldest first.
    dropped: Vec<Dropped>,
    /// The reaper is working on them.
    scheduled: bool,
}

struct Dropped {
    ptr: Ptr<*mut u8>,
    bytes: usize,
    usage: Usage,
    since: Instant,
    /// It is freed whatever the communicators are doing.
    urgent: bool,
}

impl Frees {
    pub fn new(reaper: Arc<Reaper>, watchdog: Arc<Watchdog>) -> Arc<Self> {
        Arc::new(Self {
            reaper,
            watchdog,
            state: Mutex::default(),
        })
    }

    /// Takes over an allocation of `cudaHostAlloc` that the host no longer uses.
    pub fn add(self: &Arc<Self>, ptr: Ptr<*mut u8>, bytes: usize, usage: Usage) {
        if !self.reaper.context.libs.epoch.is_current() {
            return;
        }
        let mut state = lock(&self.state);
        state.dropped.push(Dropped {
            ptr,
            bytes,
            usage,
            since: Instant::now(),
            urgent: false,
        });
        if !state.scheduled {
            let frees = self.clone();
            state.scheduled = self.reaper.push(move |context| frees.free_due(context));
        }
    }

    /// The address and size of an idle block of `bytes`, or up to twice as many, which is then not
    /// freed. `None` means that the caller is about to lock more memory.
    pub fn take_back(&self, bytes: usize) -> Option<(Ptr<*mut u8>, usize)> {
        let dropped = &mut lock(&self.state).dropped;
        let is_idle = |block: &Dropped| block.usage.is_over() == Some(true);
        let fits = |block: &Dropped| (bytes..=bytes.saturating_mul(2)).contains(&block.bytes);
        if let Some(index) = dropped.iter().position(|b| fits(b) && is_idle(b)) {
            let block = dropped.remove(index);
            return Some((block.ptr, block.bytes));
        }
        // A block takes at least a page.
        let idle = dropped.iter().filter(|block| is_idle(block));
        if idle.map(|block| block.bytes.max(4096)).sum::<usize>() >= MOST_PUT_OFF {
            dropped.iter_mut().for_each(|block| block.urgent = true);
        }
        None
    }

    /// Frees the blocks whose time has come. Returns whether none is left.
    fn free_due(&self, context: &Context) -> bool {
        while context.libs.epoch.is_current() {
            // Each free takes a while, so the communicators are looked at before each.
            let delay = delay_for(&self.watchdog.communicators());
            let mut state = lock(&self.state);
            let is_due = |block: &Dropped| block.urgent || block.since.elapsed() >= delay;
            let next = (state.dropped.iter())
                .position(|block| is_due(block) && block.usage.is_over() != Some(false));
            let Some(block) = next.map(|index| state.dropped.remove(index)) else {
                state.scheduled = !state.dropped.is_empty();
                return !state.scheduled;
            };
            drop(state);
            // A block whose use has no known end leaks.
            if block.usage.is_over() == Some(true) {
                // SAFETY: it came from `cudaHostAlloc`, and neither host nor device uses it.
                let _ = unsafe { cuda!(context.libs, cudaFreeHost(block.ptr.0.cast())) };
            }
        }
        true
    }
}

/// How long a block must have waited to be freed while the communicators are as they are now.
pub(in crate::memory) fn delay_for(communicators: &[Arc<Core>]) -> Duration {
    let delay = |core: &Arc<Core>| {
        let is_behind = |other: &Arc<Core>| {
            are_siblings(core, other) && other.recorder.last() < core.recorder.last()
        };
        if core.is_idle() {
            Duration::ZERO
        } else if communicators.iter().any(is_behind) {
            // Its op probably waits for that rank's launch. But ranks that send and receive need
            // not issue equally many ops, and an op that waits this long counts as failed anyway.
            core.config.timeout.max(WAIT_FOR_IDLE)
        } else {
            WAIT_FOR_IDLE
        }
    };
    communicators.iter().map(delay).max().unwrap_or_default()
}

/// Whether the two may be ranks of one communicator. For borrowed handles that is not known.
fn are_siblings(one: &Core, other: &Core) -> bool {
    let may_be = one.is_borrowed() && other.is_borrowed() && one.size == other.size;
    one.rank != other.rank && (one.family == other.family || may_be)
}
