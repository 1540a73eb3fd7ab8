//! The collectives. Each rank reads its peers' buffers where they are, and writes only its own.
//!
//! A rank posts its call and waits at a barrier; compares the calls; reads and writes; and waits
//! at a last barrier, so that nobody reuses a buffer that is still being read. Between its last
//! read and that barrier it looks whether a rank has stopped. None can have finished yet, so one
//! that stopped may have left garbage; if none has, the output is right.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::atomic::{Ordering::Relaxed, Ordering::SeqCst, fence};

use super::link::Link;
use super::op::{Kind, Op};
use super::watch::{Halt, Look, Watch};
use super::{Failure, skip};
use crate::reduce::{Operator, Source, Type, reduce};

type Result<T = ()> = std::result::Result<T, Halt>;

/// The bytes that a rank handles between two looks at its abort flag.
const SLICE: usize = 16 << 20;
/// A rank's share of one round of an all-reduce: still in cache when the peers fetch it.
const SHARE: usize = 512 << 10;
/// Up to this many bytes from all ranks together, each reduces the whole and saves a barrier.
const SMALL: usize = 16 << 10;

/// A call as it is posted on the board.
#[derive(Clone, Copy)]
struct Call {
    /// Which of its rank's collectives it is, from 1.
    number: u64,
    /// The kind, type, operator and root, 16 bits each.
    shape: u64,
    count: u64,
    send: u64,
    recv: u64,
    scalar: u64,
}

impl Call {
    fn of(link: &Link, rank: usize) -> Call {
        let [number, shape, count, send, recv, scalar] = link.board.slot(rank).call.get();
        Call {
            number,
            shape,
            count,
            send,
            recv,
            scalar,
        }
    }

    fn post(self, link: &Link) {
        link.slot().call.set([
            self.number,
            self.shape,
            self.count,
            self.send,
            self.recv,
            self.scalar,
        ]);
    }

    fn shape_of(op: &Op) -> u64 {
        let parts = [
            op.kind as u64,
            op.ty as u64,
            op.operator as u64,
            op.root as u64,
        ];
        parts.iter().rev().fold(0, |shape, part| shape << 16 | part)
    }

    fn fields(&self) -> [(&'static str, String); 5] {
        let part = |i: u32| u32::from((self.shape >> (16 * i)) as u16);
        let kind = Kind::ALL.get(part(0) as usize).map(Kind::to_string);
        let operator = (0..5)
            .filter_map(Operator::from_raw)
            .find(|&op| op as u32 == part(2));
        [
            ("kind", kind.unwrap_or_default()),
            ("type", type_name(part(1))),
            ("count", self.count.to_string()),
            (
                "operator",
                operator.unwrap_or(Operator::PreMulSum).to_string(),
            ),
            ("root", part(3).to_string()),
        ]
    }
}

/// The name of a type that a peer has posted as a number.
pub(super) fn type_name(posted: u32) -> String {
    let mut types = (0..12).filter_map(Type::from_raw);
    let ty = types.find(|&ty| ty as u32 == posted);
    ty.map(|ty| ty.to_string()).unwrap_or_default()
}

/// Whether `rank` has entered a collective that this rank has not.
pub(super) fn is_ahead(link: &Link, rank: usize) -> bool {
    let ahead = Call::of(link, rank).number > Call::of(link, link.rank).number;
    fence(SeqCst);
    ahead
}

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
pub(super) unsafe fn run(link: &Link, watch: &Watch, op: &Op, version: i32) -> Result {
    let number = Call::of(link, link.rank).number + 1;
    let this = Collective {
        link,
        watch,
        op,
        number,
        calls: Vec::new(),
    };
    // SAFETY: the caller's promise.
    match unsafe { take_part(this, version) } {
        Err(Halt::Failed(_)) if !watch.checking && skip::is_spoiled(link, number) => {
            // The output stays as it is, and the op ends once no rank is missing.
            let signalled = |rank| {
                let begun = &link.board.slot(rank).collectives_begun;
                Call::of(link, rank).number >= number
                    || skip::has_skipped(link, rank, begun, number)
            };
            let bell = &link.board.header().bell;
            bell.ring();
            op.leave_buffers_to_peers(link);
            watch.wait(bell, || (0..link.size()).all(signalled), |_| None)
        }
        result => result,
    }
}

/// # Safety
/// The op has passed its check.
unsafe fn take_part(mut this: Collective, version: i32) -> Result {
    let (link, op, number) = (this.link, this.op, this.number);
    // SAFETY: the caller's promise.
    let scalar = unsafe { op.scalar() };
    let (send, recv) = (op.send.offset(), op.recv.offset());
    // Whoever sees the new number must also see this rank's finished sends and receives.
    fence(SeqCst);
    Call {
        number,
        shape: Call::shape_of(op),
        count: op.count as u64,
        send,
        recv,
        scalar,
    }
    .post(link);
    this.barrier()?;
    this.calls = (0..link.size()).map(|rank| Call::of(link, rank)).collect();
    // A rank that has left a spoiled collective may have posted its next call.
    fence(SeqCst);
    this.unless_spoiled()?;
    this.compare()?;

    let (rank, block) = (link.rank, op.block());
    let from_each = |offset| {
        (0..link.size()).try_for_each(|step| {
            let peer = (rank + step) % link.size();
            this.fetch(this.input(peer, offset, block)?, peer * block, block)
        })
    };
    match op.kind {
        _ if link.size() == 1 && scales(op) => {
            this.reduce(0, 0..scaled_by_one_rank(op, version))?
        }
        _ if link.size() == 1 => from_each(0)?,
        Kind::AllReduce if block * link.size() <= SMALL => return this.all_reduce_small(),
        Kind::AllReduce => this.all_reduce()?,
        Kind::Reduce | Kind::Gather if rank != op.root => {}
        Kind::Reduce => this.reduce(0, 0..block)?,
        Kind::ReduceScatter => this.reduce(rank * block, 0..block)?,
        Kind::Broadcast => this.fetch(this.input(op.root, 0, block)?, 0, block)?,
        Kind::Scatter => this.fetch(this.input(op.root, rank * block, block)?, 0, block)?,
        Kind::AllGather | Kind::Gather => from_each(0)?,
        Kind::AlltoAll => from_each(rank * block)?,
        Kind::Send | Kind::Recv => unreachable!("not a collective"),
    }
    this.finish()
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
    number: u64,
    calls: Vec<Call>,
}

impl Collective<'_> {
    fn barrier(&self) -> Result {
        let link = self.link;
        let header = link.board.header();
        let number = link.slot().barriers.load(Relaxed) + 1;
        let target = number * link.size() as u64;
        let last = header.arrivals.fetch_add(1, SeqCst) + 1 == target;
        link.slot().barriers.store(number, Relaxed);
        if last {
            header.bell.ring();
            return self.unless_spoiled();
        }
        self.watch.wait(
            &header.bell,
            || header.arrivals.load(SeqCst) >= target || skip::is_spoiled(link, self.number),
            |look| {
                if look == Look::Thorough {
                    link.probe(|rank| link.board.slot(rank).barriers.load(Relaxed) < number);
                }
                link.blame_any()
            },
        )?;
        self.unless_spoiled()
    }

    /// A rank stops before it skips, so there is always one to blame.
    fn unless_spoiled(&self) -> Result {
        skip::is_spoiled(self.link, self.number)
            .then(|| self.link.blame_any())
            .flatten()
            .map_or(Ok(()), |failure| Err(failure.into()))
    }

    fn compare(&self) -> Result {
        let first = &self.calls[0];
        let differs = |call: &Call| (call.shape, call.count) != (first.shape, first.count);
        let Some(rank) = self.calls.iter().position(differs) else {
            return Ok(());
        };
        let mut fields = first.fields().into_iter().zip(self.calls[rank].fields());
        let ((field, ours), (_, theirs)) = fields
            .find(|(ours, theirs)| ours != theirs)
            .unwrap_or_default();
        Err(Halt::Failed(Failure::usage(format!(
            "ranks disagree on the {field} of collective {} ({} on rank {}): \
             rank 0 has {ours}, but rank {rank} has {theirs}",
            first.number - 1,
            self.op.kind,
            self.link.rank,
        ))))
    }

    /// Ends the work early if it is cancelled, or if what it has read may be garbage.
    fn go_on(&self) -> Result {
        self.watch.go_on()?;
        fence(SeqCst);
        self.watch
            .checking
            .then(|| self.link.blame_any())
            .flatten()
            .map_or(Ok(()), |failure| Err(failure.into()))
    }

    fn finish(&self) -> Result {
        self.go_on()?;
        self.barrier()
    }

    fn input(&self, rank: usize, offset: usize, len: usize) -> Result<*const u8> {
        Ok(self
            .link
            .memory(rank, self.calls[rank].send.wrapping_add(offset as u64), len)?)
    }

    /// Copies `len` bytes of a peer's to this offset of the output.
    fn fetch(&self, from: *const u8, offset: usize, len: usize) -> Result {
        let to = self.op.recv.ptr().wrapping_add(offset);
        debug_assert!(offset + len <= self.op.recv.len);
        if to.cast_const() == from {
            return Ok(());
        }
        // SAFETY: both ranges lie in buffers of this collective.
        unsafe { copy(to, from, len, || self.go_on()) }
    }

    /// Reduces the bytes at `shift + range` of every input into `range` of the output.
    fn reduce(&self, shift: usize, range: Range<usize>) -> Result {
        debug_assert!(range.end <= self.op.recv.len);
        let slice = (SLICE / self.link.size()).next_multiple_of(64);
        for start in range.clone().step_by(slice) {
            if start > range.start {
                self.go_on()?;
            }
            let to = self.op.recv.ptr().wrapping_add(start);
            // SAFETY: the range lies in the output, which is apart from this rank's input or, in
            // place, exactly these bytes of it.
            unsafe { self.reduce_to(to, shift + start, slice.min(range.end - start)) }?;
        }
        Ok(())
    }

    /// # Safety
    /// `to` is aligned and valid for `len` bytes, and is one of the sources or apart from all.
    unsafe fn reduce_to(&self, to: *mut u8, offset: usize, len: usize) -> Result {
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
            )
        };
        Ok(())
    }

    fn all_reduce_small(&self) -> Result {
        let (mut result, len) = (
            MaybeUninit::<[u64; SMALL / 2 / 8]>::uninit(),
            self.op.block(),
        );
        // SAFETY: with two ranks or more, a block is at most half of `SMALL`.
        unsafe { self.reduce_to(result.as_mut_ptr().cast(), 0, len) }?;
        // In place, the output is what the peers are reading until then.
        self.finish()?;
        // SAFETY: the output holds a block, and `result` has been written that far.
        unsafe {
            self.op
                .recv
                .ptr()
                .copy_from_nonoverlapping(result.as_ptr().cast(), len)
        };
        Ok(())
    }

    /// In each round a rank reduces its share, then fetches the others' from their outputs.
    fn all_reduce(&self) -> Result {
        let (rank, size, len) = (self.link.rank, self.link.size(), self.op.block());
        for start in (0..len).step_by(SHARE * size) {
            let end = len.min(start + SHARE * size);
            let each = (end - start).div_ceil(size).next_multiple_of(64);
            let share =
                |rank: usize| end.min(start + rank * each)..end.min(start + (rank + 1) * each);
            self.reduce(0, share(rank))?;
            self.go_on()?;
            self.barrier()?;
            for peer in (1..size).map(|step| (rank + step) % size) {
                let share = share(peer);
                let from = self.calls[peer].recv.wrapping_add(share.start as u64);
                self.fetch(
                    self.link.memory(peer, from, share.len())?,
                    share.start,
                    share.len(),
                )?;
            }
        }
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
    go_on: impl Fn() -> Result,
) -> Result {
    for start in (0..len).step_by(SLICE) {
        if start > 0 {
            go_on()?;
        }
        // SAFETY: the caller's promise.
        unsafe {
            to.add(start)
                .copy_from(from.add(start), SLICE.min(len - start))
        };
    }
    Ok(())
}
