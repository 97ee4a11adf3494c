//! Documents that are not rules at all. Each gets one message that says what it is, not one for each of its fields.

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

#[derive(Clone, Copy)]
pub(super) enum Foreign {
    HelmValues,
    Unknown,
}

/// Whether it is for `weir test`. One with `descriptors` is rules with a stray field, and must not be passed over.
pub(super) fn is_suite(document: &Node) -> bool {
    document.get("tests").is_some() && document.get("descriptors").is_none()
}

/// `None` for a document that was meant as rules, however badly.
pub(super) fn recognise(document: &Node) -> Option<Foreign> {
    let pairs = document.pairs()?;
    let names = || pairs.iter().filter_map(|pair| pair.key.text());
    let is_ours =
        |name: &str| fields::home(name, &RULES).is_some() || nearest(name, DOCUMENT.fields.iter().copied()).is_some();
    let (helms, strangers) =
        (names().filter(|name| HELM_FIELDS.contains(name)).count(), names().filter(|name| !is_ours(name)).count());
    if names().any(|name| ["domain", "descriptors"].contains(&name)) {
        // A chart may well have a `domain` of its own.
        (helms > 0 && strangers > 1).then_some(Foreign::HelmValues)
    } else if helms > 0 || strangers > 0 && nested_rules(document).is_some() {
        Some(Foreign::HelmValues)
    } else {
        (strangers > 1).then_some(Foreign::Unknown)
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
