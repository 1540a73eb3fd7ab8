//! Time estimates, and the slow links that they follow.

use std::time::Instant;

use crate::support::*;
use crate::windows::Window;

fn simulate(calls: impl FnOnce()) -> f32 {
    let mut info = NCCL_SIM_INFO_INITIALIZER;
    ok!(nccl!(ncclGroupStart()));
    calls();
    ok!(nccl!(ncclGroupSimulateEnd(&mut info)));
    info.estimatedTime
}

#[test]
fn a_simulated_group_runs_nothing_and_times_only_collectives() {
    let ranks = connected(&checking(2));
    let r = &ranks[0];
    let (small, large) = (r.buffer(&[1]), r.buffer(&vec![1; 1 << 16]));
    let time = |b| simulate(|| ok!(r.all_reduce(b)));
    assert!(0.0 < time(&small) && time(&small) < time(&large));
    assert_eq!(simulate(|| ok!(r.send(&small, 1))), NCCL_UNDEF_FLOAT);
    assert!(!r.is_busy());
    in_parallel(&ranks, Rank::assert_sums);

    // SAFETY: the struct holds only numbers.
    let mut info: ncclSimInfo_t = unsafe { std::mem::zeroed() };
    ok!(nccl!(ncclGroupStart()));
    ok!(r.all_reduce(&small));
    assert_eq!(nccl!(ncclGroupSimulateEnd(&mut info)), ncclInvalidArgument);
    assert_eq!(nccl!(ncclGroupSimulateEnd(&mut info)), ncclInvalidUsage);
    assert!(!r.is_busy());
}

#[test]
fn a_collective_that_has_a_kernel_for_symmetric_windows_gets_no_time() {
    let ranks = connected(&checking(2));
    let windows = in_parallel(&ranks, |r| Window::new(r, &[0; 4]));
    let (r, ptr) = (&ranks[0], windows[0].ptr);
    let time =
        |ty, op| simulate(|| ok!(nccl!(ncclAllReduce(ptr, ptr, 4, ty, op, r.comm, r.stream))));
    assert_eq!(time(ncclFloat32, ncclSum), NCCL_UNDEF_FLOAT);
    assert!(time(ncclInt32, ncclSum) > 0.0 && time(ncclFloat32, ncclMax) > 0.0);
}

#[test]
fn a_slow_link_delays_every_op_by_its_latency_and_its_bytes() {
    let machine = checking(2);
    let ranks = connected(&machine);
    let buffers = [0, 1].map(|i| ranks[i].buffer(&[1; 1000]));
    let time = || simulate(|| ok!(ranks[0].all_reduce(&buffers[0])));
    let slow = |latency, bytes_per_second| {
        let fault = Fault::SlowLink {
            latency,
            bytes_per_second,
        };
        machine.inject(0, fault).unwrap();
    };
    let fast = time();
    // Two ranks each move the 4000 bytes once.
    slow(Duration::from_millis(10), 200_000);
    assert!((time() - fast - 30_000.0).abs() < 1.0);
    let start = Instant::now();
    let all_reduce = || (0..2).for_each(|i| ok!(ranks[i].all_reduce(&buffers[i])));
    (0..2).for_each(|_| all_reduce());
    ok!(ranks[1].finish());
    assert!(start.elapsed() >= Duration::from_millis(60));

    slow(Duration::MAX, 1);
    all_reduce();
    stays(|| ranks[1].is_busy());
    machine.clear_faults();
    ok!(ranks[1].finish());
    assert_eq!(buffers[1].read(), [8; 1000]);
}
