//! Growing a communicator.

use crate::support::*;

pub fn grow_id(r: &Rank) -> ncclUniqueId {
    let mut id = ncclUniqueId::default();
    ok!(nccl!(ncclCommGetUniqueId(r.comm, &mut id)));
    id
}

pub fn grow(
    comm: ncclComm_t,
    size: c_int,
    id: Option<&ncclUniqueId>,
    rank: c_int,
) -> Result<Rank, ncclResult_t> {
    let (id, mut grown) = (id.map_or(null(), std::ptr::from_ref), null_mut());
    let code = nccl!(ncclCommGrow(comm, size, id, rank, &mut grown, null_mut()));
    if code != ncclSuccess {
        ok!(nccl!(ncclCommAbort(grown)));
        return Err(code);
    }
    eventually(|| state(grown) != ncclInProgress);
    Ok(Rank::wrap(grown))
}

#[test]
fn old_ranks_keep_their_numbers_and_their_communicator() {
    for blocking in [true, false] {
        let machine = |n| match blocking {
            true => checking(n),
            false => builder(n).in_progress(Duration::ZERO).build().unwrap(),
        };
        let (old, new) = (ranks(&machine(3)), machine(2));
        let id = grow_id(&old[1]);
        in_parallel(0..5, |rank| {
            let grown = match old.get(rank) {
                Some(r) => grow(r.comm, 5, (rank == 1).then_some(&id), -1),
                None => {
                    select(&new, rank - 3);
                    grow(null_mut(), 5, Some(&id), rank as c_int)
                }
            };
            let grown = grown.unwrap();
            assert_eq!((grown.rank, grown.size), (rank, 5));
            grown.assert_sums();
            old.get(rank).into_iter().for_each(Rank::assert_sums);
        });
        assert_eq!(
            grow(null_mut(), 5, Some(&id), 4).err(),
            Some(ncclRemoteError)
        );
    }
}

#[test]
fn grow_refuses_bad_arguments_and_needs_exactly_one_id() {
    let r = &ranks(&checking(1))[0];
    let plain = unique_id();
    for (comm, size, id, rank) in [
        (r.comm, 1, None, -1),
        (r.comm, 2, None, 0),
        (null_mut(), 2, None, 1),
        (null_mut(), 2, Some(&plain), 2),
        (null_mut(), 2, Some(&plain), -1),
    ] {
        assert_eq!(grow(comm, size, id, rank).err(), Some(ncclInvalidArgument));
    }
    assert_eq!(grow(r.comm, 2, None, -1).err(), Some(ncclInvalidUsage));
    let mut id = grow_id(r);
    assert_eq!(
        nccl!(ncclCommGetUniqueId(r.comm, &mut id)),
        ncclInvalidUsage
    );
    r.assert_sums();
}

#[test]
fn new_ranks_hear_that_an_old_one_has_left() {
    let (old, new) = (ranks(&checking(2)), checking(1));
    let id = grow_id(&old[0]);
    ok!(old[1].abort());
    let codes = in_parallel([(Some(&old[0]), -1), (None, 2)], |(r, rank)| {
        select(&new, 0);
        grow(r.map_or(null_mut(), |r| r.comm), 3, Some(&id), rank).err()
    });
    assert_eq!(codes, [Some(ncclRemoteError); 2]);
}
