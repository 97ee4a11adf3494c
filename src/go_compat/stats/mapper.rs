//! From a dotted stat name to a metric with labels. The first mapping that matches counts.

use std::collections::BTreeMap;

use regex::Regex;

#[derive(Clone, Debug, Default)]
pub(crate) struct Mapper(Vec<StatMapping>);

#[derive(Clone, Debug)]
pub(crate) struct StatMapping {
    pub(super) pattern: Regex,
    /// This and the labels' values may name groups of the pattern, as `$1` or `${1}`.
    pub(super) name: String,
    pub(super) labels: BTreeMap<String, String>,
    pub(super) only: Option<StatKind>,
    pub(super) drop: bool,
    pub(super) scale: f64,
    /// Upper bounds for a timer, after scaling. Empty for the default.
    pub(super) buckets: Vec<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum StatKind {
    Counter,
    Gauge,
    #[serde(alias = "observer")]
    Timer,
}

pub(super) struct Mapped<'a> {
    pub name: String,
    /// In order of name, and none is empty.
    pub labels: Vec<(&'a str, String)>,
    pub by: &'a StatMapping,
}

impl StatMapping {
    pub(super) fn new(
        pattern: &str,
        name: &str,
        labels: &[(&str, &str)],
    ) -> Result<Self, regex::Error> {
        let labels = labels
            .iter()
            .map(|&(name, value)| (name.into(), value.into()))
            .collect();
        let pattern = Regex::new(pattern)?;
        Ok(Self {
            pattern,
            name: name.into(),
            labels,
            only: None,
            drop: false,
            scale: 1.0,
            buckets: Vec::new(),
        })
    }

    /// In a mogrifier a group's number ends with its digits, so `$1_total` is group 1 and then text.
    pub(crate) fn mogrifier(
        pattern: &str,
        name: &str,
        tags: &[(&str, &str)],
    ) -> Result<Self, regex::Error> {
        let group = Regex::new(r"\$([0-9]+)")?;
        let mut mapping = Self::new(pattern, name, tags)?;
        for template in mapping.labels.values_mut().chain([&mut mapping.name]) {
            *template = group.replace_all(template, "$${$1}").into_owned();
        }
        Ok(mapping)
    }
}

impl Mapper {
    pub(crate) fn new(mappings: Vec<StatMapping>) -> Self {
        Self(mappings)
    }

    /// The Prometheus names that the Go service has without a mapping file.
    pub(super) fn standard(milliseconds: bool) -> Self {
        // A name may end in tags.
        let mapping = |pattern: &str, name: &str, labels: &[(&str, &str)]| {
            let (pattern, name) = (
                format!(r"^ratelimit{pattern}(?:\.__.*)?$"),
                format!("ratelimit_service_{name}"),
            );
            StatMapping::new(&pattern, &name, labels).expect("a regex")
        };
        let rule = r"\.service\.rate_limit\.([^.]*)\.([^.]*)(?:\.([^.]*).*)?";
        let stats =
            r"\.(total_hits|total_negative_hits|within_limit|near_limit|over_limit|shadow_mode)";
        let method = [("grpc_method", "$1")];
        let response_time = mapping(
            r"_server\.([^.]*)\.response_time",
            "response_time_seconds",
            &method,
        );
        Self(vec![
            mapping(
                &[rule, stats].concat(),
                "rate_limit_$4",
                &[("domain", "$1"), ("key1", "$2"), ("key2", "$3")],
            ),
            mapping(
                r"\.service\.call\.should_rate_limit\.([^.]*)",
                "should_rate_limit_error",
                &[("err_type", "$1")],
            ),
            mapping(
                r"\.service\.(config_load_[a-z]+|global_shadow_mode)",
                "$1",
                &[],
            ),
            mapping(
                r"_server\.([^.]*)\.total_requests",
                "total_requests",
                &method,
            ),
            StatMapping {
                scale: if milliseconds { 1.0 } else { 0.001 },
                ..response_time
            },
        ])
    }

    pub(super) fn map(&self, stat: &str, kind: StatKind) -> Option<Mapped<'_>> {
        let by = self.0.iter().find(|each| {
            each.only.is_none_or(|only| only == kind) && each.pattern.is_match(stat)
        })?;
        let groups = by.pattern.captures(stat)?;
        let expand = |template: &str| {
            let mut text = String::new();
            groups.expand(template, &mut text);
            text
        };
        let labels = by
            .labels
            .iter()
            .map(|(name, template)| (name.as_str(), expand(template)));
        Some(Mapped {
            name: expand(&by.name),
            labels: labels.filter(|(_, value)| !value.is_empty()).collect(),
            by,
        })
    }
}
