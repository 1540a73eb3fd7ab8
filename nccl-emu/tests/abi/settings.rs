//! Configs and encryption. The parameters are compared with NCCL's own in `tests/ffi`.

use crate::ids::try_init;
use crate::support::*;

fn init(
    id: ncclUniqueId,
    rank: usize,
    size: usize,
    edit: impl Fn(&mut ncclConfig_t),
) -> Result<Rank, ncclResult_t> {
    let (mut config, mut comm) = (NCCL_CONFIG_INITIALIZER, null_mut());
    edit(&mut config);
    let code = nccl!(ncclCommInitRankConfig(
        &mut comm,
        size as c_int,
        id,
        rank as c_int,
        &mut config
    ));
    if code != ncclSuccess {
        ok!(nccl!(ncclCommAbort(comm)));
        return Err(code);
    }
    Ok(Rank::wrap(comm))
}

pub fn configured(machine: &Machine, edit: impl Fn(&mut ncclConfig_t) + Sync) -> Vec<Rank> {
    let (id, size) = (unique_id(), machine.ordinals().len());
    in_parallel(0..size, |rank| {
        select(machine, rank);
        init(id, rank, size, &edit).unwrap()
    })
}

#[test]
fn a_field_is_checked_only_where_the_library_and_the_config_both_know_it() {
    type Edit = fn(&mut ncclConfig_t);
    let fields: [(Edit, u32); 11] = [
        (|c| c.blocking = 2, 21400),
        (|c| c.minCTAs = 1, 21700),
        (|c| c.shrinkShare = 2, 22700),
        (|c| c.nChannelsPerNetPeer = 65, 22800),
        (|c| c.numRmaCtx = -1, 22900),
        (|c| c.graphStreamOrdering = 2, 23005),
        (|c| c.launchOrderImplicit = 2, 23100),
        (|c| c.numRmaSig = -1, 23100),
        (|c| c.rmaEagerInit = 2, 23100),
        (|c| c.hostCftMode = 0, 23100),
        (|c| c.nvlsHostMode = 4, 23200),
    ];
    for (pose, library) in [
        (Pose::V2_18, 21803),
        (Pose::V2_27, 22707),
        (Pose::Latest, 23207),
    ] {
        let machine = builder(1).pose(pose).build().unwrap();
        select(&machine, 0);
        for (edit, since) in fields {
            for version in [since - 1, since] {
                let result = init(unique_id(), 0, 1, |config| {
                    config.version = version;
                    edit(config);
                });
                let refusal = (version.min(library) >= since).then_some(ncclInvalidArgument);
                assert_eq!(result.err(), refusal, "{since} as {version} in {pose:?}");
            }
        }
    }
}

#[test]
fn an_unknown_network_fails_the_init() {
    let machine = checking(1);
    select(&machine, 0);
    let with = |name: &CStr| init(unique_id(), 0, 1, |c| c.netName = name.as_ptr()).err();
    assert_eq!(
        [c"socket", c"Carrier Pigeon"].map(with),
        [None, Some(ncclInvalidUsage)]
    );
}

#[test]
fn a_collectives_config_is_checked_and_a_group_has_one_launch_event() {
    let ranks = connected(&checking(2));
    let (r, b) = (&ranks[0], ranks[0].buffer(&[0]));
    let with = |edit: &dyn Fn(&mut ncclCollConfig_t)| {
        let mut config = NCCL_COLLCONFIG_INITIALIZER;
        edit(&mut config);
        nccl!(ncclAllReduceConfig(
            b.ptr, b.ptr, 1, ncclInt32, ncclSum, r.comm, r.stream, &config
        ))
    };
    assert_eq!(with(&|c| c.forceAlgSelection = 2), ncclInvalidArgument);
    assert_eq!(with(&|c| c.CTAPolicy = 4), ncclInvalidArgument);
    let with_event = || with(&|c| c.launchCompletionEvent = new_event());
    let code = grouped(|| {
        assert_eq!(
            [with_event(), with_event()],
            [ncclSuccess, ncclInvalidUsage]
        )
    });
    assert_eq!(code, ncclInvalidUsage);
}

#[test]
fn ranks_join_only_with_the_same_key() {
    let (one, other) = (
        Some(c"0123456789abcdef0123456789abcdef"),
        Some(c"0123456789abcdef0123456789abcdeF"),
    );
    for keys in [[one, one], [one, other], [None, one], [None, None]] {
        let id = unique_id();
        let codes = in_parallel(0..2, |rank| {
            let machine = checking(1);
            select(&machine, 0);
            let mut config = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
            if let Some(key) = keys[rank] {
                (config.mode, config.psk) = (1, key.as_ptr());
            }
            ok!(nccl!(ncclSetEncryption(&config)));
            try_init(id, rank as _, 2).0
        });
        let expected = if keys[0] == keys[1] {
            ncclSuccess
        } else {
            ncclRemoteError
        };
        assert_eq!(codes, [expected; 2], "{keys:?}");
    }
}

#[test]
fn the_latest_pose_has_every_function_of_the_header() {
    let missing = APIS.0.symbols().filter(|(_, address)| address.is_null());
    assert_eq!(missing.map(|(name, _)| name).collect::<Vec<_>>(), [c""; 0]);
}
