//! The all-reduce, by the way that has the fewest waits and bytes for its size and ranks.

use std::mem::MaybeUninit;
use std::ops::{Range, RangeInclusive};

use super::{Collective, Result, call};
use crate::nccl::board::{INLINE_WORDS, Posting};
use crate::nccl::op::{Kind, Op};
use crate::reduce::{Source, Stores, reduce};

/// Up to this many bytes from all ranks together, each reduces the whole and saves a barrier.
const SMALL: usize = 16 << 10;
/// A rank's share of one round, at most: still in its cache when the peers fetch it.
const SHARE: usize = 256 << 10;
/// All shares of one round, at most: they stay in the last-level cache until all have them.
const ROUND: usize = 4 << 20;
/// Bytes from all ranks together that outgrow a core's own cache, but not the last-level one.
const MIDDLING: RangeInclusive<usize> = 2 << 20..=8 << 20;

/// Whether the op's input travels with its call, so that one wait is all that it takes.
pub(super) fn is_inline(op: &Op) -> bool {
    op.kind == Kind::AllReduce && op.block() <= 8 * INLINE_WORDS
}

/// # Safety
/// The op is inline and has passed its check.
pub(super) unsafe fn post_input(op: &Op, posting: &Posting) {
    let mut words = [0u64; INLINE_WORDS];
    // SAFETY: the input holds a block, and so do the words.
    unsafe { (op.send.ptr()).copy_to_nonoverlapping(words.as_mut_ptr().cast(), op.block()) };
    posting.data.set_first(&words[..op.block().div_ceil(8)]);
}

impl Collective<'_> {
    pub(super) fn reduce_inline(&self) {
        let op = self.op;
        let source = |(rank, call): (usize, &call::Call)| Source {
            ptr: call::posting(self.link, rank, self.number).data.as_ptr(),
            scalar: call.scalar,
        };
        let sources: Vec<_> = self.calls.iter().enumerate().map(source).collect();
        let to = op.recv.ptr();
        // SAFETY: each rank has posted a block of aligned words, and the output holds one.
        unsafe { reduce(op.ty, op.operator, &sources, to, op.count, Stores::Cached) };
    }

    pub(super) async fn all_reduce(&self) -> Result {
        let (size, len) = (self.link.size(), self.op.block());
        let small = len * size <= SMALL;
        let in_place = self.calls.iter().any(|call| call.send == call.recv);
        if !in_place && (small || size == 2 && !MIDDLING.contains(&(len * size))) {
            // Two ranks read no more from memory this way than by shares, and never wait in between.
            self.reduce(0, 0..len, self.stores())?;
        } else if small {
            return self.reduce_aside().await;
        } else {
            self.reduce_by_shares().await?;
        }
        self.finish().await
    }

    /// In place, the output is what the peers are reading until the last barrier.
    async fn reduce_aside(&self) -> Result {
        let len = self.op.block();
        let mut result = Box::<[u64]>::new_uninit_slice(len.div_ceil(8));
        let start = |result: &mut [MaybeUninit<u64>]| result.as_mut_ptr().cast::<u8>();
        // SAFETY: `result` is new, aligned for any element, and long enough.
        unsafe { self.reduce_to(start(&mut result), 0, len, Stores::Cached) }?;
        self.finish().await?;
        // SAFETY: the output holds a block, and `result` has been written that far.
        unsafe { start(&mut result).copy_to_nonoverlapping(self.op.recv.ptr(), len) };
        Ok(())
    }

    /// In each round a rank reduces its share, then fetches the others' from their outputs.
    ///
    /// A rank's shares lie together, so it needs page tables for little of its peers' memory.
    async fn reduce_by_shares(&self) -> Result {
        let (rank, size, len) = (self.link.rank, self.link.size(), self.op.block());
        let part = len.div_ceil(size).next_multiple_of(64);
        let step = SHARE.min(ROUND / size).next_multiple_of(64);
        // In place, a peer has just read these lines, so streaming would only evict them.
        let cached = self.op.send.ptr() == self.op.recv.ptr() || len * size <= *MIDDLING.end();
        let stores = if cached {
            Stores::Cached
        } else {
            self.stores()
        };
        for start in (0..part).step_by(step) {
            let end = part.min(start + step);
            let share = |rank: usize| -> Range<usize> {
                len.min(rank * part + start)..len.min(rank * part + end)
            };
            self.reduce(0, share(rank), Stores::Cached)?;
            self.go_on()?;
            self.barrier().await?;
            for peer in (1..size).map(|step| (rank + step) % size) {
                let share = share(peer);
                let from = self.calls[peer].recv.wrapping_add(share.start as u64);
                let from = self.link.memory(peer, from, share.len())?;
                self.fetch_with(stores, from, share.start, share.len())?;
            }
        }
        Ok(())
    }
}
