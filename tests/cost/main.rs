//! An enqueue allocates nothing and makes at most one cudart call, once its communicator has met
//! its stream. `cargo bench --bench enqueue` counts the instructions.
#![cfg(all(target_os = "linux", target_env = "gnu"))]

mod events;
#[path = "../mock/mod.rs"]
mod mock;
mod rig;

use std::hint::black_box;

use nccl::ReduceOp::Sum;

use rig::Rig;

/// Measures each of many enqueues on its own, enough for the flight recorder to wrap around.
#[track_caller]
fn expect_cheap(rig: &Rig, mut enqueue: impl FnMut() -> nccl::Result<()>, between: impl Fn()) {
    enqueue().unwrap();
    for round in 0..5000 {
        between();
        let cost = rig.cost_of(|| enqueue().unwrap());
        assert!(
            cost.ops == 1 && cost.allocations == 0 && cost.cudart_calls <= 1,
            "round {round}: {cost:?}"
        );
    }
}

#[test]
fn the_meters_see_allocations_and_cudart_calls() {
    let rig = Rig::new();
    assert_eq!(rig.cost_of(|| drop(black_box(Box::new(1)))).allocations, 1);
    assert_eq!(
        rig.cost_of(|| rig.stream.device().make_current().unwrap())
            .cudart_calls,
        1
    );
}

#[test]
fn an_enqueue_allocates_nothing_and_calls_cudart_at_most_once() {
    let rig = Rig::new();
    let (src, mut dst) = (rig.buffer(), rig.buffer());
    expect_cheap(
        &rig,
        || rig.comm.all_reduce(&src, &mut dst, Sum).enqueue(),
        || (),
    );
    expect_cheap(
        &rig,
        || rig.comm.all_reduce_in_place(&mut dst, Sum).enqueue(),
        || (),
    );
}

#[test]
fn an_enqueue_after_a_synchronize_is_as_cheap() {
    let rig = Rig::new();
    let (src, mut dst) = (rig.buffer(), rig.buffer());
    let synchronize = || rig.stream.synchronize().unwrap();
    expect_cheap(
        &rig,
        || rig.comm.all_reduce(&src, &mut dst, Sum).enqueue(),
        synchronize,
    );
}
