//! The simulated ranks. Each connects, counts itself and waits for the id, which is set once all
//! have arrived. The time runs from the first connection until the last rank has the id.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use nccl_launch::{Store, StoreConfig};

const ID: [u8; 128] = [0xA5; 128];

/// The time, and the connections, still open.
pub type Joined = (Duration, Box<dyn std::any::Any>);

pub fn options() -> StoreConfig {
    StoreConfig::default().secret(None)
}

/// Sockets on one thread that send the requests of PyTorch's client: the same bytes to any server.
pub fn sockets(port: u16, count: usize) -> Joined {
    let blob = |bytes: &[u8]| [&(bytes.len() as u64).to_le_bytes(), bytes].concat();
    let one = 1u64.to_le_bytes();
    let validate_and_ping = b"\x00\xCE\xF7\x85\x3C\x0Dping";
    let add = [&[4][..], &blob(b"init/"), &one].concat();
    let wait = [&[6][..], &one, &blob(b"/id")].concat();
    let set = [&[1][..], &blob(b"/id"), &blob(&ID)].concat();
    let get = [&[3][..], &blob(b"/id")].concat();

    let start = Instant::now();
    let connect = |_| {
        let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
        socket.set_nodelay(true).unwrap();
        socket.write_all(validate_and_ping).unwrap();
        socket
    };
    let sockets: Vec<_> = (0..count).map(connect).collect();
    let each = |reply: &mut [u8], expected: Option<&[u8]>, request: &[u8]| {
        for mut socket in &sockets {
            socket.read_exact(reply).unwrap();
            assert!(expected.is_none_or(|expected| expected == reply));
            socket.write_all(request).unwrap();
        }
    };
    each(&mut [0; 4], Some(b"ping"), &add);
    each(&mut [0; 8], None, &wait);
    (&sockets[count - 1]).write_all(&set).unwrap();
    each(&mut [0], Some(&[0]), &get);
    each(&mut [0; 136], Some(&blob(&ID)), &[]);
    (start.elapsed(), Box::new(sockets))
}

/// A [`Store`] on a thread for each rank.
pub fn stores(port: u16, count: usize) -> Joined {
    let (ready, done) = (Barrier::new(count), Barrier::new(count));
    let rank = || {
        ready.wait();
        let start = Instant::now();
        let store = Store::connect("127.0.0.1", port, &options()).unwrap();
        if store.add("joined", 1).unwrap() == count as i64 {
            store.set("id", &ID).unwrap();
        }
        assert_eq!(store.get("id").unwrap(), ID);
        let end = Instant::now();
        // Ending a thread takes longer than a call, so none ends while another is timed.
        done.wait();
        (start, end, store)
    };
    let ranks: Vec<_> = thread::scope(|scope| {
        let spawn = |_| {
            thread::Builder::new()
                .stack_size(128 << 10)
                .spawn_scoped(scope, rank)
                .unwrap()
        };
        let threads: Vec<_> = (0..count).map(spawn).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    });
    let start = ranks.iter().map(|rank| rank.0).min().unwrap();
    let end = ranks.iter().map(|rank| rank.1).max().unwrap();
    (end - start, Box::new(ranks))
}
