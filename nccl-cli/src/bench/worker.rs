//! What one thread does with its ranks: the warm-up, the timed loop and the checks.

use std::thread;
use std::time::{Duration, Instant};

use nccl::{Capture, Graph, Op, Result, Timestamp, group};
use serde::{Deserialize, Serialize};

use super::Args;
use super::case::Case;
use super::data::Data;
use super::member::{Batch, Member};

/// One thread's figures for one case and placement. Times are per op.
#[derive(Serialize, Deserialize)]
pub struct Sample {
    pub seconds: f64,
    pub enqueue_seconds: f64,
    /// Each rank's time for all iterations.
    pub by_rank: Vec<f64>,
    /// `None` if the data was not checked.
    pub wrong: Option<u64>,
    /// With -I, each iteration's nanoseconds on the slowest of the thread's devices.
    pub iterations: Vec<u64>,
}

struct Times {
    enqueued: Duration,
    completed: Duration,
    by_rank: Vec<Duration>,
}

pub struct Worker<'a> {
    pub args: &'a Args,
    pub members: &'a mut [Member],
}

impl Worker<'_> {
    fn batch<'c>(&self, case: &'c Case, in_place: bool) -> Batch<'c> {
        // The emulator's checker refuses what NCCL leaves undefined.
        let emulated = self.members[0].emulated;
        Batch {
            case,
            in_place: in_place && (case.sweep.collective.has_in_place() || !emulated),
            unalign: self.args.unalign,
            width: 1,
            turn: 0,
        }
    }

    fn ops(&mut self, batch: Batch<'_>) -> Result<Vec<Op<'_>>> {
        let mut ops = Vec::with_capacity(2 * batch.width * self.members.len());
        for member in self.members.iter_mut() {
            member.issue(batch, &mut ops)?;
        }
        Ok(ops)
    }

    fn enqueue(&mut self, batch: Batch<'_>) -> Result<()> {
        match <[Op; 1]>::try_from(self.ops(batch)?) {
            Ok([only]) => only.enqueue(),
            Err(ops) => group(ops),
        }
    }

    fn capture(&mut self, batch: Batch<'_>, turns: usize) -> Result<Graph> {
        let mut capture = Capture::new();
        for turn in 0..turns {
            capture.group(self.ops(Batch { turn, ..batch })?)?;
        }
        capture.finish()
    }

    fn wait(&self) -> Result<()> {
        for member in &*self.members {
            let event = member.stream.record()?;
            // A wait that sleeps ends up to 6% late. But the emulator needs the processor.
            if member.emulated {
                event.wait()?;
            }
            while !event.is_done()? {
                thread::yield_now();
            }
        }
        Ok(())
    }

    /// Through NCCL, since ranks leave a barrier of the job's store too far apart.
    fn barrier(&self) -> Result<()> {
        group(
            self.members
                .iter()
                .map(|member| member.comm.barrier(&member.stream)),
        )?;
        self.wait()
    }

    fn timestamps(&self) -> Result<Vec<Timestamp>> {
        self.members
            .iter()
            .map(|member| member.stream.timestamp())
            .collect()
    }

    pub fn warm_up(&mut self, case: &Case) -> Result<()> {
        let batch = self.batch(case, false);
        (0..self.args.warmup_iters).try_for_each(|turn| self.enqueue(Batch { turn, ..batch }))?;
        self.wait()
    }

    fn measure(&mut self, case: &Case, in_place: bool) -> Result<Sample> {
        let (args, batch) = (self.args, self.batch(case, in_place));
        // The first op of a size may make connections.
        self.enqueue(batch)?;
        self.wait()?;
        let mut marks = Vec::new();
        let times = match args.cudagraph {
            0 => self.time(|worker| worker.iterate(batch, &mut marks))?,
            launches => {
                let graph = self.capture(
                    Batch {
                        width: args.agg_iters,
                        ..batch
                    },
                    args.iters,
                )?;
                self.time(|_| {
                    (0..launches).try_for_each(|_| graph.replay())?;
                    Ok(Duration::ZERO)
                })?
            }
        };
        let iteration = |pair: &[Vec<Timestamp>]| {
            let mut spans = pair[1]
                .iter()
                .zip(&pair[0])
                .map(|(end, start)| end.since(start));
            let longest = spans.try_fold(Duration::ZERO, |longest, span| {
                span.map(|span| span.max(longest))
            })?;
            Ok(longest.as_nanos() as u64 / args.agg_iters as u64)
        };
        // With -z 3 the barrier lies between one iteration's end and the next one's start.
        let iterations = marks
            .windows(2)
            .step_by(if args.blocking == 3 { 2 } else { 1 });
        let ops = args.iters as f64 * args.agg_iters as f64 * args.cudagraph.max(1) as f64;
        Ok(Sample {
            seconds: times.completed.as_secs_f64() / ops,
            enqueue_seconds: times.enqueued.as_secs_f64() / ops,
            by_rank: times.by_rank.iter().map(Duration::as_secs_f64).collect(),
            iterations: iterations.map(iteration).collect::<Result<_>>()?,
            wrong: None,
        })
    }

    /// Starts all ranks together, and times what `issue` enqueues. It returns the time not to count.
    fn time(&mut self, issue: impl FnOnce(&mut Self) -> Result<Duration>) -> Result<Times> {
        // The host's clock cannot tell apart the ranks of one thread.
        let stamps = |worker: &Self| match worker.members.len() {
            1 => Ok(Vec::new()),
            _ => worker.timestamps(),
        };
        self.barrier()?;
        let starts = stamps(self)?;
        let started = Instant::now();
        let untimed = issue(self)?;
        let enqueued = started.elapsed() - untimed;
        let ends = stamps(self)?;
        if self.args.blocking == 0 {
            self.wait()?;
        }
        let completed = started.elapsed() - untimed;
        let spans = ends
            .iter()
            .zip(&starts)
            .map(|(end, start)| end.since(start));
        let by_rank = match starts.is_empty() {
            true => vec![completed],
            false => spans.collect::<Result<_>>()?,
        };
        Ok(Times {
            enqueued,
            completed,
            by_rank,
        })
    }

    /// With -I, adds the timestamps around each iteration to `marks`.
    fn iterate(&mut self, batch: Batch<'_>, marks: &mut Vec<Vec<Timestamp>>) -> Result<Duration> {
        let args = self.args;
        let mut mark = |worker: &Self| match args.per_iter_timing {
            0 => Ok(()),
            _ => worker.timestamps().map(|stamps| marks.push(stamps)),
        };
        let mut untimed = Duration::ZERO;
        for iteration in 0..args.iters {
            mark(self)?;
            if let 1 | 2 = args.blocking {
                for turn in iteration * args.agg_iters..(iteration + 1) * args.agg_iters {
                    self.enqueue(Batch { turn, ..batch })?;
                    self.wait()?;
                    if args.blocking == 1 {
                        self.barrier()?;
                    }
                }
            } else {
                self.enqueue(Batch {
                    turn: iteration,
                    width: args.agg_iters,
                    ..batch
                })?;
            }
            if args.blocking == 3 {
                mark(self)?;
                self.wait()?;
                let paused = Instant::now();
                self.barrier()?;
                untimed += paused.elapsed();
            }
        }
        if args.blocking != 3 {
            mark(self)?;
        }
        Ok(untimed)
    }

    fn prepare(&mut self, batch: Batch<'_>, data: &Data) -> Result<()> {
        self.members
            .iter_mut()
            .try_for_each(|member| member.prepare(batch, data))
    }

    /// The op whose output is checked.
    fn run_once(&mut self, batch: Batch<'_>) -> Result<()> {
        let graph = (self.args.cudagraph > 0)
            .then(|| self.capture(batch, 1))
            .transpose()?;
        // With windows, a rank may write into a peer that has not launched yet.
        self.barrier()?;
        match &graph {
            Some(graph) => graph.replay()?,
            None => self.enqueue(batch)?,
        }
        self.wait()
    }

    fn count_wrong(&mut self, batch: Batch<'_>, data: &Data) -> Result<u64> {
        self.members
            .iter_mut()
            .map(|member| member.count_wrong(batch, data))
            .sum()
    }
}

/// Times and checks `case`, and gives each thread's figures, with the wrong elements of its worst run.
pub fn sample(
    members: &mut [Member],
    args: &Args,
    case: &Case,
    in_place: bool,
    seed: u64,
) -> anyhow::Result<Vec<Sample>> {
    let mut samples = on_threads(members, args, |worker| worker.measure(case, in_place))?;
    if in_place && !case.sweep.collective.has_in_place() {
        return Ok(samples);
    }
    // All runs are made, as other ranks may have seen nothing wrong.
    for run in 0..args.check as u64 {
        let data = Data {
            data_type: case.sweep.data_type,
            operator: case.sweep.reduction(),
            ranks: case.ranks,
            seed: seed * args.check as u64 + run,
        };
        // The threads meet after each step. Copies allocate page-locked memory, for which CUDA may
        // wait on another thread's NCCL kernel, while that kernel waits for this thread's.
        on_threads(members, args, |worker| {
            worker.prepare(worker.batch(case, in_place), &data)
        })?;
        on_threads(members, args, |worker| {
            worker.run_once(worker.batch(case, in_place))
        })?;
        let wrong = on_threads(members, args, |worker| {
            worker.count_wrong(worker.batch(case, in_place), &data)
        })?;
        for (sample, wrong) in samples.iter_mut().zip(wrong) {
            sample.wrong = sample.wrong.max(Some(wrong));
        }
    }
    Ok(samples)
}

/// Runs `work` on each of the process's threads. One that fails releases the others.
pub fn on_threads<T: Send>(
    members: &mut [Member],
    args: &Args,
    work: impl Fn(&mut Worker<'_>) -> Result<T> + Sync,
) -> anyhow::Result<Vec<T>> {
    let comms: Vec<_> = members.iter().map(|member| member.comm.clone()).collect();
    super::threads::each(members.chunks_mut(args.ngpus).collect(), |members| {
        let current = members[0].comm.device().make_current();
        let outcome = current.and_then(|()| work(&mut Worker { args, members }));
        outcome.inspect_err(|_| comms.iter().for_each(|comm| comm.abort()))
    })
}
