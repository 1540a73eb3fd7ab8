//! Where both ends of an op are in one group, it can be checked that they agree.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use super::member::Member;
use super::{Call, OpKind, subject};
use crate::{Error, Result};

/// Each send to the rank itself must have its receive, in order. NCCL would copy the send's length.
pub(super) fn check_self_transfers(calls: &[Call<'_>], member: &Member<'_>) -> Result<()> {
    let of_kind = |kind| {
        calls.iter().filter(move |call| {
            call.signature.kind == kind
                && call.is_transfer_to_self()
                && Arc::ptr_eq(call.core, member.core)
        })
    };
    let (mut sends, mut recvs) = (of_kind(OpKind::Send), of_kind(OpKind::Recv));
    loop {
        match (sends.next(), recvs.next()) {
            (None, None) => return Ok(()),
            (Some(send), Some(recv)) => expect_match(send, recv, same_data)?,
            (Some(send), None) => {
                return Err(send.blame(Error::invalid(
                    "a send to the rank itself needs its recv in the same group",
                )));
            }
            (None, Some(recv)) => {
                return Err(recv.blame(Error::invalid(
                    "a recv from the rank itself needs its send in the same group",
                )));
            }
        }
    }
}

/// Ops match by their number on each rank, not by their place in the group: one rank may have
/// issued its half earlier.
pub(super) fn check_siblings<'a>(calls: &[Call<'a>], members: &[Member<'_>]) -> Result<()> {
    let has_sibling = |member: &&Member<'_>| {
        members.iter().any(|other| {
            other.core.family == member.core.family && other.core.rank != member.core.rank
        })
    };
    if !members.iter().any(|member| has_sibling(&member)) {
        return Ok(());
    }
    // The first call seen for each (family, sender and receiver if a transfer, number).
    let mut seen = HashMap::new();
    let mut meet = |key, call: &Call<'a>, agree: fn(&Call<'_>, &Call<'_>) -> bool| match seen.entry(key) {
        Entry::Occupied(first) => expect_match(first.get(), call, agree),
        Entry::Vacant(vacant) => {
            vacant.insert(*call);
            Ok(())
        }
    };
    for Member { core, turn, .. } in members.iter().filter(has_sibling) {
        let (mut collectives, mut transfers) = (turn.collectives, turn.transfers.clone());
        for call in calls.iter().filter(|call| Arc::ptr_eq(call.core, core)) {
            if !call.signature.kind.is_transfer() {
                meet((core.family, None, collectives), call, same_collective)?;
                collectives += 1;
            }
            for transfer in call
                .transfers()
                .filter(|transfer| transfer.peer != core.rank)
            {
                let ends = if transfer.sends {
                    (core.rank, transfer.peer)
                } else {
                    (transfer.peer, core.rank)
                };
                let number = &mut transfers[transfer.peer][usize::from(transfer.sends)];
                meet((core.family, Some(ends), *number), call, same_data)?;
                *number += 1;
            }
        }
    }
    Ok(())
}

fn same_data(a: &Call<'_>, b: &Call<'_>) -> bool {
    (a.signature.count, a.signature.data_type) == (b.signature.count, b.signature.data_type)
}

fn same_collective(a: &Call<'_>, b: &Call<'_>) -> bool {
    (a.signature.count, a.signature.pack()) == (b.signature.count, b.signature.pack())
}

fn expect_match(
    first: &Call<'_>,
    second: &Call<'_>,
    agree: fn(&Call<'_>, &Call<'_>) -> bool,
) -> Result<()> {
    if agree(first, second) {
        return Ok(());
    }
    Err(second.blame(Error::invalid(format!(
        "it has ({}), but must agree with {}, which has ({})",
        second.signature.arguments(),
        subject(first.core, &first.signature),
        first.signature.arguments(),
    ))))
}
