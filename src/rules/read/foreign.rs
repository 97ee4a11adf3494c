//! Documents that are not rules at all. Each gets one message that says what it is, not one for each of its fields.

use crate::rules::fields::{self, DOCUMENT};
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

#[derive(Clone, Copy)]
pub(super) enum Foreign {
    HelmValues,
    Unknown,
}

/// `None` for a document that was meant as rules, however badly.
pub(super) fn recognise(document: &Node) -> Option<Foreign> {
    let pairs = document.pairs()?;
    let names = || pairs.iter().filter_map(|pair| pair.key.text());
    let is_ours = |name: &str| fields::home(name).is_some() || nearest(name, DOCUMENT.fields.iter().copied()).is_some();
    // A chart may well have a `domain` of its own.
    let helm_fields_needed = if names().any(|name| ["domain", "descriptors"].contains(&name)) { 2 } else { 1 };
    if names().filter(|name| HELM_FIELDS.contains(name)).count() >= helm_fields_needed {
        Some(Foreign::HelmValues)
    } else {
        (pairs.len() > 1 && !names().any(is_ours)).then_some(Foreign::Unknown)
    }
}

/// Where rules sit inside a document, as a mapping or as text.
pub(super) fn nested_rules(node: &Node) -> Option<Position> {
    let (Value::List(children) | Value::Map(children)) = &node.value else { return None };
    children.iter().find_map(|child| {
        let as_text = child.text().is_some_and(|text| text.lines().any(|line| line.starts_with("descriptors:")));
        if as_text || child.get("descriptors").is_some() { Some(child.at) } else { nested_rules(child) }
    })
}
