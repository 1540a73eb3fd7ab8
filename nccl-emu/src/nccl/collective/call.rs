//! A rank's call as it is posted on the board, and the comparison of all ranks' calls.

use std::sync::atomic::{Ordering::Release, Ordering::SeqCst, fence};

use crate::nccl::board::Posting;
use crate::nccl::link::Link;
use crate::nccl::op::{Kind, Op, manner_name};
use crate::nccl::{Failure, Result};
use crate::reduce::{Operator, Type};

#[derive(Clone, Copy)]
pub(super) struct Call {
    /// The root in 16 bits, then the kind, type, operator and manner in 8 each.
    shape: u64,
    count: u64,
    pub send: u64,
    pub recv: u64,
    pub scalar: u64,
}

/// Where `rank` posts its collective of this number. It can be at most one ahead of a reader.
pub(super) fn posting(link: &Link, rank: usize, number: u64) -> &Posting {
    &link.board.slot(rank).postings[number as usize % 2]
}

/// How many collectives `rank` has entered.
pub(super) fn entered(link: &Link, rank: usize) -> u64 {
    let [even, odd] = &link.board.slot(rank).postings;
    even.number.load(SeqCst).max(odd.number.load(SeqCst))
}

/// Whether `rank` has entered a collective that this rank has not.
pub(in crate::nccl) fn is_ahead(link: &Link, rank: usize) -> bool {
    entered(link, rank) > entered(link, link.rank)
}

/// The name of a type that a peer has posted as a number.
pub(in crate::nccl) fn type_name(posted: u32) -> String {
    let mut types = (0..12).filter_map(Type::from_raw);
    let ty = types.find(|&ty| ty as u32 == posted);
    ty.map(|ty| ty.to_string()).unwrap_or_default()
}

impl Call {
    /// # Safety
    /// The op has passed its check.
    pub unsafe fn new(op: &Op) -> Call {
        let parts = [op.manner, op.operator as u8, op.ty as u8, op.kind as u8];
        Call {
            shape: u64::from(u32::from_be_bytes(parts)) << 16 | op.root as u64,
            count: op.count as u64,
            send: op.send.offset(),
            recv: op.recv.offset(),
            // SAFETY: the caller's promise.
            scalar: unsafe { op.scalar() },
        }
    }

    pub fn read(posting: &Posting) -> Call {
        let [shape, count, send, recv, scalar] = posting.call.get();
        Call {
            shape,
            count,
            send,
            recv,
            scalar,
        }
    }

    /// Whoever sees the number also sees the call, the data, and this rank's finished transfers.
    pub fn post(self, posting: &Posting, number: u64) {
        let words = [self.shape, self.count, self.send, self.recv, self.scalar];
        posting.call.set(words);
        posting.number.store(number, Release);
        fence(SeqCst);
    }

    fn fields(&self) -> [(&'static str, String); 6] {
        let [manner, operator, ty, kind] = ((self.shape >> 16) as u32).to_be_bytes();
        let kind = Kind::ALL.get(usize::from(kind)).map(Kind::to_string);
        let operator = Operator::from_raw(operator.into()).unwrap_or(Operator::PreMulSum);
        [
            ("kind", kind.unwrap_or_default()),
            ("type", type_name(ty.into())),
            ("count", self.count.to_string()),
            ("operator", operator.to_string()),
            ("root", (self.shape as u16).to_string()),
            ("manner", manner_name(manner)),
        ]
    }
}

/// Fails unless all ranks have made the same call. Only the checker minds their manner.
pub(super) fn compare(calls: &[Call], link: &Link, op: &Op, number: u64, checking: bool) -> Result {
    let ignored = if checking { 0 } else { 0xff << 40 };
    let key = |call: &Call| (call.shape | ignored, call.count);
    let Some(rank) = calls.iter().position(|call| key(call) != key(&calls[0])) else {
        return Ok(());
    };
    let mut fields = calls[0].fields().into_iter().zip(calls[rank].fields());
    let ((field, ours), (_, theirs)) = fields
        .find(|(ours, theirs)| ours != theirs)
        .unwrap_or_default();
    Err(Failure::usage(format!(
        "ranks disagree on the {field} of collective {} ({} on rank {}): \
         rank 0 has {ours}, but rank {rank} has {theirs}",
        number - 1,
        op.kind,
        link.rank,
    )))
}
