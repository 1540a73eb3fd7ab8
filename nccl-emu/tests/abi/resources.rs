//! Each test runs in a process of its own, where nothing else uses threads or descriptors.

use std::fs;

use crate::processes::{Process, child_part};
use crate::support::*;

fn count(folder: &str) -> usize {
    fs::read_dir(folder).unwrap().count()
}

/// Threads, descriptors and mappings of device memory.
fn held() -> [usize; 3] {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    [
        count("/proc/self/task"),
        count("/proc/self/fd"),
        maps.matches("memfd:nccl-emu").count(),
    ]
}

fn kib(field: &str) -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    status
        .split_once(field)
        .unwrap()
        .1
        .split_whitespace()
        .next()
        .unwrap()
        .parse()
        .unwrap()
}

fn assert_flat(cycle: impl Fn(usize)) {
    child_part(|_, _| {
        unique_id();
        let before = held();
        (0..100).for_each(&cycle);
        let memory = kib("VmRSS:");
        (0..1000).for_each(&cycle);
        eventually(|| held() == before);
        // AddressSanitizer holds back freed memory, and has a leak check of its own.
        let growth = kib("VmRSS:").saturating_sub(memory);
        assert!(cfg!(asan) || growth < 1024, "{growth} KiB");
    });
    Process::start(unique_id(), 0, &[]).assert_succeeds();
}

#[test]
fn a_thousand_machines_leave_nothing_behind() {
    assert_flat(|_| {
        let machine = checking(2);
        in_parallel(ranks(&machine), |rank| {
            rank.assert_sums();
            for stream in [null_mut(), cudaStreamPerThread] {
                let mut ptr = null_mut();
                ok!(cuda!(cudaMallocAsync(&mut ptr, 8192, stream)));
                ok!(cuda!(cudaFreeAsync(ptr, stream)));
            }
            ok!(rank.destroy());
        });
    });
}

#[test]
fn a_thousand_aborts_leave_nothing_behind() {
    assert_flat(|cycle| {
        let machine = builder(2).silent(cycle % 2 == 0).build().unwrap();
        let ranks = connected(&machine);
        let buffer = ranks[0].buffer(&[1; 2048]);
        ok!(ranks[0].all_reduce(&buffer));
        drop(ranks);
    });
}

#[test]
fn a_collective_keeps_no_copy_and_a_large_free_returns_its_pages() {
    child_part(|_, _| {
        const BYTES: usize = 64 << 20;
        let (ranks, before) = (connected(&checking(2)), kib("RssShmem:"));
        let heap = kib("RssAnon:");
        let buffers = in_parallel(&ranks, |r| {
            let mut ptr = null_mut();
            ok!(cuda!(cudaSetDevice(r.ordinal)));
            ok!(cuda!(cudaMalloc(&mut ptr, BYTES)));
            ok!(nccl!(ncclAllReduce(
                ptr, ptr, BYTES, ncclInt8, ncclSum, r.comm, r.stream
            )));
            ok!(r.finish());
            ptr.addr()
        });
        assert!(kib("RssShmem:") - before < 2 * BYTES / 1024 + 1024);
        assert!(cfg!(asan) || kib("RssAnon:") < heap + 8192);
        buffers
            .into_iter()
            .for_each(|address| ok!(cuda!(cudaFree(std::ptr::without_provenance_mut(address)))));
        assert!(kib("RssShmem:") < before + 1024);
    });
    Process::start(unique_id(), 0, &[]).assert_succeeds();
}

#[test]
fn a_limit_too_low_for_a_device_is_an_error_that_names_the_remedy() {
    child_part(|_, case| {
        let limit = libc::rlimit {
            rlim_cur: 1 << 40,
            rlim_max: 1 << 40,
        };
        // AddressSanitizer's own reservations are beyond any such limit on address space.
        let resource = [libc::RLIMIT_FSIZE, libc::RLIMIT_AS][if cfg!(asan) { 0 } else { case }];
        // SAFETY: the pointer is valid for a read.
        assert_eq!(unsafe { libc::setrlimit(resource, &limit) }, 0);
        let large = builder(1).capacity(1 << 40).build().unwrap();
        select(&large, 0);
        let mut ptr = null_mut();
        assert_eq!(cuda!(cudaMalloc(&mut ptr, 8)), cudaErrorMemoryAllocation);
        let (code, message) = crate::ids::try_init(unique_id(), 0, 1);
        assert_eq!(code, ncclSystemError);
        assert_mentions(&message, &["NCCL_EMU_MEMORY"]);
        connected(&checking(2));
    });
    (0..2).for_each(|case| Process::start(unique_id(), case, &[]).assert_succeeds());
}
