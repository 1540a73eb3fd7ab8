use crate::support::{Launcher, Scene};

#[test]
fn nccl_flags_reach_every_rank_in_nccls_spelling_and_win_over_the_environment() {
    let scene = Scene::new();
    let flags = "-n 2 --nccl-algo ring;all_reduce:TREE --nccl-proto ^ll128 --nccl_socket_ifname =lo --nccl-debug-subsys net,init";
    let script =
        r#"echo "$NCCL_ALGO $NCCL_PROTO $NCCL_SOCKET_IFNAME $NCCL_DEBUG $NCCL_DEBUG_SUBSYS""#;
    let mut command = scene.launcher(flags, script);
    let outcome = Launcher::start(command.env("NCCL_ALGO", "NVLS")).finish();
    let expected =
        [0, 1].map(|rank| format!("[{rank}] Ring;allreduce:Tree ^LL128 =lo INFO INIT,NET"));
    assert_eq!(outcome.lines(), expected);
}

#[test]
fn a_setting_that_nccl_would_ignore_starts_no_rank() {
    for (flags, words) in [
        ("--nccl-algo rnig", ["rnig", "Ring"]),
        (
            "--nccl-debug warn --nccl-debug-subsys net",
            ["INFO", "WARN"],
        ),
    ] {
        let outcome = Scene::new().start(flags, "echo started").finish();
        assert_ne!(outcome.code, Some(0));
        assert!(
            outcome.stdout.is_empty() && words.iter().all(|word| outcome.stderr.contains(word)),
            "{outcome:?}"
        );
    }
}
