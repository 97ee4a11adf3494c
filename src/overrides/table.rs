//! This process's copy of all overrides, which every call reads.
//!
//! Overrides are held in pages, as in the store. A page is replaced whole, so the overrides of a
//! single subject are found by its id without a lock. Wide overrides, and blocks that apply
//! everywhere, are also in a trie. Each of the two lookups is skipped while it has nothing to find.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwapOption;
use foldhash::{HashMap, HashSet};
use parking_lot::RwLock;
use smallvec::SmallVec;

use super::compose::{InForce, compose};
use super::effect::{Override, OverrideId};
use super::ended::Ended;
use super::scope::{Known, PAGES, Scope, ScopeId};
use super::trie::{Found, Trie};
use crate::model::{
    Counted, DEFAULT_MAX_HOLD, Descriptor, Entry, Intent, Millis, RateLimit, ValueDigest,
};
use crate::rules::{Rule, RuleSet};

/// An estimate can be replaced for this long after its `max_hold`.
const SETTLE_GRACE: Millis = 30_000;

pub(crate) struct Overrides {
    pages: Box<[ArcSwapOption<Page>]>,
    tries: RwLock<Tries>,
    aliases: RwLock<BTreeSet<Alias>>,
    ended: RwLock<Ended>,
    count: AtomicUsize,
    /// How many are for a single subject.
    exact_count: AtomicUsize,
    /// How many of those were set by its digests.
    by_digests_count: AtomicUsize,
    /// How many name a limit that is gone.
    orphan_count: AtomicUsize,
    /// These three save calls a lock.
    has_tries: AtomicBool,
    has_aliases: AtomicBool,
    has_ended: AtomicBool,
}

#[derive(Default)]
struct Page {
    /// In the order of their ids.
    overrides: Vec<Arc<Override>>,
    /// Where the overrides of each scope are.
    scopes: HashMap<ScopeId, Range<u32>>,
    aliases: Vec<Alias>,
    orphans: Vec<OverrideId>,
    by_digests_count: usize,
    /// The id of each single subject, by the id that its digests give. Only the admin API needs it.
    ids_by_digests: OnceLock<HashMap<ScopeId, ScopeId>>,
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
            ended: RwLock::default(),
            count: AtomicUsize::new(0),
            by_digests_count: AtomicUsize::new(0),
            exact_count: AtomicUsize::new(0),
            orphan_count: AtomicUsize::new(0),
            has_tries: AtomicBool::new(false),
            has_aliases: AtomicBool::new(false),
            has_ended: AtomicBool::new(false),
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
        if found.is_empty() {
            return None;
        }
        let in_force = compose(&found, rule, requested, can_count);
        let count = found.len();
        found.retain(|each| !in_force.has_outlasted_period(each, descriptor, now));
        if found.len() == count {
            return Some(in_force);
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
        live_and_distinct(self.find_descriptor(domain, descriptor, rule), now)
    }

    /// For a settle: the overrides with a counter of their own that may have been in force at its
    /// hold. Since then they may have ended, or another may have taken their place.
    pub(crate) fn with_own_counters(
        &self,
        domain: &[u8],
        descriptor: &Descriptor,
        rule: Option<&Rule>,
    ) -> Found {
        let mut found = Found::new();
        if self.count() > 0 {
            found = self.find_descriptor(domain, descriptor, rule);
            found.retain(|each| each.effect.own_meter().is_some());
        }
        if self.has_ended.load(Relaxed) {
            let entries = canonical(descriptor, rule);
            let ids = [&*entries, descriptor.as_sent()].map(|it| ScopeId::of_subject(domain, it));
            let known: SmallVec<[_; 4]> = known(&entries, false).collect();
            self.ended.read().find(domain, &ids, &known, &mut found);
        }
        found
    }

    /// Forgets the ended overrides that no hold can have met. Whoever keeps the table up to date
    /// calls this every second or so.
    pub(crate) fn forget_ended(&self, now: Millis, rules: Option<&RuleSet>) {
        if !self.has_ended.load(Relaxed) {
            return;
        }
        let longest_hold = || {
            let rules = rules.into_iter().flat_map(RuleSet::rules);
            let limits = rules.flat_map(|rule| &rule.limits);
            let holds = limits.map(|named| named.max_hold.millis());
            holds.fold(DEFAULT_MAX_HOLD.millis(), Millis::max) + SETTLE_GRACE
        };
        let mut ended = self.ended.write();
        ended.age(now, longest_hold);
        self.has_ended.store(!ended.is_empty(), Relaxed);
    }

    /// It may find an override twice, and those that have expired.
    fn find_descriptor(
        &self,
        domain: &[u8],
        descriptor: &Descriptor,
        rule: Option<&Rule>,
    ) -> Found {
        let entries = canonical(descriptor, rule);
        let has_digests = descriptor.by_digest.is_some();
        let mut found = Found::new();
        let mut search = |entries: &[Entry]| {
            if has_digests {
                let id = ScopeId::of_digests(domain, known(entries, true));
                for id in self.ids_with_digests(id) {
                    self.find_scope(id, &mut found);
                }
            } else if self.exact_count.load(Relaxed) > 0 {
                self.find_scope(ScopeId::of_subject(domain, entries), &mut found);
            }
            self.find_wider(domain, known(entries, has_digests), &mut found);
        };
        search(&entries);
        // A wide or hashed override from before the rules respelled its value can have no alias.
        if *entries != *descriptor.as_sent() {
            search(descriptor.as_sent());
        }
        if self.by_digests_count.load(Relaxed) > 0
            && let Some(networks) = rule.and_then(|rule| networks_of(rule, &entries))
        {
            self.find_wider(domain, known(&networks, has_digests), &mut found);
        }
        found
    }

    /// The ids under which a scope may have overrides. A new one should get the first, so that it
    /// replaces what is there whether that was set by values or by digests.
    pub(crate) fn ids_of(&self, scope: &Scope) -> Vec<ScopeId> {
        let mut ids = Vec::new();
        if scope.hashed && !scope.is_wide() {
            ids = self.ids_with_digests(scope.id());
        } else if self.by_digests_count.load(Relaxed) > 0 {
            ids = vec![scope.id(), scope.id_by_digests()];
            ids.retain(|&id| self.has_scope(id));
        }
        if !ids.contains(&scope.id()) {
            ids.push(scope.id());
        }
        ids
    }

    /// The ids of the single subjects whose digests give this id. The first use takes time in
    /// proportion to the overrides.
    pub(crate) fn ids_with_digests(&self, id: ScopeId) -> Vec<ScopeId> {
        let in_page = |page: &ArcSwapOption<Page>| {
            let page = page.load();
            page.as_ref()?.ids_by_digests().get(&id).copied()
        };
        self.pages.iter().filter_map(in_page).collect()
    }

    fn has_scope(&self, id: ScopeId) -> bool {
        let page = self.pages[id.page()].load();
        page.as_ref().is_some_and(|it| it.scopes.contains_key(&id))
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
        // No call's anchor is at hand.
        found.retain(|each| !each.has_expired(now));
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
        if let Some(page) = &*self.pages[id.page()].load() {
            found.extend(page.of_scope(id).iter().cloned());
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
        if self.count() == 0 && !self.has_ended.load(Relaxed) {
            return;
        }
        for number in 0..PAGES {
            self.replace_page(number, Vec::new(), None);
        }
        *self.ended.write() = Ended::default();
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
        self.keep_ended(&old, &new);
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
        recount(&self.by_digests_count, |page| page.by_digests_count);
        recount(&self.orphan_count, |page| page.orphans.len());
        recount(&self.count, |page| page.overrides.len());
    }

    /// Keeps the overrides of a page whose counters no override of its next version has.
    fn keep_ended(&self, old: &Page, new: &Page) {
        for each in &old.overrides {
            let meter = each.effect.own_meter();
            let is_alike = |other: &Arc<Override>| {
                other.effect.own_meter() == meter && other.effect.target() == each.effect.target()
            };
            if meter.is_some() && !new.of_scope(each.scope_id).iter().any(is_alike) {
                let mut ended = self.ended.write();
                ended.add(each);
                self.has_ended.store(true, Relaxed);
            }
        }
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
            let before = old.of_scope(each.scope_id);
            if let Some(same) = before.iter().find(|old| *old == each) {
                *each = same.clone();
            }
            page.scopes.entry(each.scope_id).or_insert(index..index).end = index + 1;
            page.by_digests_count += usize::from(each.was_set_by_digests());
            let Some(rules) = rules else { continue };
            page.aliases.extend(alias_of(each, rules));
            if each.is_orphaned(rules) {
                page.orphans.push(each.id());
            }
        }
        page.overrides = overrides;
        page
    }

    fn of_scope(&self, id: ScopeId) -> &[Arc<Override>] {
        let range = self.scopes.get(&id).cloned().unwrap_or_default();
        &self.overrides[range.start as usize..range.end as usize]
    }

    fn ids_by_digests(&self) -> &HashMap<ScopeId, ScopeId> {
        self.ids_by_digests.get_or_init(|| {
            let exact = self.overrides.iter().filter(|each| !each.scope.is_wide());
            exact
                .map(|each| (each.scope.id_by_digests(), each.scope_id))
                .collect()
        })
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
        let gone = self.overrides.iter();
        gone.filter(|each| !kept.contains(&Arc::as_ptr(each)))
            .filter(|each| each.effect.is_everywhere() || !each.is_found_by_id())
            .collect()
    }
}

fn canonical<'a>(descriptor: &'a Descriptor, rule: Option<&Rule>) -> Cow<'a, [Entry]> {
    match rule {
        Some(rule) => rule.canonical(&descriptor.entries),
        None => descriptor.entries[..].into(),
    }
}

fn known(entries: &[Entry], has_digests: bool) -> impl Iterator<Item = (&[u8], Known<'_>)> {
    entries.iter().map(move |entry| {
        let digest = has_digests.then(|| ValueDigest::parse_bytes(entry.value.expose()));
        let known = digest.flatten().map(Known::Digest);
        (
            &entry.key[..],
            known.unwrap_or(Known::Text(entry.value.expose())),
        )
    })
}

/// The entries with the network of each address that the rule reads, since lists show the digest
/// of that. `None` if it reads none.
fn networks_of(rule: &Rule, entries: &[Entry]) -> Option<Vec<Entry>> {
    let mut networks = None;
    for (index, (key, counted)) in rule.clients(entries).enumerate() {
        if let Counted::Network(network) = counted {
            let networks = networks.get_or_insert_with(|| entries.to_vec());
            networks[index] = Entry::new(key, network.to_string());
        }
    }
    networks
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
    use crate::model::{Algorithm, Align, Entry, Hashed, Meter, Window};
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
                    stored.scope = stored.scope.with_hashed_values(Hashed::ALL);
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
