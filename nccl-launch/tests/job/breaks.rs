//! One rank's connection to the store breaks in the middle of a call, while the store lives.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;

use super::*;

/// Joining is round 0.
const OUTCOME: &[u8] = b"/0/round/1/outcome";

/// Starts two ranks. Rank 1 reaches the store through a relay, which hangs up the first `breaks`
/// times that it asks how the first call after the join ended.
fn start(breaks: usize) -> Launch {
    let mut launch = Launch::new(2, Venue::Agent);
    let (store, breaks) = (launch.address, Arc::new(AtomicUsize::new(breaks)));
    let relay = TcpListener::bind((store.ip(), 0)).unwrap();
    let port = relay.local_addr().unwrap().port().to_string();
    thread::spawn(move || {
        for rank in relay.incoming().flatten() {
            let (store, breaks) = (TcpStream::connect(store).unwrap(), breaks.clone());
            let mut back = (store.try_clone().unwrap(), rank.try_clone().unwrap());
            thread::spawn(move || io::copy(&mut back.0, &mut back.1));
            thread::spawn(move || forward(&rank, &store, &breaks));
        }
    });
    launch.start(0, &[]);
    launch.start(1, &[("MASTER_PORT", &port)]);
    launch
}

fn forward(mut rank: &TcpStream, mut store: &TcpStream, breaks: &AtomicUsize) -> io::Result<()> {
    let mut bytes = [0; 4096];
    while let count @ 1.. = rank.read(&mut bytes)? {
        let asks = bytes[..count].windows(OUTCOME.len()).any(|w| w == OUTCOME);
        let take_one = |left: usize| left.checked_sub(1);
        if asks && breaks.fetch_update(SeqCst, SeqCst, take_one).is_ok() {
            break;
        }
        store.write_all(&bytes[..count])?;
    }
    rank.shutdown(Shutdown::Both)
}

#[test]
fn a_call_that_a_broken_connection_fails_on_one_rank_fails_on_all() {
    as_rank(|| {
        let job = Job::from_env()?;
        if job.rank() == 0 {
            await_cue();
        }
        say(format!("{:?}", job.barrier()));
        job.barrier()
    });
    let mut launch = start(1);
    launch.expect([1], &["Err(", "in the store"]);
    launch.cue([0]);
    launch.expect([0], &["Err(", "in the store"]);
    launch.expect_ok(0..2);
}

#[test]
fn a_rank_that_cannot_learn_a_verdict_is_left_out_of_the_recovery() {
    as_rank(|| {
        let mut job = Job::from_env()?;
        if job.rank() == 0 {
            await_cue();
        } else {
            assert!(job.verdict(Ok::<_, Error>(())).is_err());
            say("failed");
        }
        job.recover(&Config::default())?;
        say(format!("{:?}", job.members()));
        Ok(())
    });
    let mut launch = start(usize::MAX);
    launch.expect([1], &["failed"]);
    launch.cue([0]);
    launch.expect([1], &["cannot recover", "may have succeeded"]);
    launch.expect([0], &["[0]"]);
}
