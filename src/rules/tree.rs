//! The compiled rules, and the matching of a descriptor against them. Immutable once `compile` returns.

use std::sync::Arc;

use hashbrown::{DefaultHashBuilder, HashMap};
use indexmap::IndexMap;

use super::networks::Networks;
use super::normalize::Normalizer;
use super::pattern_list::PatternList;
use super::{LimitDefaults, OnDeny, Place, Rule, Step};
use crate::model::Entry;

#[derive(Debug, Default)]
pub(crate) struct RuleSet {
    /// In the order of their first mention.
    pub(super) domains: IndexMap<Box<[u8]>, Domain, DefaultHashBuilder>,
    pub(super) rules: Vec<Rule>,
    pub(super) digest: String,
    /// Whether any domain has `normalize`.
    pub(super) normalizes: bool,
    pub(super) defaults: LimitDefaults,
}

impl RuleSet {
    pub(crate) fn domain(&self, name: &[u8]) -> Option<&Domain> {
        self.domains.get(name)
    }

    pub(crate) fn domains(&self) -> impl Iterator<Item = &Domain> {
        self.domains.values()
    }

    /// Indexed by `Rule::id`.
    pub(crate) fn rules(&self) -> &[Rule] {
        &self.rules
    }

    /// What its limits were compiled with, for the limits that requests and operators bring.
    pub(crate) fn defaults(&self) -> LimitDefaults {
        self.defaults
    }

    /// The same wherever the rules were read from files or resources with the same contents.
    pub(crate) fn digest(&self) -> &str {
        &self.digest
    }

    /// Whether there is no domain.
    pub(crate) fn is_empty(&self) -> bool {
        self.domains.is_empty()
    }
}

#[derive(Debug)]
pub(crate) struct Domain {
    pub(super) name: Arc<str>,
    pub(super) top: Level,
    /// In file order. Levels refer to nodes by their index here.
    pub(super) nodes: Vec<Node>,
    /// By key. No list is empty.
    pub(super) normalizers: HashMap<Box<[u8]>, Box<[Normalizer]>>,
    /// That of its first document which has one, for a denial that no rule made.
    pub on_deny: Option<Arc<OnDeny>>,
}

impl Domain {
    pub(crate) fn name(&self) -> &Arc<str> {
        &self.name
    }

    /// The id of the rule that a normalised descriptor reaches.
    pub(crate) fn find(&self, entries: &[Entry]) -> Option<usize> {
        let (mut level, mut rule) = (&self.top, None);
        for entry in entries {
            let node = self.child(level, entry)?;
            (level, rule) = (&node.below, node.rule);
        }
        rule
    }

    /// The nodes that the entries match, up to the first that matches none.
    pub(super) fn walk(&self, entries: &[Entry]) -> Vec<&Node> {
        let mut level = &self.top;
        entries
            .iter()
            .map_while(|entry| self.child(level, entry).inspect(|node| level = &node.below))
            .collect()
    }

    pub(super) fn child(&self, level: &Level, entry: &Entry) -> Option<&Node> {
        self.nodes
            .get(level.get(&entry.key[..])?.find(&entry.value)?)
    }
}

#[derive(Debug)]
pub(super) struct Node {
    pub step: Arc<Step>,
    pub place: Place,
    pub rule: Option<usize>,
    pub below: Level,
}

/// Sibling nodes, by key.
pub(super) type Level = HashMap<Box<[u8]>, Branches>;

/// The sibling nodes of one key.
#[derive(Debug, Default)]
pub(super) struct Branches {
    /// As in the Go service, a wildcard's own text is also an exact value.
    pub exact: HashMap<Box<[u8]>, usize>,
    pub patterned: Option<Box<Patterned>>,
    pub any: Option<usize>,
}

/// Apart from `Branches`, because most keys have none.
#[derive(Debug, Default)]
pub(super) struct Patterned {
    pub wildcards: PatternList,
    pub networks: Networks,
    pub regexes: PatternList,
}

impl Branches {
    pub(super) fn find(&self, value: &[u8]) -> Option<usize> {
        self.exact
            .get(value)
            .copied()
            .or_else(|| self.patterned.as_ref()?.find(value))
            .or(self.any)
    }

    /// Every node, in file order.
    pub(super) fn nodes(&self) -> Vec<usize> {
        let mut nodes: Vec<usize> = self.exact.values().copied().chain(self.any).collect();
        if let Some(patterned) = &self.patterned {
            nodes.extend(
                patterned
                    .networks
                    .nodes()
                    .chain(patterned.regexes.iter().map(|(_, node)| node)),
            );
        }
        nodes.sort_unstable();
        nodes
    }
}

impl Patterned {
    fn find(&self, value: &[u8]) -> Option<usize> {
        self.wildcards
            .find(value)
            .or_else(|| self.networks.find(value))
            .or_else(|| self.regexes.find(value))
    }
}
