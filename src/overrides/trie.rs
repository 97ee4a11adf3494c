//! A trie that finds the overrides whose scope cannot be looked up by its id: those with a range or
//! "any value", and blocks that apply everywhere.
//!
//! Each entry of a scope is one level. At a level, a search tries the value, each prefix length
//! that is in use there, and "any". So its cost does not grow with the number of overrides.
//!
//! The trie has no pointers. A node's id is a keyed hash of its path, so a level takes only a few
//! words of memory.

use std::cell::LazyCell;
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use ipnet::IpNet;
use siphasher::sip128::{Hasher128, SipHasher13};
use smallvec::SmallVec;

use super::effect::Override;
use super::scope::{Known, Scope};
use crate::model::ValueDigest;

/// The overrides that a search has found.
pub(super) type Found = SmallVec<[Arc<Override>; 2]>;

type NodeId = [u64; 2];

/// What leads from a key to the next node.
#[derive(Hash)]
enum Edge {
    Value(ValueDigest),
    Range(IpNet),
    Any,
}

/// A kind of edge. A subject can follow at most one edge of each kind.
#[derive(Clone, Copy, PartialEq, Eq)]
enum EdgeKind {
    Value,
    Range { is_v4: bool, length: u8 },
    Any,
}

impl Edge {
    fn kind(&self) -> EdgeKind {
        match self {
            Self::Value(_) => EdgeKind::Value,
            Self::Range(range) => EdgeKind::Range {
                is_v4: range.addr().is_ipv4(),
                length: range.prefix_len(),
            },
            Self::Any => EdgeKind::Any,
        }
    }
}

/// The kinds of edge under one key, each with the number of overrides that use it.
type Branch = SmallVec<[(EdgeKind, u32); 2]>;

pub(super) struct Trie {
    /// Its key is secret, so that no client can pick a value that leads to another's node.
    hasher: SipHasher13,
    branches: HashMap<NodeId, Branch>,
    leaves: HashMap<NodeId, SmallVec<[Arc<Override>; 1]>>,
    /// The most entries that a scope in the trie has had.
    depth: usize,
}

impl Default for Trie {
    fn default() -> Self {
        let random = RandomState::new();
        Self {
            hasher: SipHasher13::new_with_keys(random.hash_one(0), random.hash_one(1)),
            branches: HashMap::default(),
            leaves: HashMap::default(),
            depth: 0,
        }
    }
}

impl Trie {
    pub(super) fn is_empty(&self) -> bool {
        self.leaves.is_empty() && self.branches.is_empty()
    }

    pub(super) fn insert(&mut self, added: &Arc<Override>) {
        let (steps, leaf) = self.path(&added.scope);
        self.depth = self.depth.max(steps.len());
        for (node, kind) in steps {
            let branch = self.branches.entry(node).or_default();
            match branch.iter_mut().find(|(each, _)| *each == kind) {
                Some((_, users)) => *users += 1,
                None => branch.push((kind, 1)),
            }
        }
        self.leaves.entry(leaf).or_default().push(added.clone());
    }

    /// `removed` must be the very value that was inserted.
    pub(super) fn remove(&mut self, removed: &Arc<Override>) {
        let (steps, leaf) = self.path(&removed.scope);
        for (node, kind) in steps {
            let branch = self.branches.entry(node).or_default();
            if let Some((_, users)) = branch.iter_mut().find(|(each, _)| *each == kind) {
                *users -= 1;
            }
            branch.retain(|(_, users)| *users > 0);
            if branch.is_empty() {
                self.branches.remove(&node);
            }
        }
        let overrides = self.leaves.entry(leaf).or_default();
        overrides.retain(|each| !Arc::ptr_eq(each, removed));
        if overrides.is_empty() {
            self.leaves.remove(&leaf);
        }
    }

    /// Finds the overrides that have exactly these keys, in this order, and cover the values.
    pub(super) fn find_matching(
        &self,
        domain: &[u8],
        entries: &[(&[u8], Known)],
        found: &mut Found,
    ) {
        if !self.is_empty() {
            self.descend(self.root(domain), entries, found);
        }
    }

    fn descend(&self, node: NodeId, entries: &[(&[u8], Known)], found: &mut Found) {
        match entries.split_first() {
            Some((&entry, rest)) => {
                for child in self.children(node, entry) {
                    self.descend(child, rest, found);
                }
            }
            None => found.extend(self.leaves.get(&node).into_iter().flatten().cloned()),
        }
    }

    /// Finds the overrides each of whose entries covers one of these, in any order.
    pub(super) fn find_contained(
        &self,
        domain: &[u8],
        entries: &[(&[u8], Known)],
        found: &mut Found,
    ) {
        if self.is_empty() {
            return;
        }
        let mut level: SmallVec<[NodeId; 2]> = SmallVec::from_elem(self.root(domain), 1);
        // A descriptor may repeat an entry, which must not multiply the work.
        let mut seen = HashSet::default();
        for _ in 0..self.depth {
            for node in std::mem::take(&mut level) {
                for &entry in entries {
                    let children = self.children(node, entry);
                    level.extend(children.into_iter().filter(|&child| seen.insert(child)));
                }
            }
            found.extend(
                level
                    .iter()
                    .filter_map(|node| self.leaves.get(node))
                    .flatten()
                    .cloned(),
            );
        }
    }

    /// The nodes below `node` that an entry may lead to. Not all of them need exist.
    fn children(&self, node: NodeId, (key, known): (&[u8], Known)) -> SmallVec<[NodeId; 16]> {
        let under_key = self.child(node, key);
        let Some(branch) = self.branches.get(&under_key) else {
            return SmallVec::new();
        };
        let addresses = LazyCell::new(|| known.addresses());
        let edge = |kind: EdgeKind| match kind {
            EdgeKind::Value => known.digest().map(Edge::Value),
            EdgeKind::Range { is_v4, length } => {
                let addresses = (*addresses)?;
                if addresses.addr().is_ipv4() != is_v4 || addresses.prefix_len() < length {
                    return None;
                }
                Some(Edge::Range(
                    IpNet::new(addresses.addr(), length).ok()?.trunc(),
                ))
            }
            EdgeKind::Any => Some(Edge::Any),
        };
        let edges = branch.iter().filter_map(|&(kind, _)| edge(kind));
        edges.map(|edge| self.child(under_key, edge)).collect()
    }

    /// Each branch on a scope's path with the kind of edge that it takes there, and its leaf.
    fn path(&self, scope: &Scope) -> (Vec<(NodeId, EdgeKind)>, NodeId) {
        let mut node = self.root(scope.domain.as_bytes());
        let mut steps = Vec::new();
        for (key, known) in scope.known() {
            let edge = match known {
                Known::Range(range) => Edge::Range(range),
                _ => known.digest().map_or(Edge::Any, Edge::Value),
            };
            let under_key = self.child(node, key);
            steps.push((under_key, edge.kind()));
            node = self.child(under_key, edge);
        }
        (steps, node)
    }

    fn root(&self, domain: &[u8]) -> NodeId {
        self.child(NodeId::default(), domain)
    }

    fn child(&self, parent: NodeId, step: impl Hash) -> NodeId {
        let mut hasher = self.hasher;
        (parent[0], parent[1], step).hash(&mut hasher);
        hasher.finish128().as_u64().into()
    }
}
