//! A query may run a stream's work itself, and an all-reduce takes several ways by its size.

use std::sync::mpsc;

use crate::collectives::exercise;
use crate::support::*;

fn poll(rank: &Rank) {
    while rank.is_busy() {
        thread::yield_now();
    }
}

/// After these the worker leaves the stream's work to its caller, until that uses another stream,
/// as the buffer's drop does.
fn attend(rank: &Rank) -> Buffer {
    let buffer = rank.buffer(&[0]);
    for _ in 0..20 {
        ok!(rank.all_reduce(&buffer));
        ok!(cuda!(cudaStreamSynchronize(rank.stream)));
    }
    buffer
}

#[test]
fn ranks_that_poll_or_block_in_turn_get_every_sum() {
    in_parallel(connected(&checking(3)), |r| {
        for round in 0..300 {
            let count = [1, 20, 21, 3000][round % 4];
            let buffer = r.buffer(&vec![(round + r.rank) as i32; count]);
            ok!(r.all_reduce(&buffer));
            ok!(r.all_reduce(&buffer));
            if (round + r.rank) % 3 == 0 {
                ok!(cuda!(cudaStreamSynchronize(r.stream)));
            }
            poll(&r);
            ok!(r.state());
            assert!(buffer.read() == vec![9 * (round as i32 + 1); count]);
        }
    });
}

#[test]
fn a_query_returns_without_the_peer_and_the_op_goes_on_without_queries() {
    let machine = checking(2);
    let ranks = connected(&machine);
    for count in [1, 3000].repeat(5) {
        let buffers = [0, 1].map(|rank| ranks[rank].buffer(&vec![rank as i32 + 1; count]));
        let _kept = in_parallel(&ranks, attend);
        ok!(ranks[0].all_reduce(&buffers[0]));
        assert!(ranks[0].is_busy());
        let (sender, ended) = mpsc::channel();
        run_on(ranks[0].stream, move || sender.send(()).unwrap());
        // On another thread, as this one's turn to another stream would wake the worker.
        in_parallel([()], |()| ok!(ranks[1].all_reduce(&buffers[1])));
        assert_eq!(ended.recv_timeout(Duration::from_secs(60)), Ok(()));
        assert!(buffers[0].read() == vec![3; count]);
        ok!(ranks[1].finish());
    }
}

#[test]
fn a_query_does_not_join_the_hang_of_silent_mode() {
    let machine = silent(2);
    let ranks = connected(&machine);
    let buffers = [0, 1].map(|rank| ranks[rank].buffer(&vec![1; 1 + rank]));
    in_parallel(&ranks, |r| {
        let _kept = attend(r);
        ok!(r.all_reduce(&buffers[r.rank]));
        assert!((0..1000).all(|_| r.is_busy()));
    });
}

#[test]
fn a_query_never_runs_a_host_function() {
    let machine = checking(1);
    let rank = &ranks(&machine)[0];
    let (sender, ran_on) = mpsc::channel();
    for _ in 0..20 {
        let _kept = attend(rank);
        let sender = sender.clone();
        run_on(rank.stream, move || {
            sender.send(thread::current().id()).unwrap()
        });
        poll(rank);
        assert_ne!(ran_on.recv().unwrap(), thread::current().id());
    }
}

#[test]
fn collectives_are_right_either_side_of_inline_and_when_streamed() {
    for (size, counts) in [(2, [20, 21, 600_001]), (3, [20, 21, 530_003])] {
        in_parallel(ranks(&checking(size)), |rank| {
            counts.iter().for_each(|&count| exercise(&rank, count))
        });
    }
}

#[test]
fn one_rank_may_reduce_in_place_while_the_other_does_not() {
    in_parallel(ranks(&checking(2)), |r| {
        for count in [21, 300_000] {
            let input = r.buffer(&vec![r.rank as i32 + 1; count]);
            let other = r.buffer(&vec![0; count]);
            let output = [&input, &other][r.rank];
            ok!(nccl!(ncclAllReduce(
                input.ptr, output.ptr, count, ncclInt32, ncclSum, r.comm, r.stream
            )));
            ok!(r.finish());
            assert!(output.read() == vec![3; count]);
        }
    });
}
