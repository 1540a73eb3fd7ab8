use std::net::Ipv6Addr;

use socket2::{Domain, Socket, Type};

use super::*;

/// A socket that holds a port and refuses connections to it.
fn reserve(address: SocketAddr) -> std::io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    Ok(socket)
}

fn closed_port() -> (Socket, SocketAddr) {
    let socket = reserve((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap();
    (socket, address)
}

/// Binds a port that was just closed, which a process that another test starts may briefly hold.
#[cfg(target_os = "linux")]
fn rebind(address: SocketAddr) -> StoreServer {
    let mut server = None;
    eventually(|| {
        server = StoreServer::bind(address, &options()).ok();
        server.is_some()
    });
    server.unwrap()
}

#[test]
fn an_address_connects_as_people_write_it() {
    let v6 = StoreServer::bind((Ipv6Addr::LOCALHOST, 0).into(), &options()).unwrap();
    let v4 = serve(&options());
    let hosts = [
        (&v6, "::1"),
        (&v6, "[::1]"),
        (&v6, " [::1]\r"),
        (&v4, "127.0.0.1\r\n"),
        (&v4, "LocalHost"),
    ];
    for (server, host) in hosts {
        let store = Store::connect(host, server.local_addr().port(), &options()).unwrap();
        store.set(host, b"here").unwrap();
    }
}

#[test]
fn what_cannot_be_a_host_is_refused_at_once() {
    for host in ["", " ", "localhost:29500", "tcp://localhost", "[::1", "a b"] {
        assert_fails(
            Store::connect(host, 1, &options()),
            ErrorKind::InvalidArgument,
            &format!("{:?}", host.trim()),
        );
    }
    assert_fails(
        Store::connect("127.0.0.1", 0, &options()),
        ErrorKind::InvalidArgument,
        "port 0",
    );
}

#[test]
#[cfg(target_os = "linux")]
fn a_server_on_loopback_listens_nowhere_else() {
    let server = serve(&options());
    let port = server.local_addr().port();
    assert_eq!(server.local_addr().ip(), Ipv4Addr::LOCALHOST);
    // A listener on every interface would hold the port on this address too.
    reserve(([127, 83, 0, 1], port).into()).unwrap();
    assert_eq!(
        reserve(server.local_addr()).unwrap_err().kind(),
        std::io::ErrorKind::AddrInUse
    );
}

#[test]
fn a_port_clash_names_the_port() {
    let (server, store) = server_and_client();
    let words = format!("port {} is in use", server.local_addr().port());
    assert_fails(
        StoreServer::bind(server.local_addr(), &options()),
        ErrorKind::Unavailable,
        &words,
    );
    store.set("still", b"served").unwrap();
}

#[test]
fn nobody_listening_is_a_timeout_that_names_the_address() {
    let (_held, address) = closed_port();
    let result = Store::connect(
        "127.0.0.1",
        address.port(),
        &options().timeout(Duration::from_millis(30)),
    );
    assert_fails(
        result,
        ErrorKind::Timeout,
        &format!("gave up after 30ms ({address}: "),
    );
}

#[test]
#[cfg(target_os = "linux")]
fn a_client_may_start_before_its_server() {
    let (_held, address) = closed_port();
    let doorman = TcpListener::bind(address).unwrap();
    let client =
        thread::spawn(move || Store::connect("127.0.0.1", address.port(), &options())?.add("n", 1));
    // Hanging up on the first attempt makes sure that there is a second.
    drop((doorman.accept().unwrap(), doorman));
    let _server = rebind(address);
    assert_eq!(client.join().unwrap().unwrap(), 1);
}

#[test]
#[cfg(target_os = "linux")]
fn a_new_server_gets_the_port_but_not_the_old_clients() {
    let (_held, address) = closed_port();
    let old = StoreServer::bind(address, &options()).unwrap();
    let store = connect(&old, &options()).unwrap();
    drop(old);
    let new = rebind(address);
    assert_fails(
        store.set("a", b"1"),
        ErrorKind::Remote,
        &address.to_string(),
    );
    assert_fails(
        store.set("a", b"1"),
        ErrorKind::Remote,
        "another server has taken its place",
    );
    assert_eq!(
        connect(&new, &options()).unwrap().try_get("a").unwrap(),
        None
    );
}
