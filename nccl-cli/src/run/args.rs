//! The command line, in torchrun's spellings.

use std::ffi::OsString;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::settings::NcclFlags;
use crate::parse::{seconds, within};

const MAX_RANKS_PER_NODE: usize = 1024;
const MAX_NODES: usize = 4096;
const MAX_SECONDS: f64 = 30.0 * 86400.0;

#[derive(clap::Args, Clone)]
#[cfg_attr(not(unix), allow(dead_code))]
pub struct Args {
    /// Ranks on this node: a number, or one for each `gpu` or `cpu`; `auto` prefers GPUs
    #[arg(short = 'n', long, alias = "nproc_per_node", value_name = "N")]
    #[arg(default_value = "1", value_parser = ranks)]
    pub nproc_per_node: Ranks,

    /// Nodes in the job; run this command on each
    #[arg(long, value_name = "N", default_value = "1", value_parser = nodes)]
    pub nnodes: usize,

    /// This node's number, from 0
    #[arg(long, alias = "node_rank", value_name = "K", default_value = "0")]
    #[arg(value_parser = within(0, MAX_NODES - 1))]
    pub node_rank: usize,

    /// The name or address of node 0, which hosts the store [default on one node: 127.0.0.1]
    #[arg(long, alias = "master_addr", value_name = "HOST")]
    pub master_addr: Option<String>,

    /// The store's port [default: a free one on one node, 29500 on several]
    #[arg(long, alias = "master_port", value_name = "PORT")]
    #[arg(value_parser = |text: &str| within(0, u16::MAX.into())(text).map(|port| port as u16))]
    pub master_port: Option<u16>,

    /// A name for the job; a node with another is turned away
    #[arg(long, alias = "rdzv_id", value_name = "NAME")]
    pub rdzv_id: Option<String>,

    /// How many times to start all ranks again after a failure
    #[arg(long, alias = "max_restarts", value_name = "N", default_value = "0")]
    #[arg(value_parser = within(0, 1_000_000))]
    pub max_restarts: usize,

    /// How long to wait for the other nodes
    #[arg(long, alias = "join_timeout", value_name = "SECONDS")]
    #[arg(default_value = "300", value_parser = seconds(0.0, MAX_SECONDS))]
    pub join_timeout: Duration,

    /// How long a node may stay silent before it counts as lost
    #[arg(long, alias = "node_timeout", value_name = "SECONDS")]
    #[arg(default_value = "30", value_parser = seconds(0.0, MAX_SECONDS))]
    pub node_timeout: Duration,

    /// How long a rank has between the signal to stop and SIGKILL
    #[arg(long, alias = "shutdown_timeout", value_name = "SECONDS")]
    #[arg(default_value = "30", value_parser = seconds(0.0, MAX_SECONDS))]
    pub shutdown_timeout: Duration,

    /// Leave the store open to any client, as PyTorch ranks need
    #[arg(long, alias = "no_secret")]
    pub no_secret: bool,

    /// Give the ranks this command's output as it is, with no rank before each line
    #[arg(long, alias = "no_tags")]
    pub no_tags: bool,

    #[command(flatten)]
    pub nccl: NcclFlags,

    /// Accepted for torchrun's sake: one node is the default
    #[arg(long, hide = true)]
    standalone: bool,

    /// Accepted for torchrun's sake: the program is always run directly
    #[arg(long, alias = "no_python", hide = true)]
    no_python: bool,

    /// The program and its arguments, passed as they are
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

#[derive(Clone, Copy)]
#[cfg_attr(not(unix), allow(dead_code))]
pub enum Ranks {
    Exactly(usize),
    Gpu,
    Cpu,
    Auto,
}

impl Args {
    pub fn check(&self) -> Result<()> {
        let Self {
            nnodes, node_rank, ..
        } = *self;
        ensure!(
            node_rank < nnodes,
            "--node-rank is {node_rank}, but --nnodes is {nnodes}: nodes count from 0"
        );
        self.nccl.settings()?.variables()?;
        if nnodes > 1 {
            ensure!(
                !self.standalone,
                "--standalone means one node, but --nnodes is {nnodes}"
            );
            ensure!(
                self.master_addr.is_some(),
                "{nnodes} nodes need --master-addr, node 0's name"
            );
            ensure!(
                self.master_port != Some(0),
                "{nnodes} nodes need a --master-port other than 0"
            );
        }
        Ok(())
    }
}

#[cfg(unix)]
impl Ranks {
    pub fn count(self) -> Result<usize> {
        use anyhow::Context;
        let gpus = || nccl::Runtime::cuda().map(|runtime| runtime.device_count());
        let cpus = || std::thread::available_parallelism().map(|cpus| cpus.get());
        let count = match self {
            Self::Exactly(count) => count,
            Self::Gpu => gpus().context("cannot count the GPUs")?,
            Self::Cpu => cpus().context("cannot count the CPUs")?,
            // As in the ranks, a driver with a broken NCCL is an error, not a reason to use CPUs.
            Self::Auto if nccl::Runtime::detect(1)?.is_emulated() => Self::Cpu.count()?,
            Self::Auto => Self::Gpu.count()?,
        };
        ensure!(count > 0, "this node has no GPU to start a rank on");
        Ok(count.min(MAX_RANKS_PER_NODE))
    }
}

fn ranks(text: &str) -> Result<Ranks, String> {
    match text.trim().to_ascii_lowercase().as_str() {
        "gpu" => Ok(Ranks::Gpu),
        "cpu" => Ok(Ranks::Cpu),
        "auto" => Ok(Ranks::Auto),
        _ => within(1, MAX_RANKS_PER_NODE)(text)
            .map(Ranks::Exactly)
            .map_err(|why| format!("{why}, gpu, cpu or auto")),
    }
}

/// torchrun takes a range, `MIN:MAX`.
fn nodes(text: &str) -> Result<usize, String> {
    let (least, most) = text.split_once(':').unwrap_or((text, text));
    let number = within(1, MAX_NODES);
    match (number(least)?, number(most)?) {
        (least, most) if least == most => Ok(least),
        _ => Err("the number of nodes is fixed, so it cannot be a range".into()),
    }
}
