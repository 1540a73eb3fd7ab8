//! From the progress of a communicator's ranks to a sentence on who is behind or who differs.

use std::collections::{BTreeMap, HashSet};

use super::progress::{Lane, Note, Progress};
use super::ranks;

/// One entry per rank; `None` if it did not answer.
pub(super) fn explain(all: &[Option<Progress>]) -> String {
    let view = View(all);
    let mut findings: Vec<_> = view
        .mismatch()
        .or_else(|| view.laggards())
        .into_iter()
        .collect();
    findings.extend(view.unmatched_transfers());
    let silent: Vec<_> = (0..all.len()).filter(|&rank| all[rank].is_none()).collect();
    if !silent.is_empty() {
        findings.push(format!(
            "{} did not answer, and may be frozen",
            ranks::name(&silent)
        ));
    }
    if findings.is_empty() {
        findings.push(view.agreement());
    }
    findings.extend(view.distractions());
    findings.join("; ")
}

/// Says how ops that should match differ, if they do. `name` names a set of ranks.
pub(super) fn difference(
    ops: &[(usize, &Note)],
    name: impl Fn(&[usize]) -> String,
) -> Option<String> {
    type Field = (&'static str, fn(&Note) -> String);
    const FIELDS: [Field; 4] = [
        ("count", |op| op.count.to_string()),
        ("type", |op| op.data_type.to_string()),
        ("operator", |op| {
            op.operator.clone().unwrap_or_default().to_string()
        }),
        ("root", |op| op.root.unwrap_or_default().to_string()),
    ];
    let first = ops.first()?.1;
    let same_op =
        |op: &Note| op.number == first.number && (op.kind == first.kind || op.lane != first.lane);
    let mut fields = FIELDS.to_vec();
    if ops.iter().all(|(_, op)| same_op(op)) {
        fields.retain(|(_, value)| ops.iter().any(|(_, op)| value(op) != value(first)));
        if fields.is_empty() {
            return different_buffers(ops, name);
        }
    } else {
        fields.clear();
    }
    let describe = |op: &Note| {
        let values: Vec<_> = fields
            .iter()
            .map(|(field, value)| format!("{field} {}", value(op)))
            .collect();
        match values.is_empty() {
            true => op.to_string(),
            false => format!("{op} with {}", values.join(" and ")),
        }
    };
    let groups = ranks::groups(ops.iter().map(|(rank, op)| (*rank, describe(op))));
    Some(ranks::list(groups.iter().map(|(who, op)| {
        format!("{} {} at {op}", name(who), ranks::number(who, "is", "are"))
    })))
}

/// Says so if ops that match otherwise were captured on different kinds of buffer.
fn different_buffers(ops: &[(usize, &Note)], name: impl Fn(&[usize]) -> String) -> Option<String> {
    let captured = || {
        ops.iter()
            .filter_map(|(rank, op)| Some((*rank, op, op.captured_buffers.as_ref()?)))
    };
    let (_, _, first) = captured().next()?;
    captured().find(|(_, _, kinds)| *kinds != first)?;
    let groups =
        ranks::groups(captured().map(|(rank, op, kinds)| (rank, format!("{op} on {kinds}"))));
    Some(ranks::list(groups.iter().map(|(who, op)| {
        let verb = ranks::number(who, "captures", "capture");
        format!("{} {verb} {op}", name(who))
    })))
}

/// Says so if the counts of an uneven op do not fit together. `ops` must be that op on every rank.
pub(super) fn misfit(ops: &[(usize, &Note)]) -> Option<String> {
    let add = |sum: u32, (_, op): &(usize, &Note)| Some(sum.wrapping_add(op.checksum?));
    let sum = ops.iter().try_fold(0, add)?;
    (sum != 0).then(|| format!("the counts of {} do not fit together", ops[0].1))
}

struct View<'a>(&'a [Option<Progress>]);

impl View<'_> {
    fn answers(&self) -> impl Iterator<Item = (usize, &Progress)> {
        self.0
            .iter()
            .enumerate()
            .filter_map(|(rank, progress)| Some((rank, progress.as_ref()?)))
    }

    fn of(&self, rank: usize) -> Option<&Progress> {
        self.0.get(rank)?.as_ref()
    }

    /// The ranks of a split communicator are also given as the job knows them.
    fn name(&self, who: &[usize]) -> String {
        let mut in_job: Vec<_> = who
            .iter()
            .filter_map(|&rank| Some(self.of(rank)?.job_rank))
            .collect();
        if in_job == who {
            return ranks::name(who);
        }
        in_job.sort_unstable();
        format!("{} ({} of the job)", ranks::name(who), ranks::name(&in_job))
    }

    fn collectives(&self) -> BTreeMap<u64, Vec<(usize, &Note)>> {
        let mut by_number = BTreeMap::<_, Vec<_>>::new();
        for (rank, progress) in self.answers() {
            for op in progress.ops.iter().filter(|op| op.lane == Lane::Collective) {
                by_number.entry(op.number).or_default().push((rank, op));
            }
        }
        by_number
    }

    /// The first collective on which the ranks disagree.
    fn mismatch(&self) -> Option<String> {
        self.collectives().values().find_map(|ops| {
            let on_all = ops.len() == self.0.len();
            difference(ops, |who| self.name(who)).or_else(|| misfit(ops).filter(|_| on_all))
        })
    }

    /// The first collective that some ranks wait in and others have not issued.
    fn laggards(&self) -> Option<String> {
        self.collectives().into_iter().find_map(|(number, ops)| {
            let behind = self
                .answers()
                .filter(|(_, other)| other.lacks(Lane::Collective, number));
            let behind = ranks::groups(behind.map(|(rank, other)| {
                (
                    rank,
                    (
                        other.closed,
                        other.last(Lane::Collective).map(Note::to_string),
                    ),
                )
            }));
            if behind.is_empty() || !ops.iter().any(|(_, op)| op.pending) {
                return None;
            }
            let behind = behind.iter().map(|(who, (closed, last))| {
                let state = match closed {
                    true => format!(
                        "{} closed the communicator",
                        ranks::number(who, "has", "have")
                    ),
                    false => format!("{} behind", ranks::number(who, "is", "are")),
                };
                match last {
                    Some(last) => format!("{} {state}, after {last}", self.name(who)),
                    None => format!("{} {state}, before the first collective", self.name(who)),
                }
            });
            let ahead = ranks::groups(ops.iter().map(|(rank, op)| (*rank, op.to_string())));
            Some(format!(
                "{}; {}",
                ranks::list(behind),
                self.positions(&ahead)
            ))
        })
    }

    fn positions(&self, groups: &[(Vec<usize>, String)]) -> String {
        ranks::list(groups.iter().map(|(who, op)| {
            format!(
                "{} {} at {op}",
                self.name(who),
                ranks::number(who, "is", "are")
            )
        }))
    }

    /// The first send or receive between each two ranks that has no partner, or one that differs.
    fn unmatched_transfers(&self) -> Option<String> {
        let (mut findings, mut seen) = (Vec::new(), HashSet::new());
        for (rank, progress) in self.answers() {
            for op in progress.pending() {
                let Some((peer, lane)) = op.lane.opposite(rank) else {
                    continue;
                };
                let Some(other) = self.of(peer).filter(|_| !seen.contains(&(rank, op.lane))) else {
                    continue;
                };
                let finding = match other.find(lane, op.number) {
                    Some(partner) => {
                        difference(&[(rank, op), (peer, partner)], |who| self.name(who))
                    }
                    None => other.lacks(lane, op.number).then(|| {
                        let wanted = if matches!(lane, Lane::SendTo(_)) {
                            "send"
                        } else {
                            "recv"
                        };
                        let closed = if other.closed {
                            " and has closed the communicator"
                        } else {
                            ""
                        };
                        let last = other
                            .ops
                            .last()
                            .map(|last| format!(" (its last op is {last})"));
                        format!(
                            "{} is at {op}, but {} has not issued that {wanted}{closed}{}",
                            self.name(&[rank]),
                            self.name(&[peer]),
                            last.unwrap_or_default()
                        )
                    }),
                };
                if finding.is_some() {
                    seen.extend([(rank, op.lane), (peer, lane)]);
                    findings.extend(finding);
                }
            }
        }
        (!findings.is_empty()).then(|| ranks::list(findings))
    }

    /// Every op has its match, so what is left to say is where each rank is.
    fn agreement(&self) -> String {
        let first = self
            .answers()
            .filter_map(|(rank, own)| Some((rank, own.pending().next()?.to_string())));
        let places = ranks::groups(first);
        let verdict = "the ranks have issued matching ops, so their order, other work on a stream, \
                       a device or the network holds them up";
        if places.is_empty() {
            verdict.to_owned()
        } else {
            format!("{verdict}: {}", self.positions(&places))
        }
    }

    fn distractions(&self) -> Option<String> {
        let busy = self.answers().filter_map(|(rank, own)| {
            Some((
                rank,
                format!("{} on another communicator", own.elsewhere.as_ref()?),
            ))
        });
        let busy = ranks::groups(busy);
        (!busy.is_empty()).then(|| self.positions(&busy))
    }
}

#[cfg(test)]
mod tests;
