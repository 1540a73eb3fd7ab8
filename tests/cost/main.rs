//! An enqueue allocates nothing and makes at most one cudart call, once its communicator has met
//! its stream. `cargo bench --bench enqueue` counts the instructions.
#![cfg(all(target_os = "linux", target_env = "gnu"))]

mod events;
#[path = "../mock/mod.rs"]
mod mock;
mod rig;

use std::hint::black_box;

use nccl::ReduceOp::Sum;
use nccl::{DeviceBuffer, Stream, group};

use rig::Rig;

/// Measures each of many enqueues on its own, enough for the flight recorder to wrap around.
#[track_caller]
fn expect_cheap(
    rig: &Rig,
    ops: usize,
    mut enqueue: impl FnMut() -> nccl::Result<()>,
    between: impl Fn(),
) {
    enqueue().unwrap();
    for round in 0..5000 {
        between();
        let cost = rig.meters.cost_of(|| enqueue().unwrap());
        assert!(
            cost.ops == ops && cost.allocations == 0 && cost.cuda_calls <= 1,
            "round {round}: {cost:?}"
        );
    }
}

#[test]
fn the_meters_see_allocations_and_cudart_calls() {
    let rig = Rig::new();
    assert_eq!(
        rig.meters
            .cost_of(|| drop(black_box(Box::new(1))))
            .allocations,
        1
    );
    assert_eq!(
        rig.meters
            .cost_of(|| rig.stream.device().make_current().unwrap())
            .cuda_calls,
        1
    );
}

#[test]
fn an_enqueue_allocates_nothing_and_calls_cudart_at_most_once() {
    let rig = Rig::new();
    let (src, mut dst) = (rig.buffer(), rig.buffer());
    expect_cheap(
        &rig,
        1,
        || rig.comm.all_reduce(&src, &mut dst, Sum).enqueue(),
        || (),
    );
    expect_cheap(
        &rig,
        1,
        || rig.comm.all_reduce_in_place(&mut dst, Sum).enqueue(),
        || (),
    );
}

#[test]
fn a_rank_on_another_gpu_is_as_cheap_without_making_it_current() {
    let rig = Rig::on(2);
    let mut buffer = rig.buffer();
    let enqueue = || rig.comm.all_reduce_in_place(&mut buffer, Sum).enqueue();
    expect_cheap(&rig, 1, enqueue, || ());
}

#[test]
fn an_enqueue_after_a_synchronize_is_as_cheap() {
    let rig = Rig::new();
    let (src, mut dst) = (rig.buffer(), rig.buffer());
    let synchronize = || rig.stream.synchronize().unwrap();
    expect_cheap(
        &rig,
        1,
        || rig.comm.all_reduce(&src, &mut dst, Sum).enqueue(),
        synchronize,
    );
}

#[test]
fn so_is_a_whole_group() {
    let rig = Rig::new();
    let mut buffers: Vec<_> = (0..64).map(|_| rig.buffer()).collect();
    let enqueue = || {
        group(buffers.iter_mut().enumerate().map(|(i, buffer)| {
            match i % 3 {
                0 => rig
                    .comm
                    .all_reduce_in_place(buffer.view_mut().into_dyn(), Sum),
                1 => rig.comm.send(&*buffer, 1),
                _ => rig.comm.recv(buffer, 1),
            }
        }))
    };
    expect_cheap(&rig, 64, enqueue, || ());
}

#[test]
fn so_is_a_change_among_eight_streams() {
    let rig = Rig::new();
    let on_new_stream = |_| {
        let stream = Stream::new(rig.stream.device()).unwrap();
        let buffer = DeviceBuffer::<f32>::zeros(&stream, 4).unwrap();
        rig.comm.send(&buffer, 1).enqueue().unwrap();
        buffer
    };
    let buffers: Vec<_> = (0..8).map(on_new_stream).collect();
    let mut next = buffers.iter().cycle();
    expect_cheap(
        &rig,
        1,
        || rig.comm.send(next.next().unwrap(), 1).enqueue(),
        || (),
    );
}
