//! This process's copy of all overrides, which every call reads.
//!
//! Overrides are held in pages, as in the store. A page is replaced whole, so the overrides of a
//! single subject are found by its id without a lock. Wide overrides, and blocks that apply
//! everywhere, are also in a trie. Each of the two lookups is skipped while it has nothing to find.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use arc_swap::ArcSwapOption;
use foldhash::{HashMap, HashSet};
use parking_lot::RwLock;
use smallvec::SmallVec;

use super::compose::{InForce, compose};
use super::effect::{Override, OverrideId};
use super::scope::{Known, PAGES, Scope, ScopeId};
use super::trie::{Found, Trie};
use crate::model::{Descriptor, Entry, Intent, Millis, RateLimit};
use crate::rules::{Rule, RuleSet};

pub(crate) struct Overrides {
    pages: Box<[ArcSwapOption<Page>]>,
    tries: RwLock<Tries>,
    aliases: RwLock<BTreeSet<Alias>>,
    count: AtomicUsize,
    /// How many are for a single subject.
    exact_count: AtomicUsize,
    /// How many name a limit that is gone.
    orphan_count: AtomicUsize,
    /// These two save calls a lock.
    has_tries: AtomicBool,
    has_aliases: AtomicBool,
}

#[derive(Default)]
struct Page {
    /// In the order of their ids.
    overrides: Vec<Arc<Override>>,
    /// Where the overrides of each scope are.
    scopes: HashMap<ScopeId, Range<u32>>,
    aliases: Vec<Alias>,
    orphans: Vec<OverrideId>,
}

#[derive(Default)]
struct Tries {
    wide: Trie,
    everywhere: Trie,
}

/// A subject that the rules now spell differently from when its overrides were set, such as `Ann`
/// before `normalize` made it `ann`. Stored ids cannot change, so today's id points to them.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Alias {
    today: ScopeId,
    stored: ScopeId,
}

impl Default for Overrides {
    fn default() -> Self {
        Self {
            pages: (0..PAGES).map(|_| ArcSwapOption::empty()).collect(),
            tries: RwLock::default(),
            aliases: RwLock::default(),
            count: AtomicUsize::new(0),
            exact_count: AtomicUsize::new(0),
            orphan_count: AtomicUsize::new(0),
            has_tries: AtomicBool::new(false),
            has_aliases: AtomicBool::new(false),
        }
    }
}

impl Overrides {
    /// What applies to a descriptor, or `None` if no override covers it. It runs for every
    /// descriptor of every call. The last two arguments are those of [`compose`].
    pub(crate) fn in_force(
        &self,
        domain: &[u8],
        descriptor: &Descriptor,
        rule: Option<&Rule>,
        now: Millis,
        requested: Option<RateLimit>,
        can_count: &dyn Fn(&RateLimit) -> bool,
    ) -> Option<InForce> {
        if self.count() == 0 {
            return None;
        }
        let mut found = self.covering_descriptor(domain, descriptor, rule, now);
        if matches!(descriptor.intent, Intent::Settle(_) | Intent::Release(_)) {
            // A settle is for work that is done, which nothing can deny.
            found.retain(|each| !each.effect.denies_everything());
        }
        (!found.is_empty()).then(|| compose(&found, rule, requested, can_count))
    }

    /// The live overrides that cover a descriptor.
    pub(crate) fn covering_descriptor(
        &self,
        domain: &[u8],
        descriptor: &Descriptor,
        rule: Option<&Rule>,
        now: Millis,
    ) -> Found {
        let entries = match rule {
            Some(rule) => rule.canonical(&descriptor.entries),
            None => descriptor.entries[..].into(),
        };
        let mut found = Found::new();
        let mut search = |entries: &[Entry]| {
            if self.exact_count.load(Relaxed) > 0 {
                self.find_scope(ScopeId::of_subject(domain, entries), &mut found);
            }
            let known = entries
                .iter()
                .map(|entry| (&entry.key[..], Known::Text(&entry.value)));
            self.find_wider(domain, known, &mut found);
        };
        search(&entries);
        // A wide or hashed override from before the rules respelled its value can have no alias.
        if *entries != *descriptor.as_sent() {
            search(descriptor.as_sent());
        }
        live_and_distinct(found, now)
    }

    /// The live overrides that cover all of a scope. `id` is the scope's own.
    pub(crate) fn covering_scope(&self, id: ScopeId, scope: &Scope, now: Millis) -> Found {
        self.covering(scope.domain.as_bytes(), &[id], scope.known(), now)
    }

    /// The live overrides of the scopes with these ids, and the wider ones that cover the entries.
    pub(crate) fn covering<'a>(
        &self,
        domain: &[u8],
        ids: &[ScopeId],
        entries: impl Iterator<Item = (&'a [u8], Known<'a>)>,
        now: Millis,
    ) -> Found {
        let mut found = Found::new();
        for &id in ids {
            self.find_scope(id, &mut found);
        }
        self.find_wider(domain, entries, &mut found);
        live_and_distinct(found, now)
    }

    fn find_wider<'a>(
        &self,
        domain: &[u8],
        entries: impl Iterator<Item = (&'a [u8], Known<'a>)>,
        found: &mut Found,
    ) {
        if self.has_tries.load(Relaxed) {
            let entries: SmallVec<[_; 4]> = entries.collect();
            let tries = self.tries.read();
            tries.wide.find_matching(domain, &entries, found);
            tries.everywhere.find_contained(domain, &entries, found);
        }
    }

    /// The live overrides that were set for exactly this scope, under any of its spellings.
    pub(crate) fn of_scope(&self, id: ScopeId, now: Millis) -> Found {
        let mut found = Found::new();
        self.find_scope(id, &mut found);
        found.retain(|each| each.is_live(now));
        found
    }

    fn find_scope(&self, id: ScopeId, found: &mut Found) {
        self.find_stored(id, found);
        if self.has_aliases.load(Relaxed) {
            let first = Alias {
                today: id,
                stored: ScopeId::default(),
            };
            for alias in self
                .aliases
                .read()
                .range(first..)
                .take_while(|it| it.today == id)
            {
                self.find_stored(alias.stored, found);
            }
        }
    }

    fn find_stored(&self, id: ScopeId, found: &mut Found) {
        if let Some(page) = &*self.pages[id.page()].load()
            && let Some(range) = page.scopes.get(&id)
        {
            found.extend(
                page.overrides[range.start as usize..range.end as usize]
                    .iter()
                    .cloned(),
            );
        }
    }

    pub(crate) fn get(&self, id: OverrideId, now: Millis) -> Option<Arc<Override>> {
        self.of_scope(id.scope, now)
            .into_iter()
            .find(|each| each.id() == id)
    }

    /// The live overrides in the order of their ids, from just after `after`.
    pub(crate) fn list(
        &self,
        after: Option<OverrideId>,
        now: Millis,
    ) -> impl Iterator<Item = Arc<Override>> {
        let first_page = after.map_or(0, |id| id.scope.page());
        let all = (first_page..PAGES).flat_map(|number| self.page(number));
        all.skip_while(move |each| Some(each.id()) <= after)
            .filter(move |each| each.is_live(now))
    }

    pub(super) fn page(&self, number: usize) -> Vec<Arc<Override>> {
        let page = self.pages[number].load();
        page.as_ref()
            .map(|page| page.overrides.clone())
            .unwrap_or_default()
    }

    pub(crate) fn count(&self) -> usize {
        self.count.load(Relaxed)
    }

    /// How many overrides name a limit that is gone.
    pub(crate) fn orphan_count(&self) -> usize {
        self.orphan_count.load(Relaxed)
    }

    pub(super) fn first_orphan(&self) -> Option<OverrideId> {
        self.pages
            .iter()
            .find_map(|page| page.load().as_ref()?.orphans.first().copied())
    }

    /// Sets overrides in a table that follows no store. Each replaces any that has its id.
    pub(crate) fn insert(
        &self,
        added: impl IntoIterator<Item = Override>,
        rules: Option<&RuleSet>,
    ) {
        let mut pages = BTreeMap::<usize, BTreeMap<OverrideId, Arc<Override>>>::new();
        for each in added {
            let number = each.scope_id.page();
            let held = || {
                self.page(number)
                    .into_iter()
                    .map(|old| (old.id(), old))
                    .collect()
            };
            pages
                .entry(number)
                .or_insert_with(held)
                .insert(each.id(), Arc::new(each));
        }
        for (number, overrides) in pages {
            self.replace_page(number, overrides.into_values().collect(), rules);
        }
    }

    #[cfg(test)]
    pub(crate) fn remove_scope(&self, id: ScopeId) {
        let mut overrides = self.page(id.page());
        overrides.retain(|each| each.scope_id != id);
        self.replace_page(id.page(), overrides, None);
    }

    /// Empties a table that follows no store.
    pub(crate) fn clear(&self) {
        if self.count() == 0 {
            return;
        }
        for number in 0..PAGES {
            self.replace_page(number, Vec::new(), None);
        }
    }

    /// `overrides` must be in the order of their ids. Calls for one page must not overlap.
    pub(super) fn replace_page(
        &self,
        number: usize,
        overrides: Vec<Arc<Override>>,
        rules: Option<&RuleSet>,
    ) {
        let old = self.pages[number].load_full().unwrap_or_default();
        let new = Arc::new(Page::new(overrides, &old, rules));
        self.pages[number].store((!new.overrides.is_empty()).then(|| new.clone()));
        self.update_tries(&old, &new);
        if old.aliases != new.aliases {
            let mut aliases = self.aliases.write();
            for alias in &old.aliases {
                aliases.remove(alias);
            }
            aliases.extend(&new.aliases);
            self.has_aliases.store(!aliases.is_empty(), Relaxed);
        }
        // Adding first keeps a count from passing through 0, at which calls would skip a lookup.
        let recount = |count: &AtomicUsize, of: fn(&Page) -> usize| {
            count.fetch_add(of(&new), Relaxed);
            count.fetch_sub(of(&old), Relaxed);
        };
        recount(&self.exact_count, Page::exact_count);
        recount(&self.orphan_count, |page| page.orphans.len());
        recount(&self.count, |page| page.overrides.len());
    }

    fn update_tries(&self, old: &Page, new: &Page) {
        let removed = old.trie_members_not_in(new);
        let added = new.trie_members_not_in(old);
        if removed.is_empty() && added.is_empty() {
            return;
        }
        let mut tries = self.tries.write();
        for each in removed {
            tries.of(each).remove(each);
        }
        for each in added {
            tries.of(each).insert(each);
        }
        self.has_tries.store(
            !tries.wide.is_empty() || !tries.everywhere.is_empty(),
            Relaxed,
        );
    }
}

impl Tries {
    fn of(&mut self, member: &Override) -> &mut Trie {
        if member.effect.is_everywhere() {
            &mut self.everywhere
        } else {
            &mut self.wide
        }
    }
}

impl Page {
    fn new(mut overrides: Vec<Arc<Override>>, old: &Self, rules: Option<&RuleSet>) -> Self {
        overrides.shrink_to_fit();
        let mut page = Self::default();
        for (index, each) in (0..).zip(&mut overrides) {
            // An unchanged override keeps its allocation, so that the tries need no change.
            let range = old.scopes.get(&each.scope_id).cloned().unwrap_or_default();
            let before = &old.overrides[range.start as usize..range.end as usize];
            if let Some(same) = before.iter().find(|old| *old == each) {
                *each = same.clone();
            }
            page.scopes.entry(each.scope_id).or_insert(index..index).end = index + 1;
            let Some(rules) = rules else { continue };
            page.aliases.extend(alias_of(each, rules));
            if each.is_orphaned(rules) {
                page.orphans.push(each.id());
            }
        }
        page.overrides = overrides;
        page
    }

    fn exact_count(&self) -> usize {
        self.overrides
            .iter()
            .filter(|each| !each.scope.is_wide())
            .count()
    }

    /// Its overrides that belong in a trie, and that the other page does not have.
    fn trie_members_not_in(&self, other: &Self) -> Vec<&Arc<Override>> {
        let kept: HashSet<_> = other.overrides.iter().map(Arc::as_ptr).collect();
        let is_member = |each: &Override| each.scope.is_wide() || each.effect.is_everywhere();
        let members = self.overrides.iter().filter(|each| is_member(each));
        members
            .filter(|each| !kept.contains(&Arc::as_ptr(each)))
            .collect()
    }
}

fn alias_of(stored: &Override, rules: &RuleSet) -> Option<Alias> {
    let domain = stored.scope.domain.as_bytes();
    let entries = stored.scope.subject()?;
    let today = rules.subject(domain, &entries);
    (today != entries).then(|| Alias {
        today: ScopeId::of_subject(domain, &today),
        stored: stored.scope_id,
    })
}

/// One override may have been found in two ways, and a top-up must be added once.
fn live_and_distinct(mut found: Found, now: Millis) -> Found {
    found.retain(|each| each.is_live(now));
    found.sort_unstable_by_key(|each| (each.revision, Arc::as_ptr(each)));
    found.dedup_by(|one, other| Arc::ptr_eq(one, other));
    found
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use fastrand::Rng;

    use super::*;
    use crate::model::{Algorithm, Align, Entry, Meter, Window};
    use crate::overrides::{Cover, Effect};

    const KEYS: [&str; 2] = ["a", "b"];
    const VALUES: [&str; 6] = [
        "x",
        "10.0.0.1",
        "10.0.1.1",
        "10.1.0.1",
        "11.0.0.1",
        "2001:db8::1",
    ];
    const RANGES: [&str; 6] = [
        "10.0.0.1/32",
        "10.0.0.0/24",
        "10.0.0.0/16",
        "10.0.0.0/8",
        "0.0.0.0/0",
        "2001:db8::/32",
    ];
    const NOW: Millis = 5;

    fn random_override(random: &mut Rng) -> Override {
        let mut entries = Vec::new();
        for _ in 0..random.u8(1..=3) {
            let cover = match random.u8(..3) {
                0 => Cover::Value(random.choice(VALUES).unwrap().into()),
                1 => Cover::Range(random.choice(RANGES).unwrap().parse().unwrap()),
                _ => Cover::Any,
            };
            entries.push((random.choice(KEYS).unwrap().to_owned(), cover));
        }
        let meter = Meter {
            algorithm: Algorithm::FixedWindow,
            window: Window::of_seconds(86_400, Align::Epoch).unwrap(),
        };
        let effect = match random.u8(..20) {
            0 => Effect::Block {
                meter,
                everywhere: true,
            },
            _ => Effect::Shadow,
        };
        Override {
            expires_at: random.choice([None, Some(NOW), Some(NOW + 1)]).unwrap(),
            revision: random.u64(..),
            ..Override::new(Scope::new("d".into(), entries), effect, 0)
        }
    }

    /// What the docs say, with no index.
    fn covers(candidate: &Override, subject: &[(&str, &str)]) -> bool {
        let fits = |(key, cover): &(String, Cover), &(asked, value): &(&str, &str)| match cover {
            _ if key != asked => false,
            Cover::Value(own) => own == value,
            Cover::Range(range) => value.parse::<IpAddr>().is_ok_and(|it| range.contains(&it)),
            Cover::Any => true,
        };
        let entries = &candidate.scope.entries;
        if candidate.effect.is_everywhere() {
            entries
                .iter()
                .all(|entry| subject.iter().any(|asked| fits(entry, asked)))
        } else {
            entries.len() == subject.len()
                && entries
                    .iter()
                    .zip(subject)
                    .all(|(entry, asked)| fits(entry, asked))
        }
    }

    #[test]
    fn every_live_override_that_covers_a_subject_is_found_once_as_others_come_and_go() {
        let mut random = Rng::with_seed(1);
        let table = Overrides::default();
        let mut held = BTreeMap::<OverrideId, Override>::new();
        let mut with_several = 0;
        for _ in 0..1500 {
            if held.len() > 150 && random.bool() {
                let id = *random.choice(held.keys()).unwrap();
                held.remove(&id);
                let mut page = table.page(id.scope.page());
                page.retain(|each| each.id() != id);
                table.replace_page(id.scope.page(), page, None);
            } else {
                let new = random_override(&mut random);
                let mut stored = new.clone();
                if random.bool() {
                    stored.scope = stored.scope.with_hashed_values();
                }
                table.insert([stored], None);
                held.insert(new.id(), new);
            }
            assert_eq!(table.count(), held.len());

            let mut subject = Vec::new();
            for _ in 0..random.u8(1..=3) {
                subject.push((random.choice(KEYS).unwrap(), random.choice(VALUES).unwrap()));
            }
            let expected = held
                .values()
                .filter(|it| it.is_live(NOW) && covers(it, &subject));
            let expected: Vec<_> = expected.map(Override::id).collect();
            let entries = subject
                .iter()
                .map(|(key, value)| Entry::new(key, value))
                .collect();
            let descriptor = Descriptor::new(entries, Intent::Charge, 1);
            let found = table.covering_descriptor(b"d", &descriptor, None, NOW);
            let mut found: Vec<_> = found.iter().map(|each| each.id()).collect();
            found.sort();
            assert_eq!(found, expected, "{subject:?}");
            assert!(
                table
                    .covering_descriptor(b"other", &descriptor, None, NOW)
                    .is_empty()
            );
            with_several += usize::from(found.len() > 1);
        }
        assert!(with_several > 500, "{with_several}");

        table.clear();
        assert_eq!(table.count(), 0);
        assert!(!table.has_tries.load(Relaxed));
    }
}
