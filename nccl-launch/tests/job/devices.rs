//! Which device a rank gets.

use nccl::Runtime;
use nccl_launch::JobBuilder;

use super::*;

fn alone(local_rank: usize, visible: usize) -> JobBuilder {
    Job::builder()
        .size(1)
        .local_rank(local_rank)
        .runtime(Runtime::emulated(visible).unwrap())
}

#[test]
fn the_device_is_the_local_rank_or_the_only_one_visible_or_the_one_chosen_on_the_emulator() {
    let ordinal = |builder: JobBuilder| builder.join().unwrap().device().ordinal();
    assert_eq!(ordinal(alone(3, 4)), 3);
    assert_eq!(ordinal(alone(3, 1)), 0);
    assert_eq!(ordinal(alone(5, 4).device(2)), 2);
}

#[test]
fn a_local_rank_beyond_the_devices_is_an_error_with_both_numbers_on_the_emulator() {
    let error = alone(5, 4).share_devices(true).join().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    assert_has(&error.to_string(), &["local rank 5", "sees only 4"]);
}

#[test]
fn every_rank_learns_of_one_that_has_no_device_on_the_emulator() {
    as_rank(|| {
        Job::builder()
            .runtime(Runtime::emulated(2)?)
            .join()
            .map(drop)
    });
    let culprit = format!("rank 2 on host {}: local rank 2 has no device", host());
    Launch::new(3, Venue::Rank0)
        .start_all()
        .expect(0..3, &["InvalidArgument", &culprit]);
}

#[test]
fn two_ranks_on_one_device_are_both_named_unless_they_asked_to_share_on_the_emulator() {
    as_rank(|| {
        Job::builder()
            .device(launched_rank().min(1))
            .join()
            .map(drop)
    });
    let clash = "rank 1 and rank 2 have the same device, emulated device 1";
    Launch::new(3, Venue::Rank0)
        .start_all()
        .expect(0..3, &["InvalidArgument", clash]);
    Launch::new(3, Venue::Rank0)
        .with("NCCL_MULTI_RANK_GPU_ENABLE", 1)
        .start_all()
        .expect_ok(0..3);
}

#[test]
fn pretend_nodes_of_one_machine_may_each_count_from_device_0_on_the_emulator() {
    as_rank(join_and_sum);
    let launch = Launch::new(2, Venue::Agent)
        .with("LOCAL_RANK", 0)
        .with("LOCAL_WORLD_SIZE", 1);
    launch.start_all().expect_ok(0..2);
}

#[test]
fn ranks_with_different_versions_of_nccl_are_named_on_the_emulator() {
    as_rank(join_and_sum);
    let mut launch = Launch::new(3, Venue::Rank0);
    (0..2).for_each(|rank| launch.start(rank, &[]));
    launch.start(2, &[("NCCL_EMU_POSE", "2.18")]);
    launch.expect(
        0..3,
        &[
            "same runtime",
            "rank 2 uses the CPU emulator of NCCL 2.18",
            "ranks 0-1 use",
        ],
    );
}
