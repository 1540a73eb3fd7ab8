//! The search for headers and library folders, in made-up installations.

#![cfg(unix)]

use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{env, fs};

use nccl_build::Component::{self, Cudart, Nccl};
use nccl_build::Header;
use tempfile::TempDir;

const VARIABLES: &str = "NCCL_INCLUDE_DIR CUDA_INCLUDE_DIR NCCL_HOME NCCL_ROOT CUDA_HOME CUDA_PATH \
    CONDA_PREFIX VIRTUAL_ENV PYTHONPATH PATH HOME";

/// An empty folder, and the process's environment for one test at a time.
struct Machine {
    root: TempDir,
    _turn: MutexGuard<'static, ()>,
}

impl Machine {
    fn new() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let machine = Self {
            root: tempfile::tempdir().unwrap(),
            _turn: turn,
        };
        VARIABLES
            .split_whitespace()
            .for_each(|name| machine.set(name, ""));
        machine
    }

    fn set(&self, name: &str, value: impl AsRef<Path>) {
        // SAFETY: this program reads its environment only through std, which locks it.
        unsafe { env::set_var(name, value.as_ref()) };
    }

    fn folder(&self, path: &str) -> PathBuf {
        let folder = self.root.path().join(path);
        fs::create_dir_all(&folder).unwrap();
        folder
    }

    fn header(&self, component: Component, folder: &str, version: &str) -> PathBuf {
        let (file, name) = match component {
            Nccl => ("nccl.h", "NCCL_VERSION_CODE"),
            Cudart => ("cuda_runtime_api.h", "CUDART_VERSION"),
        };
        let path = self.folder(folder).join(file);
        fs::write(
            &path,
            format!("/* A header. */\r\n# define  {name}\t{version}\r\n"),
        )
        .unwrap();
        path
    }
}

fn found(component: Component) -> PathBuf {
    Header::find(component).unwrap().expect("a header").path()
}

#[test]
fn each_place_wins_over_the_ones_after_it() {
    let machine = Machine::new();
    for (variable, value, folder) in [
        (
            "PATH",
            "python/bin",
            "python/local/lib/python3.9/dist-packages/nvidia/nccl/include",
        ),
        (
            "HOME",
            "home",
            "home/.local/lib/python3.9/site-packages/nvidia/nccl/include",
        ),
        (
            "VIRTUAL_ENV",
            "venv",
            "venv/lib/python3.9/site-packages/nvidia/nccl/include",
        ),
        (
            "VIRTUAL_ENV",
            "venv",
            "venv/lib/python3.12/site-packages/nvidia/nccl/include",
        ),
        ("PYTHONPATH", "site", "site/nvidia/nccl/include"),
        ("CONDA_PREFIX", "conda", "conda/include"),
        ("CUDA_PATH", "path", "path/include"),
        ("CUDA_HOME", "cuda", "cuda/include"),
        ("NCCL_ROOT", "root", "root/include"),
        ("NCCL_HOME", "nccl", "nccl/include"),
        ("NCCL_INCLUDE_DIR", "headers", "headers"),
    ] {
        fs::write(machine.folder("python/bin").join("python3"), "").unwrap();
        let header = machine.header(Nccl, folder, "22105");
        machine.set(variable, machine.folder(value));
        assert_eq!(found(Nccl), header, "{variable}");
    }
}

#[test]
fn the_wheels_of_cuda_12_and_13_are_found() {
    let machine = Machine::new();
    machine.set("PYTHONPATH", machine.folder("site"));
    for (wheel, code, version) in [
        ("cuda_runtime", "12090", "CUDA 12.9"),
        ("cu13", "13000", "CUDA 13.0"),
    ] {
        machine.header(Cudart, &format!("site/nvidia/{wheel}/include"), code);
        let lib = machine.folder(&format!("site/nvidia/{wheel}/lib"));
        assert_eq!(Header::find(Cudart).unwrap().unwrap().version(), version);
        assert_eq!(Cudart.library_folders()[0], lib);
    }
}

#[test]
fn white_space_around_a_value_is_ignored() {
    let machine = Machine::new();
    let header = machine.header(Nccl, "my nccl/include", "21800");
    machine.set("NCCL_INCLUDE_DIR", " ");
    machine.set(
        "NCCL_HOME",
        format!(" {}/\r", machine.folder("my nccl").display()),
    );
    assert_eq!(found(Nccl), header);
}

#[test]
fn a_toolkit_without_nccl_and_an_old_header_that_nobody_named_are_passed_over() {
    let machine = Machine::new();
    machine.set("CUDA_HOME", machine.folder("cuda"));
    machine.header(Nccl, "conda/include", "21701");
    machine.set("CONDA_PREFIX", machine.folder("conda"));
    let header = machine.header(Nccl, "site/nvidia/nccl/include", "29999");
    machine.set("PYTHONPATH", machine.folder("site"));
    assert_eq!(found(Nccl), header);
}

#[test]
fn a_wrong_variable_is_named_with_the_cause() {
    let machine = Machine::new();
    machine.header(Nccl, "conda/include", "22105");
    machine.set("CONDA_PREFIX", machine.folder("conda"));
    let home = |component, name: &str, version| {
        machine.header(component, &format!("{name}/include"), version);
        machine.folder(name)
    };
    for (component, variable, value, cause) in [
        (
            Nccl,
            "NCCL_HOME",
            "conda".into(),
            "must be an absolute path",
        ),
        (
            Nccl,
            "NCCL_ROOT",
            machine.root.path().join("absent"),
            "not a folder",
        ),
        (
            Nccl,
            "NCCL_INCLUDE_DIR",
            machine.folder("conda"),
            "no nccl.h in it",
        ),
        (
            Cudart,
            "CUDA_PATH",
            machine.folder("conda"),
            "no include/cuda_runtime_api.h in it",
        ),
        (
            Nccl,
            "NCCL_HOME",
            home(Nccl, "a", "21701"),
            "is from NCCL 2.17.1, and NCCL 2.18 or",
        ),
        (
            Nccl,
            "NCCL_HOME",
            home(Nccl, "b", "2708"),
            "is from NCCL 2.7.8, and",
        ),
        (
            Nccl,
            "NCCL_HOME",
            home(Nccl, "c", "${nccl:Version}"),
            "does not define NCCL_VERSION_CODE",
        ),
        (
            Cudart,
            "CUDA_HOME",
            home(Cudart, "d", "11080"),
            "is from CUDA 11.8, and CUDA 12 or 13",
        ),
    ] {
        machine.set(variable, &value);
        let error = Header::find(component).unwrap_err().to_string();
        assert!(
            error.starts_with(&format!("{variable} is set to {}, but", value.display())),
            "{error}"
        );
        assert!(error.contains(cause), "{error}");
        machine.set(variable, "");
    }
}

#[test]
fn no_library_folder_depends_on_the_working_directory() {
    let machine = Machine::new();
    machine.folder("lib");
    machine.folder("nvidia/nccl/lib");
    env::set_current_dir(machine.root.path()).unwrap();
    for (variable, value) in [
        ("NCCL_HOME", "."),
        ("CONDA_PREFIX", "./"),
        ("PYTHONPATH", ":."),
    ] {
        machine.set(variable, value);
    }
    let folders = Nccl.library_folders();
    env::set_current_dir("/").unwrap();
    assert!(
        folders
            .iter()
            .all(|folder| folder.is_absolute() && !folder.starts_with(&machine.root))
    );
}
