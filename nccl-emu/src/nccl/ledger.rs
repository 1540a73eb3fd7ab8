//! What the ranks share for one-sided ops: the signals, and a guard for each window.
//!
//! A put writes into a peer's memory with no call on that side. So it holds the window's guard
//! meanwhile, and the owner closes the guard before it lets go of the memory.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use super::comm::Comm;
use super::exchange::{Purpose, all_gather};
use super::link::{DEAD, Link};
use super::watch::Watch;
use super::{Failure, Result};
use crate::cuda::Allocation;
use crate::os::{Address, Segment, random};
use crate::sync::{TICK, lock};

/// The most windows that one rank can have at a time.
pub(super) const WINDOWS: usize = 4096;
const MAX_BYTES: usize = 1 << 30;

static PARKED: Mutex<Vec<Parked>> = Mutex::new(Vec::new());

/// A closed window that a peer's put is still writing to.
struct Parked {
    ledger: Ledger,
    rank: usize,
    index: usize,
    _memory: Arc<Allocation>,
}

#[derive(Clone)]
pub(super) struct Ledger {
    segment: Arc<Segment>,
    ranks: usize,
    /// Contexts times signals.
    lanes: usize,
}

impl Ledger {
    /// The communicator's, which the first call makes together with all other ranks.
    pub fn open<'a>(comm: &'a Comm, link: &Link, watch: &Watch) -> Result<&'a Ledger> {
        if let Some(ledger) = comm.ledger.get() {
            return Ok(ledger);
        }
        let (ranks, contexts, signals) = (link.size(), comm.config.contexts, comm.config.signals);
        let lanes = contexts.saturating_mul(signals);
        let words = lanes.saturating_mul(ranks).saturating_add(WINDOWS);
        let len = words.saturating_mul(8 * ranks);
        let made = (link.rank == 0 && len <= MAX_BYTES)
            .then(|| Segment::create(random()?, len))
            .and_then(|segment| segment.ok());
        let address = made.as_ref().map_or(Address::at(0, 0), |s| s.address());
        let own = [
            address.place(),
            address.token,
            contexts as u64,
            signals as u64,
        ];
        let all = all_gather(link, watch, Purpose::Window, own)?;
        if let Some(rank) = all.iter().position(|other| other[2..] != all[0][2..]) {
            return Err(Failure::usage(format!(
                "ranks 0 and {rank} disagree on numRmaCtx or numRmaSig"
            )));
        }
        let segment = Segment::open(Address::at(all[0][0], all[0][1]));
        // Rank 0 could otherwise close it before a slower rank has opened it.
        all_gather(link, watch, Purpose::Window, [])?;
        let segment = segment.map_err(|error| {
            let doing = format!("share {len} bytes for signals (the limit is {MAX_BYTES})");
            Failure::system(&doing, error)
        })?;
        Ok(comm.ledger.get_or_init(|| Ledger {
            segment,
            ranks,
            lanes,
        }))
    }

    fn words(&self) -> &[AtomicU64] {
        // SAFETY: the segment is aligned and this long, and any bytes are valid atomics.
        unsafe { std::slice::from_raw_parts(self.segment.base().cast(), self.segment.len() / 8) }
    }

    /// The signals that have been sent and not yet waited for.
    pub fn signals(&self, from: usize, to: usize, lane: usize) -> &AtomicU64 {
        &self.words()[self.ranks * WINDOWS + (to * self.ranks + from) * self.lanes + lane]
    }

    pub fn guard(&self, rank: usize, index: usize) -> Guard<'_> {
        Guard(&self.words()[rank * WINDOWS + index % WINDOWS])
    }

    /// Turns later writers away from a window of this rank's. With `wait`, it waits for the present
    /// ones, unless a rank has died, as that may have been one of them. `memory` is kept from
    /// reuse for as long as any is left.
    pub fn close(&self, link: &Link, index: usize, memory: &Arc<Allocation>, wait: bool) {
        let guard = self.guard(link.rank, index);
        guard.0.fetch_add(GENERATION, SeqCst);
        while wait && !link.slot().bell.wait_for(TICK, || guard.is_idle()) {
            link.probe(|_| true);
            if (0..link.size()).any(|rank| link.board.slot(rank).life.load(SeqCst) & DEAD != 0) {
                break;
            }
        }
        let mut parked = lock(&PARKED);
        parked.push(Parked {
            ledger: self.clone(),
            rank: link.rank,
            index,
            _memory: memory.clone(),
        });
        parked.retain(|window| !window.ledger.guard(window.rank, window.index).is_idle());
    }
}

/// A generation in the high half, which is odd while a window has it, and a count of writers.
pub(super) struct Guard<'a>(&'a AtomicU64);

const GENERATION: u64 = 1 << 32;

impl Guard<'_> {
    /// The new generation, unless another window has it.
    pub fn claim(&self) -> Option<u64> {
        let free = |word| (word % (2 * GENERATION) == 0).then_some(word + GENERATION);
        let before = self.0.fetch_update(SeqCst, SeqCst, free).ok()?;
        Some(before / GENERATION + 1)
    }

    /// Runs `write` unless the window of this generation has been closed.
    pub fn hold(&self, generation: u64, write: impl FnOnce()) -> bool {
        let enter = |word| (word / GENERATION == generation).then_some(word + 1);
        let entered = self.0.fetch_update(SeqCst, SeqCst, enter).is_ok();
        if entered {
            write();
            self.0.fetch_sub(1, SeqCst);
        }
        entered
    }

    fn is_idle(&self) -> bool {
        self.0.load(SeqCst).is_multiple_of(GENERATION)
    }
}

/// No call of the C ABI can hold a put halfway, so these hold its guard themselves.
#[cfg(test)]
mod tests {
    use std::ffi::c_void;
    use std::ptr::null_mut;

    use nccl_sys::{ncclComm_t, ncclSuccess, ncclWindow_t};

    use super::*;
    use crate::nccl::window::Window;
    use crate::{Machine, Pose, abi};

    const BYTES: usize = 4096;

    fn allocate() -> *mut c_void {
        let mut ptr = null_mut();
        // SAFETY: the out-pointer is valid.
        assert_eq!(unsafe { abi::ncclMemAlloc(&mut ptr, BYTES) }, ncclSuccess);
        ptr
    }

    fn rank_with_window(machine: &Machine) -> (ncclComm_t, *mut c_void, ncclWindow_t) {
        let (device, mut comm, mut window) = (machine.ordinals().start, null_mut(), null_mut());
        // SAFETY: the pointers are valid for one element each.
        unsafe {
            assert_eq!(abi::cudaSetDevice(device), cuda_sys::cudaSuccess);
            assert_eq!(abi::ncclCommInitAll(&mut comm, 1, &device), ncclSuccess);
            let ptr = allocate();
            let registered = abi::ncclCommWindowRegister(comm, ptr, BYTES, &mut window, 0);
            assert_eq!(registered, ncclSuccess);
            (comm, ptr, window)
        }
    }

    fn abort_and_free(comm: ncclComm_t, ptr: *mut c_void) {
        // SAFETY: the emulator checks both handles.
        let results = unsafe { [abi::ncclCommAbort(comm), abi::ncclMemFree(ptr)] };
        assert_eq!(results, [ncclSuccess; 2]);
    }

    #[test]
    fn a_window_torn_down_under_a_put_keeps_its_memory_until_the_put_is_over() {
        let machine = Machine::builder(1).pose(Pose::Latest).windows(true);
        let machine = machine.build().unwrap();
        let (handle, ptr, window) = rank_with_window(&machine);
        let memory = Arc::downgrade(&Allocation::find(ptr.addr()).unwrap());
        let (ledger, part) = {
            let comm = Comm::get(handle).ok().unwrap();
            let part = Window::get(&comm, window).ok().unwrap().parts[0];
            (comm.ledger.get().unwrap().clone(), part)
        };
        let close_another_window = || {
            let (comm, ptr, _) = rank_with_window(&machine);
            abort_and_free(comm, ptr);
            ptr
        };

        let guard = ledger.guard(0, part.guard);
        assert!(guard.hold(part.generation, || {
            abort_and_free(handle, ptr);
            assert!(!guard.hold(part.generation, || ()), "a later put got in");
            for _ in 0..2 {
                assert_ne!(close_another_window(), ptr, "the memory was reused");
            }
            assert_eq!(memory.strong_count(), 1);
        }));
        close_another_window();
        assert_eq!(memory.strong_count(), 0);
    }
}
