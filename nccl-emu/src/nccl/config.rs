//! The config structs. Most fields only tune, so they are checked and have no effect.

use std::ffi::c_int;

use cuda_sys::cudaEvent_t;
use nccl_sys::*;

use super::{Failure, Result};
use crate::settings::Settings;

#[derive(Clone, Copy)]
pub(super) struct Config {
    pub blocking: bool,
    pub split_share: bool,
    pub shrink_share: bool,
}

/// The caller's struct, which starts with its own size, laid over the defaults.
///
/// # Safety
/// `config` is valid for as many bytes as it says, and any bytes are a valid `T`.
unsafe fn overlay<T>(config: *const T, mut defaults: T, name: &str) -> Result<T> {
    #[repr(C)]
    struct Start {
        size: usize,
        magic: u32,
    }
    // SAFETY: every version of these structs starts so.
    let Start { size, magic } = unsafe { config.cast::<Start>().read() };
    if magic != 0xcafe_beef || size < size_of::<Start>() {
        return Err(Failure::argument(name));
    }
    // SAFETY: no more than either struct holds.
    unsafe {
        (&raw mut defaults)
            .cast::<u8>()
            .copy_from(config.cast(), size.min(size_of::<T>()))
    };
    Ok(defaults)
}

impl Config {
    /// # Safety
    /// `config` is null or a valid config of any NCCL version.
    pub unsafe fn parse(config: *const ncclConfig_t, settings: &Settings) -> Result<Config> {
        let mut c = NCCL_CONFIG_INITIALIZER;
        if !config.is_null() {
            let complaint = "ncclConfig_t argument not initialized via NCCL_CONFIG_INITIALIZER";
            // SAFETY: the caller's promise; the struct is integers and raw pointers.
            c = unsafe { overlay(config, c, complaint) }?;
        }
        let version = settings
            .pose
            .version()
            .min(c.version.min(i32::MAX as u32) as i32);
        let field =
            |name: &str, since: i32, value: c_int, range: std::ops::RangeInclusive<c_int>| {
                if version < since || value == NCCL_CONFIG_UNDEF_INT {
                    Ok(None)
                } else if range.contains(&value) {
                    Ok(Some(value))
                } else {
                    Err(Failure::argument(format!(
                        "Invalid config {name} attribute value {value}"
                    )))
                }
            };
        const ANY: c_int = c_int::MAX;
        let blocking = field("blocking", 21400, c.blocking, 0..=1)?;
        field("cgaClusterSize", 21700, c.cgaClusterSize, 0..=ANY)?;
        let min = field("minCTAs", 21700, c.minCTAs, 1..=ANY)?;
        let max = field("maxCTAs", 21700, c.maxCTAs, 1..=ANY)?;
        // As in NCCL, an unset maximum is less than any minimum.
        if min > max {
            let values = format!("{}/{}", c.minCTAs, c.maxCTAs);
            return Err(Failure::argument(format!(
                "Invalid config min/max channels attribute value {values}"
            )));
        }
        let split_share = field("splitShare", 21800, c.splitShare, 0..=1)?;
        field("collnetEnable", 22700, c.collnetEnable, 0..=1)?;
        field("policy", 22700, c.CTAPolicy, 0..=3)?;
        let shrink_share = field("shrinkShare", 22700, c.shrinkShare, 0..=1)?;
        field("nvlsCTAs", 22700, c.nvlsCTAs, 1..=ANY)?;
        field("nChannelsPerNetPeer", 22800, c.nChannelsPerNetPeer, 1..=64)?;
        field("nvlinkCentricSched", 22800, c.nvlinkCentricSched, 0..=1)?;
        field("graphUsageMode", 22900, c.graphUsageMode, 0..=2)?;
        field("numRmaCtx", 22900, c.numRmaCtx, 0..=ANY)?;
        field("maxP2pPeers", 23000, c.maxP2pPeers, 1..=ANY)?;
        field("graphStreamOrdering", 23000, c.graphStreamOrdering, 0..=1)?;
        Ok(Config {
            blocking: settings.blocking.unwrap_or(blocking != Some(0)),
            split_share: split_share == Some(1),
            shrink_share: shrink_share == Some(1),
        })
    }
}

/// Checks a collective's config, and gives the event, if any, to record at its launch.
///
/// # Safety
/// `config` is null or a valid config of any NCCL version.
pub(super) unsafe fn launch_event(config: *const ncclCollConfig_t) -> Result<Option<cudaEvent_t>> {
    if config.is_null() {
        return Ok(None);
    }
    let complaint = "ncclCollConfig_t argument not initialized via NCCL_COLLCONFIG_INITIALIZER";
    // SAFETY: the caller's promise; the struct is integers and raw pointers.
    let config = unsafe { overlay(config, NCCL_COLLCONFIG_INITIALIZER, complaint) }?;
    Ok(Some(config.launchCompletionEvent).filter(|event| !event.is_null()))
}
