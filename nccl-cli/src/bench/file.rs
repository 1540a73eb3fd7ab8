//! Writing a file such that a failure leaves what it held.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

/// A new file that can take the place of `path`, or of its target if it is a link, and that place.
fn draft(path: &Path) -> io::Result<(NamedTempFile, PathBuf)> {
    let path = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let folder = path.parent().ok_or(io::ErrorKind::IsADirectory)?;
    let draft = tempfile::Builder::new().make_in(folder, |name| File::create_new(name))?;
    if let Ok(old) = fs::metadata(&path) {
        if !old.is_file() {
            return Err(io::Error::other("it is not a plain file"));
        }
        // Renaming would also replace a file that is protected from writing.
        File::options().append(true).open(&path)?;
        draft.as_file().set_permissions(old.permissions())?;
    }
    Ok((draft, path))
}

/// Fails if [`replace`] would, and changes nothing.
pub fn check(path: &Path) -> Result<()> {
    let checked = draft(path).map(drop);
    checked.with_context(|| format!("cannot write {path:?}"))
}

pub fn replace(path: &Path, text: &str) -> Result<()> {
    let written = draft(path).and_then(|(draft, place)| {
        draft.as_file().write_all(text.as_bytes())?;
        draft.as_file().sync_all()?;
        Ok(draft.persist(place).map(drop)?)
    });
    written.with_context(|| format!("cannot write {path:?}"))
}
