//! Groups. As in NCCL, every call is in one, and the outermost end does the work.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};

use nccl_sys::{ncclInProgress, ncclInternalError, ncclRemoteError};

use super::comm::Comm;
use super::kernel::Kernel;
use super::lifetime::InUse;
use super::link::Link;
use super::one_sided::Batch;
use super::{Failure, Result, connect, graphs, replay};
use crate::cuda::{Device, device::current_ordinal};
use crate::settings::MAX_DEVICES;
use crate::threads::in_background;

/// An init, split or teardown. Those of one group run side by side.
pub(super) struct Job {
    /// The communicator whose state tells how it went.
    comm: Arc<Comm>,
    teardown: bool,
    in_turn: bool,
    run: Box<dyn FnOnce() -> Result + Send>,
}

impl Job {
    pub fn new(comm: &Arc<Comm>, run: impl FnOnce() -> Result + Send + 'static) -> Job {
        Job {
            comm: comm.clone(),
            teardown: false,
            in_turn: false,
            run: Box::new(run),
        }
    }

    /// It exchanges words with the other ranks, so those of one communicator run one by one.
    pub fn in_turn(comm: &Arc<Comm>, run: impl FnOnce(&Link) -> Result + Send + 'static) -> Job {
        let own = comm.clone();
        Job {
            in_turn: true,
            ..Job::new(comm, move || own.link.get().map_or(Ok(()), run))
        }
    }

    /// It always blocks.
    pub fn teardown(comm: &Arc<Comm>, run: impl FnOnce() -> Result + Send + 'static) -> Job {
        Job {
            teardown: true,
            ..Job::new(comm, run)
        }
    }

    fn run(self) -> Result {
        let result = guarded(self.run);
        if !self.teardown {
            self.comm.settle(&result);
            self.comm.job_ended();
        }
        result
    }
}

struct Group {
    depth: usize,
    error: Option<Failure>,
    blocking: Option<bool>,
    jobs: Vec<Job>,
    kernels: Vec<Kernel>,
    batches: Vec<Batch>,
    /// The communicators of all that work, but for those that it frees.
    in_use: Vec<InUse>,
    /// The device whose counters get the caller's starts and ends, once that is known.
    owner: Option<Arc<Device>>,
    uncounted: (u64, u64),
}

impl Group {
    const EMPTY: Group = Group {
        depth: 0,
        error: None,
        blocking: None,
        jobs: Vec::new(),
        kernels: Vec::new(),
        batches: Vec::new(),
        in_use: Vec::new(),
        owner: None,
        uncounted: (0, 0),
    };

    fn keep_in_use(&mut self, comm: &Arc<Comm>) {
        self.in_use.push(InUse::new(comm.clone()));
    }

    fn count(&mut self, starts: u64, ends: u64, device: impl FnOnce() -> Option<Arc<Device>>) {
        self.uncounted = (self.uncounted.0 + starts, self.uncounted.1 + ends);
        if self.uncounted == (0, 0) {
            return;
        }
        self.owner = self.owner.take().or_else(device);
        if let Some(owner) = &self.owner {
            let (starts, ends) = std::mem::take(&mut self.uncounted);
            owner.counters.group_starts.add(starts);
            owner.counters.group_ends.add(ends);
        }
    }
}

fn with<T>(action: impl FnOnce(&mut Group) -> T) -> T {
    thread_local! {
        // No destructor: calls must work while the thread exits, and in a forked child nothing
        // may run. A closed group owns no memory.
        static GROUP: RefCell<ManuallyDrop<Group>> = const { RefCell::new(ManuallyDrop::new(Group::EMPTY)) };
    }
    GROUP.with_borrow_mut(|group| action(group))
}

fn chosen_device() -> Option<Arc<Device>> {
    (current_ordinal() >= MAX_DEVICES as i32)
        .then(Device::current)?
        .ok()
}

pub(crate) fn start() -> Result {
    with(|group| group.count(1, 0, chosen_device));
    enter();
    Ok(())
}

pub(crate) fn end() -> Result {
    with(|group| group.count(0, 1, chosen_device));
    leave()
}

/// Ends a group, and hands over its kernels instead of launching them. As in NCCL, a non-blocking
/// group is launched all the same.
pub(super) fn end_without_launch(refusal: Option<Failure>) -> Result<Vec<Kernel>> {
    let kernels = with(|group| {
        if group.depth != 1 {
            return Vec::new();
        }
        group.error = group.error.take().or(refusal);
        if group.error.is_some() || group.blocking == Some(false) {
            return Vec::new();
        }
        group.batches.clear();
        std::mem::take(&mut group.kernels)
    });
    end().map(|()| kernels)
}

/// For the calls that NCCL answers with success while they are pending.
pub(super) fn pending_is_success(result: Result) -> Result {
    match result {
        Err(failure) if failure.code == ncclInProgress => Ok(()),
        result => result,
    }
}

pub(crate) fn is_open() -> bool {
    with(|group| group.depth > 0)
}

/// For a communicator that the open group's work needs besides its own.
pub(super) fn keep_in_use(comm: &Arc<Comm>) {
    with(|group| group.keep_in_use(comm));
}

pub(super) fn enter() {
    with(|group| group.depth += 1);
}

pub(super) fn leave() -> Result {
    let outermost = with(|group| {
        if group.depth > 1 {
            group.depth -= 1;
            return None;
        }
        Some(std::mem::replace(group, Group::EMPTY))
    });
    match outermost {
        None => Ok(()),
        Some(Group { depth: 0, .. }) => Err(Failure::usage("ncclGroupEnd: not in a group call.")),
        Some(group) => finish(group),
    }
}

/// Runs a call that adds to the group. Its failure drops the whole group.
pub(super) fn call(add: impl FnOnce() -> Result) -> Result {
    enter();
    let added = guarded(add);
    if let Err(failure) = &added {
        with(|group| group.error = group.error.take().or_else(|| Some(failure.clone())));
    }
    added.and(leave())
}

/// Tells the open group, if it doesn't know yet, which machine it is on.
pub(super) fn touch(device: &Arc<Device>) {
    with(|group| group.count(0, 0, || Some(device.clone())));
}

pub(super) fn add_job(mut job: Job) -> Result {
    touch(&job.comm.device);
    with(|group| {
        let blocking = job.teardown || job.comm.config.blocking;
        if !job.teardown && group.blocking.is_some_and(|mode| mode != blocking) {
            return Err(Failure::argument(
                "Blocking and nonblocking communicators are not allowed in the same group.",
            ));
        }
        group.blocking = Some(blocking);
        if !job.teardown {
            group.keep_in_use(&job.comm);
        }
        let before =
            |other: &Job| job.in_turn && other.in_turn && Arc::ptr_eq(&other.comm, &job.comm);
        if let Some(index) = group.jobs.iter().position(before) {
            let (first, second) = (group.jobs.remove(index).run, job.run);
            job.run = Box::new(move || first().and_then(|()| second()));
        }
        group.jobs.push(job);
        Ok(())
    })
}

/// Adds to the communicator's one kernel in this group. The last to add decides the mode.
pub(super) fn add_kernel(kernel: Kernel) -> Result {
    with(|group| {
        group.blocking = Some(kernel.comm.config.blocking);
        match group
            .kernels
            .iter_mut()
            .find(|other| Arc::ptr_eq(&other.comm, &kernel.comm))
        {
            Some(other) => {
                replay::check_same_graph(&other.streams[0], &kernel.streams[0])?;
                if !other.events.is_empty() && !kernel.events.is_empty() {
                    return Err(Failure::usage(
                        "Only one launch-completion event may be provided in one NCCL group",
                    ));
                }
                other.merge(kernel);
            }
            None => {
                group.keep_in_use(&kernel.comm);
                group.kernels.push(kernel);
            }
        }
        Ok(())
    })
}

pub(super) fn add_batch(batch: Batch) -> Result {
    with(|group| {
        group.blocking = Some(batch.comm.config.blocking);
        match (group.batches.iter_mut()).find(|other| Arc::ptr_eq(&other.comm, &batch.comm)) {
            Some(other) => other.merge(batch)?,
            None => {
                group.keep_in_use(&batch.comm);
                group.batches.push(batch);
            }
        }
        Ok(())
    })
}

fn guarded(work: impl FnOnce() -> Result) -> Result {
    let panicked = |_| Err(Failure::new(ncclInternalError, "the emulator panicked"));
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(panicked)
}

fn finish(
    Group {
        error,
        blocking,
        jobs,
        kernels,
        batches,
        in_use,
        ..
    }: Group,
) -> Result {
    if let Some(failure) =
        error.or_else(|| kernels.iter().find_map(Kernel::unmatched_self_transfer))
    {
        kernels.iter().for_each(connect::spoil);
        let result = Err(failure);
        kernels
            .iter()
            .for_each(|kernel| kernel.comm.settle(&result));
        jobs.iter().for_each(|job| job.comm.settle(&result));
        batches.iter().for_each(|batch| batch.comm.settle(&result));
        return result;
    }
    jobs.iter()
        .filter(|job| !job.teardown)
        .for_each(|job| job.comm.job_started());
    if blocking != Some(false) {
        return run_jobs(jobs).and_then(|()| {
            launch(kernels, batches)
                .inspect_err(|failure| in_use.iter().for_each(|comm| comm.0.note(failure)))
        });
    }

    let mut launching: Vec<_> = kernels.iter().map(|kernel| kernel.comm.clone()).collect();
    launching.extend(batches.iter().map(|batch| batch.comm.clone()));
    launching.iter().for_each(|comm| comm.job_started());
    launching
        .iter()
        .chain(jobs.iter().map(|job| &job.comm))
        .for_each(|comm| {
            comm.set_in_progress();
            comm.set_group_job();
        });
    let work = move || {
        let result = run_jobs(jobs).and_then(|()| {
            if let Some(kernel) = kernels.last() {
                kernel.delay_launch();
            }
            guarded(|| launch(kernels, batches))
        });
        for comm in launching {
            comm.settle(&result);
            comm.job_ended();
        }
    };
    in_background(work);
    Err(Failure::IN_PROGRESS)
}

fn run_jobs(mut jobs: Vec<Job>) -> Result {
    if jobs.len() < 2 {
        return jobs.pop().map_or(Ok(()), Job::run);
    }
    let setups = jobs.iter().filter(|job| !job.teardown);
    let flags: Vec<_> = setups.map(|job| job.comm.flag.clone()).collect();
    let (sender, results) = mpsc::channel();
    for job in jobs {
        let sender = sender.clone();
        in_background(move || drop(sender.send(job.run())));
    }
    drop(sender);
    // As in NCCL, one job's failure ends the others.
    let failures = results.into_iter().filter_map(Result::err);
    let failures = failures.inspect(|_| flags.iter().for_each(|flag| flag.pulse()));
    // The cause is a better answer than what the other ranks heard of it.
    let cause =
        failures.min_by_key(|failure| [ncclRemoteError, ncclInternalError].contains(&failure.code));
    cause.map_or(Ok(()), Err)
}

fn launch(mut kernels: Vec<Kernel>, batches: Vec<Batch>) -> Result {
    Batch::prepare_all(&batches)?;
    // Every rank puts the kernels of one stream in the same order.
    kernels.sort_by_key(|kernel| kernel.link().board.hash());
    kernels.iter().try_for_each(connect::announce)?;
    connect::complete_all(&kernels)?;
    replay::check_siblings(&kernels)?;
    batches.into_iter().try_for_each(Batch::launch)?;
    kernels.into_iter().try_for_each(|kernel| {
        let comm = kernel.comm.clone();
        replay::launch(kernel).map(|()| graphs::count_launch(&comm))
    })
}
