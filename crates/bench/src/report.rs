//! Samples, their percentiles, and how they stand against their targets.

use std::fmt;
use std::time::Duration;

use serde::Serialize;

use crate::host::Host;

#[derive(Serialize)]
pub(crate) struct Report {
    host: Host,
    pub rows: Vec<Row>,
}

impl Report {
    pub(crate) fn new(host: Host) -> Self {
        Self { host, rows: Vec::new() }
    }

    pub(crate) fn heading(&self) -> String {
        let [p50, p90, p99, count] = ["p50", "p90", "p99", "n"];
        format!("{}\n\n{:NAME_WIDTH$}{p50:>10}{p90:>10}{p99:>10}{count:>6}", self.host, "")
    }

    pub(crate) fn failures(&self) -> Vec<&str> {
        self.rows.iter().filter(|row| row.error.is_some()).map(|row| row.name.as_str()).collect()
    }
}

const NAME_WIDTH: usize = 30;

pub(crate) fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1000.0
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
struct Summary {
    p50: f64,
    p90: f64,
    p99: f64,
    samples: usize,
}

impl Summary {
    /// By nearest rank, so each percentile is a sample that was taken.
    fn of(samples: &[f64]) -> Option<Self> {
        let mut sorted = samples.to_vec();
        sorted.sort_by(f64::total_cmp);
        let at = |percent: usize| {
            sorted.get((percent * sorted.len()).div_ceil(100).checked_sub(1)?).copied()
        };
        Some(Self { p50: at(50)?, p90: at(90)?, p99: at(99)?, samples: sorted.len() })
    }
}

/// How Warren's figure is compared with a baseline's.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
enum Bound {
    RatioAtMost,
    RatioAtLeast,
    ExcessAtMost,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct Target {
    bound: Bound,
    must: Option<f64>,
    aim: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    MeetsAim,
    MeetsMust,
    MissesAim,
    MissesMust,
}

type Limit = Option<f64>;

impl Target {
    pub(crate) fn ratio(must: impl Into<Limit>, aim: impl Into<Limit>) -> Self {
        Self { bound: Bound::RatioAtMost, must: must.into(), aim: aim.into() }
    }

    pub(crate) fn ratio_at_least(must: f64, aim: f64) -> Self {
        Self { bound: Bound::RatioAtLeast, ..Self::ratio(must, aim) }
    }

    pub(crate) fn excess(must: impl Into<Limit>, aim: impl Into<Limit>) -> Self {
        Self { bound: Bound::ExcessAtMost, ..Self::ratio(must, aim) }
    }

    fn value(self, ours: f64, reference: f64) -> f64 {
        match self.bound {
            Bound::RatioAtMost | Bound::RatioAtLeast => ours / reference,
            Bound::ExcessAtMost => ours - reference,
        }
    }

    fn verdict(self, value: f64) -> Option<Verdict> {
        let meets = |limit: f64| match self.bound {
            Bound::RatioAtLeast => value >= limit,
            Bound::RatioAtMost | Bound::ExcessAtMost => value <= limit,
        };
        match (self.must.map(meets), self.aim.map(meets)) {
            (Some(false), _) => Some(Verdict::MissesMust),
            (_, Some(true)) => Some(Verdict::MeetsAim),
            (Some(true), _) => Some(Verdict::MeetsMust),
            (None, Some(false)) => Some(Verdict::MissesAim),
            (None, None) => None,
        }
    }

    fn show(self, value: f64) -> String {
        match self.bound {
            Bound::RatioAtMost | Bound::RatioAtLeast => format!("{value:.2}x"),
            Bound::ExcessAtMost => format!("{value:+.2}"),
        }
    }
}

#[derive(Serialize)]
struct Comparison {
    against: String,
    reference: Option<Summary>,
    value: Option<f64>,
    #[serde(flatten)]
    target: Target,
    verdict: Option<Verdict>,
    skipped: Option<String>,
}

/// The standby hits and misses that the server counted during a row, excluding its warm-up.
#[derive(Clone, Copy, Default, Serialize)]
pub(crate) struct Launches {
    pub hits: u64,
    pub misses: u64,
}

#[derive(Default, Serialize)]
pub(crate) struct Row {
    name: String,
    unit: Option<&'static str>,
    warren: Option<Summary>,
    standbys: Option<Launches>,
    comparisons: Vec<Comparison>,
    skipped: Option<String>,
    error: Option<String>,
}

impl Row {
    pub(crate) fn new(name: &str, unit: &'static str, samples: &[f64]) -> Self {
        let warren = Summary::of(samples);
        Self { name: name.into(), unit: Some(unit), warren, ..Self::default() }
    }

    pub(crate) fn skipped(name: &str, why: &str) -> Self {
        Self { name: name.into(), skipped: Some(why.into()), ..Self::default() }
    }

    pub(crate) fn failed(name: &str, error: &anyhow::Error) -> Self {
        Self { name: name.into(), error: Some(format!("{error:#}")), ..Self::default() }
    }

    pub(crate) fn with_error(self, error: Option<String>) -> Self {
        Self { error, ..self }
    }

    pub(crate) fn with_standbys(self, launches: Launches) -> Self {
        Self { standbys: Some(launches), ..self }
    }

    pub(crate) fn against(self, name: &str, samples: &[f64], target: Target) -> Self {
        let reference = Summary::of(samples);
        let medians = self.warren.zip(reference).map(|(ours, theirs)| (ours.p50, theirs.p50));
        self.compare(name, reference, medians, target, None)
    }

    pub(crate) fn tail_against(self, name: &str, samples: &[f64], target: Target) -> Self {
        let reference = Summary::of(samples);
        let tails = self.warren.zip(reference).map(|(ours, theirs)| (ours.p90, theirs.p90));
        self.compare(name, reference, tails, target, None)
    }

    pub(crate) fn not_against(self, name: &str, why: &str, target: Target) -> Self {
        self.compare(name, None, None, target, Some(why.into()))
    }

    pub(crate) fn with_tail(self, target: Target) -> Self {
        let percentiles = self.warren.map(|ours| (ours.p90, ours.p50));
        self.compare("p90 against p50", None, percentiles, target, None)
    }

    fn compare(
        mut self,
        against: &str,
        reference: Option<Summary>,
        figures: Option<(f64, f64)>,
        target: Target,
        skipped: Option<String>,
    ) -> Self {
        let value = figures.map(|(ours, theirs)| target.value(ours, theirs));
        let (against, verdict) = (against.into(), value.and_then(|value| target.verdict(value)));
        self.comparisons.push(Comparison { against, reference, value, target, verdict, skipped });
        self
    }
}

fn columns(name: &str, summary: Option<Summary>) -> String {
    let figures = summary.map(|Summary { p50, p90, p99, samples }| {
        format!("{p50:10.1}{p90:10.1}{p99:10.1}{samples:6}")
    });
    format!("{name:NAME_WIDTH$}{:36}", figures.unwrap_or_default())
}

impl fmt::Display for Row {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unit = self.unit.map(|unit| format!(", {unit}")).unwrap_or_default();
        let mut line = columns(&format!("{}{unit}", self.name), self.warren);
        if let Some(Launches { hits, misses }) = self.standbys {
            line += &format!("  standby hits {hits}, misses {misses}");
        }
        line.extend(self.skipped.iter().map(|why| format!("  skipped: {why}")));
        line.extend(self.error.iter().map(|why| format!("  FAILED: {why}")));
        writeln!(out, "{}", line.trim_end())?;
        self.comparisons.iter().try_for_each(|comparison| writeln!(out, "{comparison}"))
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}", columns(&format!("  {}", self.against), self.reference))?;
        if let Some(why) = &self.skipped {
            return write!(out, "  skipped: {why}");
        }
        let Some(value) = self.value else { return Ok(()) };
        write!(out, "  {}", self.target.show(value))?;
        for (name, limit) in [("must", self.target.must), ("aim", self.target.aim)] {
            if let Some(limit) = limit {
                write!(out, ", {name} {}", self.target.show(limit))?;
            }
        }
        match self.verdict {
            Some(verdict) => write!(out, ": {}", warren_model::word(&verdict).replace('_', " ")),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_samples_by_nearest_rank() {
        let samples: Vec<_> = (1..=20).rev().map(f64::from).collect();
        let expected = Summary { p50: 10.0, p90: 18.0, p99: 20.0, samples: 20 };
        assert_eq!(Summary::of(&samples), Some(expected));
        assert_eq!(Summary::of(&[]), None);
    }

    #[test]
    fn a_verdict_follows_the_direction_of_its_target() {
        let verdict = |ours, target| {
            Row::new("row", "ms", &[ours]).against("floor", &[10.0], target).comparisons[0].verdict
        };
        assert_eq!(verdict(13.0, Target::ratio(1.25, 1.05)), Some(Verdict::MissesMust));
        assert_eq!(verdict(12.0, Target::ratio(1.25, 1.05)), Some(Verdict::MeetsMust));
        assert_eq!(verdict(12.0, Target::ratio(None, 1.0)), Some(Verdict::MissesAim));
        assert_eq!(verdict(8.0, Target::ratio_at_least(0.9, 1.5)), Some(Verdict::MissesMust));
        assert_eq!(verdict(20.0, Target::ratio_at_least(0.9, 1.5)), Some(Verdict::MeetsAim));
        assert_eq!(verdict(12.0, Target::excess(3.0, 1.0)), Some(Verdict::MeetsMust));
    }
}
