use std::sync::Barrier;

use super::*;

/// Eight threads propose a value while eight wait for it, in each of twenty rounds.
pub fn assert_proposals_agree(store: &Store) {
    for round in 0..20 {
        let (key, start) = (&format!("round {round}"), &Barrier::new(16));
        let outcomes: Vec<_> = thread::scope(|scope| {
            let take_part = |index: u8| {
                scope.spawn(move || {
                    start.wait();
                    if index < 8 {
                        store.compare_set(key, b"", &[index])
                    } else {
                        store.get(key)
                    }
                })
            };
            let threads: Vec<_> = (0..16).map(take_part).collect();
            threads
                .into_iter()
                .map(|thread| thread.join().unwrap().unwrap())
                .collect()
        });
        assert!(matches!(outcomes[0][..], [..8]), "{outcomes:?}");
        assert!(
            outcomes.iter().all(|outcome| *outcome == outcomes[0]),
            "{outcomes:?}"
        );
    }
}

/// Lets waits expire just as their key is set, so that replies and cancellations cross.
pub fn assert_deadlines_keep_replies_in_step(store: &Store) {
    for round in 0..200 {
        let key = format!("race {round}");
        thread::scope(|scope| {
            scope.spawn(|| store.set(&key, key.as_bytes()).unwrap());
            match store.with_timeout(Duration::from_micros(round)).get(&key) {
                Ok(value) => assert_eq!(value, key.as_bytes()),
                Err(error) => assert_eq!(error.kind(), ErrorKind::Timeout),
            }
        });
        assert_eq!(store.add("races", 1).unwrap(), round as i64 + 1);
    }
}

#[test]
fn proposals_agree_and_wake_those_who_wait() {
    let (_server, store) = server_and_client();
    assert_proposals_agree(&store);
}

#[test]
fn a_reply_that_crosses_a_deadline_confuses_no_later_call() {
    let (_server, store) = server_and_client();
    assert_deadlines_keep_replies_in_step(&store);
}

#[test]
fn a_deadline_names_the_key_and_leaves_the_store_usable() {
    let (_server, store) = server_and_client();
    let hasty = store
        .with_prefix("job")
        .with_timeout(Duration::from_millis(10));
    assert_fails(
        hasty.get("id"),
        ErrorKind::Timeout,
        "get \"job/id\" in the store at 127.0.0.1:",
    );
    assert_fails(
        hasty.wait(&["a", "b"]),
        ErrorKind::Timeout,
        "\"job/a\" and 1 more",
    );
    store.set("job/id", b"7").unwrap();
    assert_eq!(hasty.with_timeout(Duration::MAX).get("id").unwrap(), b"7");
}

#[test]
fn a_wait_holds_up_no_other_thread() {
    let (server, store) = server_and_client();
    thread::scope(|scope| {
        let waiters = [(); 3].map(|()| scope.spawn(|| store.multi_get(&["c", "a", "b", "a"])));
        eventually(|| server.client_count() == 3);
        for key in ["a", "c", "b"] {
            assert!(!waiters.iter().any(|waiter| waiter.is_finished()));
            store.set(key, key.as_bytes()).unwrap();
        }
        for waiter in waiters {
            assert_eq!(waiter.join().unwrap().unwrap(), [b"c", b"a", b"b", b"a"]);
        }
    });
    drop(store);
    eventually(|| server.client_count() == 0);
}

#[test]
fn a_wait_ends_only_when_its_keys_exist_together() {
    let (server, store) = server_and_client();
    store.set("a", b"").unwrap();
    let mut waiter = raw(
        server.local_addr(),
        &[&VALIDATE[..], &list_request(6, &[b"/a", b"/b"]), &[7]].concat(),
    );
    assert_eq!(read(&mut waiter), 1u64.to_le_bytes());
    store.delete("a").unwrap();
    store.set("b", b"").unwrap();
    waiter.write_all(&[7]).unwrap();
    assert_eq!(read(&mut waiter), 1u64.to_le_bytes());
    store.add("a", 1).unwrap();
    assert_eq!(read(&mut waiter), [0]);
}

#[test]
fn waiters_that_leave_do_not_disturb_those_that_stay() {
    let (server, store) = server_and_client();
    let wait = [&VALIDATE[..], &list_request(6, &[b"/id"]), &[7]].concat();
    let mut waiters: Vec<_> = (0..90).map(|_| raw(server.local_addr(), &wait)).collect();
    waiters
        .iter_mut()
        .for_each(|waiter| assert_eq!(read(waiter), [0; 8]));
    fastrand::Rng::with_seed(1).shuffle(&mut waiters);
    waiters.truncate(60);
    eventually(|| server.client_count() == 61);
    let (cancelled, staying) = waiters.split_at_mut(30);
    for waiter in &mut *cancelled {
        waiter.write_all(&[12]).unwrap();
        assert_eq!(read(waiter), [1]);
    }
    store.set("id", b"").unwrap();
    staying
        .iter_mut()
        .for_each(|waiter| assert_eq!(read(waiter), [0]));
    for waiter in cancelled {
        waiter.write_all(&[7]).unwrap();
        assert_eq!(read(waiter), 1u64.to_le_bytes());
    }
}

#[test]
fn a_barrier_request_is_answered_once_all_have_sent_one() {
    let (server, store) = server_and_client();
    let arrive = [
        &VALIDATE[..],
        &request(18, &[b"/barrier"]),
        &3u64.to_le_bytes(),
        &[7],
    ]
    .concat();
    let mut early = [(); 2].map(|()| raw(server.local_addr(), &arrive));
    early
        .iter_mut()
        .for_each(|client| assert_eq!(read(client), 1u64.to_le_bytes()));
    assert_eq!(read(&mut raw(server.local_addr(), &arrive)), [0]);
    early
        .iter_mut()
        .for_each(|client| assert_eq!(read(client), [0]));
    assert_eq!(store.get("barrier").unwrap(), b"3");
}

#[test]
fn sizes_at_the_limits_pass_and_larger_ones_are_named() {
    let (_server, store) = server_and_client();
    let (key, value) = ("k".repeat(8191), vec![9; 8 << 20]);
    store.set(&key, &value).unwrap();
    assert!(store.get(&key).unwrap() == value);
    store.set("k", b"").unwrap();
    assert_eq!(store.multi_get(&vec!["k"; 131_072]).unwrap().len(), 131_072);
    (0..8).for_each(|_| store.append("long", &value).unwrap());

    let invalid = ErrorKind::InvalidArgument;
    assert_fails(
        store.get(&"k".repeat(8192)),
        invalid,
        "8193 bytes in a key exceed the limit of 8192",
    );
    assert_fails(
        store.set("k", &vec![0; (8 << 20) + 1]),
        invalid,
        "limit of 8388608",
    );
    assert_fails(store.wait(&vec!["k"; 131_073]), invalid, "limit of 131072");
    assert_fails(store.wait(&vec![&key; 8192]), invalid, "bytes in a request");
    assert_fails(store.append("long", b"!"), invalid, "limit of 67108864");
    assert_eq!(store.get("long").unwrap().len(), 64 << 20);
}

#[test]
fn adding_to_what_is_no_number_or_too_large_says_so() {
    let (_server, store) = server_and_client();
    store.set("word", b"seven").unwrap();
    assert_fails(
        store.add("word", 1),
        ErrorKind::InvalidArgument,
        "not a decimal number",
    );
    assert_eq!(store.add("n", -1).unwrap(), -1);
    assert_fails(
        store.add("n", i64::MIN),
        ErrorKind::InvalidArgument,
        "overflows",
    );
    assert_eq!(
        store.multi_get(&["word", "n"]).unwrap(),
        [&b"seven"[..], b"-1"]
    );
}

#[test]
fn a_lost_server_ends_waits_and_later_calls() {
    let (server, store) = server_and_client();
    let waiter = thread::spawn({
        let store = store.clone();
        move || store.get("never")
    });
    drop(server);
    assert_eq!(
        waiter.join().unwrap().unwrap_err().kind(),
        ErrorKind::Remote
    );
    assert_eq!(store.set("a", b"").unwrap_err().kind(), ErrorKind::Remote);
}

#[test]
fn a_dropped_server_first_delivers_the_replies_that_are_due() {
    let (server, store) = server_and_client();
    let value = vec![3; 8 << 20];
    store.set("big", &value).unwrap();
    // More than the kernel buffers, so most of it is still in the server when that is dropped.
    let mut reader = raw(
        server.local_addr(),
        &[&VALIDATE[..], &list_request(10, &[&b"/big"[..]; 2])].concat(),
    );
    reader.peek(&mut [0]).unwrap();
    reader.write_all(&[7]).unwrap();
    let reading = thread::spawn(|| until_closed(reader));
    drop(server);
    assert!(
        reading.join().unwrap()
            == [blob(&value), blob(&value), 1u64.to_le_bytes().to_vec()].concat()
    );
}
