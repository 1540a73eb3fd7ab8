use crate::support::*;

fn posing(pose: Pose, devices: usize) -> Machine {
    builder(devices).pose(pose).build().unwrap()
}

#[test]
fn a_pose_has_its_versions_number_and_functions() {
    let names = [
        c"ncclCommSplit",
        c"ncclCommShrink",
        c"ncclCommRevoke",
        c"ncclGather",
        c"ncclReduceConfig",
    ];
    for (pose, expected, known) in [
        (Pose::V2_18, 21803, 1),
        (Pose::V2_27, 22707, 2),
        (Pose::V2_30, 23007, 4),
        (Pose::Latest, 23207, 5),
    ] {
        let (machine, mut version) = (posing(pose, 1), 0);
        // SAFETY: each symbol has the signature of the C function of that name.
        ok!(unsafe {
            nccl_sys::Api::from_fn(|name| machine.symbol(name))
                .ncclGetVersion
                .unwrap()(&mut version)
        });
        assert_eq!(version, expected);
        for (i, name) in names.iter().enumerate() {
            assert_eq!(
                !machine.symbol(name).is_null(),
                i < known,
                "{name:?} in {pose:?}"
            );
        }
        assert!(machine.symbol(c"malloc").is_null());
    }
}

#[test]
fn fp8_came_after_2_18_and_one_rank_cannot_scale_it() {
    for (pose, sum) in [
        (Pose::V2_18, ncclInvalidArgument),
        (Pose::V2_27, ncclSuccess),
        (Pose::Latest, ncclSuccess),
    ] {
        let r = &ranks(&posing(pose, 1))[0];
        let b = r.buffer(&[0]);
        let all_reduce = |op| {
            nccl!(ncclAllReduce(
                b.ptr,
                b.ptr,
                4,
                ncclFloat8e4m3,
                op,
                r.comm,
                r.stream
            ))
        };
        assert_eq!(
            (all_reduce(ncclSum), all_reduce(ncclAvg)),
            (sum, ncclInvalidArgument)
        );
        ok!(r.finish());
    }
}

#[test]
fn only_2_27_leaves_the_tail_of_one_ranks_average_unwritten() {
    // 8193 floats make 3 blocks of 2731, rounded up to 2732. 8197 make 3 of 2732, one short.
    // 32 * 8192 + 31 make the most blocks, 32, of 8192.
    for (count, tail) in [(4095, 0), (8193, 0), (8197, 1), (32 * 8192 + 31, 31)] {
        for pose in [Pose::V2_18, Pose::V2_27, Pose::Latest] {
            let r = &ranks(&posing(pose, 1))[0];
            let (from, to) = (
                r.buffer(&vec![1.5f32.to_bits() as i32; count]),
                r.buffer(&vec![0; count]),
            );
            ok!(nccl!(ncclAllReduce(
                from.ptr,
                to.ptr,
                count,
                ncclFloat32,
                ncclAvg,
                r.comm,
                r.stream
            )));
            ok!(r.finish());
            let mut expected = from.read();
            expected[count - if pose == Pose::V2_27 { tail } else { 0 }..].fill(0);
            assert!(to.read() == expected, "{count} in {pose:?}");
        }
    }
}

#[test]
fn one_ranks_scaling_kernel_needs_its_device_to_be_current() {
    let r = &ranks(&checking(1))[0];
    let b = r.buffer(&[0]);
    ok!(cuda!(cudaSetDevice(0)));
    let code = nccl!(ncclAllReduce(
        b.ptr,
        b.ptr,
        1,
        ncclFloat32,
        ncclAvg,
        r.comm,
        r.stream
    ));
    assert_eq!(code, ncclUnhandledCudaError);
}

#[test]
fn version_2_18_connects_collectives_during_init() {
    let ranks = ranks(&posing(Pose::V2_18, 2));
    let buffers = [0, 1].map(|i| ranks[i].buffer(&[1]));
    (0..2).for_each(|i| ok!(ranks[i].all_reduce(&buffers[i])));
    ok!(ranks[0].finish());
    assert_eq!(buffers[0].read(), [2]);
}

#[test]
fn ranks_of_different_versions_cannot_join() {
    let id = unique_id();
    in_parallel([(0, Pose::V2_27), (1, Pose::Latest)], |(rank, pose)| {
        let machine = posing(pose, 1);
        select(&machine, 0);
        let (code, message) = crate::ids::try_init(id, rank, 2);
        assert_eq!(code, ncclInvalidUsage);
        assert_mentions(&message, &["Mismatched NCCL version", "22707", "23207"]);
    });
}

#[test]
fn below_sm90_fp8_cannot_be_reduced_and_before_2_28_not_even_broadcast() {
    for (pose, broadcast) in [
        (Pose::V2_27, ncclInvalidArgument),
        (Pose::V2_30, ncclSuccess),
    ] {
        let machine = builder(1).pose(pose).compute_capability(8, 0);
        let r = &ranks(&machine.build().unwrap())[0];
        let (b, ty) = (r.buffer(&[0]), ncclFloat8e4m3);
        let code = nccl!(ncclBroadcast(b.ptr, b.ptr, 4, ty, 0, r.comm, r.stream));
        assert_eq!(code, broadcast);
        let code = nccl!(ncclAllReduce(
            b.ptr, b.ptr, 4, ty, ncclSum, r.comm, r.stream
        ));
        assert_eq!(code, ncclInvalidArgument);
        assert_mentions(&last_error(r.comm), &["begins with sm90"]);
        ok!(r.finish());
    }
}

#[test]
fn partitions_of_one_gpu_can_join_from_2_30_7() {
    let partitioned = |pose| builder(2).pose(pose).partitioned(true).build().unwrap();
    in_parallel(&ranks(&partitioned(Pose::V2_30)), Rank::assert_sums);

    let (machine, id) = (partitioned(Pose::V2_27), unique_id());
    in_parallel(0..2, |rank| {
        select(&machine, rank);
        let (code, message) = crate::ids::try_init(id, rank as _, 2);
        assert_eq!(code, ncclInvalidUsage);
        assert_mentions(&message, &["Duplicate GPU detected"]);
    });
}
