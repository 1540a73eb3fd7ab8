//! The mode that compares each op across the ranks before NCCL sees it: a round among all ranks for
//! a collective, and between the two ends for a send or receive.

use std::collections::HashMap;

use nccl::{Error, Observer, OpRecord, Result};

use super::explain::{difference, misfit};
use super::progress::{Lane, Note};
use super::round::{Channel, Patience};
use super::session::Session;
use super::supervisor::Watched;
use super::{invalid, lock, ranks, remote};

pub(super) type Channels = HashMap<Lane, Channel>;

impl Session {
    /// The ops of a group run together, so all are shown before any is waited for.
    pub fn compare(&self, ops: &[(Observer, OpRecord)]) -> Result<()> {
        let among_ranks = ops
            .iter()
            .filter(|(comm, op)| comm.size() > 1 && op.peer() != Some(comm.rank()))
            .filter(|(_, op)| !op.kind().is_one_sided());
        let look_up = |(observer, op): &(Observer, OpRecord)| {
            let comm = self
                .comm(observer.key())
                .ok_or_else(|| remote("this rank has left the job"))?;
            Ok((comm, Note::from(op)))
        };
        let ops = among_ranks.map(look_up).collect::<Result<Vec<_>>>()?;
        for (comm, op) in &ops {
            self.check(&comm.membership)?;
            let own = (comm.observer.rank(), op.clone());
            self.on_channel(comm, op, |channel, patience| {
                channel.arrive(patience, own, judge)
            })?;
        }
        let mut refusal = Ok(());
        for (comm, op) in &ops {
            match self.on_channel(comm, op, Channel::finish) {
                Err(error) if error.is_fatal() => return Err(error),
                outcome => refusal = refusal.and(outcome),
            }
        }
        refusal
    }

    fn on_channel(
        &self,
        comm: &Watched,
        op: &Note,
        act: impl FnOnce(&mut Channel, &Patience<'_>) -> Result<()>,
    ) -> Result<()> {
        let obstacle = || -> Result<Option<Error>> {
            comm.observer
                .failure()
                .map_or_else(|| self.orphaned(comm, [op]), |failure| Ok(Some(failure)))
        };
        let patience = Patience {
            session: self,
            membership: &comm.membership,
            timeout: comm.observer.timeout(),
            obstacle: &obstacle,
        };
        let mut channels = lock(&comm.channels);
        act(
            channels
                .entry(op.lane)
                .or_insert_with(|| open(comm, op.lane)),
            &patience,
        )
    }
}

fn open(comm: &Watched, lane: Lane) -> Channel {
    let me = comm.observer.rank();
    let [from, to] = match lane {
        Lane::Collective => return Channel::new(comm.key("ops"), me, comm.observer.size()),
        Lane::SendTo(peer) => [me, peer],
        Lane::RecvFrom(peer) => [peer, me],
    };
    Channel::between(comm.key(&format!("ops/{from}-{to}")), [from, to], me)
}

fn judge(ops: Vec<(usize, Note)>) -> Result<()> {
    let ops: Vec<_> = ops.iter().map(|(rank, op)| (*rank, op)).collect();
    let flaw = difference(&ops, ranks::name).or_else(|| misfit(&ops));
    flaw.map_or(Ok(()), |how| {
        Err(invalid(format!("the ranks disagree: {how}")))
    })
}
