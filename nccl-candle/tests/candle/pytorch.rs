//! `train_mlp` against PyTorch, on scikit-learn's digits.

#[path = "../../../src/cache.rs"]
mod cache;

use std::path::Path;
use std::process::Command;

use crate::example::{run, saved};
use crate::support::assert_close;

/// Runs `pytorch.py` under the PyTorch that `.ci/install-launchers` installs, and returns the
/// numbers among what it prints.
fn python(folder: &Path, args: &str) -> Vec<f64> {
    let output = Command::new(cache::torch_bin().join("python"))
        .arg(concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/tests/candle/pytorch.py"
        ))
        .args(args.split(' '))
        .current_dir(folder)
        .env("GLOO_SOCKET_IFNAME", "lo")
        .output()
        .expect("PyTorch is missing; run .ci/install-launchers");
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    let printed = String::from_utf8(output.stdout).unwrap();
    printed
        .split_whitespace()
        .filter_map(|word| word.parse().ok())
        .collect()
}

#[test]
#[ignore = "needs PyTorch and scikit-learn"]
fn four_ranks_match_ddp_and_one_rank_whether_sharded_or_not() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    python(folder, "prepare");
    python(folder, "ddp 4 20");
    let train = |flags| {
        let last_line = run(
            folder,
            &format!("--data train --init init --steps 20 --save ours {flags}"),
        );
        (saved(folder, "ours"), last_line)
    };
    let (four, last_line) = train("--ranks 4");
    let apart = four
        .iter()
        .zip(saved(folder, "ddp"))
        .map(|(a, b)| (a - b).abs());
    println!(
        "the largest difference from DDP is {:e}",
        apart.fold(0.0, f64::max)
    );
    assert_close(&four, &saved(folder, "ddp"), 1e-4);
    assert_close(&last_line, &python(folder, "score train ours"), 1e-4);
    for flags in [
        "--ranks 1",
        "--ranks 4 --sharded",
        "--ranks 4 --backend cpu-staging",
    ] {
        assert_close(&train(flags).0, &four, 1e-4);
    }
}

#[test]
#[ignore = "needs PyTorch and scikit-learn"]
fn each_compression_ends_within_a_point_of_the_uncompressed_test_accuracy() {
    const KINDS: [&str; 6] = ["none", "f16", "bf16", "int8", "topk", "hybrid"];
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    python(folder, "prepare");
    for kind in KINDS {
        run(
            folder,
            &format!("--data train --init init --ranks 4 --compression {kind} --save {kind}"),
        );
    }
    let scores = python(folder, &format!("score test {}", KINDS.join(" ")));
    let accuracies: Vec<_> = scores.into_iter().step_by(2).collect();
    println!("the test accuracies of {KINDS:?} are {accuracies:.4?}");
    assert!(accuracies[0] > 0.95, "{accuracies:?}");
    assert_close(&accuracies, &[accuracies[0]; 6], 0.01);
}
