//! Groups. One whose ops are all plain, and of one communicator and stream, takes the shortcut.

use std::panic::Location;
use std::ptr;
use std::sync::Arc;

use smallvec::SmallVec;

use super::batch::{self, Issued};
use super::issue::Launch;
use super::signature::Packed;
use super::{Call, Op, OpKind, shortcut};
use crate::comm::{Core, Turn};
use crate::native::{NcclFailure, Ptr, nccl};
use crate::stream::StreamState;
use crate::{Result, Stream};

/// Enqueues ops together: sends with their receives, the ranks that one thread drives, or many
/// small collectives in one launch. They may run in any order, so none can use another's output.
///
/// All ops are collected and checked before NCCL sees any, so after a refusal, or a panic in the
/// iterator, nothing is enqueued. Beyond the checks of each [`Op`]: all must be of one runtime;
/// those of one communicator must share a stream; a send to this rank itself needs its receive; and
/// matching ops of ranks of one communicator must agree. Otherwise it fails as [`Op::enqueue`] does.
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
    fn record(&self, kind: OpKind, core: &Core, turn: &mut Turn<'_>, stream_id: u64) {
        let number = turn.tally.count_plain(kind, self.packed.other_rank);
        let words = (self.site, self.count, self.packed);
        core.recorder.push_plain(turn, words, number, stream_id);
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
    let (libs, handle, stream_id) = (core.libs(), turn.handle(), stream.id);
    // SAFETY: takes no arguments, and is ended below.
    unsafe { nccl!(libs, ncclGroupStart()) }.ok()?;
    let last = core.recorder.last() + run.len() as u64;
    turn.shortcut.announce(last);
    let mut issued = Issued::new();
    let mut rest = run.iter();
    while let Some(plain) = rest.next() {
        macro_rules! issue {
            ($kind:expr) => {{
                plain.record($kind, core, &mut turn, stream_id);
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
        if let Err(failure) = called
            && !note(&mut issued, place, plain, &turn, failure)
        {
            // A batch is concluded as a whole.
            rest.by_ref()
                .for_each(|plain| plain.record(plain.packed.kind, core, &mut turn, stream_id));
        }
    }
    // SAFETY: takes no arguments, and the turn keeps the handle live.
    if let Err(failure) = unsafe { nccl!(libs, ncclGroupEnd()) } {
        issued.note_end(&run[0].at(place), &turn, failure);
    }
    if !issued.is_plain_success() {
        let calls: Vec<_> = run.iter().map(|plain| plain.at(place)).collect();
        return Some(batch::resume(&calls, turn, issued));
    }
    Some(shortcut::leave(place.0, place.1, turn, last))
}

/// Keeps the call out of the loop's memory. Returns whether to go on.
#[cold]
#[inline(never)]
fn note(
    issued: &mut Issued,
    place: Place<'_>,
    plain: &Plain,
    turn: &Turn<'_>,
    failure: NcclFailure,
) -> bool {
    issued.note(&plain.at(place), turn, failure)
}
