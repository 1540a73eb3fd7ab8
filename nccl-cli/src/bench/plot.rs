//! What the picture of `--plot` shows.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use super::analysis::Analysis;
use super::case::Sweep;
use super::chart::{BASELINE_COLOUR, COLOURS, Chart, Point, Series};
use super::row::Row;
use super::table::EMULATOR;
use super::team::Team;
use crate::text::{bytes, counted};

pub fn check(sweeps: usize) -> Result<()> {
    ensure!(
        sweeps <= COLOURS.len(),
        "--plot has colours for {} combinations of collective, type, operator and root, not for {sweeps}",
        COLOURS.len()
    );
    Ok(())
}

/// A point per size, from the mean time of its cycles. A size of 0 has no place on a log scale.
fn points(rows: &[Row], sweep: Sweep, micros: impl Fn(&Row) -> Option<f64>) -> Vec<Point> {
    let mut by_size = BTreeMap::new();
    for row in rows
        .iter()
        .filter(|row| row.case.sweep == sweep && row.case.bytes() > 0)
    {
        if let Some(micros) = micros(row) {
            by_size
                .entry(row.case.bytes())
                .or_insert((row.case, Vec::new()))
                .1
                .push(micros);
        }
    }
    let points = by_size.into_iter().map(|(bytes, (case, times))| {
        let micros = times.iter().sum::<f64>() / times.len() as f64;
        let (algbw, busbw) = case.bandwidths(micros / 1e6);
        let bandwidth = if case.ranks == 1 { algbw } else { busbw };
        Point {
            bytes,
            micros,
            bandwidth,
        }
    });
    points.collect()
}

pub fn draw(rows: &[Row], analysis: &Analysis<'_>, team: &Team) -> String {
    let mut sweeps: Vec<_> = rows.iter().map(|row| row.case.sweep).collect();
    sweeps.dedup();
    // Several sweeps are told apart by the words in which their labels differ.
    let labels: Vec<_> = sweeps
        .iter()
        .map(|sweep| sweep.label().replace("root ", "root\u{a0}"))
        .collect();
    let words = |i: usize, shared: bool| {
        let is_shared = |word: &&str| {
            labels
                .iter()
                .all(|label| label.split(' ').any(|other| other == *word))
        };
        Vec::from_iter(
            labels[i]
                .split(' ')
                .filter(|word| is_shared(word) == shared),
        )
        .join(" ")
    };

    let mut series = Vec::new();
    for (i, &sweep) in sweeps.iter().enumerate() {
        let mut add = |name: String, colour, dashed, micros: &dyn Fn(&Row) -> Option<f64>| {
            let points = points(rows, sweep, micros);
            series.extend((!points.is_empty()).then_some(Series {
                name,
                colour,
                dashed,
                points,
            }));
        };
        let now = |placement: usize| move |row: &Row| Some(row.placements[placement].micros);
        let before = |row: &Row| analysis.baseline?.micros(&row.case)[0];
        if sweeps.len() > 1 {
            add(words(i, false), COLOURS[i], false, &now(0));
            add(
                format!("{}, baseline", words(i, false)),
                COLOURS[i],
                true,
                &before,
            );
            continue;
        }
        add("out of place".to_owned(), COLOURS[0], false, &now(0));
        if sweep.collective.has_in_place() {
            add("in place".to_owned(), COLOURS[1], false, &now(1));
        }
        add(
            "baseline, out of place".to_owned(),
            BASELINE_COLOUR,
            true,
            &before,
        );
    }

    let sizes = || {
        series
            .iter()
            .flat_map(|series| &series.points)
            .map(|point| point.bytes)
    };
    let bars = series.iter().all(|series| series.points.len() == 1);
    let title = [
        (!sweeps.is_empty())
            .then(|| words(0, true))
            .filter(|words| !words.is_empty()),
        sizes().max().filter(|_| bars).map(bytes),
        Some(counted(team.ranks(), "rank")),
        (sweeps.len() > 1).then(|| "out of place".to_owned()),
    ];
    let emulated = team.emulated;
    Chart {
        title: Vec::from_iter(title.into_iter().flatten()).join(", "),
        subtitle: match emulated {
            true => EMULATOR.to_owned(),
            false => format!(
                "NCCL {} on {}",
                team.runtime.nccl_version(),
                team.roster[0].device_info
            ),
        },
        warns: emulated,
        bandwidth: if team.ranks() == 1 {
            "Algorithm bandwidth (GB/s)"
        } else {
            "Bus bandwidth (GB/s)"
        },
        // A copy within a GPU is so much faster than a link that it would flatten the curves.
        peak: analysis
            .peak
            .copied
            .is_none()
            .then_some(analysis.peak.gigabytes_per_second),
        bars,
        series,
    }
    .svg()
}
