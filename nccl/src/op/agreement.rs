//! Checks that ranks agree: where both ends of an op are in one group, or a supervisor can ask.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::member::Member;
use super::{Call, OpKind, subject};
use crate::{Error, Observer, OpRecord, Result};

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
    let mut meet =
        |key, call: &Call<'a>, agree: fn(&Call<'_>, &Call<'_>) -> bool| match seen.entry(key) {
            Entry::Occupied(first) => expect_match(first.get(), call, agree),
            Entry::Vacant(vacant) => {
                vacant.insert(*call);
                Ok(())
            }
        };
    for Member { core, turn, .. } in members.iter().filter(has_sibling) {
        let mut tally = turn.tally.clone();
        for call in calls.iter().filter(|call| Arc::ptr_eq(call.core, core)) {
            if !call.signature.kind.is_transfer() {
                meet(
                    (core.family, None, tally.count_collective()),
                    call,
                    same_collective,
                )?;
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
                meet(
                    (core.family, Some(ends), tally.count_transfer(transfer)),
                    call,
                    same_data,
                )?;
            }
        }
    }
    Ok(())
}

/// Shows each supervisor that asks for it all its ops at once, so that it can exchange them with
/// the other ranks in one step, whatever their order.
pub(super) fn seek_approval(calls: &[Call<'_>], members: &[Member<'_>]) -> Result<()> {
    let mut asking: Vec<_> = members
        .iter()
        .filter(|member| member.core.needs_approval.load(Relaxed))
        .collect();
    while let Some(supervisor) = asking
        .first()
        .and_then(|member| member.core.config.supervisor.as_ref())
    {
        let is_its = |member: &mut &Member<'_>| {
            member
                .core
                .config
                .supervisor
                .as_ref()
                .is_some_and(|other| Arc::ptr_eq(&other.0, &supervisor.0))
        };
        let charges: Vec<_> = asking.extract_if(.., is_its).collect();
        let (mut ops, mut first) = (Vec::new(), None);
        for Member { core, turn, .. } in &charges {
            let (mut tally, own) = (
                turn.tally.clone(),
                calls.iter().filter(|call| Arc::ptr_eq(call.core, core)),
            );
            for (call, sequence) in own.zip(core.recorder.last() + 1..) {
                first.get_or_insert(call);
                ops.push((
                    Observer::new(core),
                    OpRecord::proposed(sequence, tally.count(call), call.signature),
                ));
            }
        }
        let self_timed = |on| {
            members
                .iter()
                .for_each(|member| member.core.self_timed.store(on, Relaxed))
        };
        self_timed(true);
        let verdict = supervisor.ask(|supervisor| supervisor.approve(&ops));
        self_timed(false);
        // A communicator that was revoked meanwhile must not launch.
        let failure = members.iter().find_map(|member| member.core.gate.failure());
        if let Err(error) = verdict.and(failure.map_or(Ok(()), Err)) {
            let error = first.unwrap_or(&calls[0]).blame(error);
            if error.is_fatal() {
                charges
                    .iter()
                    .for_each(|member| member.core.fail(error.clone()));
            }
            return Err(error);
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
