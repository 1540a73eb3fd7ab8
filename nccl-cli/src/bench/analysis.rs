//! What nccl-tests does not print. It is all comments, so that scripts pass over it.

use std::collections::BTreeMap;

use super::baseline::Baseline;
use super::row::Row;
use super::team::Seat;
use crate::text::{bytes, plain};

/// The bandwidth that counts as 100%.
pub struct Peak {
    pub gigabytes_per_second: f64,
    /// The size of the copy that was measured, unless the peak was given.
    pub copied: Option<u64>,
}

pub struct Analysis<'a> {
    pub peak: &'a Peak,
    pub baseline: Option<&'a Baseline>,
    pub roster: &'a [Seat],
}

impl Analysis<'_> {
    /// Of each placement, in percent.
    pub fn efficiency(&self, row: &Row) -> [f64; 2] {
        let placements = row.placements.each_ref();
        placements.map(|figures| {
            100.0 * figures.bandwidth(row.case.ranks) / self.peak.gigabytes_per_second
        })
    }

    /// The baseline's time over this run's, of each placement.
    pub fn speedup(&self, row: &Row) -> [Option<f64>; 2] {
        let before = self
            .baseline
            .map_or([None; 2], |baseline| baseline.micros(&row.case));
        [0, 1].map(|i| before[i].map(|micros| micros / row.placements[i].micros))
    }

    pub fn lines(&self, rows: &[Row]) -> Vec<String> {
        let Some(first) = rows.first() else {
            return Vec::new();
        };
        let measure = if first.case.ranks == 1 {
            "algbw"
        } else {
            "busbw"
        };
        let origin = match self.peak.copied {
            Some(size) => format!("measured by copying {} within one device", bytes(size)),
            None => "the given peak".to_owned(),
        };
        let mut lines = vec![
            "#".to_owned(),
            format!(
                "# Efficiency is {measure} over {:.2} GB/s, {origin}.",
                self.peak.gigabytes_per_second
            ),
        ];
        if let Some(baseline) = self.baseline {
            lines.push(format!(
                "# Speedup is the time in {} over the time now.",
                plain(&baseline.name)
            ));
            lines.extend(
                baseline
                    .caveats
                    .iter()
                    .map(|caveat| format!("# Note: {caveat}.")),
            );
        }
        let labels: Vec<_> = rows.iter().map(|row| row.case.sweep.label()).collect();
        let width = labels.iter().map(String::len).max().unwrap_or(0);
        let line = |label: &str,
                    size: &str,
                    efficiency: [String; 2],
                    speedup: [String; 2],
                    slowest: &str| {
            let pair = |[out, within]: [String; 2]| format!("  {out:>10}  {within:>8}");
            let speedup = self.baseline.map_or(String::new(), |_| pair(speedup));
            format!(
                "# {label:width$}  {size:>10}{}{speedup}  {slowest}",
                pair(efficiency)
            )
            .trim_end()
            .to_owned()
        };
        let heading = |name: &str| [name, "in-place"].map(String::from);
        let several = self.roster.len() > 1;
        lines.push(line(
            "",
            "",
            heading("efficiency"),
            heading("speedup"),
            if several {
                "slowest, over the mean"
            } else {
                ""
            },
        ));

        let mut slowest = BTreeMap::<usize, usize>::new();
        for (row, label) in rows.iter().zip(&labels) {
            let (rank, ratio) = row.placements[0].slowest;
            let lag = (ratio > 1.0).then(|| format!("rank {rank} +{:.1}%", 100.0 * (ratio - 1.0)));
            *slowest.entry(rank).or_default() += usize::from(lag.is_some());
            lines.push(line(
                label,
                &bytes(row.case.bytes()),
                self.efficiency(row).map(|percent| format!("{percent:.1}%")),
                self.speedup(row)
                    .map(|ratio| ratio.map_or("-".to_owned(), |ratio| format!("{ratio:.2}x"))),
                &lag.unwrap_or(if several { "-" } else { "" }.to_owned()),
            ));
        }
        if let Some((&rank, times @ 1..)) = slowest.iter().max_by_key(|(_, times)| **times) {
            let seat = &self.roster[rank];
            lines.push(format!(
                "# Slowest most often: rank {rank} (device {} of {}), in {times} of {} rows.",
                seat.device,
                seat.hostname,
                rows.len()
            ));
        }
        let ratios: Vec<_> = rows
            .iter()
            .flat_map(|row| self.speedup(row))
            .flatten()
            .collect();
        if !ratios.is_empty() {
            let mean = ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64;
            lines.push(format!(
                "# Geometric mean of the speedups: {:.2}x",
                mean.exp()
            ));
        }
        lines.push("#".to_owned());
        lines
    }
}
