//! What a rank may do while its abort waits in an open group, and the shrink that only stops kernels.

use std::sync::mpsc;

use crate::split::{shrink, split, try_split};
use crate::support::*;
use crate::windows::Window;

/// Aborts the rank inside a group, and runs `meanwhile` on another thread before the group ends.
pub fn abort_after(r: &Rank, meanwhile: impl FnOnce() + Send) {
    ok!(grouped(|| {
        ok!(r.abort());
        thread::scope(|scope| scope.spawn(meanwhile).join().unwrap());
    }));
}

pub fn non_blocking(devices: usize) -> Machine {
    let builder = builder(devices).silent(true);
    builder.in_progress(Duration::ZERO).build().unwrap()
}

#[test]
fn the_abort_stops_kernels_at_once_and_frees_at_the_end_of_the_group() {
    for machine in [silent(2), non_blocking(2)] {
        let ranks = connected(&machine);
        let r = &ranks[0];
        let buffer = r.buffer(&[1]);
        let handle = r.register(buffer.ptr, 4);
        r.all_reduce(&buffer);
        eventually(|| r.state() == ncclSuccess);
        abort_after(r, || {
            assert_eq!(r.revoke(), ncclInvalidArgument);
            let again = r.register(buffer.at(0), 4);
            // It blocks, whatever the communicator's config.
            ok!(r.finalize());
            assert!(!r.is_busy());
            ok!(r.deregister(handle));
            ok!(r.deregister(again));
            assert_eq!(machine.stats().communicators, 2);
        });
        assert_eq!(machine.stats().communicators, 1);
        ok!(ranks[1].abort());
        assert_memory_errors(&machine, &[]);
    }
}

#[test]
fn before_2_22_an_abort_inside_a_group_frees_at_once() {
    let machine = builder(1).pose(Pose::V2_18).build().unwrap();
    let r = &ranks(&machine)[0];
    abort_after(r, || assert_eq!(machine.stats().communicators, 0));
}

#[test]
fn the_abort_ends_each_kind_of_blocking_call() {
    let calls: [fn(&Rank) -> ncclResult_t; 6] = [
        |r| r.all_reduce(&r.buffer(&[1])),
        |r| r.send(&r.buffer(&[1]), 1),
        try_split,
        |r| {
            let (mut exclude, mut child) = ([2], null_mut());
            let list = exclude.as_mut_ptr();
            let code = nccl!(ncclCommShrink(r.comm, list, 1, &mut child, null_mut(), 0));
            ok!(nccl!(ncclCommAbort(child)));
            code
        },
        |r| Window::unregistered(r, &[0]).register(1),
        |r| nccl!(ncclCommSuspend(r.comm, NCCL_SUSPEND_MEM)),
    ];
    for call in calls {
        let machine = silent(3);
        let r = &ranks(&machine)[0];
        thread::scope(|scope| {
            let stuck = scope.spawn(|| call(r));
            stays(|| !stuck.is_finished());
            abort_after(r, || assert_eq!(stuck.join().unwrap(), ncclInternalError));
        });
        assert_memory_errors(&machine, &[]);
    }
}

#[test]
fn the_abort_ends_a_finalize_by_ending_its_kernels() {
    let r = &connected(&silent(2))[0];
    let buffer = r.buffer(&[1]);
    ok!(r.all_reduce(&buffer));
    thread::scope(|scope| {
        let stuck = scope.spawn(|| r.finalize());
        stays(|| !stuck.is_finished());
        abort_after(r, || ok!(stuck.join().unwrap()));
    });
}

#[test]
fn the_abort_ends_a_blocking_init_or_grow_that_began_inside_a_group() {
    for grow in [false, true] {
        let machine = silent(1);
        let parent = &ranks(&machine)[0];
        let (sender, handle) = mpsc::channel();
        thread::scope(|scope| {
            let stuck = scope.spawn(move || {
                ok!(cuda!(cudaSetDevice(parent.ordinal)));
                let (mut comm, mut id, config) = (null_mut(), unique_id(), null_mut());
                grouped(|| {
                    if grow {
                        ok!(nccl!(ncclCommGetUniqueId(parent.comm, &mut id)));
                        ok!(nccl!(ncclCommGrow(
                            parent.comm,
                            2,
                            &id,
                            -1,
                            &mut comm,
                            config
                        )));
                    } else {
                        ok!(nccl!(ncclCommInitRankConfig(&mut comm, 2, id, 0, config)));
                    }
                    sender.send(comm.addr()).unwrap();
                })
            });
            let comm = std::ptr::without_provenance_mut(handle.recv().unwrap());
            stays(|| !stuck.is_finished());
            ok!(grouped(|| {
                ok!(nccl!(ncclCommAbort(comm)));
                assert_eq!(stuck.join().unwrap(), ncclInternalError);
            }));
        });
        assert_eq!(machine.stats().communicators, 1);
        assert_memory_errors(&machine, &[]);
    }
}

#[test]
fn a_call_after_an_abort_that_joined_a_job_reads_the_freed_job() {
    // The first send waits for its peer. The all-reduce is launched, but nobody has asked.
    let calls: [fn(&Rank, &Buffer) -> ncclResult_t; 2] = [|r, b| r.send(b, 1), Rank::all_reduce];
    for call in calls {
        for (finalize, phrases) in [(false, &[][..]), (true, &["read the freed job"])] {
            let machine = non_blocking(2);
            let r = &connected(&machine)[0];
            let buffer = r.buffer(&[1]);
            assert_eq!(call(r, &buffer), ncclInProgress);
            abort_after(r, || _ = finalize.then(|| r.finalize()));
            assert_memory_errors(&machine, phrases);
        }
    }
}

#[test]
fn freeing_a_communicator_under_a_call_is_a_memory_error() {
    for pose in [Pose::V2_18, Pose::Latest] {
        let machine = builder(2).silent(true).pose(pose).build().unwrap();
        let r = &ranks(&machine)[0];
        let buffer = r.buffer(&[1]);
        let (sender, in_group) = mpsc::channel();
        thread::scope(|scope| {
            let stuck = scope.spawn(|| {
                grouped(|| {
                    ok!(r.send(&buffer, 1));
                    sender.send(()).unwrap();
                })
            });
            in_group.recv().unwrap();
            ok!(r.abort());
            assert_eq!(stuck.join().unwrap(), ncclInternalError);
        });
        assert_memory_errors(&machine, &["while a call was still running"]);
    }
}

#[test]
fn a_second_abort_in_the_group_is_a_memory_error() {
    let machine = silent(1);
    let r = &ranks(&machine)[0];
    let twice = grouped(|| (0..2).for_each(|_| ok!(r.abort())));
    assert_eq!(twice, ncclInvalidArgument);
    assert_memory_errors(&machine, &["twice"]);
}

#[test]
fn a_shrink_of_no_ranks_stops_the_kernels_and_leaves_the_communicator_fit_to_split() {
    for machine in [silent(3), non_blocking(3)] {
        let ranks = connected(&machine);
        in_parallel(&ranks[..2], |r| {
            let buffer = r.buffer(&[1]);
            r.all_reduce(&buffer);
            eventually(|| r.state() == ncclSuccess);
            let refused = shrink(r, &mut [], NCCL_SHRINK_ABORT).err();
            assert_eq!(refused, Some(ncclInvalidArgument));
            assert_eq!((r.is_busy(), r.state()), (false, ncclSuccess));

            let (mut exclude, mut child) = ([2], null_mut());
            let list = exclude.as_mut_ptr();
            grouped(|| {
                ok!(nccl!(ncclCommShrink(
                    r.comm,
                    list,
                    1,
                    &mut child,
                    null_mut(),
                    0
                )))
            });
            ok!(r.finish());
            Rank::wrap(child).assert_sums();
        });
        in_parallel(&ranks, |r| split(r, 0, 0).unwrap().assert_sums());
    }
}

#[test]
fn raising_the_flag_releases_blocked_cuda_calls() {
    let machine = silent(1);
    let r = &ranks(&machine)[0];
    machine.inject(0, Fault::BlockCudaCalls).unwrap();
    thread::scope(|scope| {
        let blocked = scope.spawn(|| r.is_busy());
        stays(|| !blocked.is_finished());
        abort_after(r, || assert!(!blocked.join().unwrap()));
    });
}
