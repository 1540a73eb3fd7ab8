use crate::support::*;

/// Gives the code and the message, and leaves nothing behind.
pub fn try_init(id: ncclUniqueId, rank: c_int, size: c_int) -> (ncclResult_t, String) {
    let mut comm = null_mut();
    let code = nccl!(ncclCommInitRank(&mut comm, size, id, rank));
    assert_eq!(comm.is_null(), code != ncclSuccess);
    ok!(nccl!(ncclCommAbort(comm)));
    (code, last_error(null_mut()))
}

#[test]
fn a_garbage_damaged_or_reused_id_is_an_error() {
    let machine = checking(1);
    select(&machine, 0);
    assert_eq!(try_init(ncclUniqueId::default(), 0, 1).0, ncclInternalError);
    let garbage = ncclUniqueId { internal: [1; 128] };
    assert_eq!(try_init(garbage, 0, 1).0, ncclInvalidArgument);
    let id = unique_id();
    // The magic, the protocol's version, the directory's name and the nonce.
    for byte in (0..16).chain(24..39) {
        let mut damaged = id;
        damaged.internal[byte] ^= 0x10;
        let (code, message) = try_init(damaged, 0, 1);
        assert_ne!(code, ncclSuccess, "byte {byte}");
        assert_eq!(
            message.contains("protocol version"),
            (8..16).contains(&byte),
            "{message}"
        );
    }
    ok!(try_init(id, 0, 1).0);
    let (code, message) = try_init(id, 0, 1);
    assert_eq!(code, ncclRemoteError);
    assert_mentions(&message, &["used already"]);
    assert_eq!(machine.stats().communicators, 0);
}

#[test]
#[cfg(not(shared_memory))]
fn without_shared_memory_an_id_from_another_process_says_what_is_lacking() {
    let machine = checking(1);
    select(&machine, 0);
    // Each process draws the name of its directory at random.
    let mut foreign = unique_id();
    foreign.internal[24] ^= 0x10;
    let (code, message) = try_init(foreign, 1, 2);
    assert_eq!(code, ncclRemoteError);
    assert_mentions(&message, &["ranks as processes need Linux"]);
}

#[test]
fn ranks_that_do_not_add_up_are_all_told_why() {
    let cases = [
        ([(0, 0, 2), (0, 1, 2)], "using the same GPU/Partition"),
        ([(0, 1, 2), (1, 1, 2)], "two ranks passed rank 1"),
        ([(0, 0, 2), (1, 1, 3)], "disagree on nranks"),
    ];
    for (ranks, words) in cases {
        let (machine, id) = (checking(2), unique_id());
        in_parallel(ranks, |(device, rank, size)| {
            select(&machine, device);
            let (code, message) = try_init(id, rank, size);
            assert_eq!(code, ncclInvalidUsage);
            assert_mentions(&message, &[words]);
        });
    }
}

#[test]
fn in_silent_mode_a_duplicate_rank_leaves_init_pending() {
    let machine = builder(2)
        .silent(true)
        .in_progress(Duration::ZERO)
        .build()
        .unwrap();
    let (id, mut comms) = (unique_id(), [null_mut(); 2]);
    for (device, comm) in comms.iter_mut().enumerate() {
        select(&machine, device);
        assert_eq!(nccl!(ncclCommInitRank(comm, 2, id, 0)), ncclInProgress);
    }
    stays(|| comms.iter().all(|&comm| state(comm) == ncclInProgress));
    comms
        .iter()
        .for_each(|&comm| ok!(nccl!(ncclCommAbort(comm))));
    assert_eq!(machine.stats().communicators, 0);
}

#[test]
fn a_bad_rank_or_config_is_refused() {
    let machine = checking(1);
    select(&machine, 0);
    for (rank, size) in [(1, 1), (-1, 1), (0, 0), (0, 1025)] {
        assert_eq!(try_init(unique_id(), rank, size).0, ncclInvalidArgument);
    }
    let init = |change: fn(&mut ncclConfig_t)| {
        let (mut comm, mut config) = (null_mut(), NCCL_CONFIG_INITIALIZER);
        change(&mut config);
        let code = nccl!(ncclCommInitRankConfig(
            &mut comm,
            1,
            unique_id(),
            0,
            &mut config
        ));
        ok!(nccl!(ncclCommAbort(comm)));
        code
    };
    assert_eq!(init(|config| config.magic = 0), ncclInvalidArgument);
    assert_eq!(init(|config| config.blocking = 2), ncclInvalidArgument);
    assert_eq!(init(|config| config.minCTAs = 2), ncclInvalidArgument);
    ok!(init(|config| config.maxCTAs = 2));
    // Fields beyond the struct's size, or newer than its version, are not read.
    ok!(init(|config| (config.size, config.shrinkShare) = (48, 9)));
    ok!(init(|config| (config.version, config.blocking) = (21300, 0)));
}
