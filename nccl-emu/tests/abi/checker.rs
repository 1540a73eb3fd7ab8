use crate::support::*;

type Call = fn(&Rank, &Buffer) -> ncclResult_t;

fn reduce(
    r: &Rank,
    b: &Buffer,
    count: usize,
    ty: ncclDataType_t,
    op: ncclRedOp_t,
    root: c_int,
) -> ncclResult_t {
    nccl!(ncclReduce(
        b.ptr, b.ptr, count, ty, op, root, r.comm, r.stream
    ))
}

/// Rank 2 makes the odd call, and the others reduce 8 integers to rank 0.
fn with_odd_rank(machine: &Machine, odd: Call, check: impl Fn(&Rank)) {
    let ranks = connected(machine);
    let buffers: Vec<_> = ranks.iter().map(|rank| rank.buffer(&[5; 8])).collect();
    for (r, b) in ranks.iter().zip(&buffers) {
        ok!(cuda!(cudaSetDevice(r.ordinal)));
        ok!(if r.rank == 2 {
            odd(r, b)
        } else {
            reduce(r, b, 8, ncclInt32, ncclSum, 0)
        });
    }
    ranks.iter().for_each(check);
    drop(ranks);
    assert!(buffers.iter().all(|buffer| buffer.read() == [5; 8]));
}

const DISAGREEMENTS: [(&str, Call); 5] = [
    ("kind", |r, b| r.all_reduce(b)),
    ("count", |r, b| reduce(r, b, 7, ncclInt32, ncclSum, 0)),
    ("type", |r, b| reduce(r, b, 8, ncclUint32, ncclSum, 0)),
    ("operator", |r, b| reduce(r, b, 8, ncclInt32, ncclMax, 0)),
    ("root", |r, b| reduce(r, b, 8, ncclInt32, ncclSum, 1)),
];

fn reduce_from(r: &Rank, ptr: *const c_void) -> ncclResult_t {
    nccl!(ncclReduce(
        ptr,
        null_mut(),
        8,
        ncclInt32,
        ncclSum,
        0,
        r.comm,
        r.stream
    ))
}

const BAD_POINTERS: [(&str, Call); 4] = [
    ("not in a live allocation", |r, _| reduce_from(r, null())),
    ("not in a live allocation", |r, _| {
        reduce_from(r, [0; 8].as_ptr().cast())
    }),
    ("not in a live allocation", |r, _| {
        let freed = r.buffer(&[0; 8]).ptr;
        reduce_from(r, freed)
    }),
    (
        "needs 32 bytes, but its allocation ends after 28",
        |r, b| reduce_from(r, b.at(1)),
    ),
];

#[test]
fn a_disagreement_names_the_ranks_and_the_field_on_every_rank() {
    for (field, odd) in DISAGREEMENTS {
        let words = [
            &format!("disagree on the {field} of collective 1"),
            "rank 0",
            "rank 2",
        ];
        with_odd_rank(&checking(3), odd, |rank| {
            rank.assert_fails(ncclInvalidUsage, &words)
        });
    }
}

#[test]
fn a_bad_pointer_is_named_on_every_rank() {
    for (flaw, odd) in BAD_POINTERS {
        with_odd_rank(&checking(3), odd, |rank| {
            let code = if rank.rank == 2 {
                ncclInvalidArgument
            } else {
                ncclInvalidUsage
            };
            rank.assert_fails(code, &["Reduce on rank 2: sendbuff", flaw]);
        });
    }
}

#[test]
fn silent_mode_hangs_on_misuse_until_the_abort() {
    in_parallel(DISAGREEMENTS.into_iter().chain(BAD_POINTERS), |(_, odd)| {
        with_odd_rank(&silent(3), odd, |rank| {
            stays(|| rank.is_busy() && rank.state() == ncclSuccess)
        });
    });
}

#[test]
fn a_buffer_or_stream_of_another_device_is_named() {
    for (wrong, code) in [
        ("sendbuff", ncclInvalidArgument),
        ("stream", ncclInvalidUsage),
    ] {
        let ranks = connected(&checking(2));
        let (r, buffer) = (
            &ranks[0],
            ranks[usize::from(wrong == "sendbuff")].buffer(&[1]),
        );
        let stream = ranks[usize::from(wrong == "stream")].stream;
        ok!(nccl!(ncclAllReduce(
            buffer.ptr, buffer.ptr, 1, ncclInt32, ncclSum, r.comm, stream
        )));
        ok!(cuda!(cudaStreamSynchronize(stream)));
        r.assert_fails(
            code,
            &[wrong, "is on device 1, but the communicator is on device 0"],
        );
    }
}

#[test]
fn overlapping_or_misaligned_buffers_are_named() {
    for (shift, flaw) in [(4, "overlaps recvbuff"), (9, "not aligned")] {
        let r = &ranks(&checking(1))[0];
        let buffer = r.buffer(&[0; 8]);
        let recv = buffer.ptr.wrapping_byte_add(shift);
        ok!(nccl!(ncclAllReduce(
            buffer.ptr, recv, 2, ncclInt32, ncclSum, r.comm, r.stream
        )));
        r.assert_fails(ncclInvalidArgument, &[flaw]);
    }
}

#[test]
fn a_buffer_that_is_freed_under_its_op_is_named() {
    let ranks = connected(&checking(2));
    let (early, late) = (ranks[0].buffer(&[1]), ranks[1].buffer(&[1]));
    ok!(ranks[0].all_reduce(&early));
    drop(early);
    ok!(ranks[1].all_reduce(&late));
    ranks[0].assert_fails(ncclInvalidArgument, &["not in a live allocation"]);
}

/// Rank 0's buffer is from a pool. Gives its asynchronous error.
fn all_reduce_from_pool(ranks: &[Rank], grant: bool) -> ncclResult_t {
    let location = |rank: &Rank| cudaMemLocation {
        type_: cudaMemLocationTypeDevice,
        id: rank.ordinal,
    };
    let (mut pool, mut ptr, r) = (null_mut(), null_mut(), &ranks[0]);
    let props = cudaMemPoolProps {
        allocType: cudaMemAllocationTypePinned,
        location: location(r),
        ..Default::default()
    };
    ok!(cuda!(cudaMemPoolCreate(&mut pool, &props)));
    ok!(cuda!(cudaMallocFromPoolAsync(&mut ptr, 4, pool, r.stream)));
    if grant {
        let access = cudaMemAccessDesc {
            location: location(&ranks[1]),
            flags: cudaMemAccessFlagsProtReadWrite,
        };
        ok!(cuda!(cudaMemPoolSetAccess(pool, &access, 1)));
    }
    let other = ranks[1].buffer(&[1]);
    ok!(grouped(|| {
        ok!(nccl!(ncclAllReduce(
            ptr, ptr, 1, ncclInt32, ncclSum, r.comm, r.stream
        )));
        ok!(ranks[1].all_reduce(&other));
    }));
    // Before 2.23, its kernel can write to rank 0's buffer even after that rank's op has failed.
    ranks[1].finish();
    ok!(cuda!(cudaFreeAsync(ptr, r.stream)));
    ok!(cuda!(cudaMemPoolDestroy(pool)));
    r.finish()
}

#[test]
fn before_2_23_pool_memory_must_be_opened_to_peers_of_the_same_machine() {
    let posing = |pose, devices| builder(devices).pose(pose).build().unwrap();
    let old = |devices| posing(Pose::V2_18, devices);
    ok!(all_reduce_from_pool(&ranks(&posing(Pose::V2_27, 2)), false));
    ok!(all_reduce_from_pool(&ranks(&old(2)), true));
    ok!(all_reduce_from_pool(
        &ranks_across(&[&old(1), &old(1)]),
        false
    ));
    let ranks = ranks(&old(2));
    assert_eq!(all_reduce_from_pool(&ranks, false), ncclInvalidArgument);
    assert_mentions(
        &last_error(ranks[0].comm),
        &["closed to device 1", "cudaMemPoolSetAccess"],
    );
}

#[test]
fn a_receive_of_another_size_fails_both_ranks_and_writes_nothing() {
    let ranks = ranks(&checking(2));
    let (long, short) = (ranks[0].buffer(&[1; 3]), ranks[1].buffer(&[0; 2]));
    ok!(grouped(|| {
        ok!(ranks[0].send(&long, 1));
        ok!(ranks[1].recv(&short, 0));
    }));
    for rank in &ranks {
        rank.assert_fails(
            ncclInvalidUsage,
            &["count", "rank 0 sends 12 bytes", "rank 1 receives 8"],
        );
    }
    assert_eq!(short.read(), [0; 2]);
}

#[test]
fn a_receive_of_another_type_is_named_unless_silent() {
    for (machine, checks) in [(checking(2), true), (silent(2), false)] {
        in_parallel(&ranks(&machine), |r| {
            let buffer = r.buffer(&[r.rank as i32 + 7]);
            ok!(if r.rank == 0 {
                r.send(&buffer, 1)
            } else {
                nccl!(ncclRecv(buffer.ptr, 1, ncclFloat32, 0, r.comm, r.stream))
            });
            if checks {
                r.assert_fails(
                    ncclInvalidUsage,
                    &["type", "rank 0 sends", "rank 1 receives"],
                );
            } else {
                ok!(r.finish());
                assert_eq!(buffer.read(), [7]);
            }
        });
    }
}

#[test]
fn a_send_that_meets_a_collective_is_named_whether_or_not_they_are_connected() {
    for warm in [false, true] {
        in_parallel(&ranks(&checking(2)), |r| {
            let buffer = r.buffer(&[1]);
            if warm {
                crate::collectives::exercise(r, 1);
            }
            let result = if r.rank == 0 {
                r.send(&buffer, 1)
            } else {
                r.all_reduce(&buffer)
            };
            assert_eq!(result, if warm { ncclSuccess } else { ncclInvalidUsage });
            r.assert_fails(
                ncclInvalidUsage,
                &["kind", "rank 0 has Send", "rank 1 has a collective"],
            );
        });
    }
}

#[test]
fn a_peer_that_has_left_is_a_remote_error() {
    type Leave = fn(&Rank) -> ncclResult_t;
    let ways: [(&str, Leave); 3] = [
        ("aborted", Rank::abort),
        ("revoked", Rank::revoke),
        ("destroyed", Rank::destroy),
    ];
    for (word, leave) in ways {
        let ranks = connected(&checking(2));
        let buffer = ranks[0].buffer(&[1]);
        ok!(ranks[0].all_reduce(&buffer));
        ok!(leave(&ranks[1]));
        ranks[0].assert_fails(ncclRemoteError, &[&format!("rank 1 {word}")]);
        assert_eq!(ranks[0].all_reduce(&buffer), ncclRemoteError);
    }
}

#[test]
fn a_peer_that_leaves_after_doing_its_part_is_no_error() {
    for _ in 0..100 {
        in_parallel(ranks(&checking(3)), |rank| rank.assert_sums());
    }
}

/// Rank 1 aborts at some point of a large op, and at once overwrites and frees its buffer.
fn abort_halfway(machine: &Machine, delay: Duration, transfer: bool) {
    const COUNT: usize = 1 << 20;
    let ranks = ranks(machine);
    let (kept, lost) = (
        ranks[0].buffer(&vec![1; COUNT]),
        ranks[1].buffer(&vec![2; COUNT]),
    );
    ok!(grouped(|| {
        ok!(if transfer {
            ranks[0].recv(&kept, 1)
        } else {
            ranks[0].all_reduce(&kept)
        });
        ok!(if transfer {
            ranks[1].send(&lost, 0)
        } else {
            ranks[1].all_reduce(&lost)
        });
    }));
    // From the end, to get ahead of a peer that is reading from the start.
    for start in (0..COUNT).step_by(1 << 16).rev() {
        ok!(cuda!(cudaMemsetAsync(
            lost.at(start),
            0x55,
            4 << 16,
            ranks[1].stream
        )));
    }
    thread::sleep(delay);
    ok!(ranks[1].abort());
    ok!(cuda!(cudaStreamSynchronize(ranks[1].stream)));
    drop(lost);
    if ranks[0].finish() == ncclSuccess {
        assert!(
            kept.read() == vec![if transfer { 2 } else { 3 }; COUNT],
            "garbage after {delay:?}"
        );
    }
}

#[test]
fn success_means_right_data_whenever_a_peer_aborts() {
    let machine = checking(2);
    for step in 0..80 {
        abort_halfway(&machine, Duration::from_micros(25 * step), step % 2 == 0);
    }
}

#[test]
fn each_communicator_and_thread_has_its_own_last_error() {
    let (one, other) = (&ranks(&checking(1))[0], &ranks(&checking(1))[0]);
    let buffer = one.buffer(&[1]);
    assert_eq!(
        reduce(one, &buffer, 0, ncclInt32, ncclSum, 7),
        ncclInvalidArgument
    );
    assert_eq!(
        reduce(one, &buffer, 1, ncclInt32, ncclRedOp_t(u32::MAX), 0),
        ncclInvalidArgument
    );
    assert_eq!(
        reduce(other, &buffer, 1, ncclDataType_t(12), ncclSum, 0),
        ncclInvalidArgument
    );
    assert_mentions(&last_error(one.comm), &["Reduce", "reduction operation -1"]);
    assert_mentions(&last_error(null_mut()), &["invalid type 12"]);
    assert_eq!(in_parallel([()], |()| last_error(null_mut())), [""]);
    one.assert_sums();
}
