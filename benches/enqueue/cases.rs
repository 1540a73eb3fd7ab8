//! The loops that are measured.
//!
//! Each hides the communicator, the buffers and the operator from the optimiser on every turn, so
//! that no check leaves the loop, and each looks at the result.

use std::array;
use std::hint::black_box;

use nccl::{ReduceOp::Sum, group};
use nccl_sys::{Library, ncclFloat32, ncclSuccess, ncclSum};

use crate::rig::{Cost, Rig};

pub struct Case {
    pub key: &'static str,
    pub label: &'static str,
    /// Whether the benchmark fails if this case is over budget.
    pub bounded: bool,
    /// Issues this many ops.
    pub run: fn(&Rig, usize) -> Cost,
}

pub const RAW: Case = Case {
    key: "raw",
    label: "raw ncclAllReduce",
    bounded: false,
    run: raw,
};

pub const CASES: [Case; 3] = [
    Case {
        key: "all_reduce",
        label: "all_reduce",
        bounded: true,
        run: out_of_place,
    },
    Case {
        key: "in_place",
        label: "all_reduce_in_place",
        bounded: false,
        run: in_place,
    },
    Case {
        key: "group",
        label: "in place, in a group of 16",
        bounded: false,
        run: grouped,
    },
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
fn measure(rig: &Rig, ops: usize, per_turn: usize, mut turn: impl FnMut()) -> Cost {
    let mut repeat = |turns: usize| (0..turns).for_each(|_| turn());
    // One copy of the loop serves both, so the turn is inlined as it is at a user's one call site.
    let repeat: &mut dyn FnMut(usize) = black_box(&mut repeat);
    repeat(1);
    let cost = rig.cost_of(|| enqueue_bench_measured(&mut || repeat(ops / per_turn)));
    assert_eq!(cost.ops, ops, "not every op reached the library");
    cost
}

fn raw(rig: &Rig, ops: usize) -> Cost {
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
    measure(rig, ops, 1, move || {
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

fn out_of_place(rig: &Rig, ops: usize) -> Cost {
    let comm = &rig.comm;
    let (src, mut dst) = (rig.buffer(), rig.buffer());
    measure(rig, ops, 1, move || {
        black_box(comm)
            .all_reduce(black_box(&src), black_box(&mut dst), black_box(Sum))
            .enqueue()
            .unwrap();
    })
}

fn in_place(rig: &Rig, ops: usize) -> Cost {
    let comm = &rig.comm;
    let mut buffer = rig.buffer();
    measure(rig, ops, 1, move || {
        black_box(comm)
            .all_reduce_in_place(black_box(&mut buffer), black_box(Sum))
            .enqueue()
            .unwrap();
    })
}

fn grouped(rig: &Rig, ops: usize) -> Cost {
    let comm = &rig.comm;
    let mut buffers: [_; 16] = array::from_fn(|_| rig.buffer());
    measure(rig, ops, buffers.len(), move || {
        let op = |buffer| black_box(comm).all_reduce_in_place(black_box(buffer), black_box(Sum));
        group(buffers.iter_mut().map(op)).unwrap();
    })
}
