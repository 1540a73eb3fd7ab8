//! `cargo xtask gpu-bundle`: packs tests and examples for a GPU host that has no Rust.

use std::io::BufReader;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use cargo_metadata::Message;

/// The root package's test binaries that `run.sh` has steps for. Every example is packed too.
const TESTS: [&str; 3] = ["conformance", "api", "failures"];
const MAX_BYTES: u64 = 48 << 20;

pub fn run() -> Result<()> {
    ensure!(
        cfg!(target_os = "linux"),
        "the bundle is for Linux, and must be built there"
    );
    let mut files = build()?;
    files.push((
        crate::root().join("xtask/src/gpu_bundle/run.sh"),
        "run.sh".into(),
    ));
    let size = |(source, _): &(PathBuf, _)| Ok(fs::metadata(source)?.len());
    let bytes = files.iter().map(size).sum::<Result<u64>>()?;
    let mib = bytes as f64 / f64::from(1 << 20);
    ensure!(
        bytes < MAX_BYTES,
        "the bundle would be {mib:.1} MiB, and must stay under 48"
    );

    let bundle = crate::root().join("gpu-bundle");
    pack(&files, &bundle).with_context(|| format!("cannot write {}", bundle.display()))?;
    println!("{}: {} files, {mib:.1} MiB", bundle.display(), files.len());
    println!("Copy the folder to a GPU host, and start its run.sh there.");
    Ok(())
}

/// Builds the programs, and returns each with its path in the bundle.
fn build() -> Result<Vec<(PathBuf, PathBuf)>> {
    let exists = |test: &&str| {
        crate::root()
            .join("tests")
            .join(test)
            .join("main.rs")
            .exists()
    };
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()))
        .current_dir(crate::root())
        .args([
            "build",
            "--release",
            "--package=nccl-workspace",
            "--examples",
            "--package=nccl-cli",
            "--bin=nccl-rs",
        ])
        .args(
            TESTS
                .into_iter()
                .filter(exists)
                .map(|test| format!("--test={test}")),
        )
        .arg("--message-format=json-render-diagnostics")
        .stdout(Stdio::piped())
        .spawn()
        .context("cargo did not start")?;
    let mut programs = Vec::new();
    for message in Message::parse_stream(BufReader::new(cargo.stdout.take().expect("piped"))) {
        if let Message::CompilerArtifact(artifact) = message?
            && let Some(program) = artifact.executable
        {
            let folder = if artifact.target.is_example() {
                "examples"
            } else if artifact.target.is_bin() {
                "bin"
            } else {
                "tests"
            };
            programs.push((program.into(), Path::new(folder).join(artifact.target.name)));
        }
    }
    ensure!(
        cargo.wait()?.success(),
        "the programs of the bundle did not build"
    );
    Ok(programs)
}

fn pack(files: &[(PathBuf, PathBuf)], bundle: &Path) -> Result<()> {
    if bundle.exists() {
        fs::remove_dir_all(bundle)?;
    }
    for (source, name) in files {
        let target = bundle.join(name);
        fs::create_dir_all(target.parent().expect("inside the bundle"))?;
        fs::copy(source, target)?;
    }
    Ok(())
}
