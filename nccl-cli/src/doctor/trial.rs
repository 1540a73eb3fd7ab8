//! The all-reduce that decides the verdict.

use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use nccl::{Communicator, Config, DeviceBuffer, ReduceOp, Stream};
use serde::{Deserialize, Serialize};

use super::child::Child;
use super::devices;
use super::probe::{Probe, Seat, answer, step};
use super::report::{How, Outcome, Problem, Report};

/// Enough to go beyond the protocols for small messages.
const ELEMENTS: u32 = 1 << 18;

#[derive(Clone, Serialize, Deserialize)]
pub struct Passed {
    pub ranks: usize,
    pub bytes: u64,
    pub init_seconds: f64,
    /// With the first connections.
    pub seconds: f64,
}

/// The communicator's own timeout comes first, as its message says more.
pub fn start(seat: Option<Seat>, timeout: Duration) -> Child {
    Child::start(&Probe::Trial(seat, timeout.mul_f64(0.8)), timeout)
}

/// With a rank on each device of this host.
pub fn alone(timeout: Duration, report: &mut Report) {
    if report.runtime.found().is_some() {
        report.all_reduce = start(None, timeout).next();
        report.ok = report.all_reduce.found().is_some();
        report.problems.extend(problem(&report.all_reduce));
    }
}

pub fn problem(outcome: &Outcome<Passed>) -> Option<Problem> {
    let failure = outcome.failure()?;
    let advice = match failure.how {
        How::Skipped => return None,
        How::Crashed => {
            "install NCCL again or try another version, and unset the NCCL_* variables that load plugins"
        }
        How::Hung | How::Error => {
            "deal with the warnings first, then run again with NCCL_DEBUG=INFO. If NCCL_P2P_DISABLE=1 \
             cures a hang or wrong data, turn off the IOMMU and PCI ACS; between hosts, check \
             NCCL_SOCKET_IFNAME and the firewall"
        }
    };
    Some(Problem::error("all-reduce", failure, advice))
}

/// In a job, rank 0 first answers with an id, and every rank is told it.
pub fn probe(seat: Option<Seat>, timeout: Duration, told: &Receiver<String>) -> Result<()> {
    let (runtime, devices) = devices::start(seat)?;
    let config = Config::default().timeout(timeout);
    let mut id = None;
    if let Some(seat) = seat {
        step("making an id");
        let made = (seat.rank == 0).then(|| runtime.unique_id()).transpose()?;
        answer(made.map(|id| id.to_string()))?;
        id = Some(told.recv()?.parse()?);
    }
    step("making the communicator");
    let started = Instant::now();
    let comms = match seat.zip(id) {
        Some((seat, id)) => vec![Communicator::init(
            &devices[0],
            &id,
            seat.rank,
            seat.size,
            &config,
        )?],
        None => Communicator::init_all(&devices, &config)?,
    };
    let init_seconds = started.elapsed().as_secs_f64();

    step("the all-reduce");
    let buffers = |comm: &Communicator| {
        let stream = Stream::new(comm.device())?;
        let input: Vec<_> = (1..=ELEMENTS).map(|i| i + comm.rank() as u32).collect();
        Ok((
            DeviceBuffer::from_slice(&stream, &input)?,
            DeviceBuffer::zeros(&stream, input.len())?,
        ))
    };
    let mut buffers = comms.iter().map(buffers).collect::<Result<Vec<_>>>()?;
    let started = Instant::now();
    let ranks = comms.iter().zip(&mut buffers);
    nccl::group(
        ranks.map(|(comm, (input, output))| comm.all_reduce(&*input, output, ReduceOp::Sum)),
    )?;
    buffers
        .iter()
        .try_for_each(|(_, output)| output.stream().synchronize())?;
    let seconds = started.elapsed().as_secs_f64();

    let size = comms[0].size() as u64;
    let expected = |i: u64| (i * size + size * (size - 1) / 2) as u32;
    for (comm, (_, output)) in comms.iter().zip(&buffers) {
        let sums = output.to_vec()?.into_iter().zip(1..);
        if let wrong @ 1.. = sums.filter(|&(sum, i)| sum != expected(i)).count() {
            bail!(
                "the all-reduce gave {wrong} wrong elements of {ELEMENTS} on rank {}",
                comm.rank()
            );
        }
    }
    answer(Passed {
        ranks: comms[0].size(),
        bytes: u64::from(ELEMENTS) * 4,
        init_seconds,
        seconds,
    })?;
    // Peers may still read this rank's memory. The parent ends the process once all are done.
    told.iter().for_each(drop);
    Ok(())
}
