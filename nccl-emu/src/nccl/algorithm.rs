//! `NCCL_ALGO` and `NCCL_PROTO`. They change nothing here, but can fail an init or leave a
//! collective with no way to run. The machine has Ring and Tree, and no NVLS, CollNet or PAT.

use super::op::{Kind, Op};
use super::{Failure, Result};

const KINDS: [Kind; 5] = [
    Kind::Broadcast,
    Kind::Reduce,
    Kind::AllGather,
    Kind::ReduceScatter,
    Kind::AllReduce,
];
const ALGORITHMS: [&str; 7] = [
    "Tree",
    "Ring",
    "CollNetDirect",
    "CollNetChain",
    "NVLS",
    "NVLSTree",
    "PAT",
];
const TREE: u8 = 1;
const RING: u8 = 2;
const PROTOCOLS: [&str; 3] = ["LL", "LL128", "Simple"];

/// The collectives that the variables rule out.
pub(super) struct Ban {
    kinds: Vec<Kind>,
    reason: String,
}

impl Ban {
    /// Read at each init. Before 2.24 NCCL ignores unknown names, and falls back to Ring.
    pub fn of_environment(version: i32) -> Result<Option<Ban>> {
        let read = |name| std::env::var(name).unwrap_or_default();
        if version < 22400 {
            return Ok(None);
        }
        Ban::new(&read("NCCL_ALGO"), &read("NCCL_PROTO"))
    }

    fn new(algorithms: &str, protocols: &str) -> Result<Option<Ban>> {
        let allowed = parse(algorithms, &ALGORITHMS)?
            .into_iter()
            .zip(parse(protocols, &PROTOCOLS)?);
        let banned = KINDS
            .into_iter()
            .zip(allowed)
            .filter(|&(kind, (algorithms, protocols))| {
                let usable = if kind == Kind::AllReduce {
                    RING | TREE
                } else {
                    RING
                };
                algorithms & usable == 0 || protocols == 0
            });
        let kinds: Vec<Kind> = banned.map(|(kind, _)| kind).collect();
        let reason = [("NCCL_ALGO", algorithms), ("NCCL_PROTO", protocols)]
            .iter()
            .filter(|(_, value)| !value.is_empty())
            .map(|(name, value)| format!(" {name} was set to {value}."))
            .collect();
        Ok((!kinds.is_empty()).then_some(Ban { kinds, reason }))
    }

    pub fn check(&self, op: &Op) -> Result {
        if !self.kinds.contains(&op.kind) {
            return Ok(());
        }
        Err(Failure::usage(format!(
            "no algorithm/protocol available for function {} with datatype {}.{}",
            op.kind, op.ty, self.reason
        )))
    }
}

/// For each of `KINDS`, a bit per name that a list such as `Ring;allreduce:^Tree` allows.
fn parse(text: &str, names: &[&str]) -> Result<[u8; 5]> {
    let all = (1 << names.len()) - 1;
    let mut allowed = [all; 5];
    let unknown = |what, token| {
        Failure::usage(format!(
            "Unrecognized {what} token \"{token}\" when parsing \"{text}\""
        ))
    };
    for (i, entry) in text
        .split(';')
        .enumerate()
        .filter(|(_, entry)| !entry.is_empty())
    {
        let (kinds, list) = match entry.split_once(':') {
            Some((prefix, list)) => {
                let known = |kind: &Kind| kind.to_string().eq_ignore_ascii_case(prefix);
                let index = KINDS
                    .iter()
                    .position(known)
                    .ok_or_else(|| unknown("prefix", prefix))?;
                (index..index + 1, list)
            }
            None if i == 0 => (0..KINDS.len(), entry),
            None => {
                return Err(Failure::usage(format!(
                    "All entries except the first must have a prefix: \"{text}\""
                )));
            }
        };
        let (list, mut bits) = list.strip_prefix('^').map_or((list, 0), |list| (list, all));
        let excludes = bits != 0;
        for token in list.split(',').filter(|token| !token.is_empty()) {
            let index = names
                .iter()
                .position(|name| name.eq_ignore_ascii_case(token));
            let bit = 1 << index.ok_or_else(|| unknown("element", token))?;
            bits = if excludes { bits & !bit } else { bits | bit };
        }
        allowed[kinds].fill(bits);
    }
    Ok(allowed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_are_read_as_nccl_reads_them() {
        let banned = |algorithms, protocols| {
            Ban::new(algorithms, protocols).map(|ban| ban.map_or(vec![], |ban| ban.kinds))
        };
        assert_eq!(banned("", "").unwrap(), []);
        assert_eq!(banned("ring,NVLS", "^LL,ll128").unwrap(), []);
        assert_eq!(banned("Tree", "").unwrap(), KINDS[..4]);
        assert_eq!(banned("^Ring;broadcast:Ring", "").unwrap(), KINDS[1..4]);
        assert_eq!(
            banned("", "allreduce:^LL,LL128,Simple").unwrap(),
            KINDS[4..]
        );
        for bad in ["Rings", "Ring, Tree", "alltoall:Ring", "reduce:Ring;Tree"] {
            assert!(banned(bad, "").unwrap_err().message.contains(bad));
        }
    }
}
