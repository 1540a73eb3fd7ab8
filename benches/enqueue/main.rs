//! What an enqueue costs over the raw call, against libraries that do nothing.
//!
//! `cargo bench --bench enqueue` needs valgrind. It fails if one all-reduce takes more than 100
//! instructions over the raw call, any allocation, or more than one cudart call. The profiles stay
//! in `target/tmp`, for `callgrind_annotate`.

mod cases;
#[path = "../../tests/mock/mod.rs"]
mod mock;
#[path = "../../tests/cost/rig.rs"]
mod rig;

use std::path::Path;
use std::process::{Command, ExitCode};
use std::{env, fs};

use cases::{CASES, Case, MEASURED, RAW};
use rig::Rig;

const MAX_INSTRUCTIONS: f64 = 100.0;

/// The difference between a loop of this many ops and one twice as long leaves out all set-up.
const OPS: usize = 16_000;

fn main() -> ExitCode {
    let args: Vec<String> = env::args().skip(1).collect();
    let outcome = match &args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["--loop", key, ops] => run_loop(key, ops),
        args if args.contains(&"--bench") && !args.contains(&"--list") => report(),
        // `cargo test --all-targets` runs a debug build, whose counts mean nothing.
        _ => Ok(()),
    };
    outcome.map_or_else(
        |why| {
            eprintln!("error: {why}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

/// What callgrind runs.
fn run_loop(key: &str, ops: &str) -> Result<(), String> {
    let case = CASES
        .iter()
        .chain([&RAW])
        .find(|case| case.key == key)
        .ok_or(format!("there is no case {key}"))?;
    let ops = ops
        .parse()
        .map_err(|_| format!("{ops} is not a number of ops"))?;
    (case.run)(&Rig::new(), ops);
    Ok(())
}

fn report() -> Result<(), String> {
    if !cfg!(all(target_os = "linux", target_env = "gnu")) {
        return Err("this benchmark needs Linux with glibc".to_owned());
    }
    let rig = Rig::new();
    let raw = instructions_per_op(&RAW)?;
    println!(
        "{:28} instructions  over raw  allocations  cudart calls",
        "per op"
    );
    println!("{:28} {raw:12.0}", RAW.label);
    let mut verdict = Ok(());
    for case in &CASES {
        let total = instructions_per_op(case)?;
        let cost = (case.run)(&rig, OPS);
        let over = (total - raw).round();
        let [allocations, calls] =
            [cost.allocations, cost.cudart_calls].map(|count| count as f64 / OPS as f64);
        println!(
            "{:28} {total:12.0} {over:9} {allocations:12.2} {calls:13.2}",
            case.label
        );
        if case.bounded && (over > MAX_INSTRUCTIONS || allocations > 0.0 || calls > 1.0) {
            verdict = Err(format!(
                "{} may take {MAX_INSTRUCTIONS} instructions over the raw call, no allocation and one cudart call",
                case.label,
            ));
        }
    }
    verdict
}

fn instructions_per_op(case: &Case) -> Result<f64, String> {
    let (short, long) = (instructions(case, OPS)?, instructions(case, 2 * OPS)?);
    if long < short + OPS as u64 {
        return Err(format!(
            "callgrind did not count the loop of {}",
            case.label
        ));
    }
    Ok((long - short) as f64 / OPS as f64)
}

/// The instructions that the calling thread, and no other, spends on a loop of `ops`.
fn instructions(case: &Case, ops: usize) -> Result<u64, String> {
    let profile = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("callgrind.{}", case.key));
    let program = env::current_exe().map_err(|why| format!("cannot find this program: {why}"))?;
    let status = Command::new("valgrind")
        .args(["--quiet", "--tool=callgrind", "--collect-atstart=no"])
        .arg(format!("--toggle-collect={MEASURED}"))
        .arg(format!("--callgrind-out-file={}", profile.display()))
        .arg(program)
        .args(["--loop", case.key, &ops.to_string()])
        .status()
        .map_err(|why| format!("cannot run valgrind, which this benchmark needs: {why}"))?;
    if !status.success() {
        return Err(format!(
            "{} under callgrind ended with {status}",
            case.label
        ));
    }
    let text = fs::read_to_string(&profile)
        .map_err(|why| format!("cannot read {}: {why}", profile.display()))?;
    let total = text
        .lines()
        .find_map(|line| line.strip_prefix("totals:")?.trim().parse().ok());
    total.ok_or(format!("{} holds no total", profile.display()))
}
