//! The Go service's Prometheus page. Stats that map to the same name and labels add up.

use std::collections::BTreeMap;

use super::mapper::{Mapper, StatKind};
use super::settings::StatsSettings;
use super::{RESPONSE_TIME, Stats, tag_suffix};
use crate::metrics::{HistogramSnapshot, Metrics};
use crate::telemetry::exposition::{Labels, MetricsPage};

const HELP: &str = "As in envoyproxy/ratelimit.";
/// Those of Prometheus's Go client. Replicas of both services must agree on them while they run side by side.
const BUCKETS: [f64; 11] = [
    0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0,
];

pub(crate) struct Exporter {
    stats: Stats,
    mapper: Mapper,
    tags: String,
}

impl Exporter {
    pub(crate) fn new(
        metrics: std::sync::Arc<Metrics>,
        settings: &StatsSettings,
    ) -> Result<Self, String> {
        let mapper = match &settings.go_metrics_mapping {
            Some(path) => Mapper::load(path)?,
            None => Mapper::standard(settings.milliseconds),
        };
        Ok(Self {
            stats: Stats::new(metrics, settings.local_cache),
            mapper,
            tags: tag_suffix(settings),
        })
    }

    pub(crate) fn render(&self) -> String {
        let mut families = BTreeMap::<String, BTreeMap<_, u64>>::new();
        for (stat, value) in self.stats.counters() {
            let stat = stat + &self.tags;
            let (name, labels, value) = match self.mapper.map(&stat, StatKind::Counter) {
                Some(mapped) if !mapped.by.drop => {
                    (mapped.name, mapped.labels, value as f64 * mapped.by.scale)
                }
                None if value > 0 => (stat, Vec::new(), value as f64),
                _ => continue,
            };
            let total = families
                .entry(identifier(&name))
                .or_default()
                .entry(labels)
                .or_default();
            *total = total.saturating_add(value as u64);
        }
        let mut page = MetricsPage::default();
        for (name, samples) in &families {
            page.counter(
                name,
                HELP,
                samples
                    .iter()
                    .map(|(labels, &value)| (borrowed(labels), value)),
            );
        }

        let stat = [RESPONSE_TIME, &self.tags].concat();
        let (name, labels, scale, bounds) = match self.mapper.map(&stat, StatKind::Timer) {
            Some(mapped) if mapped.by.drop => return page.into_text(),
            Some(mapped) => (
                identifier(&mapped.name),
                mapped.labels,
                mapped.by.scale,
                &mapped.by.buckets[..],
            ),
            None => (identifier(&stat), Vec::new(), 1.0, &[][..]),
        };
        // One name with two types would make the whole page invalid.
        if !families.contains_key(&name) {
            let bounds = if bounds.is_empty() { &BUCKETS } else { bounds };
            page.histogram(
                &name,
                HELP,
                borrowed(&labels),
                rebucket(&self.stats.response_times(), scale, bounds),
            );
        }
        page.into_text()
    }
}

fn borrowed<'a>(labels: &'a [(&str, String)]) -> Labels<'a> {
    labels
        .iter()
        .map(|(name, value)| (*name, value.as_str()))
        .collect()
}

/// The stat is in milliseconds times `scale`. A bound between two of weir's gets the count of the lower.
fn rebucket(seconds: &HistogramSnapshot, scale: f64, bounds: &[f64]) -> HistogramSnapshot {
    let factor = 1000.0 * scale;
    let count_at = |bound: f64| {
        let within = seconds
            .buckets
            .iter()
            .rfind(|(own, _)| own * factor <= bound * (1.0 + 1e-9));
        (bound, within.map_or(0, |&(_, count)| count))
    };
    let buckets = bounds
        .iter()
        .copied()
        .filter(|bound| bound.is_finite())
        .map(count_at)
        .collect();
    HistogramSnapshot {
        buckets,
        count: seconds.count,
        sum: seconds.sum * factor,
    }
}

/// Text as the name of a metric or a label.
pub(super) fn identifier(text: &str) -> String {
    let mut name = text
        .replace("--", "-")
        .replace(|character: char| !character.is_ascii_alphanumeric(), "_");
    if name
        .chars()
        .next()
        .is_none_or(|first| first.is_ascii_digit())
    {
        name.insert(0, '_');
    }
    name
}
