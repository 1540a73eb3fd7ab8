//! Ops that the other rank takes no part in: writing to its memory, and signals.

use std::ffi::c_int;

use super::draft::{Draft, Plan};
use super::flaw::Flaw;
use crate::{Communicator, Op, OpKind, Stream};

/// One-sided ops need NCCL 2.29, and a communicator that supports windows; NCCL refuses them on
/// others. The first on a communicator sets up its signals and waits on the host for all ranks, so
/// every rank must issue one. Puts and signals to one rank arrive in order.
impl Communicator {
    /// Gives `peer` a signal once `stream` gets here. It does not wait for the peer.
    #[doc(alias = "ncclSignal")]
    #[track_caller]
    pub fn signal<'a>(&'a self, stream: &'a Stream, peer: usize) -> Op<'a> {
        Draft::new(self, OpKind::Signal).with(peer, Plan::bare(stream, 0))
    }

    /// Holds `stream` until `peer` has given `signals` more signals than were waited for before,
    /// from 1 to `i32::MAX`. Each [`put`](Self::put) gives one, once its data has arrived. In a
    /// [`group`](crate::group), waits come behind the puts and signals.
    ///
    /// If a signal never comes, the op times out like any other. But NCCL waits with a stream
    /// memory operation, which no abort ends, so the stream may then be stuck for good.
    #[doc(alias = "ncclWaitSignal")]
    #[track_caller]
    pub fn wait_signal<'a>(&'a self, stream: &'a Stream, peer: usize, signals: usize) -> Op<'a> {
        let plan = match c_int::try_from(signals) {
            Ok(1..) => Plan::bare(stream, signals),
            _ => Err(Flaw::Signals(signals)),
        };
        Draft::new(self, OpKind::WaitSignal).with(peer, plan)
    }
}
