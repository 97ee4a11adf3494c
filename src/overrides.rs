//! What an operator set for some subjects. It beats the rules and a request's own `limit`.
//!
//! An override of one subject is found by its digest, in pages that are replaced whole, so a reader takes no lock
//! and a change copies one page. A wide one, with a range or "any value" in it, is found by a search.
//! Each of the two costs a call nothing while there is none of its kind.

mod coverage;
mod effect;
mod respelled;
#[cfg(feature = "server")]
pub(crate) mod storage;
#[cfg(test)]
mod tests;
mod wide;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use arc_swap::ArcSwapOption;
use foldhash::HashMap;
use parking_lot::RwLock;

pub(crate) use coverage::{Cover, Coverage, SubjectId};
pub(crate) use effect::{Amendment, Effect, fitted};
pub(crate) use respelled::Respelling;
pub(crate) use wide::Clue;

use crate::model::{Descriptor, Millis};
use crate::rules::Rule;
use respelled::Respelled;
use wide::WideTable;

/// Part of the stored layout, as is [`SubjectId::of`].
pub(crate) const PAGES: usize = 1024;

/// An override, as decisions need it.
#[derive(Debug, PartialEq)]
pub(crate) struct Override {
    pub id: SubjectId,
    /// Present if it covers more than one subject.
    pub wide: Option<Coverage>,
    pub effect: Effect,
    pub expires_at: Option<Millis>,
}

type ById = HashMap<SubjectId, Arc<Override>>;

pub(crate) struct Overrides {
    pages: Box<[ArcSwapOption<ById>]>,
    wide: RwLock<WideTable>,
    pub respelled: Respelled,
    exact_count: AtomicUsize,
    wide_count: AtomicUsize,
}

impl Default for Overrides {
    fn default() -> Self {
        let (wide, respelled, exact_count, wide_count) = Default::default();
        Self {
            pages: (0..PAGES).map(|_| ArcSwapOption::empty()).collect(),
            wide,
            respelled,
            exact_count,
            wide_count,
        }
    }
}

impl Overrides {
    /// The most specific live override of a subject. It runs for every descriptor of every call.
    ///
    /// An override of one subject may have been stored under an earlier spelling. The one that was sent is tried too,
    /// because a stored digest of a value cannot be respelled.
    pub(crate) fn get(
        &self,
        domain: &[u8],
        asked: &Descriptor,
        rule: Option<&Rule>,
        now: Millis,
    ) -> Option<Arc<Override>> {
        if self.count() == 0 {
            return None;
        }
        let canonical = rule.map_or(asked.entries[..].into(), |rule| {
            rule.canonical(&asked.entries)
        });
        let is_live = |found: &Override| found.expires_at.is_none_or(|expiry| now < expiry);
        let live = |id| self.by_id(id).filter(|found| is_live(found));
        let exact = || {
            let (id, sent) = (SubjectId::of(domain, &canonical), asked.as_sent());
            let as_sent = || {
                if *canonical == *sent {
                    None
                } else {
                    live(SubjectId::of(domain, sent))
                }
            };
            live(id)
                .or_else(as_sent)
                .or_else(|| self.respelled.find(id, live))
        };
        let clues = canonical
            .iter()
            .map(|entry| (&entry.key[..], Clue::Text(&entry.value)));
        (self.exact_count.load(Relaxed) > 0)
            .then(exact)
            .flatten()
            .or_else(|| self.covering(domain, clues, is_live))
    }

    /// The override of just one subject, lapsed or not, by the id of its canonical spelling.
    pub(crate) fn of_subject(&self, id: SubjectId) -> Option<Arc<Override>> {
        self.by_id(id)
            .or_else(|| self.respelled.find(id, |stored| self.by_id(stored)))
    }

    fn by_id(&self, id: SubjectId) -> Option<Arc<Override>> {
        self.pages[id.page()].load().as_ref()?.get(&id).cloned()
    }

    /// The most specific wide override that is live, of subjects whose values may not all be known.
    pub(crate) fn covering<'a>(
        &self,
        domain: &[u8],
        entries: impl Iterator<Item = (&'a [u8], Clue<'a>)> + Clone,
        is_live: impl Fn(&Override) -> bool,
    ) -> Option<Arc<Override>> {
        if self.wide_count.load(Relaxed) == 0 {
            return None;
        }
        self.wide.read().find(domain, entries, &is_live).cloned()
    }

    pub(crate) fn count(&self) -> usize {
        self.exact_count.load(Relaxed) + self.wide_count.load(Relaxed)
    }

    /// Calls for one page must not overlap.
    pub(crate) fn replace(&self, number: usize, overrides: impl IntoIterator<Item = Override>) {
        let new: Arc<ById> = Arc::new(
            overrides
                .into_iter()
                .map(|each| (each.id, Arc::new(each)))
                .collect(),
        );
        let old = self.pages[number]
            .swap((!new.is_empty()).then(|| new.clone()))
            .unwrap_or_default();
        let [old_wide, new_wide] =
            [&old, &new].map(|page| page.values().filter(|each| each.wide.is_some()).count());
        if old_wide + new_wide > 0 {
            let changed = |id: &SubjectId| old.get(id) != new.get(id);
            let [gone, added] = [&old, &new]
                .map(|page| Vec::from_iter(page.values().filter(|each| changed(&each.id))));
            let mut table = self.wide.write();
            gone.into_iter().for_each(|each| table.remove(each));
            added.into_iter().for_each(|each| table.insert(each));
        }
        self.wide_count.fetch_add(new_wide, Relaxed);
        self.wide_count.fetch_sub(old_wide, Relaxed);
        self.exact_count.fetch_add(new.len() - new_wide, Relaxed);
        self.exact_count.fetch_sub(old.len() - old_wide, Relaxed);
    }
}
