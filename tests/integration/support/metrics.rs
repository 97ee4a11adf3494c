//! One scrape of a Prometheus endpoint.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex::Regex;

use super::http;

static LABEL: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"(\w+)="((?:[^"\\]|\\.)*)""#).unwrap());

#[derive(Debug)]
pub(crate) struct Metrics(Vec<Series>);

#[derive(Debug)]
pub(crate) struct Series {
    pub(crate) name: String,
    /// Values are as written, with their escapes.
    pub(crate) labels: BTreeMap<String, String>,
    pub(crate) value: f64,
}

impl Metrics {
    pub(crate) fn scrape(url: &str) -> Self {
        let reply = http::get(url);
        assert_eq!(reply.status, 200, "{reply:?}");
        let lines = reply
            .body
            .lines()
            .filter(|line| !line.is_empty() && !line.starts_with('#'));
        Self(
            lines
                .map(|line| Series::parse(line).unwrap_or_else(|| panic!("not a sample: {line}")))
                .collect(),
        )
    }

    /// The series of that name which have all of `labels`.
    pub(crate) fn series(&self, name: &str, labels: &[(&str, &str)]) -> Vec<&Series> {
        let has = |series: &Series, &(key, value): &(&str, &str)| {
            series.labels.get(key).is_some_and(|v| v == value)
        };
        self.0
            .iter()
            .filter(|series| series.name == name && labels.iter().all(|label| has(series, label)))
            .collect()
    }

    /// The sum over those series; 0 if there are none.
    pub(crate) fn sum(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        self.series(name, labels)
            .iter()
            .map(|series| series.value)
            .sum()
    }
}

impl Series {
    fn parse(line: &str) -> Option<Self> {
        let (series, value) = line.rsplit_once(' ')?;
        let (name, labels) = series.split_once('{').unwrap_or((series, ""));
        let labels = LABEL
            .captures_iter(labels)
            .map(|label| (label[1].to_owned(), label[2].to_owned()))
            .collect();
        Some(Self {
            name: name.to_owned(),
            labels,
            value: value.parse().ok()?,
        })
    }
}
