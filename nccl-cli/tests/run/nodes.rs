//! Several launchers on this host, each as a node.

use std::sync::atomic::{AtomicU8, Ordering};

use nix::sys::signal::{Signal::*, kill};

use crate::support::{Launcher, Scene, state};

struct Cluster {
    scene: Scene,
    options: String,
}

impl Cluster {
    /// Each has a loopback address of its own, so that a fixed port cannot clash.
    fn new(options: &str) -> Self {
        static NEXT: AtomicU8 = AtomicU8::new(1);
        let [low, high, ..] = std::process::id().to_le_bytes();
        let address = format!("127.{high}.{low}.{}", NEXT.fetch_add(1, Ordering::Relaxed));
        Self {
            scene: Scene::new(),
            options: format!("--master-addr {address} --master-port 14321 {options}"),
        }
    }

    fn node(&self, node: usize, options: &str, script: &str) -> Launcher {
        self.scene.start(
            &format!("{} --node-rank {node} {options}", self.options),
            script,
        )
    }
}

#[test]
fn nodes_of_unequal_size_number_their_ranks_in_order() {
    let cluster = Cluster::new("--nnodes 3");
    let script = "echo $RANK/$WORLD_SIZE $LOCAL_RANK/$LOCAL_WORLD_SIZE $GROUP_RANK
        note job.$RANK $MASTER_ADDR $MASTER_PORT $TORCHELASTIC_RUN_ID";
    let nodes =
        [(2, "-n 1"), (1, "-n 2"), (0, "-n 1")].map(|(node, n)| cluster.node(node, n, script));
    let [last, middle, first] = nodes.map(Launcher::finish);
    assert_eq!(first.lines(), ["[0] 0/4 0/1 0"]);
    assert_eq!(middle.lines(), ["[1] 1/4 0/2 1", "[2] 2/4 1/2 1"]);
    assert_eq!(last.lines(), ["[3] 3/4 0/1 2"]);
    assert_eq!(cluster.scene.note("job.0"), cluster.scene.note("job.3"));
}

#[test]
fn every_node_reports_the_one_failure() {
    let cluster = Cluster::new("--nnodes 3 -n 2");
    let script = "case $RANK in 0|1) ;; 4) exit 42;; *) idle;; esac";
    for node in [0, 1, 2].map(|node| cluster.node(node, "", script)) {
        node.finish().assert_failure(42, &["rank 4 ", "code 42"]);
    }
}

#[test]
fn all_nodes_restart_together_with_one_count() {
    let cluster = Cluster::new("--nnodes 2 --max-restarts 4");
    let script = "n=$TORCHELASTIC_RESTART_COUNT; echo $n; [ $n = 4 ] || [ $((n % 2)) = $RANK ]";
    for (rank, node) in [0, 1]
        .map(|node| cluster.node(node, "", script))
        .into_iter()
        .enumerate()
    {
        assert_eq!(
            node.finish().lines(),
            [0, 1, 2, 3, 4].map(|n| format!("[{rank}] {n}"))
        );
    }
}

#[test]
fn a_node_that_never_comes_is_named() {
    let outcome = Cluster::new("--nnodes 2 --join-timeout 0.5")
        .node(0, "", "echo started")
        .finish();
    outcome.assert_failure(1, &["node 1 did not come"]);
    assert_eq!(outcome.stdout, "");
    let outcome = Cluster::new("--nnodes 2 --join-timeout 0.5")
        .node(1, "", "")
        .finish();
    outcome.assert_failure(1, &["cannot reach node 0", "14321"]);
}

#[test]
fn a_node_of_another_job_is_turned_away_and_does_no_harm() {
    let cluster = Cluster::new("");
    let ours = [0, 1].map(|node| cluster.node(node, "--nnodes 2", "note ready.$RANK; await done"));
    cluster.scene.note("ready.1");
    cluster
        .node(0, "--nnodes 2", "")
        .finish()
        .assert_failure(1, &["14321"]);
    cluster
        .node(1, "--nnodes 2", "")
        .finish()
        .assert_failure(1, &["14321 already has a node 1"]);
    cluster
        .node(2, "--nnodes 3", "")
        .finish()
        .assert_failure(1, &["has --nnodes 2"]);
    let mut command = cluster
        .scene
        .launcher(&format!("{} --nnodes 2 --node-rank 1", cluster.options), "");
    Launcher::start(command.env("NCCL_RS_SECRET", "theirs"))
        .finish()
        .assert_failure(1, &["secret"]);
    cluster.scene.touch("done");
    ours.into_iter()
        .for_each(|node| assert!(node.finish().lines().is_empty()));
}

#[test]
fn a_node_of_another_job_cannot_take_a_free_place() {
    let cluster = Cluster::new("--nnodes 2");
    let first = cluster.node(0, "--rdzv-id ours", "echo ours");
    for options in ["--rdzv-id theirs", ""] {
        let stranger = cluster.node(1, options, "echo theirs").finish();
        stranger.assert_failure(1, &["14321", "--rdzv-id ours"]);
    }
    let second = cluster.node(1, "--rdzv_id=ours", "echo ours");
    assert_eq!(first.finish().lines(), ["[0] ours"]);
    assert_eq!(second.finish().lines(), ["[1] ours"]);
}

#[test]
fn a_node_that_is_stopped_or_killed_ends_the_job() {
    for (victim, signal, code, words) in [
        (0, SIGTERM, 143, "received SIGTERM"),
        (1, SIGTERM, 143, "received SIGTERM"),
        (1, SIGKILL, 137, "was killed"),
    ] {
        let cluster = Cluster::new("--nnodes 2 --max-restarts 5");
        let mut nodes =
            Vec::from([0, 1].map(|node| cluster.node(node, "", "note ready.$RANK; idle")));
        let _ = (cluster.scene.note("ready.0"), cluster.scene.note("ready.1"));
        nodes[victim].signal(signal);
        nodes
            .remove(1 - victim)
            .finish()
            .assert_failure(code, &[&format!("node {victim} "), words]);
    }
}

#[test]
fn a_node_that_vanishes_ends_the_job() {
    for (victim, words) in [(0, "lost the store on node 0"), (1, "node 1 was silent")] {
        let cluster = Cluster::new("--nnodes 2 --max-restarts 5 --node-timeout 3");
        let script = "note rank.$RANK $PPID $$; idle";
        let mut nodes = Vec::from([0, 1].map(|node| cluster.node(node, "", script)));
        let pids = ["rank.0", "rank.1"].map(|name| cluster.scene.pids(name));
        kill(pids[victim][0], SIGKILL).unwrap();
        nodes
            .remove(1 - victim)
            .finish()
            .assert_failure(1, &[words]);
        assert_eq!(state(pids[1 - victim][1]), None);
    }
}
