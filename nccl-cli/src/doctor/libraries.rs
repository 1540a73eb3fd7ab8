//! The driver, libnccl and libcudart: where they are, and their versions.

use std::env;
use std::ffi::{c_int, c_uint};
use std::fmt::{self, Display};
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use cuda_sys::loader::{self, Component};
use serde::{Deserialize, Serialize};

use super::probe::{answer, step};
use super::report::Outcome;

/// A version of CUDA.
#[derive(Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize)]
pub struct Cuda {
    pub major: u32,
    pub minor: u32,
}

impl Cuda {
    fn from_code(code: c_int) -> Self {
        let code = code.unsigned_abs();
        Self {
            major: code / 1000,
            minor: code % 1000 / 10,
        }
    }
}

impl Display for Cuda {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Driver {
    pub installed: bool,
    /// That of the kernel's module, such as `570.86.15`.
    pub version: Option<String>,
    /// The newest CUDA that it supports.
    pub cuda: Option<Cuda>,
    /// Whether libcuda is the toolkit's stand-in for linking.
    pub stub: bool,
}

#[derive(Serialize)]
pub struct Search {
    /// In the order of the search.
    pub places: Vec<Place>,
    pub loaded: Outcome<Library>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Place {
    pub place: String,
    pub files: Vec<String>,
    /// Those of the files that end before their own headers say.
    pub truncated: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Library {
    pub path: String,
    pub version: String,
    /// The CUDA that it is, or was built with.
    pub cuda: Option<Cuda>,
}

pub fn driver() -> Driver {
    const STUB_LIBRARY: c_uint = 34;

    step("loading the driver's library");
    let answer = loader::ask_driver();
    let module = fs::read_to_string("/sys/module/nvidia/version").ok();
    Driver {
        installed: cuda_sys::driver_installed(),
        version: module.map(|version| version.trim().to_owned()),
        cuda: answer.and_then(Result::ok).map(Cuda::from_code),
        stub: answer == Some(Err(STUB_LIBRARY)),
    }
}

/// Answers twice: with the places, and then with the library, whose loading may crash.
pub fn probe(component: Component) -> Result<()> {
    step("looking for the library");
    answer(places(component))?;
    let mut code = 0;
    let (path, version, cuda) = if component == Component::Nccl {
        step("loading libnccl");
        let library = nccl_sys::Library::load()?;
        step(format_args!(
            "ncclGetVersion of {}",
            library.path().display()
        ));
        let get = library.api().ncclGetVersion.context("no ncclGetVersion")?;
        // SAFETY: the out-pointer is valid.
        let result = unsafe { get(&mut code) };
        ensure!(
            result == nccl_sys::ncclSuccess,
            "ncclGetVersion gave error {}",
            result.0
        );
        // The minor number had one digit up to 2.8.
        let scale = if code < 10_000 { 1000 } else { 10_000 };
        let version = format!("{}.{}.{}", code / scale, code % scale / 100, code % 100);
        let cuda = built_with(library.path(), &version);
        (library.path(), version, cuda)
    } else {
        step("loading libcudart");
        let library = cuda_sys::Library::load()?;
        step(format_args!(
            "cudaRuntimeGetVersion of {}",
            library.path().display()
        ));
        let get = library.api().cudaRuntimeGetVersion;
        // SAFETY: the out-pointer is valid.
        let result = unsafe { get.context("no cudaRuntimeGetVersion")?(&mut code) };
        ensure!(
            result == cuda_sys::cudaSuccess,
            "cudaRuntimeGetVersion gave error {}",
            result.0
        );
        let cuda = Cuda::from_code(code);
        (library.path(), cuda.to_string(), Some(cuda))
    };
    answer(Library {
        path: path.display().to_string(),
        version,
        cuda,
    })
}

/// NCCL links its own CUDA runtime statically, and tells which only in a banner: `2.28.9+cuda12.9`.
fn built_with(path: &Path, version: &str) -> Option<Cuda> {
    // The strings come before the hundreds of megabytes of device code.
    const SEARCHED: u64 = 32 << 20;
    let mut start = Vec::new();
    let file = File::open(path).ok()?;
    file.take(SEARCHED).read_to_end(&mut start).ok()?;
    let banner = format!("{version}+cuda");
    let rest = &start[memchr::memmem::find(&start, banner.as_bytes())? + banner.len()..];
    let mut numbers = rest.split(|byte| !byte.is_ascii_digit());
    let mut number = || str::from_utf8(numbers.next()?).ok()?.parse().ok();
    Some(Cuda {
        major: number()?,
        minor: number()?,
    })
}

fn places(component: Component) -> Vec<Place> {
    let names = component.library_names(cfg!(windows));
    let place = |place: String, path: &Path| {
        let files: Vec<PathBuf> = match path.is_dir() {
            true => names.iter().map(|name| path.join(name)).collect(),
            false => vec![path.to_owned()],
        };
        let those = |test: fn(&Path) -> bool| {
            let files = files.iter().filter(|file| file.is_file() && test(file));
            files.map(|file| file.display().to_string()).collect()
        };
        Place {
            place,
            files: those(|_| true),
            truncated: those(is_truncated),
        }
    };
    let variable = component.library_variable();
    if let Some(value) = env::var_os(variable) {
        let value = value.to_string_lossy();
        if !value.trim().is_empty() {
            return vec![place(format!("{variable}={value}"), value.trim().as_ref())];
        }
    }
    let list = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let listed = env::split_paths(&list).filter(|folder| folder.is_absolute());
    let listed =
        listed.map(|folder| place(format!("{} (LD_LIBRARY_PATH)", folder.display()), &folder));
    let cache = place("the system loader's cache".to_owned(), "".as_ref());
    let folders = component.library_folders().into_iter();
    let folders = folders.map(|folder| place(folder.display().to_string(), &folder));
    listed.chain([cache]).chain(folders).collect()
}

/// Whether a 64-bit little-endian ELF file ends before its table of sections does.
fn is_truncated(path: &Path) -> bool {
    let ends = || {
        let (mut file, mut header) = (File::open(path).ok()?, [0; 64]);
        file.read_exact(&mut header).ok()?;
        header.starts_with(b"\x7fELF\x02\x01").then_some(())?;
        let number = |bytes: &[u8]| bytes.iter().rfold(0, |n, &byte| n << 8 | u64::from(byte));
        let table = number(&header[58..60]) * number(&header[60..62]);
        Some((
            file.metadata().ok()?.len(),
            number(&header[40..48]).saturating_add(table),
        ))
    };
    ends().is_some_and(|(file, table)| file < table)
}
