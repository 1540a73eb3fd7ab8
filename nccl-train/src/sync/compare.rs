//! Checking the parameters, and that every rank has the same.

use std::collections::{HashMap, HashSet};

use nccl::{DataType, Result};

use crate::ranks::Ranks;
use crate::{Parameter, SyncConfig, invalid};

const MAX_PARAMETERS: usize = 1 << 20;
const MAX_NAME_BYTES: usize = 1024;
/// Far beyond any device, and small enough that no sum of sizes overflows.
const MAX_BYTES: u64 = 1 << 48;
/// Changes with the form of a description, or with the collectives that follow from one.
const VERSION: u32 = 1;

/// Names, each with what must be equal on every rank.
type Facts = Vec<(String, String)>;

pub(crate) fn check(parameters: &[Parameter]) -> Result<()> {
    if !(1..=MAX_PARAMETERS).contains(&parameters.len()) {
        return Err(invalid(format!(
            "there must be from 1 to {MAX_PARAMETERS} parameters, not {}",
            parameters.len()
        )));
    }
    let (mut names, mut bytes) = (HashSet::new(), 0u64);
    for (index, parameter) in parameters.iter().enumerate() {
        let (name, data_type) = (parameter.name(), parameter.data_type());
        bytes = bytes.saturating_add(parameter.bytes() as u64);
        let flaw = if name.len() > MAX_NAME_BYTES {
            format!("the name of parameter {index} is longer than {MAX_NAME_BYTES} bytes")
        } else if !names.insert(name) {
            format!("two parameters are named {name:?}")
        } else if !matches!(
            data_type,
            DataType::F16 | DataType::BF16 | DataType::F32 | DataType::F64
        ) {
            format!("{name:?} is of {data_type}, but a parameter must be f16, bf16, f32 or f64")
        } else if bytes > MAX_BYTES {
            format!("with {name:?} the parameters take more than 256 TiB")
        } else {
            continue;
        };
        return Err(invalid(flaw));
    }
    Ok(())
}

/// Compares each rank with rank 0, and returns the indices of `parameters` in that rank's order.
pub(super) fn common_order(
    ranks: Ranks<'_>,
    parameters: &[Parameter],
    config: &SyncConfig,
) -> Result<Vec<usize>> {
    ranks.agree(config.check().and_then(|()| check(parameters)))?;
    let describe = |p: &Parameter| {
        let form = format!("{} {:?}", p.data_type(), p.shape());
        (p.name().to_owned(), form)
    };
    let (settings, forms) = (config.shared(), parameters.iter().map(describe).collect());
    let own = serde_json::to_vec(&(VERSION, &settings, &forms)).map_err(invalid)?;
    let first = ranks.broadcast(&own, 0)?;
    ranks.agree(compare(&first, &settings, &forms, ranks.comm.rank()))
}

fn compare(first: &[u8], settings: &Facts, forms: &Facts, rank: usize) -> Result<Vec<usize>> {
    let Ok((VERSION, first_settings, first_forms)) =
        serde_json::from_slice::<(u32, Facts, Facts)>(first)
    else {
        return Err(invalid(format!(
            "ranks 0 and {rank} run different versions of nccl-train"
        )));
    };
    let differ = |subject: String, first: &str, own: &str| {
        invalid(format!(
            "{subject} is {first} on rank 0, but {own} on rank {rank}"
        ))
    };
    for ((name, first), (_, own)) in first_settings.iter().zip(settings) {
        if first != own {
            return Err(differ(format!("the {name}"), first, own));
        }
    }
    let mut unmatched: HashMap<_, _> = forms.iter().map(|(name, _)| name).zip(0..).collect();
    let mut order = Vec::new();
    for (name, first) in &first_forms {
        match unmatched.remove(name) {
            Some(index) if forms[index].1 == *first => order.push(index),
            found => {
                let own = found.map_or("missing", |index: usize| &forms[index].1);
                return Err(differ(format!("parameter {name:?}"), first, own));
            }
        }
    }
    match unmatched.into_values().min().map(|index| &forms[index]) {
        Some((name, own)) => Err(differ(format!("parameter {name:?}"), "missing", own)),
        None => Ok(order),
    }
}
