//! A job's deadlines and switches, from the builder or else the environment.

use std::env;
use std::time::Duration;

use nccl::Result;

use super::invalid;

#[derive(Clone, Copy, Debug)]
pub(super) struct Settings {
    pub timeout: Duration,
    pub heartbeat_timeout: Duration,
    pub linger: Duration,
    pub share_devices: bool,
    pub compare_ops: bool,
}

/// What the builder was told.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Choices {
    pub timeout: Option<Duration>,
    pub heartbeat_timeout: Option<Duration>,
    pub linger: Option<Duration>,
    pub share_devices: Option<bool>,
    pub compare_ops: Option<bool>,
}

/// Shorter than this, an ordinary delay in scheduling would count as a freeze.
pub(super) const LEAST_HEARTBEAT_TIMEOUT: Duration = Duration::from_millis(500);
/// Stands for no deadline, and can still be added to a clock.
pub(super) const FOREVER: Duration = Duration::from_secs(100 * 365 * 86_400);

impl Choices {
    pub fn resolve(self) -> Result<Settings> {
        let time = |choice: Option<Duration>, variable, default| -> Result<Duration> {
            let time = choice.map_or_else(|| seconds(variable), |time| Ok(Some(time)))?;
            Ok(time.unwrap_or(Duration::from_secs(default)).min(FOREVER))
        };
        let flag = |choice: Option<bool>, variable| choice.map_or_else(|| switch(variable), Ok);
        let settings = Settings {
            timeout: time(self.timeout, "NCCL_RS_JOB_TIMEOUT", 300)?,
            heartbeat_timeout: time(self.heartbeat_timeout, "NCCL_RS_HEARTBEAT_TIMEOUT", 30)?,
            linger: self.linger.unwrap_or(Duration::from_secs(5)),
            share_devices: flag(self.share_devices, "NCCL_MULTI_RANK_GPU_ENABLE")?,
            compare_ops: flag(self.compare_ops, "NCCL_RS_COMPARE_OPS")?,
        };
        if settings.timeout.is_zero() {
            return Err(invalid(
                "the job's timeout is zero; use Duration::MAX for no deadline",
            ));
        }
        if settings.heartbeat_timeout < LEAST_HEARTBEAT_TIMEOUT {
            return Err(invalid(format!(
                "the heartbeat timeout (NCCL_RS_HEARTBEAT_TIMEOUT) is {:?}, but must be at least {:?}",
                settings.heartbeat_timeout, LEAST_HEARTBEAT_TIMEOUT
            )));
        }
        Ok(settings)
    }
}

/// `None` if the variable is unset or blank.
fn read<T>(name: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
    let raw = env::var_os(name).unwrap_or_default();
    match raw.to_string_lossy().trim().to_lowercase().as_str() {
        "" => Ok(None),
        text => parse(text)
            .map(Some)
            .ok_or_else(|| invalid(format!("{name} is {raw:?}, but must be {expected}"))),
    }
}

fn seconds(name: &str) -> Result<Option<Duration>> {
    read(name, "a number of seconds above zero", |text| {
        let seconds = text.strip_suffix('s').unwrap_or(text).trim().parse().ok()?;
        Duration::try_from_secs_f64(seconds)
            .ok()
            .filter(|time| !time.is_zero())
    })
}

fn switch(name: &str) -> Result<bool> {
    let parse = |text: &str| match text {
        "1" | "true" | "yes" | "on" => Some(true),
        "0" | "false" | "no" | "off" => Some(false),
        _ => None,
    };
    Ok(read(name, "0 or 1", parse)?.unwrap_or(false))
}
