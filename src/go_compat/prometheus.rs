//! Renders the Go service's Prometheus page.
//!
//! Each scrape maps the current stats to metric names and labels. Stats that map to the same name
//! and labels are added up.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::stat_mapping::{Mapper, StatKind, prometheus_name};
use super::stats::{RESPONSE_TIME, Stats, tag_suffix};
use crate::config::GoStatsSettings;
use crate::metrics::{HistogramSnapshot, Metrics};
use crate::telemetry::exposition::{Labels, MetricsPage};

const HELP: &str = "As in envoyproxy/ratelimit.";
/// The defaults of Prometheus's Go client. Both services must have the same buckets, or their
/// histograms cannot be summed while they run side by side.
const BUCKETS: [f64; 11] = [
    0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0,
];

/// For each metric name, the value for each set of labels.
type Counters<'a> = BTreeMap<String, BTreeMap<Vec<(&'a str, String)>, u64>>;

pub(crate) struct Exporter {
    stats: Stats,
    mapper: Mapper,
    tag_suffix: String,
}

impl Exporter {
    pub(crate) fn new(metrics: Arc<Metrics>, settings: &GoStatsSettings) -> Result<Self, String> {
        let mapper = match &settings.mapping_file {
            Some(path) => Mapper::load(path)?,
            None => Mapper::standard(settings.response_time_in_milliseconds),
        };
        Ok(Self {
            stats: Stats::new(metrics, settings),
            mapper,
            tag_suffix: tag_suffix(&settings.tags),
        })
    }

    pub(crate) fn render(&self) -> String {
        let mut page = MetricsPage::default();
        let counters = self.counters();
        for (name, samples) in &counters {
            let samples = samples
                .iter()
                .map(|(labels, &value)| (borrowed(labels), value));
            page.counter(name, HELP, samples);
        }
        self.add_response_time(&mut page, &counters);
        page.into_text()
    }

    fn counters(&self) -> Counters<'_> {
        let mut counters = Counters::new();
        let mut add = |name: &str, labels, value: f64| {
            let samples = counters.entry(prometheus_name(name)).or_default();
            let total: &mut u64 = samples.entry(labels).or_default();
            *total = total.saturating_add(value as u64);
        };
        for (stat, value) in self.stats.counters() {
            let stat = stat + &self.tag_suffix;
            match self.mapper.map(&stat, StatKind::Counter) {
                Some(mapped) if mapped.mapping.drop => {}
                Some(mapped) => add(
                    &mapped.name,
                    mapped.labels,
                    value as f64 * mapped.mapping.scale,
                ),
                None if value == 0 => {}
                None => add(&stat, Vec::new(), value as f64),
            }
        }
        counters
    }

    fn add_response_time(&self, page: &mut MetricsPage, counters: &Counters) {
        let mut name = [RESPONSE_TIME, &self.tag_suffix].concat();
        let mut labels = Vec::new();
        let mut scale = 1.0;
        let mut bounds = &BUCKETS[..];
        if let Some(mapped) = self.mapper.map(&name, StatKind::Timer) {
            if mapped.mapping.drop {
                return;
            }
            name = mapped.name;
            labels = mapped.labels;
            scale = mapped.mapping.scale;
            if !mapped.mapping.buckets.is_empty() {
                bounds = &mapped.mapping.buckets;
            }
        }
        let name = prometheus_name(&name);
        // One name with two types would make the whole page invalid.
        if !counters.contains_key(&name) {
            let histogram = rebucket(&self.stats.response_times(), scale, bounds);
            page.histogram(&name, HELP, borrowed(&labels), histogram);
        }
    }
}

fn borrowed<'a>(labels: &'a [(&str, String)]) -> Labels<'a> {
    labels
        .iter()
        .map(|(name, value)| (*name, value.as_str()))
        .collect()
}

/// Converts weir's histogram of seconds to milliseconds times `scale`, with other bucket bounds.
/// A bound that lies between two of weir's gets the count of the lower one.
fn rebucket(seconds: &HistogramSnapshot, scale: f64, bounds: &[f64]) -> HistogramSnapshot {
    /// Keeps a rounding error from putting one of weir's bounds above an equal one.
    const TOLERANCE: f64 = 1.0 + 1e-9;
    let factor = 1000.0 * scale;
    let mut buckets = Vec::new();
    for &bound in bounds.iter().filter(|bound| bound.is_finite()) {
        let below = seconds
            .buckets
            .iter()
            .rfind(|(own, _)| own * factor <= bound * TOLERANCE);
        buckets.push((bound, below.map_or(0, |&(_, count)| count)));
    }
    HistogramSnapshot {
        buckets,
        count: seconds.count,
        sum: seconds.sum * factor,
    }
}
