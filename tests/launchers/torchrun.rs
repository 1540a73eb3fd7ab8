use crate::sandbox::run;

#[test]
#[ignore = "needs root and the launchers of .ci/install-launchers"]
fn standalone_works() {
    let script = "torchrun --standalone --nproc-per-node 3 --no-python job_allreduce";
    run(script).assert_jobs(&[3]);
}

#[test]
#[ignore = "needs root and the launchers of .ci/install-launchers"]
fn rank_0_hosts_the_store_when_the_agent_does_not() {
    let script = r"TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun --rdzv-backend c10d --rdzv-endpoint localhost:0 \
            --nproc-per-node 2 --no-python sh -c 'echo agent $TORCHELASTIC_USE_AGENT_STORE; job_allreduce'";
    let printed = run(script);
    printed.assert_jobs(&[2]);
    assert_eq!(printed.count("agent False"), 2);
}

#[test]
#[ignore = "needs root and the launchers of .ci/install-launchers"]
fn two_static_agents_work() {
    let script = "options='--nnodes 2 --nproc-per-node 2 --master-addr 127.0.0.1 --master-port 29500 --no-python'
        torchrun --node-rank 1 $options job_allreduce &
        torchrun --node-rank 0 $options job_allreduce
        wait $!";
    run(script).assert_jobs(&[4]);
}

#[test]
#[ignore = "needs root and the launchers of .ci/install-launchers"]
fn a_static_agent_restarts_over_the_keys_of_the_first_attempt() {
    let script = r#"torchrun --master-port 29500 --nproc-per-node 3 --max-restarts 1 \
            --no-python sh "$TESTS/fail_once.sh""#;
    let printed = run(script);
    printed.assert_jobs(&[3, 3]);
    assert_eq!(printed.count("restarts: 1"), 3);
}

#[test]
#[ignore = "needs root and the launchers of .ci/install-launchers"]
fn two_c10d_agents_restart_though_their_counts_differ() {
    let script = r#"options='--nnodes 2 --nproc-per-node 2 --max-restarts 1 --rdzv-backend c10d
            --rdzv-endpoint localhost:29400 --rdzv-id job --no-python'
        torchrun $options sh "$TESTS/fail_once.sh" &
        torchrun $options sh "$TESTS/fail_once.sh"
        wait $!"#;
    let printed = run(script);
    printed.assert_jobs(&[4, 4]);
    assert_eq!(printed.count("restarts: 0"), 2);
    assert_eq!(printed.count("restarts: 1"), 2);
}

#[test]
#[ignore = "needs root and the launchers of .ci/install-launchers"]
fn a_python_host_that_waits_for_its_workers_counts_our_ranks() {
    let script = r#"export MASTER_ADDR=127.0.0.1 WORLD_SIZE=2 TORCHELASTIC_USE_AGENT_STORE=True
        (RANK=0 job_allreduce & RANK=1 job_allreduce; wait; touch done) &
        python -c 'import os, time, torch.distributed as dist
store = dist.TCPStore("127.0.0.1", 29500, world_size=3, is_master=True)
print("all workers came")
while not os.path.exists("done"): time.sleep(0.05)'"#;
    assert_eq!(run(script).assert_jobs(&[2]).count("all workers came"), 1);
}
