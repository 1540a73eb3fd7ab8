//! Groups. One whose ops are all plain, and of one communicator and stream, takes the shortcut.

use std::panic::Location;
use std::ptr;
use std::sync::Arc;

use smallvec::SmallVec;

use super::batch::{self, Issued};
use super::issue::Launch;
use super::signature::Packed;
use super::{Call, Op, OpKind, shortcut};
use crate::comm::{Brief, Core, Issuer};
use crate::native::{NcclFailure, Ptr, nccl};
use crate::stream::StreamState;
use crate::{Result, Stream};

/// Enqueues ops together: sends with their receives, the ranks that one thread drives, or many
/// small collectives in one launch. They may run in any order, so none can use another's output.
///
/// All ops are collected and checked before NCCL sees any, so after a refusal, or a panic in the
/// iterator, nothing is enqueued.
///
/// ```
/// # use nccl::{Communicator, Config, DeviceBuffer, Runtime, Stream, group};
/// # let devices = Runtime::emulated(2)?.devices();
/// # let comms = Communicator::init_all(&devices, &Config::default())?;
/// let message = DeviceBuffer::from_slice(&Stream::new(&devices[0])?, &[7u8, 8])?;
/// let mut inbox = DeviceBuffer::<u8>::zeros(&Stream::new(&devices[1])?, 2)?;
/// group([comms[0].send(&message, 1), comms[1].recv(&mut inbox, 0)])?;
/// assert_eq!(inbox.to_vec()?, [7, 8]);
/// # Ok::<(), nccl::Error>(())
/// ```
///
/// # Errors
///
/// Those of [`Op::enqueue`]. [`InvalidArgument`](crate::ErrorKind::InvalidArgument) also unless all
/// ops are of one runtime, and their communicators all blocking or all not; those of one
/// communicator share a stream; each send to this rank itself has its receive; and matching ops of
/// ranks of one communicator agree.
#[doc(alias = "ncclGroupStart", alias = "ncclGroupEnd")]
pub fn group<'a>(ops: impl IntoIterator<Item = Op<'a>>) -> Result<()> {
    let mut group = Collected::new();
    for op in ops {
        group.push(op.0?);
    }
    group.enqueue()
}

type Place<'a> = (&'a Arc<Core>, &'a Stream);

/// The ops of a group, in order: a run of plain ones that share their place, then all the rest.
struct Collected<'a> {
    place: Option<Place<'a>>,
    /// The addresses of the place while the run can grow, else null.
    open: (*const Core, *const StreamState),
    run: SmallVec<[Plain; 64]>,
    rest: SmallVec<[Call<'a>; 16]>,
}

/// A plain call without its place.
#[derive(Clone, Copy)]
struct Plain {
    send: *mut u8,
    recv: *mut u8,
    count: usize,
    site: &'static Location<'static>,
    packed: Packed,
}

impl Plain {
    #[inline(always)]
    fn of(call: &Call<'_>) -> Option<Self> {
        call.is_plain().then(|| Self {
            send: call.send.0,
            recv: call.recv.0,
            count: call.signature.count,
            site: call.signature.site,
            packed: call.signature.pack(),
        })
    }

    #[inline(always)]
    fn at<'a>(&self, (core, stream): Place<'a>) -> Call<'a> {
        let signature = self.packed.unpack([self.count, 0], self.site);
        Call::new(core, stream, Ptr(self.send), Ptr(self.recv), signature)
    }

    /// Counts and records the op. `kind` is its own, given so that it can be a constant.
    #[inline(always)]
    fn record(&self, kind: OpKind, core: &Core, issuer: &mut Issuer, stream_id: u64) {
        let number = issuer.tally.count_plain(kind, self.packed.other_rank);
        let words = (self.site, self.count, self.packed);
        core.recorder.push_plain(issuer, words, number, stream_id);
    }
}

impl<'a> Collected<'a> {
    #[inline(always)]
    fn new() -> Self {
        Self {
            place: None,
            open: (ptr::null(), ptr::null()),
            run: SmallVec::new(),
            rest: SmallVec::new(),
        }
    }

    #[inline(always)]
    fn push(&mut self, call: Call<'a>) {
        let addresses = (Arc::as_ptr(call.core), Arc::as_ptr(&call.stream.state));
        match Plain::of(&call) {
            Some(plain) if addresses == self.open || self.open_at(call.core, call.stream) => {
                self.run.push(plain)
            }
            _ => self.push_other(call.rebuilt()),
        }
    }

    /// Starts the run, if this is the first op.
    #[cold]
    fn open_at(&mut self, core: &'a Arc<Core>, stream: &'a Stream) -> bool {
        let first = self.place.is_none() && self.rest.is_empty();
        if first {
            self.place = Some((core, stream));
            self.open = (Arc::as_ptr(core), Arc::as_ptr(&stream.state));
        }
        first
    }

    #[cold]
    #[inline(never)]
    fn push_other(&mut self, call: Call<'a>) {
        self.open = (ptr::null(), ptr::null());
        self.rest.push(call);
    }

    fn enqueue(&mut self) -> Result<()> {
        if let Some(place) = self.place {
            if self.rest.is_empty()
                && let Some(outcome) = try_shortcut(place, &self.run)
            {
                return outcome;
            }
            let run = self.run.iter().map(|plain| plain.at(place));
            self.rest.insert_many(0, run);
        }
        batch::submit(&self.rest, false).map(drop)
    }
}

/// `None` if the ops need the general path. Nothing has happened then.
fn try_shortcut(place: Place<'_>, run: &[Plain]) -> Option<Result<()>> {
    let (core, stream) = (&**place.0, &*place.1.state);
    let mut turn = shortcut::enter(core, stream)?;
    let (libs, handle, stream_id) = (core.libs(), core.handle.0, stream.id);
    // SAFETY: takes no arguments, and is ended below.
    unsafe { nccl!(libs, ncclGroupStart()) }.ok()?;
    let last = core.recorder.last() + run.len() as u64;
    turn.issuer().shortcut.announce(last);
    let mut rest = run.iter();
    while let Some(plain) = rest.next() {
        macro_rules! issue {
            ($kind:expr) => {{
                plain.record($kind, core, turn.issuer(), stream_id);
                let op = core.ready.operator_of(plain.packed);
                let launch = Launch::plain(&plain.at(place), handle, op);
                // SAFETY: the buffers fit the op, and the turn keeps the handle live. The stream is
                // on the communicator's device, which is current.
                unsafe { launch.native(libs, $kind) }
            }};
        }
        // The commonest kinds get code of their own, with no further branch on the kind.
        let called = match plain.packed.kind {
            OpKind::AllReduce => issue!(OpKind::AllReduce),
            OpKind::Send => issue!(OpKind::Send),
            OpKind::Recv => issue!(OpKind::Recv),
            kind => issue!(kind),
        };
        if let Err(failure) = called {
            let failed = run.len() - rest.len() - 1;
            return Some(finish_slowly(place, run, turn, Some(failed), failure));
        }
    }
    // SAFETY: takes no arguments, and the turn keeps the handle live.
    Some(match unsafe { nccl!(libs, ncclGroupEnd()) } {
        Ok(()) => shortcut::leave(place.0, place.1, turn, last),
        Err(failure) => finish_slowly(place, run, turn, None, failure),
    })
}

/// Takes over after `failure`: that of the op at `failed`, with the group still open, or else that
/// of the group's end.
#[cold]
#[inline(never)]
fn finish_slowly<'a>(
    place: Place<'a>,
    run: &[Plain],
    turn: Brief<'a>,
    failed: Option<usize>,
    failure: NcclFailure,
) -> Result<()> {
    let calls: Vec<_> = run.iter().map(|plain| plain.at(place)).collect();
    let (core, mut turn, mut issued) = (place.0, turn.into_turn(), Issued::new());
    let mut ended = Err(failure);
    if let Some(failed) = failed {
        let mut go_on = issued.note(&calls[failed], &turn, failure);
        for (plain, call) in run.iter().zip(&calls).skip(failed + 1) {
            // Even if it is not issued, as a batch is concluded as a whole.
            plain.record(plain.packed.kind, core, &mut turn, place.1.state.id);
            let launch = Launch::plain(call, turn.handle(), core.ready.operator_of(plain.packed));
            // SAFETY: as in `try_shortcut`.
            if go_on && let Err(failure) = unsafe { launch.native(core.libs(), plain.packed.kind) }
            {
                go_on = issued.note(call, &turn, failure);
            }
        }
        // SAFETY: takes no arguments, and the turn keeps the handle live.
        ended = unsafe { nccl!(core.libs(), ncclGroupEnd()) };
    }
    if let Err(failure) = ended {
        issued.note_end(&calls[0], &turn, failure);
    }
    batch::resume(&calls, turn, issued)
}
