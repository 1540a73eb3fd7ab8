//! What the nodes agree on through the store: when to start, when to stop, and who failed.
//!
//! One node is the same case with nobody to wait for. Each attempt has a new store, so that no rank
//! ever reads a key of an earlier one.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use nccl::ErrorKind;
use nccl_launch::__cli::{Endpoint, FIRST_FAILURE_KEY, fresh_secret};
use nccl_launch::{Store, StoreConfig, StoreServer};

use super::Args;
use super::failure::{End, Evidence, Failure};
use super::judge::{Judge, raise_alarm};
use crate::{say, variables};

/// The number is this protocol's version.
const PREFIX: &str = "nccl-rs/1/run/";
const POLL: Duration = Duration::from_millis(100);
/// How long node 0 keeps the store for a node that has not yet read the verdict.
const FAREWELL: Duration = Duration::from_secs(5);

/// All that this node's ranks are told in one attempt.
pub struct Round {
    pub first_rank: usize,
    pub local_size: usize,
    pub size: usize,
    pub address: String,
    pub port: u16,
    pub id: String,
    pub secret: Option<String>,
    pub restarts: usize,
}

/// From this thread to the keeper.
pub enum News {
    Start(Round),
    /// Some node has failed.
    Alarm,
    Over(Option<Failure>),
}

/// From the keeper to this thread.
pub enum Note {
    /// This node has failed.
    Alarm,
    /// Its ranks are gone. The failure, if there is one, is the node's own.
    Ended(Vec<End>, Option<Failure>),
}

pub struct Node {
    args: Args,
    local_size: usize,
    host: String,
    endpoint: Endpoint,
    secret: Option<String>,
}

impl Node {
    pub fn new(args: &Args, local_size: usize, host: &str) -> Result<Self> {
        let alone = args.nnodes == 1;
        let address = args.master_addr.as_deref().unwrap_or("127.0.0.1");
        let port = args.master_port.unwrap_or(if alone { 0 } else { 29500 });
        let endpoint = Endpoint::new(address, port).context("--master-addr")?;
        let secret = match variables::get("NCCL_RS_SECRET") {
            _ if args.no_secret => None,
            None if alone => Some(fresh_secret()?),
            given => given,
        };
        Ok(Self {
            args: args.clone(),
            local_size,
            host: host.to_owned(),
            endpoint,
            secret,
        })
    }

    /// Ends with [`News::Over`].
    pub fn run(&self, notes: &Receiver<Note>, tell: &dyn Fn(News)) {
        let outcome = self.attempts(notes, tell);
        tell(News::Over(outcome.unwrap_or_else(|error| {
            Some(Failure::of_node(1, format!("{error:#}")))
        })));
    }

    fn attempts(&self, notes: &Receiver<Note>, tell: &dyn Fn(News)) -> Result<Option<Failure>> {
        let mut restarts = 0;
        loop {
            let (server, store) = self.open()?;
            tell(News::Start(self.gather(
                &store,
                server.as_ref(),
                restarts,
            )?));
            let store = store.with_timeout(self.args.node_timeout.max(POLL));
            let verdict = self
                .watch(&store, notes, tell)
                .context("lost the store on node 0")?;
            let again = |failure: &Failure| {
                failure.evidence != Evidence::Node && restarts < self.args.max_restarts
            };
            self.leave(&store, verdict.as_ref().is_some_and(again));
            match verdict {
                Some(failure) if again(&failure) => say(format_args!(
                    "{}; restart {} of {}",
                    failure.message,
                    restarts + 1,
                    self.args.max_restarts
                )),
                verdict => return Ok(verdict),
            }
            restarts += 1;
        }
    }

    fn open(&self) -> Result<(Option<StoreServer>, Store)> {
        let timeout = self.args.join_timeout.max(POLL);
        let config = StoreConfig::default()
            .timeout(timeout)
            .secret(self.secret.as_deref());
        Ok(match self.args.node_rank {
            0 => self
                .endpoint
                .serve(&config)
                .map(|(server, store)| (Some(server), store))?,
            _ => (
                None,
                self.endpoint
                    .connect(&config)
                    .context("cannot reach node 0")?,
            ),
        })
    }

    /// Waits for all nodes, and numbers their ranks.
    fn gather(
        &self,
        store: &Store,
        server: Option<&StoreServer>,
        restarts: usize,
    ) -> Result<Round> {
        let Args {
            nnodes,
            node_rank,
            max_restarts,
            ..
        } = self.args;
        let (store, endpoint) = (store.with_prefix(PREFIX), &self.endpoint);
        let mut plan = format!("--nnodes {nnodes} --max-restarts {max_restarts}");
        match self.args.rdzv_id.as_deref().map(str::trim) {
            None | Some("") => {}
            Some(name) => plan += &format!(" --rdzv-id {name}"),
        }
        if server.is_some() {
            store.set("id", format!("nccl-rs-{}", fresh_secret()?).as_bytes())?;
            store.set("plan", plan.as_bytes())?;
        }
        let theirs = store
            .get("plan")
            .with_context(|| format!("the store at {endpoint} is not that of `nccl-rs run`"))?;
        let theirs = String::from_utf8_lossy(&theirs);
        ensure!(
            theirs == plan,
            "the job at {endpoint} has {}, but this node has {plan}",
            theirs.escape_debug()
        );
        ensure!(
            store.add(&format!("seat/{node_rank}"), 1)? == 1,
            "the job at {endpoint} already has a node {node_rank}: give each node its own --node-rank, \
             and each job its own --master-port"
        );
        store.set(
            &format!("ranks/{node_rank}"),
            self.local_size.to_string().as_bytes(),
        )?;

        let keys = self.keys("ranks");
        let counts = store
            .wait(&keys)
            .and_then(|()| store.multi_get(&keys))
            .map_err(|error| {
                let absent =
                    (0..nnodes).filter(|&node| matches!(store.try_get(&keys[node]), Ok(None)));
                let absent: Vec<_> = absent.take(8).map(|node| format!("node {node}")).collect();
                match error.kind() {
                    ErrorKind::Timeout if !absent.is_empty() => {
                        anyhow!(
                            "{} did not come to {endpoint} in {:?}",
                            absent.join(", "),
                            self.args.join_timeout
                        )
                    }
                    _ => anyhow!(error).context("node 0 left before all nodes had come"),
                }
            })?;
        let counts = counts
            .iter()
            .map(|count| serde_json::from_slice::<u16>(count).map(usize::from));
        let counts = counts
            .collect::<Result<Vec<_>, _>>()
            .context("a node's count of ranks is garbled")?;
        let (address, port) = match server.map(StoreServer::local_addr) {
            Some(own) if !own.ip().is_unspecified() => (own.ip().to_string(), own.port()),
            Some(own) => ("localhost".into(), own.port()),
            None => (endpoint.host().to_owned(), endpoint.port()),
        };
        Ok(Round {
            first_rank: counts[..node_rank].iter().sum(),
            local_size: self.local_size,
            size: counts.iter().sum(),
            address,
            port,
            id: String::from_utf8_lossy(&store.get("id")?).into_owned(),
            secret: self.secret.clone(),
            restarts,
        })
    }

    /// Passes alarms on until every node has ended, and returns the verdict of node 0.
    fn watch(
        &self,
        root: &Store,
        notes: &Receiver<Note>,
        tell: &dyn Fn(News),
    ) -> Result<Option<Failure>> {
        let (store, own) = (root.with_prefix(PREFIX), self.args.node_rank);
        let mut judge =
            (own == 0).then(|| Judge::new(self.args.nnodes, self.args.node_timeout.max(5 * POLL)));
        let mut alarmed = false;
        loop {
            match notes.recv_timeout(POLL) {
                Ok(Note::Alarm) => raise_alarm(&store, own)?,
                Ok(Note::Ended(ends, halt)) => {
                    let named = root.try_get(FIRST_FAILURE_KEY)?;
                    let named = named.and_then(|rank| serde_json::from_slice(&rank).ok());
                    let outcome = halt.or_else(|| Failure::first(&ends, named, &self.host));
                    store.set(&format!("outcome/{own}"), &serde_json::to_vec(&outcome)?)?;
                    store.add("ended", 1)?;
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => bail!("this node is leaving"),
            }
            store.add(&format!("beat/{own}"), 1)?;
            if let Some(judge) = &mut judge {
                judge.look(&store)?;
            }
            if let Some(verdict) = store.try_get("verdict")? {
                return Ok(serde_json::from_slice(&verdict)?);
            }
            if !alarmed && store.try_get("alarm")?.is_some() {
                alarmed = true;
                tell(News::Alarm);
            }
        }
    }

    /// Node 0 goes last. The verdict is known, so an error changes nothing.
    fn leave(&self, store: &Store, restarting: bool) {
        let store = store.with_prefix(PREFIX);
        let _ = store.set(&format!("left/{}", self.args.node_rank), b"");
        if self.args.node_rank == 0 {
            let _ = store.with_timeout(FAREWELL).wait(&self.keys("left"));
        } else if restarting {
            // This ends when the old store closes, after which the port can only be the new one's.
            let _ = store
                .with_timeout(self.args.node_timeout + FAREWELL)
                .get("never");
        }
    }

    fn keys(&self, kind: &str) -> Vec<String> {
        (0..self.args.nnodes)
            .map(|node| format!("{kind}/{node}"))
            .collect()
    }
}
