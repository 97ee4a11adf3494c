//! Documents that are not rules at all. Each gets one message that says what it is, not one for each of its fields.

use super::Reader;
use crate::rules::fields::{self, DOCUMENT, RULES};
use crate::rules::wording::nearest;
use crate::rules::yaml::{Node, Position, Value};

/// Top-level fields that the values of most Helm charts have.
const HELM_FIELDS: [&str; 10] = [
    "affinity",
    "fullnameOverride",
    "global",
    "image",
    "nameOverride",
    "nodeSelector",
    "replicaCount",
    "resources",
    "serviceAccount",
    "tolerations",
];

/// Whether it is for `weir test`. One with `descriptors` is rules with a stray field, and must not be passed over.
pub(super) fn is_suite(document: &Node) -> bool {
    document.get("tests").is_some() && document.get("descriptors").is_none()
}

impl Reader<'_> {
    /// The message for the document. `None` for one that was meant as rules, however badly.
    pub(super) fn foreign(&self, document: &Node) -> Option<String> {
        let pairs = document.pairs()?;
        let names = || pairs.iter().filter_map(|pair| pair.key.text());
        let is_ours = |name: &str| {
            fields::home(name, &RULES).is_some()
                || nearest(name, DOCUMENT.fields.iter().copied()).is_some()
        };
        let has_helm_field = names().any(|name| HELM_FIELDS.contains(&name));
        let strangers = names().filter(|name| !is_ours(name)).count();
        if names().any(|name| ["domain", "descriptors"].contains(&name)) {
            // A chart may well have a `domain` of its own.
            (has_helm_field && strangers > 1).then(|| self.helm_values(document))
        } else if has_helm_field || strangers > 0 && nested_rules(document).is_some() {
            Some(self.helm_values(document))
        } else {
            (strangers > 1).then(|| {
                "this is not a rule file: it has neither `domain` nor `descriptors`".into()
            })
        }
    }

    fn helm_values(&self, document: &Node) -> String {
        let advice = match nested_rules(document) {
            Some(at) => format!(
                "the rules on line {} can go in a file of their own",
                self.place(at).line
            ),
            None => "to check a chart: helm template CHART | weir validate /dev/stdin".into(),
        };
        format!("this looks like a Helm values file, not like rules; {advice}")
    }
}

/// Where rules sit inside a document, as a mapping or as text.
fn nested_rules(node: &Node) -> Option<Position> {
    let (Value::List(children) | Value::Map(children)) = &node.value else {
        return None;
    };
    children.iter().find_map(|child| {
        let as_text = child
            .text()
            .is_some_and(|text| text.lines().any(|line| line.starts_with("descriptors:")));
        if as_text || child.get("descriptors").is_some() {
            Some(child.at)
        } else {
            nested_rules(child)
        }
    })
}
