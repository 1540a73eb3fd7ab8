use crate::sandbox::run;

#[test]
#[ignore = "needs root, for a network namespace"]
fn without_a_launcher_it_is_a_job_of_one() {
    run("job_allreduce").assert_jobs(&[1]);
}

#[test]
#[ignore = "needs root, for a network namespace"]
fn bare_variables_work_as_people_write_them() {
    let script = r#"cr=$(printf '\r')
        for address in 127.0.0.1 ::1 '[::1]' localhost " head$cr"; do
            export MASTER_ADDR="$address" MASTER_PORT="23456 " WORLD_SIZE="2$cr" LOCAL_RANK=
            RANK=" 1" job_allreduce &
            RANK=0 job_allreduce
            wait $!
        done"#;
    run(script).assert_jobs(&[2, 2, 2, 2, 2]);
}

#[test]
#[ignore = "needs root, for a network namespace"]
fn a_name_works_when_only_one_of_its_families_listens() {
    let script = "export WORLD_SIZE=2
        for address in 127.0.0.1 ::1; do
            RANK=0 MASTER_ADDR=$address job_allreduce &
            listener 29500
            RANK=1 MASTER_ADDR=localhost job_allreduce
            wait $!
        done";
    let printed = run(script);
    printed.assert_jobs(&[2, 2]);
    assert_eq!(printed.count("listening on 127.0.0.1:29500"), 1);
    assert_eq!(printed.count("listening on [::1]:29500"), 1);
}

#[test]
#[ignore = "needs root, for a network namespace"]
fn a_name_may_resolve_late() {
    let script = "export WORLD_SIZE=2 MASTER_ADDR=master-0
        RANK=0 job_allreduce &
        RANK=1 job_allreduce &
        sleep 1
        echo 127.0.0.5 master-0 >>hosts
        wait";
    run(script).assert_jobs(&[2]);
}

/// Rank 1 does the service's forwarding by hand.
#[test]
#[ignore = "needs root, for a network namespace"]
fn behind_a_service_rank_0_listens_on_its_own_address() {
    let script = r"ip address add 192.0.2.7/32 dev lo
        printf '%s\n' '192.0.2.7 pod' '192.0.2.99 service' >>hosts
        hostname pod
        export WORLD_SIZE=2
        RANK=0 MASTER_ADDR=service job_allreduce &
        listener 29500
        RANK=1 MASTER_ADDR=pod job_allreduce
        wait $!";
    let printed = run(script);
    printed.assert_jobs(&[2]);
    assert_eq!(printed.count("listening on"), 1);
    assert_eq!(printed.count("listening on 192.0.2.7:29500"), 1);
}

#[test]
#[ignore = "needs root, for a network namespace"]
fn a_hosts_own_name_means_its_network_address_not_debians_loopback() {
    let script = "ip address add 192.0.2.7/32 dev lo label lo:net
        echo 127.0.1.1 debian >>hosts
        hostname debian
        export WORLD_SIZE=3 NCCL_SOCKET_IFNAME=lo:net
        RANK=0 MASTER_ADDR=debian job_allreduce &
        RANK=1 MASTER_ADDR=debian job_allreduce &
        RANK=2 MASTER_ADDR=192.0.2.7 job_allreduce
        wait";
    run(script).assert_jobs(&[3]);
}

/// A Debian host with InfiniBand, whose default route is over Ethernet, and a third network.
const WITH_INFINIBAND: &str = "
    for pair in ib0=198.51.100.7 eth0=192.0.2.7 eth1=203.0.113.7; do
        name=${pair%=*}
        ip link add $name type veth peer name far-$name
        ip address add ${pair#*=}/24 dev $name
        ip link set far-$name up
        ip link set $name up
        until ip link show $name | grep -q 'state UP'; do sleep 0.05; done
    done
    ip route add default dev eth0
    echo 127.0.1.1 debian >>hosts
    hostname debian
    export NCCL_RS_JOB_TIMEOUT=30
";

/// Rank 1 is on that host too. Ranks 2 and 3 stand for nodes that resolve its name to each network.
#[test]
#[ignore = "needs root, for a network namespace"]
fn rank_0_is_reached_over_ethernet_although_nccl_prefers_infiniband() {
    let script = r#"export WORLD_SIZE=4
        echo 192.0.2.99 service >>hosts
        for name in debian service; do
            RANK=0 MASTER_ADDR=$name job_allreduce &
            RANK=1 MASTER_ADDR=debian job_allreduce &
            RANK=2 MASTER_ADDR=192.0.2.7 job_allreduce &
            # Once anyone has connected, rank 0 has opened all its listeners.
            until ss -Htn state established 'sport = 29500' | grep -q .; do sleep 0.05; done
            listener 29500
            RANK=3 MASTER_ADDR=198.51.100.7 job_allreduce
            wait
        done"#;
    let printed = run(&[WITH_INFINIBAND, script].concat());
    printed.assert_jobs(&[4, 4]);
    assert_eq!(printed.count("listening on 192.0.2.7:29500"), 2);
    assert_eq!(printed.count("listening on 198.51.100.7:29500"), 2);
    assert_eq!(printed.count("listening on"), 4);
}

#[test]
#[ignore = "needs root, for a network namespace"]
fn of_two_jobs_on_one_port_the_second_fails_and_the_first_is_unharmed() {
    let script =
        "export WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=23456 TORCHELASTIC_RUN_ID=second
        RANK=0 TORCHELASTIC_RUN_ID=first job_allreduce &
        listener 23456 >/dev/null
        code_of env RANK=0 job_allreduce
        code_of env RANK=1 job_allreduce
        RANK=1 TORCHELASTIC_RUN_ID=first job_allreduce
        wait $!";
    let printed = run(script);
    printed.assert_jobs(&[2]);
    assert_eq!(printed.count("ended with 1"), 2);
    assert_eq!(printed.count("23456"), 1);
    assert_eq!(printed.count(r#"the store of the job "first""#), 1);
}
