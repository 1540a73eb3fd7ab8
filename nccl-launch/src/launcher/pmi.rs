//! PMI-1, as Hydra and `srun --mpi=pmi2` speak it: one line of `key=value` words each way.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use nccl::{Error, ErrorKind, Result};

use super::invitation::KEY;
use super::unavailable;

const MAX_LINE: usize = 4096;

/// Gives every rank the `text` of rank 0, the only one to pass it. All ranks must call this, once.
pub(super) fn broadcast(fd: i32, text: Option<&str>, limit: Duration) -> Result<String> {
    let exchange = || {
        Connection {
            socket: adopt(fd)?,
            start: Instant::now(),
            limit,
        }
        .broadcast(text)
    };
    exchange().map_err(|error| match error.kind() {
        io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => Error::new(
            ErrorKind::Timeout,
            format!("not every rank reached the launcher's PMI barrier in {limit:?}"),
        ),
        _ => unavailable(format!(
            "PMI_FD is \"{fd}\", but {error}; it serves one join by one process, \
             so set MASTER_ADDR if MPI or an earlier job has used it"
        )),
    })
}

/// A duplicate, as the number comes from a variable and the descriptor is not ours to close.
fn adopt(fd: i32) -> io::Result<UnixStream> {
    // SAFETY: this touches no memory, and fails cleanly on a descriptor that is not open.
    let copy = unsafe { libc::fcntl(fd, libc::F_DUPFD_CLOEXEC, 0) };
    if copy < 0 {
        return Err(io::Error::other("that descriptor is not open"));
    }
    // SAFETY: the call above has just opened it, and nothing else knows it.
    let file = unsafe { File::from_raw_fd(copy) };
    if !file.metadata()?.file_type().is_socket() {
        return Err(io::Error::other("that descriptor is not a socket"));
    }
    Ok(OwnedFd::from(file).into())
}

struct Connection {
    socket: UnixStream,
    start: Instant,
    limit: Duration,
}

impl Connection {
    fn broadcast(&mut self, text: Option<&str>) -> io::Result<String> {
        self.ask("init pmi_version=1 pmi_subversion=1", "response_to_init")?;
        let space = field(&self.ask("get_my_kvsname", "my_kvsname")?, "kvsname")?.to_owned();
        if let Some(text) = text {
            self.ask(
                &format!("put kvsname={space} key={KEY} value={text}"),
                "put_result",
            )?;
        }
        self.ask("barrier_in", "barrier_out")?;
        let reply = self.ask(&format!("get kvsname={space} key={KEY}"), "get_result")?;
        // Hydra kills the job if a rank that said `init` exits without this.
        self.ask("finalize", "finalize_ack")?;
        Ok(field(&reply, "value")?.to_owned())
    }

    fn ask(&mut self, request: &str, answer: &str) -> io::Result<String> {
        let closed = |_| io::Error::other("the launcher has closed it");
        self.socket
            .write_all(format!("cmd={request}\n").as_bytes())
            .map_err(closed)?;
        let mut line = Vec::new();
        while !line.ends_with(b"\n") {
            let left = self.limit.saturating_sub(self.start.elapsed());
            if left.is_zero() {
                return Err(io::ErrorKind::TimedOut.into());
            }
            self.socket.set_read_timeout(Some(left))?;
            let mut piece = [0; 512];
            match self.socket.read(&mut piece) {
                Ok(0) => return Err(closed(io::ErrorKind::UnexpectedEof.into())),
                Ok(count) if line.len() + count <= MAX_LINE => line.extend(&piece[..count]),
                Ok(_) => return Err(io::Error::other("the launcher's answer is too long")),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) if error.kind() == io::ErrorKind::ConnectionReset => {
                    return Err(closed(error));
                }
                Err(error) => return Err(error),
            }
        }
        let line = String::from_utf8_lossy(&line).into_owned();
        if field(&line, "cmd")? != answer || field(&line, "rc").is_ok_and(|code| code != "0") {
            let command = request.split(' ').next().unwrap_or_default();
            let why = field(&line, "msg")
                .unwrap_or("no reason given")
                .escape_debug();
            return Err(io::Error::other(format!(
                "the launcher refused {command} ({why})"
            )));
        }
        Ok(line)
    }
}

fn field<'a>(line: &'a str, name: &str) -> io::Result<&'a str> {
    let value = line
        .split_whitespace()
        .find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
    value.ok_or_else(|| io::Error::other(format!("the launcher's answer has no {name}")))
}
