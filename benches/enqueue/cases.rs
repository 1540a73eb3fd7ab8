//! The loops that are measured.
//!
//! Each hides the communicator, the buffers and the operator from the optimiser on every turn, so
//! that no check leaves the loop, and each looks at the result.

use std::array;
use std::hint::black_box;

use nccl::{DeviceBuffer, DynBuffer, ReduceOp::Sum, Stream, group};
use nccl_sys::{Library, ncclFloat32, ncclSuccess, ncclSum};

use crate::rig::{Cost, Meters, Rig};

pub struct Case {
    pub label: &'static str,
    /// The most instructions per op over the raw call, if the benchmark fails on this case.
    pub limit: Option<u32>,
    /// Issues this many ops.
    pub run: fn(usize) -> Cost,
}

impl Case {
    pub const fn shown(label: &'static str, run: fn(usize) -> Cost) -> Self {
        let limit = None;
        Self { label, limit, run }
    }

    const fn within(limit: u32, label: &'static str, run: fn(usize) -> Cost) -> Self {
        let limit = Some(limit);
        Self { label, limit, run }
    }
}

/// The first is what the others are compared with.
pub const CASES: [Case; 9] = [
    Case::shown("raw ncclAllReduce", raw),
    Case::within(100, "all_reduce", out_of_place),
    Case::within(100, "all_reduce_in_place", in_place),
    Case::within(100, "in place, in a group of 16", grouped),
    Case::within(100, "send, recv", transfers),
    Case::within(125, "send, recv, in a group of 16", grouped_transfers),
    Case::within(125, "all_reduce, run-time type", dynamic),
    Case::within(125, "in place, changing stream", two_streams),
    Case::shown("all_to_all (general path)", general),
];

/// The function inside which callgrind counts.
pub const MEASURED: &str = "enqueue_bench_measured";

#[unsafe(no_mangle)]
#[inline(never)]
fn enqueue_bench_measured(work: &mut dyn FnMut()) {
    black_box(work)();
    // Keeps the call from becoming a jump, which would leave this function early.
    black_box(());
}

/// Issues `ops` ops, `per_turn` at a time, after a first turn that is not measured.
pub fn measure(meters: &Meters, ops: usize, per_turn: usize, mut turn: impl FnMut()) -> Cost {
    let mut repeat = |turns: usize| (0..turns).for_each(|_| turn());
    // One copy of the loop serves both, so the turn is inlined as it is at a user's one call site.
    let repeat: &mut dyn FnMut(usize) = black_box(&mut repeat);
    repeat(1);
    let cost = meters.cost_of(|| enqueue_bench_measured(&mut || repeat(ops / per_turn)));
    assert_eq!(cost.ops, ops, "not every op reached the library");
    cost
}

fn raw(ops: usize) -> Cost {
    let rig = Rig::new();
    // SAFETY: the mock has no initialiser, and its functions have NCCL's signatures.
    let library = unsafe { Library::open(Rig::libnccl()) }.unwrap();
    let all_reduce = library.api().ncclAllReduce.unwrap();
    let (src, mut dst) = (rig.buffer(), rig.buffer());
    let (from, to, count) = (
        src.view().as_ptr().cast(),
        dst.view_mut().as_mut_ptr().cast(),
        src.len(),
    );
    let (comm, stream) = (rig.comm.as_raw().cast(), rig.stream.as_raw().cast());
    measure(&rig.meters, ops, 1, move || {
        let (comm, from, to, op) = (
            black_box(comm),
            black_box(from),
            black_box(to),
            black_box(ncclSum),
        );
        // SAFETY: the handles are live, and both buffers hold `count` elements.
        let result = unsafe { all_reduce(from, to, count, ncclFloat32, op, comm, stream) };
        assert!(result == ncclSuccess);
    })
}

fn out_of_place(ops: usize) -> Cost {
    let rig = Rig::new();
    let comm = &rig.comm;
    let (src, mut dst) = (rig.buffer(), rig.buffer());
    measure(&rig.meters, ops, 1, move || {
        black_box(comm)
            .all_reduce(black_box(&src), black_box(&mut dst), black_box(Sum))
            .enqueue()
            .unwrap();
    })
}

fn in_place(ops: usize) -> Cost {
    let rig = Rig::new();
    let comm = &rig.comm;
    let mut buffer = rig.buffer();
    measure(&rig.meters, ops, 1, move || {
        black_box(comm)
            .all_reduce_in_place(black_box(&mut buffer), black_box(Sum))
            .enqueue()
            .unwrap();
    })
}

fn grouped(ops: usize) -> Cost {
    let rig = Rig::new();
    let comm = &rig.comm;
    let mut buffers: [_; 16] = array::from_fn(|_| rig.buffer());
    measure(&rig.meters, ops, buffers.len(), move || {
        let op = |buffer| black_box(comm).all_reduce_in_place(black_box(buffer), black_box(Sum));
        group(buffers.iter_mut().map(op)).unwrap();
    })
}

fn transfers(ops: usize) -> Cost {
    let rig = Rig::new();
    let comm = &rig.comm;
    let (src, mut dst) = (rig.buffer(), rig.buffer());
    measure(&rig.meters, ops, 2, move || {
        let send = black_box(comm).send(black_box(&src), black_box(1));
        send.enqueue().unwrap();
        let recv = black_box(comm).recv(black_box(&mut dst), black_box(1));
        recv.enqueue().unwrap();
    })
}

fn grouped_transfers(ops: usize) -> Cost {
    let rig = Rig::new();
    let comm = &rig.comm;
    let mut buffers: [_; 16] = array::from_fn(|_| rig.buffer());
    measure(&rig.meters, ops, buffers.len(), move || {
        let ops = buffers
            .iter_mut()
            .enumerate()
            .map(|(i, buffer)| match i % 2 {
                0 => black_box(comm).send(black_box(&*buffer), black_box(1)),
                _ => black_box(comm).recv(black_box(buffer), black_box(1)),
            });
        group(ops).unwrap();
    })
}

fn dynamic(ops: usize) -> Cost {
    let rig = Rig::new();
    let comm = &rig.comm;
    let (src, mut dst) = (DynBuffer::from(rig.buffer()), DynBuffer::from(rig.buffer()));
    measure(&rig.meters, ops, 1, move || {
        black_box(comm)
            .all_reduce(black_box(&src), black_box(&mut dst), black_box(Sum))
            .enqueue()
            .unwrap();
    })
}

/// Every op is on another stream than the one before.
fn two_streams(ops: usize) -> Cost {
    let rig = Rig::new();
    let (comm, side) = (&rig.comm, Stream::new(rig.stream.device()).unwrap());
    let mut buffers = [rig.buffer(), DeviceBuffer::zeros(&side, 1024).unwrap()];
    measure(&rig.meters, ops, buffers.len(), move || {
        for buffer in &mut buffers {
            black_box(comm)
                .all_reduce_in_place(black_box(buffer), black_box(Sum))
                .enqueue()
                .unwrap();
        }
    })
}

fn general(ops: usize) -> Cost {
    let rig = Rig::new();
    let comm = &rig.comm;
    let (src, mut dst) = (rig.buffer(), rig.buffer());
    measure(&rig.meters, ops, 1, move || {
        let op = black_box(comm).all_to_all(black_box(&src), black_box(&mut dst));
        op.enqueue().unwrap();
    })
}
