//! Suspend, resume and memory statistics.

use crate::settings::configured;
use crate::split::split;
use crate::support::*;

fn suspend(r: &Rank) -> ncclResult_t {
    nccl!(ncclCommSuspend(r.comm, NCCL_SUSPEND_MEM))
}

fn resume(r: &Rank) -> ncclResult_t {
    nccl!(ncclCommResume(r.comm))
}

fn stat(r: &Rank, stat: ncclCommMemStat_t) -> u64 {
    let mut value = u64::MAX;
    ok!(nccl!(ncclCommMemStats(r.comm, stat, &mut value)));
    value
}

#[test]
fn suspend_and_resume_are_collective_and_alternate() {
    let ranks = connected(&checking(2));
    let r = &ranks[0];
    let parts = stat(r, ncclStatGpuMemSuspend) + stat(r, ncclStatGpuMemPersist);
    assert_eq!(stat(r, ncclStatGpuMemTotal), parts);
    assert_eq!(resume(r), ncclInvalidUsage);
    thread::scope(|scope| {
        let first = scope.spawn(|| ok!(suspend(r)));
        stays(|| !first.is_finished());
        ok!(suspend(&ranks[1]));
    });
    assert_eq!(stat(r, ncclStatGpuMemSuspended), 1);
    assert_eq!(suspend(r), ncclInvalidUsage);
    ok!(grouped(|| ranks.iter().for_each(|r| ok!(resume(r)))));
    assert_eq!(stat(r, ncclStatGpuMemSuspended), 0);
    in_parallel(&ranks, Rank::assert_sums);
}

#[test]
fn an_op_on_a_suspended_communicator_is_an_error() {
    in_parallel(&connected(&checking(2)), |r| {
        let b = r.buffer(&[1]);
        ok!(suspend(r));
        ok!(r.all_reduce(&b));
        r.assert_fails(ncclInvalidUsage, &["suspended"]);
    });
}

#[test]
fn communicators_that_share_resources_cannot_suspend() {
    let r = &configured(&checking(1), |config| config.splitShare = 1)[0];
    let child = split(r, 0, 0).unwrap();
    assert_eq!([suspend(r), suspend(&child)], [ncclInvalidUsage; 2]);
    ok!(child.destroy());
    ok!(suspend(r));
}

#[test]
fn ranks_in_different_collective_calls_are_named() {
    in_parallel(&ranks(&checking(2)), |r| {
        let code = match r.rank {
            0 => suspend(r),
            _ => crate::windows::Window::unregistered(r, &[0]).register(1),
        };
        assert_eq!(code, ncclInvalidUsage);
        assert_mentions(
            &last_error(r.comm),
            &["ncclCommSuspend", "ncclCommWindowRegister"],
        );
    });
}
