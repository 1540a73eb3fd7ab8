//! Running PyTorch where only loopback exists, since its server listens on every interface.
//! The benchmark uses this too.

#[path = "../../../../src/cache.rs"]
mod cache;

use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::{env, fs};

/// Holds the network namespace that the program was started in.
const OUTSIDE: &str = "NCCL_RS_OUTER_NETWORK";

fn namespace() -> PathBuf {
    fs::read_link("/proc/self/ns/net").unwrap()
}

pub fn is_inside() -> bool {
    env::var_os(OUTSIDE).is_some_and(|outside| outside != namespace())
}

/// This program again, in a new network namespace with only loopback.
pub fn this_program() -> Command {
    let mut command = Command::new("unshare");
    command.args([
        "--map-root-user",
        "--net",
        "sh",
        "-c",
        "ip link set lo up && exec \"$@\"",
        "sh",
    ]);
    command
        .arg(env::current_exe().unwrap())
        .env(OUTSIDE, namespace());
    command
}

/// `peer.py` beside this file, under the PyTorch that `.ci/install-launchers` installs.
pub fn python(args: &[&str]) -> Command {
    assert!(is_inside());
    let python = cache::torch_bin().join("python");
    assert!(
        python.exists(),
        "{} is missing; run .ci/install-launchers",
        python.display()
    );
    let mut command = Command::new(python);
    command
        .arg(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/tests/store/pytorch/peer.py"
        ))
        .args(args);
    command
        .env("TORCH_CPP_LOG_LEVEL", "ERROR")
        .env("GLOO_SOCKET_IFNAME", "lo");
    command
}

/// A process that, for each line that it reads, replaces its store by a new one and prints the port.
pub struct Host {
    pub process: Child,
    ports: BufReader<ChildStdout>,
}

impl Host {
    pub fn start(mut command: Command) -> Self {
        let mut process = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let ports = BufReader::new(process.stdout.take().unwrap());
        Self { process, ports }
    }

    pub fn new_store(&mut self) -> u16 {
        writeln!(self.process.stdin.as_ref().unwrap()).unwrap();
        let mut line = String::new();
        self.ports.read_line(&mut line).unwrap();
        line.trim().parse().expect("the host prints a port")
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
