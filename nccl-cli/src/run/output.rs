//! Copying a rank's output, with a tag before each line.

use std::io::{self, Read, Write};

/// A longer line is broken, so that memory stays bounded.
const MAX_LINE: usize = 1 << 20;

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
