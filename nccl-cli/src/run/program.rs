//! The two mistakes of those who name a script as they would to torchrun.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// Refuses a program that the C library would hand to a shell, or that is here but not on `PATH`.
/// Whatever else is wrong with it shows when it is started.
pub fn check(program: &OsStr) -> io::Result<()> {
    let named = Path::new(program);
    let is_bare = !program.as_encoded_bytes().contains(&b'/');
    let places: Vec<PathBuf> = match std::env::var_os("PATH") {
        _ if !is_bare => vec![named.into()],
        Some(path) => std::env::split_paths(&path)
            .map(|folder| folder.join(named))
            .collect(),
        None => return Ok(()),
    };
    match places.iter().find(|place| is_executable(place)) {
        Some(file) if is_plain_text(file) => Err(io::Error::other(
            "it has no #! line, so put its interpreter before it, as in `python train.py`",
        )),
        None if is_bare && named.is_file() => Err(io::Error::new(
            io::ErrorKind::NotFound,
            "it is not on PATH, so put ./ or its interpreter before it",
        )),
        _ => Ok(()),
    }
}

fn is_executable(path: &Path) -> bool {
    path.metadata()
        .is_ok_and(|data| data.is_file() && data.permissions().mode() & 0o111 != 0)
}

fn is_plain_text(path: &Path) -> bool {
    let mut start = Vec::new();
    let read = File::open(path).and_then(|file| file.take(256).read_to_end(&mut start));
    read.is_ok() && !start.starts_with(b"#!") && !start.contains(&0)
}
