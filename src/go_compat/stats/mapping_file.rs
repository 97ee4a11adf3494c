//! The mapping file of Prometheus's statsd_exporter. Fields that weir has no use for are skipped.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;

use super::mapper::{Mapper, StatKind, StatMapping};

#[derive(Deserialize)]
struct MappingFile {
    defaults: Option<WrittenMapping>,
    mappings: Option<Vec<WrittenMapping>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WrittenMapping {
    #[serde(rename = "match")]
    pattern: String,
    match_type: Option<Syntax>,
    match_metric_type: Option<StatKind>,
    name: String,
    labels: Option<BTreeMap<String, String>>,
    action: Option<MappingAction>,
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
enum Syntax {
    Glob,
    Regex,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum MappingAction {
    Map,
    Drop,
}

impl Mapper {
    pub(crate) fn load(path: &Path) -> Result<Self, String> {
        let text = std::fs::read_to_string(path).map_err(|error| error.to_string());
        text.and_then(|text| Self::parse(&text))
            .map_err(|cause| format!("cannot use {}: {cause}", path.display()))
    }

    pub(super) fn parse(text: &str) -> Result<Self, String> {
        let file: MappingFile =
            serde_saphyr::from_str(text).map_err(|error| error.without_snippet().to_string())?;
        let (defaults, mut entries) = (
            file.defaults.unwrap_or_default(),
            file.mappings.unwrap_or_default(),
        );
        let is_regex = |entry: &WrittenMapping| {
            entry.match_type.or(defaults.match_type) == Some(Syntax::Regex)
        };
        // Every glob is tried before any regex, wherever it stands in the file.
        entries.sort_by_key(is_regex);
        let mappings = entries
            .iter()
            .map(|entry| entry.compile(is_regex(entry), &defaults));
        mappings.collect::<Result<_, _>>().map(Self::new)
    }
}

impl WrittenMapping {
    fn compile(&self, is_regex: bool, defaults: &Self) -> Result<StatMapping, String> {
        let problem =
            |cause: &dyn std::fmt::Display| format!("the mapping of {:?}: {cause}", self.pattern);
        let drop = self.action == Some(MappingAction::Drop);
        let labels = self.labels.clone().unwrap_or_default();
        if self.name.is_empty() && !drop {
            return Err(problem(&"it has no `name`"));
        } else if let Some(label) = labels
            .keys()
            .find(|&label| *label != super::prometheus::identifier(label))
        {
            return Err(problem(&format!("{label:?} is not a label's name")));
        }
        let glob = format!(
            "^{}$",
            regex::escape(&self.pattern).replace(r"\*", "([^.]*)")
        );
        let mapping = StatMapping::new(
            if is_regex { &self.pattern } else { &glob },
            &self.name,
            &[],
        );
        Ok(StatMapping {
            labels,
            only: self.match_metric_type,
            drop,
            scale: self.scale.unwrap_or(1.0),
            buckets: self
                .buckets()
                .or(defaults.buckets())
                .cloned()
                .unwrap_or_default(),
            ..mapping.map_err(|error| problem(&error))?
        })
    }

    fn buckets(&self) -> Option<&Vec<f64>> {
        self.histogram_options
            .as_ref()
            .and_then(|options| options.buckets.as_ref())
            .or(self.buckets.as_ref())
    }
}
