//! The ring of a communicator's recent ops. An enqueue writes five words and takes no timestamp;
//! any thread can read the ring, even while a call is stuck.

use std::panic::Location;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};

use super::{Issuer, Turn};
use crate::op::{Packed, Signature};

const SLOTS: usize = 1024;

pub(crate) struct Recorder {
    /// The sequence number of the last op. The first is 1.
    last: AtomicU64,
    slots: [Slot; SLOTS],
}

#[derive(Default)]
struct Slot {
    site: AtomicPtr<Location<'static>>,
    count: AtomicUsize,
    /// Stale in the slot of a plain op, whose kind has no use for it.
    detail: AtomicUsize,
    packed: AtomicU64,
    stream_id: AtomicU64,
    number: AtomicU64,
}

pub(super) struct Entry {
    pub sequence: u64,
    pub signature: Signature,
    pub stream_id: u64,
    pub number: u64,
}

impl Recorder {
    pub(super) fn new() -> Self {
        Self {
            last: AtomicU64::new(0),
            slots: std::array::from_fn(|_| Slot::default()),
        }
    }

    #[inline]
    pub fn last(&self) -> u64 {
        self.last.load(Acquire)
    }

    /// Returns the op's sequence number. The turn makes this the only writer.
    pub fn push(&self, turn: &Turn<'_>, signature: &Signature, number: u64, stream_id: u64) -> u64 {
        let slot = &self.slots[(self.last.load(Relaxed) + 1) as usize % SLOTS];
        slot.detail.store(signature.detail, Release);
        let words = (signature.site, signature.count, signature.pack_all());
        self.push_plain(turn, words, number, stream_id)
    }

    /// Like `push`, for an op without a detail, from its site, count and packed signature.
    #[inline(always)]
    pub fn push_plain(
        &self,
        _: &Issuer,
        (site, count, packed): (&'static Location<'static>, usize, Packed),
        number: u64,
        stream_id: u64,
    ) -> u64 {
        let sequence = self.last.load(Relaxed) + 1;
        let slot = &self.slots[sequence as usize % SLOTS];
        slot.site
            .store(std::ptr::from_ref(site).cast_mut(), Release);
        slot.count.store(count, Release);
        slot.packed.store(packed.word(), Release);
        slot.stream_id.store(stream_id, Release);
        slot.number.store(number, Release);
        self.last.store(sequence, Release);
        sequence
    }

    /// Takes back the last op, which NCCL refused.
    pub fn retract(&self, _: &Turn<'_>) {
        self.last.fetch_sub(1, Release);
    }

    /// The recent ops, oldest first.
    pub(super) fn read(&self) -> Vec<Entry> {
        // A reader that is preempted can find the whole ring overwritten.
        let mut tries = (0..8).map(|_| self.read_intact());
        tries
            .find(|entries| !entries.is_empty())
            .unwrap_or_default()
    }

    fn read_intact(&self) -> Vec<Entry> {
        // The slot after the last one may be half written.
        let oldest = |last: u64| (last + 2).saturating_sub(SLOTS as u64).max(1);
        let last = self.last();
        let read = |sequence| {
            let slot = &self.slots[sequence as usize % SLOTS];
            // SAFETY: the pointer is null or was made from a `&'static Location`.
            let site = unsafe { slot.site.load(Acquire).as_ref() }?;
            let counts = [&slot.count, &slot.detail].map(|word| word.load(Acquire));
            let signature = Packed::from_word(slot.packed.load(Acquire))?.unpack_all(counts, site);
            Some(Entry {
                sequence,
                signature,
                stream_id: slot.stream_id.load(Acquire),
                number: slot.number.load(Acquire),
            })
        };
        let mut entries: Vec<_> = (oldest(last)..=last).filter_map(read).collect();
        let intact = oldest(self.last());
        entries.retain(|entry| entry.sequence >= intact);
        entries
    }
}
