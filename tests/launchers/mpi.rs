use crate::sandbox::run;

#[test]
#[ignore = "needs root and the launchers of .ci/install-launchers"]
fn two_open_mpi_jobs_on_one_node_need_no_libpmix() {
    let script = r#"export NCCL_RS_LIBPMIX=/absent
        mkdir a b
        open_mpi --mca orte_tmpdir_base $PWD/a -n 3 job_allreduce --seconds 1 &
        open_mpi --mca orte_tmpdir_base $PWD/b -n 2 job_allreduce --seconds 1
        wait $!
        [ -z "$(ls nccl-rs-0)" ]"#;
    run(script).assert_jobs(&[3, 2]);
}

#[test]
#[ignore = "needs root and the launchers of .ci/install-launchers"]
fn open_mpi_across_nodes_uses_libpmix() {
    let script = "open_mpi --host gpu08:2,gpu09:1 -n 3 job_allreduce";
    run(script).assert_jobs(&[3]);
}

#[test]
#[ignore = "needs root and the launchers of .ci/install-launchers"]
fn open_mpi_across_nodes_uses_master_addr() {
    let script = r"open_mpi --host gpu08:1,gpu09:2 -n 3 \
            -x NCCL_RS_LIBPMIX=/absent -x MASTER_ADDR=gpu08 job_allreduce";
    run(script).assert_jobs(&[3]);
}

#[test]
#[ignore = "needs root and the launchers of .ci/install-launchers"]
fn open_mpi_across_nodes_with_neither_says_what_to_add() {
    let script =
        "code_of open_mpi --host gpu08,gpu09 -n 2 -x NCCL_RS_LIBPMIX=/absent job_allreduce";
    let printed = run(script);
    printed.assert_jobs(&[]);
    assert_eq!(printed.count("ended with 1"), 1);
    assert!(printed.err.contains("mpirun -x MASTER_ADDR=") && printed.err.contains("/absent"));
}

#[test]
#[ignore = "needs root and the launchers of .ci/install-launchers"]
fn hydra_works_on_one_node_and_across_nodes() {
    let script = "hydra -n 3 job_allreduce
        hydra -hosts gpu08:2,gpu09:2 -n 4 job_allreduce";
    run(script).assert_jobs(&[3, 4]);
}

#[test]
#[ignore = "needs root and the launchers of .ci/install-launchers"]
fn a_rank_that_stays_away_from_the_launchers_exchange_is_a_timeout() {
    let script = r#"export NCCL_RS_JOB_TIMEOUT=1
        rank='[ "${PMI_RANK:-$PMIX_RANK}" = 1 ] && exec sleep 600; exec job_allreduce'
        code_of hydra -n 2 sh -c "$rank"
        code_of open_mpi --host gpu08,gpu09 -n 2 sh -c "$rank""#;
    let printed = run(script);
    printed.assert_jobs(&[]);
    assert_eq!(printed.count("ended with 0"), 0);
    assert_eq!(printed.count("PMI barrier in 1s"), 1);
    assert_eq!(printed.count("PMIx fence in 1s"), 1);
}

#[test]
#[ignore = "needs root and the launchers of .ci/install-launchers"]
fn a_launcher_inside_mpirun_numbers_the_ranks() {
    let script = r"open_mpi -n 2 sh -c 'exec nccl-rs run -n 2 --nnodes 2 --node-rank $OMPI_COMM_WORLD_RANK \
            --master-addr localhost job_allreduce'";
    run(script).assert_jobs(&[4]);
}
