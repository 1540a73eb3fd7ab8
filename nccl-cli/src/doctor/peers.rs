//! Under a launcher: comparing the ranks, and an all-reduce over all of them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;
use nccl_launch::HostJob;
use serde::{Deserialize, Serialize};

use super::libraries::Search;
use super::probe::Seat;
use super::report::{Failure, How, Outcome, Problem, Report, Severity};
use super::trial;
use crate::exchange::Exchange;
use crate::text;

/// The one fact on which ranks must agree for NCCL to start.
const RUNTIME: &str = "runtime";
const UNSET: &str = "unset";
/// These rightly differ between ranks or hosts.
const INDIVIDUAL: &str = "CUDA_VISIBLE_DEVICES NCCL_HOSTID NCCL_DEBUG_FILE NCCL_TOPO_DUMP_FILE \
    NCCL_GRAPH_DUMP_FILE NCCL_RAS_ADDR NCCL_TESTS_DEVICE NCCL_PROXY_CPUSET";

/// What a rank tells the others about itself.
#[derive(Serialize, Deserialize)]
pub struct Summary {
    pub rank: usize,
    pub hostname: String,
    /// What should be equal on all ranks, by a name for people or that of a variable.
    pub facts: BTreeMap<String, String>,
    /// Whether NCCL would give the other ranks an address that only this host reaches.
    loopback: bool,
}

/// Turns this rank's report into the job's.
pub fn examine(
    job: &HostJob,
    seat: Option<Seat>,
    timeout: Duration,
    report: &mut Report,
) -> Result<()> {
    let own = (summary(job.rank(), report), report.problems.clone());
    let (ranks, problems): (Vec<_>, Vec<_>) = job.gather(&own)?.into_iter().unzip();
    report.problems = differences(&ranks);
    report.problems.extend(merge(problems));
    let runtimes: BTreeSet<_> = ranks.iter().map(|rank| rank.facts.get(RUNTIME)).collect();
    let ready = runtimes.len() == 1 && !runtimes.contains(&None);
    report.ranks = ranks;
    if !ready {
        report.all_reduce =
            Outcome::Failed(Failure::skipped("the ranks have no runtime in common"));
        return Ok(());
    }

    let mut child = trial::start(seat, timeout);
    let id: Outcome<Option<String>> = child.next();
    let ids = job.gather(&id)?;
    let all_started = ids.iter().all(|id| id.found().is_some());
    let outcome = id.and_then(|_| match ids[0].found() {
        Some(Some(id)) if all_started => {
            child.tell(id);
            child.next()
        }
        _ => Outcome::Failed(Failure::skipped("another rank could not start it")),
    });
    let outcomes = job.gather(&outcome)?;
    let problems = outcomes
        .iter()
        .map(|outcome| Vec::from_iter(trial::problem(outcome)));
    report.problems.extend(merge(problems));
    // A crash or a hang is more likely the cause than the errors that it draws from the others.
    let failures = outcomes.iter().filter_map(Outcome::failure);
    let worst = failures.min_by_key(|failure| {
        (
            !matches!(failure.how, How::Crashed | How::Hung),
            failure.how == How::Skipped,
        )
    });
    report.all_reduce = worst.cloned().map_or(outcome, Outcome::Failed);
    report.ok = report.all_reduce.found().is_some();
    Ok(())
}

fn summary(rank: usize, report: &Report) -> Summary {
    let mut facts = BTreeMap::new();
    let mut add = |name: &str, value: String| drop(facts.insert(name.to_owned(), value));
    let mut loopback = false;
    let runtime = report.runtime.found();
    let on_gpus = runtime.is_some_and(|runtime| !runtime.emulated);
    if let Some(runtime) = runtime {
        let what = if on_gpus {
            "NCCL"
        } else {
            "the CPU emulator of NCCL"
        };
        add(RUNTIME, format!("{what} {}", runtime.nccl_version));
    }
    if let Some(runtime) = runtime.filter(|_| on_gpus) {
        let names: BTreeSet<_> = runtime
            .devices
            .iter()
            .filter_map(|device| device.name.clone())
            .collect();
        add("GPU model", Vec::from_iter(names).join(" and "));
        add("number of GPUs", runtime.devices.len().to_string());
        let version =
            |search: &Search| search.loaded.found().map(|library| library.version.clone());
        add("CUDA runtime", version(&report.cudart).unwrap_or_default());
        if let Some(driver) = report.driver.found() {
            let cuda = driver.cuda.map(|cuda| format!("CUDA {cuda}"));
            add(
                "driver",
                driver.version.clone().or(cuda).unwrap_or_default(),
            );
        }
    }
    if let Some(host) = report.host.found() {
        let active = host.rdma_ports.iter().filter(|port| port.active);
        add("number of active RDMA ports", active.count().to_string());
        add(
            "locked-memory limit",
            host.locked_memory
                .map_or("unlimited".to_owned(), text::bytes),
        );
        loopback = on_gpus
            && host
                .interfaces
                .iter()
                .any(|interface| interface.chosen && interface.loopback);
        for setting in &host.variables {
            if !INDIVIDUAL
                .split_whitespace()
                .any(|name| name == setting.name)
            {
                add(
                    &setting.name,
                    setting.value.clone().unwrap_or("set".to_owned()),
                );
            }
        }
    }
    Summary {
        rank,
        hostname: report.hostname.clone(),
        facts,
        loopback,
    }
}

/// Each problem once, with the ranks that have it.
fn merge(by_rank: impl IntoIterator<Item = Vec<Problem>>) -> Vec<Problem> {
    let mut merged = Vec::<Problem>::new();
    for (rank, problems) in by_rank.into_iter().enumerate() {
        for problem in problems {
            match merged
                .iter_mut()
                .find(|known| known.message == problem.message)
            {
                Some(known) => known.ranks.push(rank),
                None => merged.push(Problem {
                    ranks: vec![rank],
                    ..problem
                }),
            }
        }
    }
    merged
}

fn differences(all: &[Summary]) -> Vec<Problem> {
    let names: BTreeSet<_> = all.iter().flat_map(|rank| rank.facts.keys()).collect();
    let mut problems: Vec<_> = names
        .into_iter()
        .filter_map(|name| difference(all, name))
        .collect();
    let local: Vec<_> = all
        .iter()
        .filter(|rank| rank.loopback)
        .map(|rank| rank.rank)
        .collect();
    if !local.is_empty() && all.iter().any(|rank| rank.hostname != all[0].hostname) {
        problems.push(Problem {
            ranks: local,
            ..Problem::warning(
                "network",
                "NCCL would use the loopback interface, but the job has several hosts",
                "set NCCL_SOCKET_IFNAME to the interface between the hosts",
            )
        });
    }
    problems
}

fn difference(all: &[Summary], name: &str) -> Option<Problem> {
    // A rank that could not find a fact has a problem of its own to show for it.
    let is_variable = name.contains('_');
    let mut groups = BTreeMap::<_, Vec<usize>>::new();
    for rank in all {
        if let Some(value) = rank
            .facts
            .get(name)
            .map(String::as_str)
            .or(is_variable.then_some(UNSET))
        {
            groups.entry(value).or_default().push(rank.rank);
        }
    }
    let mut groups = Vec::from_iter(groups);
    groups.sort_by_key(|(_, ranks)| (ranks.len(), std::cmp::Reverse(ranks[0])));
    let ((usual, most), odd) = groups.split_last().filter(|(_, odd)| !odd.is_empty())?;
    let clause = |(value, ranks): &(&str, Vec<usize>)| match ranks[..] {
        [rank] => format!("{value} on rank {rank} (host {})", all[rank].hostname),
        _ => format!("{value} on {}", text::ranks(ranks)),
    };
    let clauses: Vec<_> = odd.iter().map(clause).collect();
    let mut ranks: Vec<_> = odd.iter().flat_map(|(_, ranks)| ranks).copied().collect();
    ranks.sort_unstable();
    let (severity, advice) = match (name, is_variable) {
        (RUNTIME, _) => (
            Severity::Error,
            "give all ranks one NCCL; see NCCL_RS_RUNTIME and NCCL_RS_LIBNCCL",
        ),
        (_, true) => (
            Severity::Warning,
            "give all ranks the same value; mpirun passes a variable on only with -x",
        ),
        (_, false) => (
            Severity::Warning,
            "make the hosts alike, as the slowest sets the pace of all",
        ),
    };
    let the = if is_variable { "" } else { "the " };
    let message = format!(
        "{the}{name} is {}, but {usual} on {}",
        clauses.join(", "),
        text::ranks(most)
    );
    Some(Problem {
        ranks,
        ..Problem::new(severity, name, message, advice)
    })
}
