//! The address of this host that other nodes can reach.
//!
//! It is that of the interface that NCCL picks for its own start-up: a unique id holds that
//! address, so the job cannot work unless it is reachable.

use std::net::IpAddr;

use nccl::Result;

use super::{Env, invalid, unavailable};

const VARIABLE: &str = "NCCL_SOCKET_IFNAME";
/// What NCCL tries in turn when it is not told.
const DEFAULTS: [&str; 5] = ["ib", "^docker,lo,virbr", "docker", "lo", "virbr"];

/// The address of the interface that NCCL picks on this host when `NCCL_SOCKET_IFNAME` has this
/// value, or is unset.
///
/// # Errors
///
/// `InvalidArgument` if the value matches no interface that is up, and `Unavailable` if none is.
pub fn nccl_address(socket_ifname: Option<&str>) -> Result<IpAddr> {
    Preference(socket_ifname.map(str::to_owned)).address()
}

/// The value of `NCCL_SOCKET_IFNAME`.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Preference(Option<String>);

impl Preference {
    pub fn of(env: &Env) -> Self {
        Self(env.text(VARIABLE))
    }

    pub fn address(&self) -> Result<IpAddr> {
        let interfaces = if_addrs::get_if_addrs()
            .map_err(|error| unavailable(format!("cannot list the network interfaces: {error}")))?;
        // A link-local IPv6 address means nothing without the interface's number on the far side.
        let usable = interfaces.into_iter().filter(|interface| {
            interface.is_oper_up() && !(interface.ip().is_ipv6() && interface.is_link_local())
        });
        self.choose(
            &usable
                .map(|interface| (interface.ip(), interface.name))
                .collect::<Vec<_>>(),
        )
    }

    pub fn choose(&self, interfaces: &[(IpAddr, String)]) -> Result<IpAddr> {
        let first = |filter: &str| {
            let matching = interfaces.iter().filter(|(_, name)| matches(filter, name));
            matching.map(|(ip, _)| *ip).min_by_key(IpAddr::is_ipv6)
        };
        match &self.0 {
            Some(filter) => first(filter).ok_or_else(|| {
                let names: Vec<_> = interfaces
                    .iter()
                    .map(|(ip, name)| format!("{name} {ip}"))
                    .collect();
                let names = names.join(", ");
                invalid(format!(
                    "{VARIABLE} is {filter:?}, which matches no interface here ({names})"
                ))
            }),
            None => DEFAULTS
                .into_iter()
                .find_map(first)
                .ok_or_else(|| unavailable("this host has no network interface that is up")),
        }
    }
}

/// NCCL's syntax: a list of prefixes, after `^` to exclude them and `=` to match whole names.
fn matches(filter: &str, name: &str) -> bool {
    let (exclude, filter) = filter
        .strip_prefix('^')
        .map_or((false, filter), |rest| (true, rest));
    let (whole, filter) = filter
        .strip_prefix('=')
        .map_or((false, filter), |rest| (true, rest));
    let mut entries = filter
        .split(',')
        .map(str::trim)
        .filter(|entry| !entry.is_empty());
    exclude
        != entries.any(|entry| {
            if whole {
                name == entry
            } else {
                name.starts_with(entry)
            }
        })
}
