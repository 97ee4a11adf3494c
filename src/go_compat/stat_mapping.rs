//! Turns a dotted stat name into a metric name with labels.
//!
//! A [`Mapper`] is a list of regular expressions, each with templates for the name and the labels,
//! and the first that matches applies. The list comes from one of three places: the Go service's
//! default Prometheus names, a mapping file of Prometheus's statsd_exporter, or DogStatsD
//! mogrifiers.

use std::collections::BTreeMap;
use std::path::Path;

use regex::Regex;
use serde::Deserialize;

use crate::config::Mogrifier;

pub(super) struct Mapper(Vec<Mapping>);

pub(super) struct Mapping {
    pattern: Regex,
    /// This and the labels' values may refer to the pattern's groups, as `$1` or `${1}`.
    name: String,
    labels: BTreeMap<String, String>,
    /// The one kind of stat that it applies to, if not to all.
    only: Option<StatKind>,
    /// Whether the stat is left out.
    pub drop: bool,
    pub scale: f64,
    /// A timer's bucket bounds, after scaling. Empty for the default ones.
    pub buckets: Vec<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum StatKind {
    Counter,
    Gauge,
    #[serde(alias = "observer")]
    Timer,
}

/// A stat under its new name.
pub(super) struct Mapped<'a> {
    pub name: String,
    /// In order of name. No value is empty.
    pub labels: Vec<(&'a str, String)>,
    pub mapping: &'a Mapping,
}

impl Mapping {
    fn new(pattern: Regex, name: String, labels: BTreeMap<String, String>) -> Self {
        Self {
            pattern,
            name,
            labels,
            only: None,
            drop: false,
            scale: 1.0,
            buckets: Vec::new(),
        }
    }
}

impl Mapper {
    /// The Prometheus names that the Go service has without a mapping file.
    pub(super) fn standard(response_time_in_milliseconds: bool) -> Self {
        let mapping = |pattern: &str, name: &str, labels: &[(&str, &str)]| {
            // A stat's name may end in tags.
            let pattern = Regex::new(&format!(r"^ratelimit{pattern}(?:\.__.*)?$"));
            let labels = labels
                .iter()
                .map(|&(name, value)| (name.into(), value.into()));
            let name = format!("ratelimit_service_{name}");
            Mapping::new(pattern.expect("a valid regex"), name, labels.collect())
        };
        let rule_hits = mapping(
            concat!(
                r"\.service\.rate_limit\.([^.]*)\.([^.]*)(?:\.([^.]*).*)?",
                r"\.(total_hits|total_negative_hits|within_limit|near_limit|over_limit",
                r"|shadow_mode)",
            ),
            "rate_limit_$4",
            &[("domain", "$1"), ("key1", "$2"), ("key2", "$3")],
        );
        let errors = mapping(
            r"\.service\.call\.should_rate_limit\.([^.]*)",
            "should_rate_limit_error",
            &[("err_type", "$1")],
        );
        let service = mapping(
            r"\.service\.(config_load_[a-z]+|global_shadow_mode)",
            "$1",
            &[],
        );
        let method = [("grpc_method", "$1")];
        let requests = mapping(
            r"_server\.([^.]*)\.total_requests",
            "total_requests",
            &method,
        );
        let mut response_time = mapping(
            r"_server\.([^.]*)\.response_time",
            "response_time_seconds",
            &method,
        );
        if !response_time_in_milliseconds {
            response_time.scale = 0.001;
        }
        Self(vec![rule_hits, errors, service, requests, response_time])
    }

    pub(super) fn from_mogrifiers(mogrifiers: &[Mogrifier]) -> Self {
        // In a mogrifier `$1_total` is group 1 and then text. The regex crate needs `${1}_total`.
        let group = Regex::new(r"\$([0-9]+)").expect("a valid regex");
        let template = |text: &str| group.replace_all(text, "$${$1}").into_owned();
        let mappings = mogrifiers.iter().map(|mogrifier| {
            let tags = mogrifier
                .tags
                .iter()
                .map(|(name, value)| (name.clone(), template(value)));
            Mapping::new(
                mogrifier.pattern.clone(),
                template(&mogrifier.name),
                tags.collect(),
            )
        });
        Self(mappings.collect())
    }

    /// Reads a statsd_exporter mapping file.
    pub(super) fn load(path: &Path) -> Result<Self, String> {
        std::fs::read_to_string(path)
            .map_err(|error| error.to_string())
            .and_then(|text| Self::parse(&text))
            .map_err(|cause| format!("cannot use {}: {cause}", path.display()))
    }

    fn parse(text: &str) -> Result<Self, String> {
        let file: MappingFile =
            serde_saphyr::from_str(text).map_err(|error| error.without_snippet().to_string())?;
        let defaults = file.defaults.unwrap_or_default();
        let mut entries = file.mappings.unwrap_or_default();
        // statsd_exporter tries every glob before any regex, wherever they are in the file.
        entries.sort_by_key(|entry| entry.is_regex(&defaults));
        let mappings = entries.iter().map(|entry| {
            entry
                .compile(&defaults)
                .map_err(|cause| format!("the mapping of {:?}: {cause}", entry.pattern))
        });
        mappings.collect::<Result<_, _>>().map(Self)
    }

    pub(super) fn map(&self, stat: &str, kind: StatKind) -> Option<Mapped<'_>> {
        let mapping = self.0.iter().find(|mapping| {
            mapping.only.is_none_or(|only| only == kind) && mapping.pattern.is_match(stat)
        })?;
        let groups = mapping.pattern.captures(stat)?;
        let expand = |template: &str| {
            let mut text = String::new();
            groups.expand(template, &mut text);
            text
        };
        let labels = mapping
            .labels
            .iter()
            .map(|(name, template)| (name.as_str(), expand(template)))
            .filter(|(_, value)| !value.is_empty())
            .collect();
        Some(Mapped {
            name: expand(&mapping.name),
            labels,
            mapping,
        })
    }
}

/// Makes text valid as the name of a Prometheus metric or label.
pub(super) fn prometheus_name(text: &str) -> String {
    let mut name = text
        .replace("--", "-")
        .replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    if name
        .chars()
        .next()
        .is_none_or(|first| first.is_ascii_digit())
    {
        name.insert(0, '_');
    }
    name
}

/// A statsd_exporter mapping file. Fields that weir has no use for are skipped.
#[derive(Deserialize)]
struct MappingFile {
    defaults: Option<FileEntry>,
    mappings: Option<Vec<FileEntry>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct FileEntry {
    #[serde(rename = "match")]
    pattern: String,
    match_type: Option<MatchType>,
    match_metric_type: Option<StatKind>,
    name: String,
    labels: Option<BTreeMap<String, String>>,
    action: Option<EntryAction>,
    scale: Option<f64>,
    buckets: Option<Vec<f64>>,
    histogram_options: Option<HistogramOptions>,
}

#[derive(Deserialize)]
struct HistogramOptions {
    buckets: Option<Vec<f64>>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum MatchType {
    Glob,
    Regex,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum EntryAction {
    Map,
    Drop,
}

impl FileEntry {
    fn is_regex(&self, defaults: &Self) -> bool {
        self.match_type.or(defaults.match_type) == Some(MatchType::Regex)
    }

    fn buckets(&self) -> Option<&Vec<f64>> {
        let options = self.histogram_options.as_ref();
        options
            .and_then(|options| options.buckets.as_ref())
            .or(self.buckets.as_ref())
    }

    fn compile(&self, defaults: &Self) -> Result<Mapping, String> {
        let drop = self.action == Some(EntryAction::Drop);
        if self.name.is_empty() && !drop {
            return Err("it has no `name`".into());
        }
        let labels = self.labels.clone().unwrap_or_default();
        if let Some(label) = labels
            .keys()
            .find(|&label| *label != prometheus_name(label))
        {
            return Err(format!("{label:?} is not a label's name"));
        }
        let pattern = if self.is_regex(defaults) {
            self.pattern.clone()
        } else {
            // In a glob, `*` is one part of the dotted name.
            format!(
                "^{}$",
                regex::escape(&self.pattern).replace(r"\*", "([^.]*)")
            )
        };
        Ok(Mapping {
            pattern: Regex::new(&pattern).map_err(|error| error.to_string())?,
            name: self.name.clone(),
            labels,
            only: self.match_metric_type,
            drop,
            scale: self.scale.unwrap_or(1.0),
            buckets: self
                .buckets()
                .or(defaults.buckets())
                .cloned()
                .unwrap_or_default(),
        })
    }
}
