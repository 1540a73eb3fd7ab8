//! `doctor` on NVIDIA's own libraries.

#[allow(dead_code, reason = "these tests need no PyTorch")]
#[path = "../../../src/cache.rs"]
mod cache;

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::{env, fs};

use serde_json::Value;

use crate::doctor::{DOCTOR, has, report};
use crate::mock::Mock;
use crate::support::Shell;

fn wheel(path: &str) -> PathBuf {
    let set = env::var_os("NCCL_RS_WHEELS").filter(|folder| !folder.is_empty());
    let file = set
        .map_or_else(|| cache::cache_folder().join("wheels"), PathBuf::from)
        .join(path);
    assert!(
        file.exists(),
        "{} is missing: run `cargo xtask fetch`",
        file.display()
    );
    file
}

const NEW_NCCL: &str = "nccl-2.32.7/nvidia/nccl/lib/libnccl.so.2";

#[test]
#[ignore = "needs the libraries of `cargo xtask fetch`, and no NVIDIA driver"]
fn the_real_libraries_are_read_and_the_missing_driver_is_blamed() {
    for (nccl, cudart, versions) in [
        (NEW_NCCL, "cuda-13.5/nvidia/cu13/lib", ["2.32.7", "13.5"]),
        (
            "nccl-2.18.3/nvidia/nccl/lib",
            "cuda-12.1/nvidia/cuda_runtime/lib",
            ["2.18.3", "12.1"],
        ),
    ] {
        let shell = Shell::loading(wheel(nccl), wheel(cudart)).with("LD_LIBRARY_PATH", "");
        let found = report(&shell, DOCTOR, false);
        let loaded = ["nccl", "cudart"].map(|name| &found[name]["loaded"]["found"]);
        assert_eq!(
            loaded.map(|library| library["version"].as_str().unwrap()),
            versions
        );
        assert_eq!(loaded[0]["cuda"]["major"], 12);
        has(&found, "error", "driver", "no NVIDIA driver");
    }
}

#[test]
#[ignore = "needs the libraries of `cargo xtask fetch`"]
fn a_real_library_that_is_cut_short_crashes_only_the_probe() {
    let shell = Shell::mocked(Mock::nccl()).with("WHOLE", wheel(NEW_NCCL));
    let line = format!("head -c 5000000 $WHOLE >libnccl.so.2; NCCL_RS_LIBNCCL=$HOME {DOCTOR}");
    let found = report(&shell, &line, false);
    assert_eq!(found["nccl"]["loaded"]["failed"]["how"], "crashed");
    has(&found, "error", "libnccl", "libnccl.so.2 is cut short");
}

#[test]
#[ignore = "needs the libraries of `cargo xtask fetch`"]
fn every_name_in_the_real_library_is_known() {
    let library = fs::read(wheel(NEW_NCCL)).unwrap();
    let names = memchr::memmem::find_iter(&library[..32 << 20], b"\0NCCL_").filter_map(|at| {
        let name = std::ffi::CStr::from_bytes_until_nul(&library[at + 1..])
            .ok()?
            .to_str()
            .ok()?;
        let is_name = name
            .bytes()
            .all(|byte| byte == b'_' || byte.is_ascii_alphanumeric());
        // The others are constants that its messages quote.
        (is_name
            && !name.ends_with('_')
            && !name.ends_with("_INITIALIZER")
            && !name.contains("GIN_CONNECTION_"))
        .then_some(name)
    });
    let names: BTreeSet<_> = names.collect();
    assert!(names.len() > 250);
    let shell = names
        .iter()
        .fold(Shell::emulated(), |shell, name| shell.with(name, ""));
    let found = report(&shell.with("NCCL_SOCKET_IFNAME", "lo"), DOCTOR, true);
    let says = |problem: &&Value| problem["message"].as_str().unwrap().contains(" reads ");
    let unknown: Vec<_> = found["problems"]
        .as_array()
        .unwrap()
        .iter()
        .filter(says)
        .collect();
    assert!(unknown.is_empty(), "{unknown:?}");
}
