//! Finds the most specific of the overrides that cover many subjects.
//!
//! They form a tree with a level for each entry. The search goes from the left, tries at each level
//! the value, then ranges from the longest, then "any", and backs up from a dead end. It costs one
//! probe for each prefix length in use at a level, however many overrides there are.
//!
//! The tree has no pointers. A spot in it is a keyed digest of the way there, so a level takes a
//! few words of memory.

use std::cmp::Reverse;
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::Arc;

use foldhash::HashMap;
use ipnet::IpNet;
use siphasher::sip128::{Hasher128, SipHasher13};
use smallvec::SmallVec;

use super::{Cover, Coverage, Override};
use crate::model::ValueDigest;
use crate::rules::client_network;

type Spot = [u64; 2];

/// What is known of a value that is looked for: the name of a counter may hold only its digest.
#[derive(Clone, Copy)]
pub(crate) enum Clue<'a> {
    Text(&'a [u8]),
    Digest(ValueDigest),
    Range(IpNet),
    Unknown,
}

impl Clue<'_> {
    pub(crate) fn digest(self) -> Option<ValueDigest> {
        match self {
            Self::Text(text) => Some(ValueDigest::of(text)),
            Self::Digest(digest) => Some(digest),
            Self::Range(_) | Self::Unknown => None,
        }
    }

    fn addresses(self) -> Option<IpNet> {
        match self {
            Self::Text(text) => client_network(text),
            Self::Range(range) => Some(range),
            Self::Digest(_) | Self::Unknown => None,
        }
    }
}

/// A way on from a key. They sort from the most specific.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Way {
    Value,
    Range { v4: bool, length: Reverse<u8> },
    Any,
}

impl Way {
    fn of(cover: &Cover<ValueDigest>) -> Self {
        match cover {
            Cover::Value(_) => Self::Value,
            Cover::Range(range) => Self::Range {
                v4: range.addr().is_ipv4(),
                length: Reverse(range.prefix_len()),
            },
            Cover::Any => Self::Any,
        }
    }
}

/// The ways on from one key, in order, each with the number of overrides that take it.
type Fork = SmallVec<[(Way, u32); 2]>;

pub(super) struct WideTable {
    /// Its key is secret, so that no client can pick a value that leads to another's spot.
    hasher: SipHasher13,
    forks: HashMap<Spot, Fork>,
    ends: HashMap<Spot, Arc<Override>>,
}

impl Default for WideTable {
    fn default() -> Self {
        let (random, (forks, ends)) = (RandomState::new(), Default::default());
        Self {
            hasher: SipHasher13::new_with_keys(random.hash_one(0), random.hash_one(1)),
            forks,
            ends,
        }
    }
}

impl WideTable {
    /// No other override in the table may cover the same. One that is not wide is passed over.
    pub(super) fn insert(&mut self, added: &Arc<Override>) {
        let Some((turns, end)) = added.wide.as_ref().map(|coverage| self.route(coverage)) else {
            return;
        };
        for (spot, way) in turns {
            let fork = self.forks.entry(spot).or_default();
            match fork.binary_search_by_key(&way, |(way, _)| *way) {
                Ok(index) => fork[index].1 += 1,
                Err(index) => fork.insert(index, (way, 1)),
            }
        }
        self.ends.insert(end, added.clone());
    }

    pub(super) fn remove(&mut self, gone: &Override) {
        let Some((turns, end)) = gone.wide.as_ref().map(|coverage| self.route(coverage)) else {
            return;
        };
        for (spot, way) in turns {
            let fork = self.forks.entry(spot).or_default();
            fork.retain_mut(|(each, users)| {
                *users -= u32::from(*each == way);
                *users > 0
            });
            if fork.is_empty() {
                self.forks.remove(&spot);
            }
        }
        self.ends.remove(&end);
    }

    pub(super) fn find<'a>(
        &self,
        domain: &[u8],
        entries: impl Iterator<Item = (&'a [u8], Clue<'a>)> + Clone,
        is_live: &impl Fn(&Override) -> bool,
    ) -> Option<&Arc<Override>> {
        self.search(self.after(Spot::default(), domain), entries, is_live)
    }

    /// It recurses no deeper than the longest override.
    fn search<'a>(
        &self,
        at: Spot,
        mut entries: impl Iterator<Item = (&'a [u8], Clue<'a>)> + Clone,
        is_live: &impl Fn(&Override) -> bool,
    ) -> Option<&Arc<Override>> {
        let Some((key, clue)) = entries.next() else {
            return self.ends.get(&at).filter(|found| is_live(found));
        };
        let at = self.after(at, key);
        let addresses = std::cell::LazyCell::new(|| clue.addresses());
        self.forks.get(&at)?.iter().find_map(|&(way, _)| {
            let cover = match way {
                Way::Value => Cover::Value(clue.digest()?),
                Way::Range {
                    v4,
                    length: Reverse(length),
                } => {
                    let within = addresses.filter(|each| {
                        each.addr().is_ipv4() == v4 && each.prefix_len() >= length
                    })?;
                    Cover::Range(IpNet::new(within.addr(), length).ok()?.trunc())
                }
                Way::Any => Cover::Any,
            };
            self.search(self.after(at, &cover), entries.clone(), is_live)
        })
    }

    /// Each fork that an override passes with the way that it takes there, and where it ends.
    fn route(&self, coverage: &Coverage) -> (Vec<(Spot, Way)>, Spot) {
        let mut at = self.after(Spot::default(), coverage.domain.as_bytes());
        let turns = coverage.entries.iter().map(|(key, cover)| {
            let fork = self.after(at, key.as_bytes());
            at = self.after(fork, cover);
            (fork, Way::of(cover))
        });
        (turns.collect(), at)
    }

    fn after(&self, at: Spot, step: impl Hash) -> Spot {
        let mut hasher = self.hasher;
        (at[0], at[1], step).hash(&mut hasher);
        hasher.finish128().as_u64().into()
    }

    #[cfg(test)]
    pub(super) fn is_empty(&self) -> bool {
        self.forks.is_empty() && self.ends.is_empty()
    }
}
