//! A supervisor in the user's `Config` works beside the job's.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use nccl::{Observer, Supervisor};

use super::launch::wait_until;
use super::*;

#[derive(Default)]
struct Own {
    objects: AtomicBool,
    cannot_attach: bool,
}

impl Supervisor for Own {
    fn check(&self) -> Result<()> {
        match self.objects.load(SeqCst) {
            true => Err(Error::new(ErrorKind::Aborted, "the scheduler objects")),
            false => Ok(()),
        }
    }

    fn attach(&self, _: Observer) {
        if self.cannot_attach {
            await_cue();
            std::panic::resume_unwind(Box::new(()));
        }
    }
}

fn failure_of(comm: &Communicator) -> Result<()> {
    wait_until(|| comm.check().is_err());
    comm.check()
}

#[test]
fn the_users_supervisor_is_heard_and_the_job_tells_the_other_ranks() {
    as_rank(|| {
        let own = Arc::new(Own::default());
        let (job, comm) = connect(&Config::default().supervisor(own.clone()))?;
        own.objects.store(job.rank() == 0, SeqCst);
        failure_of(&comm)
    });
    for size in [1, 2] {
        let mut launch = Launch::new(size, Venue::Agent).start_all();
        launch.expect(0..size, &["the scheduler objects"]);
    }
}

#[test]
fn an_init_that_fails_late_on_one_rank_fails_the_communicators_that_were_ready() {
    as_rank(|| {
        let job = Job::from_env()?;
        let own = Own {
            cannot_attach: job.rank() == 1,
            ..Own::default()
        };
        let comm = job.communicator(&Config::default().supervisor(Arc::new(own)))?;
        say("ready");
        failure_of(&comm)
    });
    let mut launch = Launch::new(2, Venue::Agent).start_all();
    launch.expect([0], &["ready"]);
    launch.cue([1]);
    launch.expect([0], &["rank 1 on host", "could not make the communicator"]);
}
