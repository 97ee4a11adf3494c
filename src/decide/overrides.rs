//! Limits that an operator set for single subjects. They beat the rules and a request's own `limit`.
//!
//! The table is cut into pages that are replaced whole, so a reader takes no lock and a change copies one page.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use arc_swap::ArcSwapOption;
use foldhash::HashMap;
use sha2::{Digest, Sha256};

use crate::model::{Entry, Millis, RateLimit};
use crate::store::Clock;

/// Part of the stored layout, as is [`SubjectId::of`].
pub(crate) const PAGES: usize = 1024;

/// A subject's digest. It is cryptographic because clients choose their values, and must not be able to pick one
/// that shares another's override.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct SubjectId(u128);

impl SubjectId {
    pub(crate) fn of(domain: &[u8], entries: &[Entry]) -> Self {
        let mut hasher = Sha256::new();
        for text in std::iter::once(domain).chain(entries.iter().flat_map(|entry| [&entry.key[..], &entry.value])) {
            hasher.update((text.len() as u32).to_be_bytes());
            hasher.update(text);
        }
        Self(hasher.finalize()[..16].iter().fold(0, |id, byte| id << 8 | u128::from(*byte)))
    }

    /// Pages are in the order of their ids.
    pub(crate) fn page(self) -> usize {
        (self.0 >> (u128::BITS - PAGES.ilog2())) as usize
    }
}

impl fmt::Display for SubjectId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

impl FromStr for SubjectId {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        u128::from_str_radix(text, 16).ok().filter(|_| text.len() == 32).map(Self).ok_or("must be 32 hex digits")
    }
}

/// Each subject's limit, and when it lapses.
pub(crate) type Page = HashMap<SubjectId, (RateLimit, Option<Millis>)>;

pub(crate) struct Overrides {
    pages: Box<[ArcSwapOption<Page>]>,
    count: AtomicUsize,
}

impl Default for Overrides {
    fn default() -> Self {
        Self { pages: (0..PAGES).map(|_| ArcSwapOption::empty()).collect(), count: AtomicUsize::new(0) }
    }
}

impl Overrides {
    /// Runs for every descriptor of every call.
    pub(crate) fn get(&self, domain: &[u8], entries: &[Entry]) -> Option<RateLimit> {
        if self.count() == 0 {
            return None;
        }
        let id = SubjectId::of(domain, entries);
        let (limit, expiry) = *self.pages[id.page()].load().as_ref()?.get(&id)?;
        expiry.is_none_or(|expiry| Clock::default().now() < expiry).then_some(limit)
    }

    pub(crate) fn count(&self) -> usize {
        self.count.load(Relaxed)
    }

    pub(crate) fn replace(&self, number: usize, page: Page) {
        self.count.fetch_add(page.len(), Relaxed);
        let old = self.pages[number].swap((!page.is_empty()).then(|| Arc::new(page)));
        self.count.fetch_sub(old.map_or(0, |old| old.len()), Relaxed);
    }
}
