//! What the checker finds where the calls themselves agree.

use crate::graphs::{Graph, begin};
use crate::memory_errors::capture;
use crate::support::*;
use crate::windows::Window;

/// Rank 0 makes its all-reduce in its own way, and rank 1 plainly.
fn assert_caught(odd: impl Fn(&Rank, &Buffer) + Sync, words: &str) {
    in_parallel(&connected(&checking(2)), |r| {
        let b = r.buffer(&[1]);
        match r.rank {
            0 => odd(r, &b),
            _ => ok!(r.all_reduce(&b)),
        }
        r.assert_fails(ncclInvalidUsage, &["ranks disagree", words]);
    });
}

fn all_reduce_nothing(r: &Rank) {
    ok!(nccl!(ncclAllReduce(
        null(),
        null_mut(),
        0,
        ncclInt32,
        ncclSum,
        r.comm,
        r.stream
    )));
}

#[test]
fn only_some_ranks_replay_a_graph() {
    let replay = |r: &Rank, b: &Buffer| {
        begin(r.stream);
        ok!(r.all_reduce(b));
        ok!(Graph::end(r.stream).launch(r.stream));
    };
    assert_caught(replay, "rank 0 has a captured call");
}

#[test]
fn only_some_ranks_pass_registered_buffers() {
    let ranks = connected(&checking(2));
    let buffers = [0, 1].map(|i| ranks[i].buffer(&[1]));
    let handle = ranks[0].register(buffers[0].ptr, 4);
    (0..2).for_each(|i| ok!(ranks[i].all_reduce(&buffers[i])));
    let words = [
        "ranks disagree",
        "rank 0 has a plain call on registered buffers",
    ];
    ranks
        .iter()
        .for_each(|r| r.assert_fails(ncclInvalidUsage, &words));
    ok!(ranks[0].deregister(handle));
    drop(ranks);
}

#[test]
fn only_some_ranks_capture_memory_from_nccl() {
    let ranks = connected(&checking(2));
    let (registrable, plain) = (Window::unregistered(&ranks[0], &[1]), ranks[1].buffer(&[1]));
    for (r, ptr) in ranks.iter().zip([registrable.ptr, plain.ptr]) {
        ok!(capture(r, [ptr]).launch(r.stream));
    }
    let words = ["writes ncclMemAlloc memory, but rank 1 has a captured call"];
    ranks
        .iter()
        .for_each(|r| r.assert_fails(ncclInvalidUsage, &words));
    drop(ranks);
}

#[test]
fn a_registered_output_that_only_the_root_uses_is_no_disagreement() {
    in_parallel(&connected(&checking(2)), |r| {
        let (input, output) = (r.buffer(&[3]), r.buffer(&[0]));
        let handle = r.register(output.ptr, 4);
        ok!(nccl!(ncclReduce(
            input.ptr, output.ptr, 1, ncclInt32, ncclSum, 0, r.comm, r.stream
        )));
        ok!(r.finish());
        assert_eq!(output.read(), [if r.rank == 0 { 6 } else { 0 }]);
        ok!(r.deregister(handle));
    });
}

#[test]
fn only_some_ranks_had_a_count_of_0() {
    let skipping = |r: &Rank, b: &Buffer| {
        all_reduce_nothing(r);
        ok!(r.all_reduce(b));
    };
    assert_caught(skipping, "after a collective of count 0");
    in_parallel(&connected(&checking(2)), |r| {
        all_reduce_nothing(r);
        r.assert_sums();
    });
}
