use nccl_launch::__cli::FIRST_FAILURE_KEY;

use crate::support::{Scene, state, until};

#[test]
fn one_failure_stops_the_rest_and_gives_its_code() {
    let script = "case $RANK in
        0) trap 'echo stopping; exit 9' TERM; note ready.0; idle;;
        1) await ready.0 ready.2; exit 7;;
        2) trap '' TERM; note ready.2 $$; idle;;
        esac";
    let scene = Scene::new();
    let outcome = scene.start("-n 4 --shutdown-timeout 3", script).finish();
    outcome.assert_failure(7, &["rank 1 (process", "exited with code 7"]);
    assert_eq!(outcome.stdout, "[0] stopping\n");
    assert_eq!(state(scene.pids("ready.2")[0]), None);
}

/// Rank 0 exits with 1, and once it is gone, rank 1 does `then`.
fn after_rank_0(then: &str) -> String {
    format!(
        "if [ $RANK = 0 ]; then await ready go; note first $$; exit 1; fi
        note ready $MASTER_PORT $NCCL_RS_SECRET; await first
        while [ -e /proc/$(cat first) ]; do sleep 0.02; done; {then}"
    )
}

#[test]
fn the_first_exit_is_reported_unless_a_later_one_cannot_be_its_echo() {
    for (then, code, words) in [
        ("exit 2", 1, ["rank 0 ", "code 1"]),
        ("ulimit -c 0; kill -ABRT $$", 1, ["rank 0 ", "code 1"]),
        ("kill -KILL $$", 137, ["rank 1 ", "killed by SIGKILL"]),
        ("kill -40 $$", 168, ["rank 1 ", "killed by signal 40"]),
    ] {
        let scene = Scene::new();
        scene.touch("go");
        scene
            .start("-n 2", &after_rank_0(then))
            .finish()
            .assert_failure(code, &words);
    }
}

#[test]
fn the_rank_that_the_job_named_is_reported_though_it_ends_last() {
    for (then, code, words) in [
        ("exit 101", 101, "code 101"),
        ("kill -STOP $$; idle", 143, "had to be stopped"),
    ] {
        let scene = Scene::new();
        let job = scene.start("-n 2", &after_rank_0(then));
        scene
            .store("ready", true)
            .unwrap()
            .set(FIRST_FAILURE_KEY, b"1")
            .unwrap();
        scene.touch("go");
        job.finish().assert_failure(code, &["rank 1 ", words]);
    }
}

#[test]
fn a_rank_that_finishes_early_stops_nobody() {
    let outcome = Scene::new()
        .start("-n 2", "[ $RANK = 0 ] || { sleep 3; echo done; }")
        .finish();
    assert_eq!(outcome.lines(), ["[1] done"]);
}

#[test]
fn all_ranks_restart_until_the_restarts_run_out() {
    let script = "echo $TORCHELASTIC_RESTART_COUNT; [ $RANK = 0 ] || [ $TORCHELASTIC_RESTART_COUNT = 2 ] || exit 5";
    let outcome = Scene::new().start("-n 2 --max-restarts 3", script).finish();
    assert_eq!(
        outcome.lines(),
        ["[0] 0", "[0] 1", "[0] 2", "[1] 0", "[1] 1", "[1] 2"]
    );
    assert!(
        outcome
            .stderr
            .contains("exited with code 5; restart 2 of 3"),
        "{outcome:?}"
    );

    let outcome = Scene::new().start("-n 2 --max-restarts 1", script).finish();
    outcome.assert_failure(5, &["rank 1 "]);
    assert_eq!(outcome.stdout.lines().count(), 4);
}

#[test]
fn a_restart_finds_nothing_of_the_attempt_before() {
    let script = "n=$TORCHELASTIC_RESTART_COUNT; setsid sleep 600 & note stray.$n $!
        note store.$n $MASTER_PORT $NCCL_RS_SECRET; await go.$n; [ $n = 1 ]";
    let scene = Scene::new();
    let job = scene.start("--max-restarts 1", script);
    scene
        .store("store.0", true)
        .unwrap()
        .set("id", b"old")
        .unwrap();
    scene.touch("go.0");
    assert_eq!(
        scene.store("store.1", true).unwrap().try_get("id").unwrap(),
        None
    );
    assert_eq!(state(scene.pids("stray.0")[0]), None);
    scene.touch("go.1");
    assert!(job.finish().lines().is_empty());
    until("the stray to go", || {
        state(scene.pids("stray.1")[0]).is_none().then_some(())
    });
}
