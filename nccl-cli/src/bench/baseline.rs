//! The times of an earlier run, from the JSON of this command or of nccl-tests.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::case::{Case, Collective};
use super::json::FORMAT;

const MAX_BYTES: u64 = 256 << 20;

/// The collective, size, type, operator and root.
type Key = (Collective, u64, String, String, String);

pub struct Baseline {
    pub name: String,
    /// How the earlier run differs from this one.
    pub caveats: Vec<String>,
    /// The microseconds of each placement, one per cycle.
    times: HashMap<Key, [Vec<f64>; 2]>,
}

#[derive(Deserialize)]
struct Run {
    args: Vec<String>,
    results: Vec<Measured>,
    nccl_rs: Option<Ours>,
    #[serde(default)]
    config: Value,
}

/// nccl-tests lists only the first device of each process.
fn ranks_of_nccl_tests(config: &Value) -> Option<u64> {
    let processes = config["devices"].as_array()?;
    let group = &processes.first()?["group"];
    let members = processes.iter().filter(|one| one["group"] == *group);
    (members.count() as u64)
        .checked_mul(config["nthreads"].as_u64()?)?
        .checked_mul(config["ngpus"].as_u64()?)
}

#[derive(Deserialize)]
struct Versioned {
    nccl_rs: Option<Format>,
}

#[derive(Deserialize)]
struct Format {
    format: u64,
}

#[derive(Deserialize)]
struct Ours {
    emulated: bool,
    ranks: u64,
}

#[derive(Deserialize)]
struct Measured {
    collective: Option<String>,
    size: u64,
    r#type: String,
    redop: String,
    root: String,
    out_of_place: Option<Value>,
    in_place: Option<Value>,
}

impl Baseline {
    /// Fails unless the file has a time for one of `cases`.
    pub fn read(
        path: &Path,
        emulated: bool,
        mut cases: impl Iterator<Item = Case>,
    ) -> Result<Self> {
        let mut bytes = Vec::new();
        File::open(path)?
            .take(MAX_BYTES + 1)
            .read_to_end(&mut bytes)?;
        ensure!(bytes.len() as u64 <= MAX_BYTES, "it is larger than 256 MiB");
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        let foreign = "it is not what -J writes";
        if let Some(Format { format }) = serde_json::from_slice::<Versioned>(bytes)
            .context(foreign)?
            .nccl_rs
        {
            ensure!(
                format == FORMAT,
                "it has format {format}, and this version reads {FORMAT}"
            );
        }
        let run: Run = serde_json::from_slice(bytes).context(foreign)?;

        // nccl-tests has a program per collective.
        let program = run
            .args
            .first()
            .and_then(|program| program.rsplit(['/', '\\']).next());
        let mut times = HashMap::<_, [Vec<_>; 2]>::new();
        for row in run.results {
            let Some(collective) = row
                .collective
                .as_deref()
                .or(program)
                .and_then(Collective::named)
            else {
                continue;
            };
            let micros = |figures: Option<Value>| {
                // With -C the time is missing, but follows from the bandwidth.
                let implied =
                    |figures: &Value| Some(row.size as f64 / 1e3 / figures["alg_bw"].as_f64()?);
                let micros =
                    figures.and_then(|figures| figures["time"].as_f64().or(implied(&figures)));
                micros.filter(|micros| (1e-6..1e12).contains(micros))
            };
            let key = (
                collective,
                row.size,
                row.r#type,
                row.redop,
                row.root.trim().to_owned(),
            );
            let [out_of_place, in_place] = times.entry(key).or_default();
            out_of_place.extend(micros(row.out_of_place));
            in_place.extend(micros(row.in_place));
        }
        let mut baseline = Self {
            name: path.display().to_string(),
            caveats: Vec::new(),
            times,
        };
        let shared = cases.find(|case| baseline.micros(case) != [None; 2]);
        let shared = shared.context(
            "it has no time for a collective, size, type, operator and root of this run",
        )?;
        let on = |emulated| if emulated { "the CPU emulator" } else { "GPUs" };
        let was_emulated = run.nccl_rs.as_ref().is_some_and(|ours| ours.emulated);
        if was_emulated != emulated {
            baseline.caveats.push(format!(
                "the baseline ran on {}, and this on {}",
                on(was_emulated),
                on(emulated)
            ));
        }
        let ranks = run.nccl_rs.map(|ours| ours.ranks);
        let ranks = ranks.or_else(|| ranks_of_nccl_tests(&run.config));
        if let Some(ranks) = ranks.filter(|&ranks| ranks != shared.ranks as u64) {
            baseline.caveats.push(format!(
                "the number of ranks was {ranks}, and is now {}",
                shared.ranks
            ));
        }
        Ok(baseline)
    }

    /// The mean time of each placement.
    pub fn micros(&self, case: &Case) -> [Option<f64>; 2] {
        let sweep = case.sweep;
        let [data_type, operator] = [sweep.type_name(), sweep.operator_name()].map(String::from);
        let key = (
            sweep.collective,
            case.bytes(),
            data_type,
            operator,
            sweep.root_number().to_string(),
        );
        let mean = |times: &Vec<f64>| {
            (!times.is_empty()).then(|| times.iter().sum::<f64>() / times.len() as f64)
        };
        self.times
            .get(&key)
            .map_or([None; 2], |both| both.each_ref().map(mean))
    }
}
