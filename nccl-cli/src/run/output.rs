//! Copying a rank's output, with a tag before each line.

use std::io::{self, PipeReader, Read, Write};
use std::os::fd::AsFd;
use std::sync::Arc;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// A longer line is broken, so that memory stays bounded.
const MAX_LINE: usize = 1 << 20;
/// The most that a pipe holds, unless root has enlarged it.
const MAX_PIPE: usize = 1 << 20;

/// A rank's pipe. Once the ranks are gone it ends with what it holds, as a process that is out of
/// the launcher's reach, or stuck in a driver, may keep it open for ever.
pub struct Source<R> {
    pipe: R,
    /// Ends when the ranks are gone.
    ranks: Arc<PipeReader>,
    read_since: usize,
}

impl<R> Source<R> {
    pub fn new(pipe: R, ranks: Arc<PipeReader>) -> Self {
        Self {
            pipe,
            ranks,
            read_since: 0,
        }
    }
}

impl<R: Read + AsFd> Read for Source<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // The pipe is looked at last, so that it has all that the ranks wrote before they went.
        let mut both =
            [self.ranks.as_fd(), self.pipe.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        poll(&mut both, PollTimeout::NONE)?;
        let [gone, readable] = both.map(|fd| fd.any() != Some(false));
        if !readable || self.read_since > MAX_PIPE {
            return Ok(0);
        }
        let count = self.pipe.read(buffer)?;
        self.read_since += if gone { count } else { 0 };
        Ok(count)
    }
}

/// Copies until `from` ends. Each `write_all` holds whole lines, so ranks never mix within one.
/// A carriage return ends a line too, which keeps progress bars moving.
pub fn copy(mut from: impl Read, mut to: impl Write, tag: &str) -> io::Result<()> {
    let mut input = [0; 8192];
    let (mut line, mut lines) = (Vec::new(), Vec::new());
    let mut after_return = false;
    loop {
        let count = match from.read(&mut input) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            count => count?,
        };
        let last = count == 0;
        let bytes = if last && !line.is_empty() {
            b"\n"
        } else {
            &input[..count]
        };
        for &byte in bytes {
            let ends = byte == b'\n' || byte == b'\r';
            if line.len() >= MAX_LINE && !ends {
                line.push(b'\n');
                lines.append(&mut line);
            }
            if line.is_empty() && !(after_return && byte == b'\n') {
                line.extend(tag.as_bytes());
            }
            line.push(byte);
            after_return = byte == b'\r';
            if ends {
                lines.append(&mut line);
            }
        }
        if !lines.is_empty() {
            to.write_all(&lines)?;
            to.flush()?;
            lines.clear();
        }
        if last {
            return Ok(());
        }
    }
}
