//! Slow, silent and garbled peers.

use super::*;

#[test]
fn a_garbled_client_loses_only_its_own_connection() {
    let (server, store) = server_and_client();
    store.set("word", b"seven").unwrap();
    let after_greeting = [
        vec![99],
        [&[1][..], &[0xFF; 8]].concat(),
        [&[6][..], &(1u64 << 40).to_le_bytes()].concat(),
        [request(4, &[b"/word"]), vec![1; 8]].concat(),
    ];
    let garbage = after_greeting.map(|bytes| [&VALIDATE[..], &bytes].concat());
    let ungreeted = [
        b"GET / HTTP/1.1\r\n\r\n".to_vec(),
        vec![0, 1, 2, 3, 4],
        request(3, &[b"/word"]),
    ];
    for bytes in garbage.iter().chain(&ungreeted) {
        assert_eq!(
            until_closed(raw(server.local_addr(), bytes)),
            b"",
            "{bytes:?}"
        );
        assert_eq!(store.get("word").unwrap(), b"seven");
    }
    assert_eq!(server.client_count(), 1);
}

#[test]
fn random_requests_with_random_damage_never_stop_the_server() {
    let (server, store) = server_and_client();
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut bytes = VALIDATE.to_vec();
        for _ in 0..40 {
            let [key, other] = [(); 2].map(|()| rng.choice([&b"1"[..], b"2", b"3", b""]).unwrap());
            let opcode = rng
                .choice((1..19).chain([128]).collect::<Vec<u8>>())
                .unwrap();
            bytes.extend(match opcode {
                1 | 9 | 14 => request(opcode, &[key, other]),
                2 => request(opcode, &[key, other, key]),
                3 | 8 | 15 | 16 => request(opcode, &[key]),
                4 | 18 => [
                    request(opcode, &[key]),
                    rng.i64(..3).max(-3).to_le_bytes().to_vec(),
                ]
                .concat(),
                5 | 6 | 10 | 128 => list_request(opcode, &[key, other]),
                11 => [&[11][..], &1u64.to_le_bytes(), &blob(key), &blob(other)].concat(),
                13 => vec![13; 5],
                _ => vec![opcode],
            });
        }
        let at = rng.usize(..bytes.len());
        bytes[at] = rng.u8(..);
        let socket = raw(server.local_addr(), &bytes);
        // This fails if the server has already hung up.
        let _ = socket.shutdown(std::net::Shutdown::Write);
        until_closed(socket);
        assert_eq!(store.add("alive", 1).unwrap(), seed as i64 + 1);
    }
    eventually(|| server.client_count() == 1);
}

#[test]
fn a_client_that_sends_byte_by_byte_is_served_and_holds_up_nobody() {
    let (server, store) = server_and_client();
    let mut slow = raw(server.local_addr(), &[]);
    slow.set_nodelay(true).unwrap();
    for byte in [&VALIDATE[..], &request(1, &[b"/slow", b"value"])].concat() {
        assert_eq!(store.try_get("slow").unwrap(), None);
        slow.write_all(&[byte]).unwrap();
    }
    assert_eq!(store.get("slow").unwrap(), b"value");
}

#[test]
fn a_client_that_does_not_read_holds_up_nobody_and_misses_nothing() {
    let (server, store) = server_and_client();
    let value: Vec<u8> = (0..100_000).map(|index| (index % 251) as u8).collect();
    store.set("big", &value).unwrap();
    let requests = [
        &VALIDATE[..],
        &request(3, &[b"/big"]).repeat(600),
        &request(1, &[b"/end", b""]),
    ]
    .concat();
    let mut deaf = raw(server.local_addr(), &requests);
    deaf.peek(&mut [0]).unwrap();
    (0..100).for_each(|_| assert_eq!(store.try_get("end").unwrap(), None));
    (0..600).for_each(|_| assert!(read_blob(&mut deaf) == value));
    store.wait(&["end"]).unwrap();
}

#[test]
fn a_write_just_before_hanging_up_takes_effect() {
    let (server, store) = server_and_client();
    drop(raw(
        server.local_addr(),
        &[&VALIDATE[..], &request(1, &[b"/last", &[8; 200_000]])].concat(),
    ));
    assert!(store.get("last").unwrap() == [8; 200_000]);
    eventually(|| server.client_count() == 1);
}

#[test]
fn a_client_that_never_reads_cannot_keep_the_server_from_stopping() {
    let (server, store) = server_and_client();
    store.set("big", &vec![0; 8 << 20]).unwrap();
    let deaf = raw(
        server.local_addr(),
        &[&VALIDATE[..], &list_request(10, &[&b"/big"[..]; 64])].concat(),
    );
    deaf.peek(&mut [0]).unwrap();
    drop(server);
    assert!(until_closed(deaf).len() < 64 << 23);
}

#[test]
fn a_server_that_is_no_store_is_named_at_once() {
    let (port, server) = pretend(|mut client| {
        client
            .write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            .unwrap();
        until_closed(client);
    });
    assert_fails(
        Store::connect("127.0.0.1", port, &options()),
        ErrorKind::Unavailable,
        "not a store's",
    );
    server.join().unwrap();
}

/// A client whose server greets as PyTorch does, sends `replies`, and says nothing more.
fn client_of_script(replies: Vec<u8>) -> Store {
    let (port, _) = pretend(move |mut client| {
        assert_eq!(read(&mut client), VALIDATE);
        let echo = blob(&read_greeting(&mut client));
        client.write_all(&[echo, replies].concat()).unwrap();
        until_closed(client);
    });
    Store::connect("127.0.0.1", port, &options()).unwrap()
}

#[test]
fn a_frozen_server_is_a_timeout() {
    let store = client_of_script(Vec::new()).with_timeout(Duration::from_millis(10));
    assert_fails(store.get("id"), ErrorKind::Timeout, "does not answer");
}

#[test]
fn an_absurd_length_from_the_server_is_not_allocated() {
    let store = client_of_script([&[0][..], &(1u64 << 60).to_le_bytes()].concat());
    assert_fails(store.get("id"), ErrorKind::Unavailable, "too large");
}
