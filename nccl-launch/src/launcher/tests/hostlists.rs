use std::process::Command;

use fastrand::Rng;

use super::hostlist::{MAX_HOSTS, expand, tasks_on_node};
use super::hostlist_laws;

#[test]
fn padding_and_order_are_kept() {
    for (list, hosts) in [
        ("gpu[08-09,11]", "gpu08 gpu09 gpu11"),
        ("n[098-101]", "n098 n099 n100 n101"),
        ("n[9-11]", "n9 n10 n11"),
        ("z,b[3,1],a", "z b3 b1 a"),
        (
            "r[1-2]n[01-02]-ib.x",
            "r1n01-ib.x r1n02-ib.x r2n01-ib.x r2n02-ib.x",
        ),
        (" a,,b c\r\n", "a b c"),
    ] {
        assert_eq!(expand(list).unwrap().join(" "), hosts);
    }
}

#[test]
fn malformed_and_huge_lists_are_refused() {
    let (long, deep) = ("n".repeat(256), "[1]".repeat(100_000));
    for (list, why) in [
        (" ,", "empty"),
        ("n[1", "not closed"),
        ("n1]", "cannot hold ']'"),
        ("n[]", "must hold numbers"),
        ("n[3-1]", "rising"),
        ("n[[1]]", "must hold numbers"),
        ("n[+1]", "must hold numbers"),
        ("n[0-18446744073709551615]", "more than"),
        ("a[1-1000]b[1-1000]", "more than"),
        ("a[1-131072],b", "more than"),
        (&long, "longer than"),
        (&deep, "longer than"),
    ] {
        assert!(expand(list).unwrap_err().contains(why), "{list}");
    }
    assert_eq!(expand("a[1-131072]").unwrap().len(), MAX_HOSTS);
}

/// Hosts drawn one by one, and the list that abbreviates their runs.
fn drawn(rng: &mut Rng) -> (String, Vec<String>) {
    let (mut entries, mut hosts) = (Vec::new(), Vec::new());
    for _ in 0..rng.usize(1..4) {
        let prefix = rng.choice(["n", "gpu-a100-", "r2x", "c.d_"]).unwrap();
        let width = rng.usize(1..5);
        let pad = |number: u32| {
            "0".repeat(width.saturating_sub(number.to_string().len())) + &number.to_string()
        };
        let base = rng.choice([0, 95, 990]).unwrap();
        let numbers: Vec<u32> = (base..base + 15)
            .filter(|&n| n == base + 7 || rng.bool())
            .collect();
        let runs = numbers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{}-{}", pad(*first), pad(*last)),
            _ => pad(run[0]),
        });
        entries.push(format!("{prefix}[{}]", runs.collect::<Vec<_>>().join(",")));
        hosts.extend(
            numbers
                .iter()
                .map(|&number| prefix.to_owned() + &pad(number)),
        );
    }
    (entries.join(","), hosts)
}

#[test]
fn expanding_undoes_abbreviating() {
    let mut rng = Rng::with_seed(1);
    for _ in 0..1000 {
        let (list, hosts) = drawn(&mut rng);
        assert_eq!(expand(&list), Ok(hosts), "{list}");
    }
}

#[test]
fn damaged_lists_keep_the_laws() {
    let mut rng = Rng::with_seed(2);
    for _ in 0..2000 {
        let whole = if rng.bool() {
            drawn(&mut rng).0
        } else {
            "3,1(x2),8(x10),2".into()
        };
        let mut list: Vec<char> = whole.chars().collect();
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(..list.len());
            list[at] = rng
                .choice("[]-,09x() é".chars().collect::<Vec<_>>())
                .unwrap();
        }
        hostlist_laws::check(&String::from_iter(list));
    }
}

#[test]
fn task_counts_repeat() {
    let counts = |list| {
        (0..5)
            .map(|node| tasks_on_node(list, node))
            .collect::<Vec<_>>()
    };
    assert_eq!(
        counts("3,1(x2),4"),
        [Some(3), Some(1), Some(1), Some(4), None]
    );
    assert_eq!(counts("8(x18446744073709551615)"), [Some(8); 5]);
    assert_eq!(counts("2(x"), [None; 5]);
}

#[test]
#[ignore = "needs Slurm, from .ci/install-launchers"]
fn lists_expand_as_in_scontrol() {
    // Without a configuration of its own, scontrol would look for a cluster.
    let folder = tempfile::tempdir().unwrap();
    let conf = folder.path().join("slurm.conf");
    std::fs::write(
        &conf,
        "ClusterName=test\nSlurmctldHost=localhost(127.0.0.1)\n",
    )
    .unwrap();
    let mut rng = Rng::with_seed(3);
    let odd = [
        "a[1-2]b[08-10]",
        "n[1-010]",
        "n[01-3]",
        "n[1,1]",
        "[1-2]",
        "a,,b c",
        "n[3-1]",
        "n[]",
    ];
    for list in odd
        .map(String::from)
        .into_iter()
        .chain((0..200).map(|_| drawn(&mut rng).0))
    {
        let mut scontrol = Command::new("scontrol");
        let output = scontrol
            .env("SLURM_CONF", &conf)
            .args(["show", "hostnames", &list])
            .output()
            .unwrap();
        let theirs = String::from_utf8(output.stdout).unwrap();
        assert_eq!(
            expand(&list).unwrap_or_default(),
            theirs.lines().collect::<Vec<_>>(),
            "{list}"
        );
    }
}
