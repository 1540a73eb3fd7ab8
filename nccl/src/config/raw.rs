//! Checks a [`Config`] and turns it into NCCL's struct. NCCL's own refusal of a field would cost a
//! split its parent, so every range that NCCL checks is checked here first.

use std::ffi::{c_char, c_int};
use std::ops::RangeInclusive;
use std::ptr;

use nccl_sys::{NCCL_CONFIG_INITIALIZER, NCCL_CONFIG_UNDEF_INT, ncclConfig_t};

use super::{Config, CtaPolicy, GraphUsage, Text};
use crate::{Error, Result, Version};

const MAX: u32 = c_int::MAX as u32;
pub(super) const ANY: RangeInclusive<u32> = 0..=MAX;
pub(super) const POSITIVE: RangeInclusive<u32> = 1..=MAX;
pub(super) const CLUSTER_SIZES: RangeInclusive<u32> = 0..=8;
/// NCCL sets no limits. It allocates for each at init, and aborts the process if it cannot.
const RMA_CONTEXTS: RangeInclusive<u32> = 0..=1024;
const RMA_SIGNALS: RangeInclusive<u32> = 0..=65536;

impl Config {
    /// The result points into `self`, and NCCL keeps the pointer to the name.
    pub(crate) fn to_raw(&self, version: Version) -> Result<ncclConfig_t> {
        self.check_together()?;
        self.check_values(version)?;
        let field = |name: &str, since, value: Option<u32>, range| {
            if value.is_some() {
                version.require(since, &format!("Config::{name}"))?;
            }
            int(name, value, range)
        };
        let switch =
            |name, since, value: Option<bool>| field(name, since, value.map(u32::from), ANY);
        let mut raw = NCCL_CONFIG_INITIALIZER;
        raw.blocking = (self.blocking != Some(false)).into();
        raw.cgaClusterSize = int("cga_cluster_size", self.cga_cluster_size, CLUSTER_SIZES)?;
        raw.minCTAs = int("min_ctas", self.min_ctas, ANY)?;
        raw.maxCTAs = int("max_ctas", self.max_ctas, ANY)?;
        raw.netName = text("net_name", &self.net_name)?;
        raw.splitShare = (self.split_share == Some(true)).into();
        raw.trafficClass = field("traffic_class", 26, self.traffic_class, ANY)?;
        raw.commName = text("name", &self.name)?;
        raw.collnetEnable = switch("collnet", 27, self.collnet)?;
        raw.CTAPolicy = field("cta_policy", 27, self.cta_policy.map(|it| it as u32), ANY)?;
        raw.shrinkShare = switch("shrink_share", 27, self.shrink_share)?.max(0);
        raw.nvlsCTAs = field("nvls_ctas", 27, self.nvls_ctas, POSITIVE)?;
        raw.nChannelsPerNetPeer = field(
            "channels_per_net_peer",
            28,
            self.channels_per_net_peer,
            1..=64,
        )?;
        raw.nvlinkCentricSched = switch(
            "nvlink_centric_scheduling",
            28,
            self.nvlink_centric_scheduling,
        )?;
        raw.graphUsageMode = field("graph_usage", 29, self.graph_usage.map(|it| it as u32), ANY)?;
        raw.numRmaCtx = field("rma_contexts", 29, self.rma_contexts, RMA_CONTEXTS)?;
        raw.maxP2pPeers = field("max_p2p_peers", 30, self.max_p2p_peers, POSITIVE)?;
        raw.graphStreamOrdering = switch("graph_stream_ordering", 30, self.graph_stream_ordering)?;
        raw.launchOrderImplicit = switch("implicit_launch_order", 31, self.implicit_launch_order)?;
        raw.numRmaSig = field("rma_signals", 31, self.rma_signals, RMA_SIGNALS)?;
        raw.rmaEagerInit = switch("rma_eager_init", 31, self.rma_eager_init)?;
        raw.hostCftMode = field("host_cft", 31, self.host_cft.map(|it| it as u32), ANY)?;
        raw.nvlsHostMode = field("host_nvls", 32, self.host_nvls.map(|it| it as u32), ANY)?;
        Ok(raw)
    }

    fn check_together(&self) -> Result<()> {
        let mixes_graphs = self
            .graph_usage
            .is_none_or(|usage| usage == GraphUsage::Mixed);
        let flaw = if self.timeout.is_zero() {
            "the timeout is zero; use Duration::MAX for no deadline"
        } else if self.min_ctas.is_some() && self.max_ctas.is_none() {
            "min_ctas is set, but NCCL takes it only together with max_ctas"
        } else if self.graph_stream_ordering == Some(false) && mixes_graphs {
            "graph_stream_ordering is off, which NCCL takes only with a graph_usage of Never or Single"
        } else {
            return check_ctas(self.min_ctas, self.max_ctas);
        };
        Err(Error::invalid(flaw))
    }

    /// What is not a number, or is newer than its field or than its minor version.
    fn check_values(&self, version: Version) -> Result<()> {
        if self.name.is_some() {
            version.require(27, "Config::name")?;
        }
        if self.cta_policy == Some(CtaPolicy::Zero) {
            version.require(28, "CtaPolicy::Zero")?;
        }
        if self.blocking == Some(false) {
            version.require(26, "safe support for Config::blocking(false)")?;
        }
        let since = Version::new(2, 30, 7);
        if self.graph_stream_ordering.is_some() && version < since {
            return Err(version.lacks_since(since, "Config::graph_stream_ordering"));
        }
        Ok(())
    }

    /// Whether any field of NCCL's is set, as opposed to this crate's own.
    pub(crate) fn sets_native_fields(&self) -> bool {
        let numbers = [
            self.cga_cluster_size,
            self.min_ctas,
            self.max_ctas,
            self.traffic_class,
            self.nvls_ctas,
            self.channels_per_net_peer,
            self.max_p2p_peers,
        ];
        let switches = [
            self.collnet,
            self.nvlink_centric_scheduling,
            self.graph_stream_ordering,
            self.implicit_launch_order,
        ];
        numbers.iter().any(Option::is_some)
            || switches.iter().any(Option::is_some)
            || self.net_name.is_some()
            || self.name.is_some()
            || self.cta_policy.is_some()
            || self.graph_usage.is_some()
            || self.host_cft.is_some()
            || self.host_nvls.is_some()
    }
}

pub(super) fn check_ctas(min: Option<u32>, max: Option<u32>) -> Result<()> {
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

pub(super) fn int(name: &str, value: Option<u32>, range: RangeInclusive<u32>) -> Result<c_int> {
    match value {
        None => Ok(NCCL_CONFIG_UNDEF_INT),
        Some(value) if range.contains(&value) => Ok(value as c_int),
        Some(value) => Err(Error::invalid(format!(
            "{name} is {value}, but must be from {} to {}",
            range.start(),
            range.end()
        ))),
    }
}

pub(super) fn text(name: &str, value: &Text) -> Result<*const c_char> {
    match value {
        None => Ok(ptr::null()),
        Some(Ok(text)) => Ok(text.as_ptr()),
        Some(Err(_)) => Err(Error::invalid(format!("{name} holds a NUL character"))),
    }
}
