//! The collectives. Each rank reads its peers' buffers where they are, and writes only its own.
//!
//! A rank posts its call and waits for the others'; compares them; reads and writes; and waits
//! at a last barrier, so that nobody reuses a buffer that is still being read. Between its last
//! read and that barrier it looks whether a rank has stopped. None can have finished yet, so one
//! that stopped may have left garbage; if none has, the output is right.

mod all_reduce;
mod call;

use std::ops::Range;
use std::sync::atomic::{Ordering::Relaxed, Ordering::SeqCst, fence};

use call::Call;
pub(super) use call::{is_ahead, type_name};

use super::link::Link;
use super::op::{Kind, Op};
use super::skip;
use super::watch::{Halt, Look, Watch};
use crate::os;
use crate::reduce::{self, Operator, Source, Stores, Type, reduce};

type Result<T = ()> = std::result::Result<T, Halt>;

/// The bytes that a rank handles between two looks at its abort flag.
const SLICE: usize = 16 << 20;

/// Whether one rank's collective multiplies, rather than copies.
pub(super) fn scales(op: &Op) -> bool {
    let integer = matches!(
        op.ty,
        Type::I8 | Type::U8 | Type::I32 | Type::U32 | Type::I64 | Type::U64
    );
    op.operator == Operator::PreMulSum || op.operator == Operator::Avg && !integer
}

/// # Safety
/// The op has passed its check.
pub(super) async unsafe fn run(link: &Link, watch: &Watch, op: &Op, version: i32) -> Result {
    let number = call::entered(link, link.rank) + 1;
    let mut this = Collective {
        link,
        watch,
        op,
        number,
        calls: Vec::new(),
    };
    match this.take_part(version).await {
        Err(Halt::Failed(_)) if !watch.checking && skip::is_spoiled(link, number) => {
            // The output stays as it is, and the op ends once no rank is missing.
            let signalled = |rank| {
                let begun = &link.board.slot(rank).collectives_begun;
                call::entered(link, rank) >= number || skip::has_skipped(link, rank, begun, number)
            };
            let bell = &link.board.header().bell;
            bell.ring();
            op.leave_buffers_to_peers(link);
            let all = || (0..link.size()).all(signalled);
            watch.wait_or_leave(bell, all, |_| None).await
        }
        result => result,
    }
}

/// The bytes that one rank's scaling kernel writes. From 2.19 until 2.29.7 it divides the
/// elements among its blocks rounding down, and may leave a tail.
fn scaled_by_one_rank(op: &Op, version: i32) -> usize {
    if !(21900..22907).contains(&version) {
        return op.block();
    }
    let blocks = op.block().div_ceil(16 << 10).min(32);
    let per_block = (op.count / blocks).next_multiple_of(16 / op.ty.size());
    (blocks * per_block).min(op.count) * op.ty.size()
}

/// Exists only for an op that has passed its check, and reads only once all ranks' calls agree.
/// A rank's buffers then stay allocated until the last barrier, or for good if it stops.
struct Collective<'a> {
    link: &'a Link,
    watch: &'a Watch,
    op: &'a Op,
    /// Which of its rank's collectives it is, from 1.
    number: u64,
    calls: Vec<Call>,
}

impl Collective<'_> {
    async fn take_part(&mut self, version: i32) -> Result {
        let (link, op) = (self.link, self.op);
        let (rank, block) = (link.rank, op.block());
        os::prepare(op.recv.ptr(), op.recv.len);
        self.meet().await?;
        let from_each = |offset| {
            (0..link.size()).try_for_each(|step| {
                let peer = (rank + step) % link.size();
                self.fetch(self.input(peer, offset, block)?, peer * block, block)
            })
        };
        match op.kind {
            _ if link.size() == 1 && scales(op) => {
                self.reduce(0, 0..scaled_by_one_rank(op, version), self.stores())?
            }
            _ if link.size() == 1 => from_each(0)?,
            Kind::AllReduce if all_reduce::is_inline(op) => {
                self.reduce_inline();
                return self.unless_spoiled();
            }
            Kind::AllReduce => return self.all_reduce().await,
            Kind::Reduce | Kind::Gather if rank != op.root => {}
            Kind::Reduce => self.reduce(0, 0..block, self.stores())?,
            Kind::ReduceScatter => self.reduce(rank * block, 0..block, self.stores())?,
            Kind::Broadcast => self.fetch(self.input(op.root, 0, block)?, 0, block)?,
            Kind::Scatter => self.fetch(self.input(op.root, rank * block, block)?, 0, block)?,
            Kind::AllGather | Kind::Gather => from_each(0)?,
            Kind::AlltoAll => from_each(rank * block)?,
            _ => unreachable!("not a collective"),
        }
        self.finish().await
    }

    /// Posts this rank's call, and returns once all ranks have posted the same.
    async fn meet(&mut self) -> Result {
        let (link, op, number) = (self.link, self.op, self.number);
        let posting = |rank| call::posting(link, rank, number);
        // An inline op has no later look at which none can have finished.
        self.unless_stopped()?;
        // SAFETY: the op has passed its check.
        let own = unsafe { Call::new(op) };
        if all_reduce::is_inline(op) {
            // SAFETY: as above.
            unsafe { all_reduce::post_input(op, posting(link.rank)) };
        }
        own.post(posting(link.rank), number);
        let missing = |rank| posting(rank).number.load(SeqCst) < number;
        let all = || !(0..link.size()).any(missing);
        self.assemble(all(), all, missing).await?;
        self.calls = (0..link.size()).map(posting).map(Call::read).collect();
        // A rank that has left a spoiled collective may have posted later calls.
        fence(SeqCst);
        self.unless_spoiled()?;
        let checking = self.watch.checking;
        Ok(call::compare(&self.calls, link, op, number, checking)?)
    }

    async fn barrier(&self) -> Result {
        let link = self.link;
        let arrivals = &link.board.header().arrivals;
        let number = link.slot().barriers.load(Relaxed) + 1;
        let target = number * link.size() as u64;
        let last = arrivals.fetch_add(1, SeqCst) + 1 == target;
        link.slot().barriers.store(number, Relaxed);
        let missing = |rank| link.board.slot(rank).barriers.load(Relaxed) < number;
        self.assemble(last, || arrivals.load(SeqCst) >= target, missing)
            .await?;
        self.unless_spoiled()
    }

    /// The last rank to come wakes the others, who wait until `all` have.
    async fn assemble(
        &self,
        last: bool,
        all: impl Fn() -> bool,
        missing: impl Fn(usize) -> bool,
    ) -> Result {
        let (link, bell) = (self.link, &self.link.board.header().bell);
        if last {
            bell.ring();
            return Ok(());
        }
        let ready = || all() || skip::is_spoiled(link, self.number);
        let trouble = |look| {
            if look == Look::Thorough {
                link.probe(&missing);
            }
            link.blame_any()
        };
        self.watch.wait_or_leave(bell, ready, trouble).await
    }

    /// A rank stops before it skips, so there is always one to blame.
    fn unless_spoiled(&self) -> Result {
        skip::is_spoiled(self.link, self.number)
            .then(|| self.link.blame_any())
            .flatten()
            .map_or(Ok(()), |failure| Err(failure.into()))
    }

    fn unless_stopped(&self) -> Result {
        self.watch
            .checking
            .then(|| self.link.blame_any())
            .flatten()
            .map_or(Ok(()), |failure| Err(failure.into()))
    }

    /// Ends the work early if it is cancelled, or if what it has read may be garbage.
    fn go_on(&self) -> Result {
        self.watch.go_on()?;
        fence(SeqCst);
        self.unless_stopped()
    }

    async fn finish(&self) -> Result {
        self.go_on()?;
        self.barrier().await
    }

    fn stores(&self) -> Stores {
        Stores::for_output(self.op.recv.len)
    }

    fn input(&self, rank: usize, offset: usize, len: usize) -> Result<*const u8> {
        Ok(self
            .link
            .memory(rank, self.calls[rank].send.wrapping_add(offset as u64), len)?)
    }

    /// Copies `len` bytes of a peer's to this offset of the output.
    fn fetch(&self, from: *const u8, offset: usize, len: usize) -> Result {
        self.fetch_with(self.stores(), from, offset, len)
    }

    fn fetch_with(&self, stores: Stores, from: *const u8, offset: usize, len: usize) -> Result {
        let to = self.op.recv.ptr().wrapping_add(offset);
        debug_assert!(offset + len <= self.op.recv.len);
        if to.cast_const() == from {
            return Ok(());
        }
        // SAFETY: both ranges lie in buffers of this collective.
        unsafe { copy(to, from, len, stores, || self.go_on()) }
    }

    /// Reduces the bytes at `shift + range` of every input into `range` of the output.
    fn reduce(&self, shift: usize, range: Range<usize>, stores: Stores) -> Result {
        debug_assert!(range.end <= self.op.recv.len);
        let slice = (SLICE / self.link.size()).next_multiple_of(64);
        for start in range.clone().step_by(slice) {
            if start > range.start {
                self.go_on()?;
            }
            let to = self.op.recv.ptr().wrapping_add(start);
            // SAFETY: the range lies in the output, which is apart from this rank's input or, in
            // place, exactly these bytes of it.
            unsafe { self.reduce_to(to, shift + start, slice.min(range.end - start), stores) }?;
        }
        Ok(())
    }

    /// # Safety
    /// `to` is aligned and valid for `len` bytes, and is one of the sources or apart from all.
    unsafe fn reduce_to(&self, to: *mut u8, offset: usize, len: usize, stores: Stores) -> Result {
        let source = |rank| {
            Ok(Source {
                ptr: self.input(rank, offset, len)?,
                scalar: self.calls[rank].scalar,
            })
        };
        let sources = (0..self.link.size())
            .map(source)
            .collect::<Result<Vec<_>>>()?;
        // SAFETY: each rank has checked its input; the rest is the caller's promise.
        unsafe {
            reduce(
                self.op.ty,
                self.op.operator,
                &sources,
                to,
                len / self.op.ty.size(),
                stores,
            )
        };
        Ok(())
    }
}

/// Copies in slices, and asks `go_on` between them.
///
/// # Safety
/// Both pointers are valid for `len` bytes.
pub(super) unsafe fn copy(
    to: *mut u8,
    from: *const u8,
    len: usize,
    stores: Stores,
    go_on: impl Fn() -> Result,
) -> Result {
    for start in (0..len).step_by(SLICE) {
        if start > 0 {
            go_on()?;
        }
        // SAFETY: the caller's promise.
        unsafe {
            reduce::copy(
                to.add(start),
                from.add(start),
                SLICE.min(len - start),
                stores,
            )
        };
    }
    Ok(())
}
