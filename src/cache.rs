//! Where the tools that some tests need are kept. The tests of other crates include this file.

use std::env;
use std::path::PathBuf;

/// This project's folder in the user's cache, which outlives a checkout.
pub fn cache_folder() -> PathBuf {
    let set = env::var_os("XDG_CACHE_HOME").filter(|cache| !cache.is_empty());
    let cache = (set.map(PathBuf::from)).or_else(|| Some(env::home_dir()?.join(".cache")));
    cache.unwrap_or_else(env::temp_dir).join("nccl-rs")
}

/// The programs of the PyTorch that `.ci/install-launchers` installs: `python` and `torchrun`.
pub fn torch_bin() -> PathBuf {
    cache_folder().join("torch/bin")
}
