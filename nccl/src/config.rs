//! Settings of a communicator and of one collective. Setters never fail; a bad value is refused
//! when the settings are used.

use std::ffi::{CString, NulError, c_char, c_int};
use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use nccl_sys::{NCCL_COLLCONFIG_INITIALIZER, NCCL_CONFIG_INITIALIZER, NCCL_CONFIG_UNDEF_INT};
use nccl_sys::{ncclCollConfig_t, ncclConfig_t};

use crate::comm::Guarded;
use crate::{Error, Result, Supervisor, Version};

type Text = Option<Result<CString, NulError>>;

/// Settings of a [`Communicator`](crate::Communicator).
///
/// A field that the loaded NCCL would silently ignore is
/// [`Unsupported`](crate::ErrorKind::Unsupported). NCCL's environment variables override its fields.
///
/// ```
/// # use std::time::Duration;
/// let config = nccl::Config::default().timeout(Duration::from_secs(60)).max_ctas(16);
/// ```
#[derive(Clone, Debug)]
#[must_use]
#[doc(alias = "ncclConfig_t")]
pub struct Config {
    pub(crate) timeout: Duration,
    pub(crate) watch_each_op: bool,
    pub(crate) supervisor: Option<Guarded>,
    cga_cluster_size: Option<u32>,
    min_ctas: Option<u32>,
    max_ctas: Option<u32>,
    net_name: Text,
    traffic_class: Option<u32>,
    name: Text,
    collnet: Option<bool>,
    cta_policy: Option<CtaPolicy>,
    nvls_ctas: Option<u32>,
    channels_per_net_peer: Option<u32>,
    nvlink_centric_scheduling: Option<bool>,
    max_p2p_peers: Option<u32>,
}

/// How many of the GPU's thread blocks (CTAs) NCCL spends on communication.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CtaPolicy {
    /// As many as make communication fastest.
    Default = 0,
    /// Fewer, to leave more for compute.
    Efficiency = 1,
    /// None where the copy engines can do the work. Needs NCCL 2.28.
    Zero = 2,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(300),
            watch_each_op: false,
            supervisor: None,
            cga_cluster_size: None,
            min_ctas: None,
            max_ctas: None,
            net_name: None,
            traffic_class: None,
            name: None,
            collnet: None,
            cta_policy: None,
            nvls_ctas: None,
            channels_per_net_peer: None,
            nvlink_centric_scheduling: None,
            max_p2p_peers: None,
        }
    }
}

macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident: $ty:ty;)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, value: $ty) -> Self {
            self.$name = Some(value);
            self
        }
    )*};
}

impl Config {
    /// How long anything that depends on other ranks may take; 300 s by default. It must not be
    /// zero; `Duration::MAX` turns deadlines off.
    ///
    /// Init, and an enqueue that waits for its first connection, are timed from the call; split
    /// and shrink first give the parent's queued ops the parent's timeout, compute included.
    /// An op sent with [`Op::start`](crate::Op::start) or [`Op::wait`](crate::Op::wait), or
    /// under [`watch_each_op`](Self::watch_each_op), is timed from when its stream reaches it, so
    /// compute queued before it does not count. Other ops leave no trace on the stream: they are
    /// timed together, compute included, from when a wait for them begins.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Times every op on its own, even while nobody waits in this library, so that a stuck kernel
    /// is stopped while a framework sits in its own synchronise. It costs two events per op or
    /// group, and is off by default. Ops captured into a CUDA graph are not watched.
    pub fn watch_each_op(mut self, watch: bool) -> Self {
        self.watch_each_op = watch;
        self
    }

    /// Lets `supervisor` report dead ranks and explain timeouts. Communicators made by split and
    /// shrink keep their parent's, and take this one only if the parent has none.
    pub fn supervisor(mut self, supervisor: Arc<dyn Supervisor>) -> Self {
        self.supervisor = Some(Guarded(supervisor));
        self
    }

    /// Removes the [`supervisor`](Self::supervisor), for a layer that wraps it in one of its own.
    pub fn take_supervisor(&mut self) -> Option<Arc<dyn Supervisor>> {
        self.supervisor.take().map(|supervisor| supervisor.0)
    }

    /// The network module to use: `IB`, `Socket` or a plugin's name.
    #[doc(alias = "netName")]
    pub fn net_name(mut self, name: &str) -> Self {
        self.net_name = Some(CString::new(name));
        self
    }

    /// A name for NCCL's logs and profiler. Needs NCCL 2.27.
    #[doc(alias = "commName")]
    pub fn name(mut self, name: &str) -> Self {
        self.name = Some(CString::new(name));
        self
    }

    setters! {
        /// The size of the thread block clusters of NCCL's kernels, from 0 to 8.
        #[doc(alias = "cgaClusterSize")]
        cga_cluster_size: u32;
        /// The fewest thread blocks per kernel. Needs [`max_ctas`](Self::max_ctas) too.
        #[doc(alias = "minCTAs")]
        min_ctas: u32;
        /// The most thread blocks per kernel.
        #[doc(alias = "maxCTAs")]
        max_ctas: u32;
        /// The network's traffic class. Needs NCCL 2.26.
        #[doc(alias = "trafficClass")]
        traffic_class: u32;
        /// Whether to reduce inside the network (SHARP). Needs NCCL 2.27.
        #[doc(alias = "collnetEnable")]
        collnet: bool;
        /// How to spend thread blocks. Needs NCCL 2.27.
        #[doc(alias = "CTAPolicy")]
        cta_policy: CtaPolicy;
        /// The number of thread blocks for NVLink SHARP kernels. Needs NCCL 2.27.
        #[doc(alias = "nvlsCTAs")]
        nvls_ctas: u32;
        /// The number of network channels between two ranks, from 1 to 64. Needs NCCL 2.28.
        #[doc(alias = "nChannelsPerNetPeer")]
        channels_per_net_peer: u32;
        /// Whether kernels are scheduled to spread their NVLink use evenly. Needs NCCL 2.28.
        #[doc(alias = "nvlinkCentricSched")]
        nvlink_centric_scheduling: bool;
        /// The most peers that a rank sends to or receives from at once. Needs NCCL 2.30.
        #[doc(alias = "maxP2pPeers")]
        max_p2p_peers: u32;
    }

    /// The result points into `self`, and NCCL keeps the pointer to the name.
    pub(crate) fn to_raw(&self, version: Version) -> Result<ncclConfig_t> {
        if self.timeout.is_zero() {
            return Err(Error::invalid(
                "the timeout is zero; use Duration::MAX for no deadline",
            ));
        }
        if self.min_ctas.is_some() && self.max_ctas.is_none() {
            return Err(Error::invalid(
                "min_ctas is set, but NCCL takes it only together with max_ctas",
            ));
        }
        check_ctas(self.min_ctas, self.max_ctas)?;
        // NCCL's own refusal of these would cost a split its parent.
        for (name, value, limit) in [
            ("nvls_ctas", self.nvls_ctas, c_int::MAX as u32),
            ("channels_per_net_peer", self.channels_per_net_peer, 64),
            ("max_p2p_peers", self.max_p2p_peers, c_int::MAX as u32),
        ] {
            if let Some(value) = value.filter(|value| !(1..=limit).contains(value)) {
                return Err(Error::invalid(format!(
                    "{name} is {value}, but must be from 1 to {limit}"
                )));
            }
        }
        if self.name.is_some() {
            version.require(27, "Config::name")?;
        }
        if self.cta_policy == Some(CtaPolicy::Zero) {
            version.require(28, "CtaPolicy::Zero")?;
        }
        let field = |name: &str, since, value: Option<u32>| {
            if value.is_some() {
                version.require(since, &format!("Config::{name}"))?;
            }
            int(name, value)
        };
        let mut raw = NCCL_CONFIG_INITIALIZER;
        raw.blocking = 1;
        // Communicators that share resources also share one abort flag and need one lock.
        raw.splitShare = 0;
        raw.shrinkShare = 0;
        raw.cgaClusterSize = int("cga_cluster_size", self.cga_cluster_size)?;
        raw.minCTAs = int("min_ctas", self.min_ctas)?;
        raw.maxCTAs = int("max_ctas", self.max_ctas)?;
        raw.netName = text("net_name", &self.net_name)?;
        raw.commName = text("name", &self.name)?;
        raw.trafficClass = field("traffic_class", 26, self.traffic_class)?;
        raw.collnetEnable = field("collnet", 27, self.collnet.map(u32::from))?;
        raw.CTAPolicy = field(
            "cta_policy",
            27,
            self.cta_policy.map(|policy| policy as u32),
        )?;
        raw.nvlsCTAs = field("nvls_ctas", 27, self.nvls_ctas)?;
        raw.nChannelsPerNetPeer = field("channels_per_net_peer", 28, self.channels_per_net_peer)?;
        raw.nvlinkCentricSched = field(
            "nvlink_centric_scheduling",
            28,
            self.nvlink_centric_scheduling.map(u32::from),
        )?;
        raw.maxP2pPeers = field("max_p2p_peers", 30, self.max_p2p_peers)?;
        Ok(raw)
    }
}

/// Settings of one collective, for [`Op::config`](crate::Op::config). Needs NCCL 2.32, and must be
/// the same on every rank.
#[derive(Clone, Debug, Default)]
#[must_use]
#[doc(alias = "ncclCollConfig_t")]
pub struct OpConfig {
    min_ctas: Option<u32>,
    max_ctas: Option<u32>,
    nvls_ctas: Option<u32>,
    cta_policy: Option<CtaPolicy>,
    profiler_tag: Option<u64>,
}

impl OpConfig {
    setters! {
        /// The fewest thread blocks for this op.
        #[doc(alias = "minCTAs")]
        min_ctas: u32;
        /// The most thread blocks for this op; no more than the communicator's.
        #[doc(alias = "maxCTAs")]
        max_ctas: u32;
        /// The most thread blocks if this op uses NVLink SHARP.
        #[doc(alias = "nvlsCTAs")]
        nvls_ctas: u32;
        /// How to spend thread blocks on this op.
        #[doc(alias = "CTAPolicy")]
        cta_policy: CtaPolicy;
        /// A number that NCCL hands to its profiler plugin with this op's events.
        #[doc(alias = "userProfilerTag")]
        profiler_tag: u64;
    }

    pub(crate) fn to_raw(&self) -> Result<ncclCollConfig_t> {
        check_ctas(self.min_ctas, self.max_ctas)?;
        let mut raw = NCCL_COLLCONFIG_INITIALIZER;
        raw.minCTAs = int("min_ctas", self.min_ctas)?;
        raw.maxCTAs = int("max_ctas", self.max_ctas)?;
        raw.nvlsCTAs = int("nvls_ctas", self.nvls_ctas)?;
        raw.CTAPolicy = int("cta_policy", self.cta_policy.map(|policy| policy as u32))?;
        raw.userProfilerTag = self.profiler_tag.unwrap_or(0);
        Ok(raw)
    }
}

fn check_ctas(min: Option<u32>, max: Option<u32>) -> Result<()> {
    match (min, max) {
        (Some(0), _) | (_, Some(0)) => {
            Err(Error::invalid("min_ctas and max_ctas must be at least 1"))
        }
        (Some(min), Some(max)) if min > max => Err(Error::invalid(format!(
            "min_ctas is {min}, above max_ctas, which is {max}"
        ))),
        _ => Ok(()),
    }
}

fn int(name: &str, value: Option<u32>) -> Result<c_int> {
    value.map_or(Ok(NCCL_CONFIG_UNDEF_INT), |value| {
        c_int::try_from(value).map_err(|_| {
            Error::invalid(format!(
                "{name} is {value}, above the limit of {}",
                c_int::MAX
            ))
        })
    })
}

fn text(name: &str, value: &Text) -> Result<*const c_char> {
    match value {
        None => Ok(ptr::null()),
        Some(Ok(text)) => Ok(text.as_ptr()),
        Some(Err(_)) => Err(Error::invalid(format!("{name} holds a NUL character"))),
    }
}
