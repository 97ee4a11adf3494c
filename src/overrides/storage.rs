//! Keeps overrides in the store, so that every replica has them and they outlast a restart.
//!
//! The store holds 1,024 pages of overrides, and an index with a random tag for each page. A
//! writer edits a page and then announces that, by giving it a new tag. Every replica polls the
//! index and rereads the pages whose tag has changed. Calls read only the process's own table.
//!
//! Each replica also remembers every page, and writes back what the store has lost of it.
//!
//! This module makes changes, and [`sync`] does the polling. [`page`] turns a page's lines into
//! overrides and back, [`mod@format`] is one line, [`tombstones`] are what removals leave, and
//! [`backend`] is the store.

mod backend;
mod format;
#[cfg(test)]
mod loss_tests;
mod page;
mod sync;
#[cfg(test)]
mod tests;
mod tombstones;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;

pub(crate) use backend::{Backend, MemoryBackend, SharedBackend};
pub(crate) use format::{Terms, from_json, to_json};

use super::scope::PAGES;
use super::{Effect, Override, OverrideId, Overrides, ScopeId};
use crate::model::Millis;
use crate::rules::RuleSet;
use crate::store::StoreError;
use crate::store::sets::Edit;
use page::{Page, Remembered};

pub(crate) const MAX_OVERRIDES: usize = 100_000;
/// Enough to hide the round trips, and few enough not to hold up the store's other callers.
const PAGES_AT_ONCE: usize = 16;
/// The time in which a change reaches every replica.
const PROPAGATION: Duration = Duration::from_secs(2);

/// The process whose calls the overrides apply to.
pub(crate) trait Replica: Send + Sync {
    fn overrides(&self) -> &Overrides;

    /// Calls `visit` once, with the rules in force if there are any yet.
    fn with_rules(&self, visit: &mut dyn FnMut(Option<&RuleSet>));

    fn now(&self) -> Millis;

    fn store_may_evict(&self) -> bool;

    /// The store has lost changes to overrides, and this many are back in it.
    fn report_loss(&self, restored: usize);
}

pub(crate) struct OverrideStore {
    replica: Arc<dyn Replica>,
    /// Or why the store cannot hold overrides.
    backend: Result<Box<dyn Backend>, &'static str>,
    pages: Box<[PageState]>,
    /// `--restore`.
    restores: bool,
    /// How many lost changes were written back, if a loss was found since the last report.
    unreported_loss: Mutex<Option<usize>>,
    /// New overrides that are on their way to the store. They count against the limit.
    reserved: AtomicUsize,
    /// Held while a set is replaced.
    set_lock: tokio::sync::Mutex<()>,
    /// Why this process's table may be out of date.
    sync_error: Mutex<Option<String>>,
}

#[derive(Default)]
struct PageState {
    /// Held from reading the page to installing it, so that an older read never replaces a newer.
    remembered: tokio::sync::Mutex<Remembered>,
    /// Whether anything is remembered, so that the store should have the page.
    is_used: AtomicBool,
    /// The next poll must read the page, whatever its tag says.
    is_due: AtomicBool,
    /// When the first of its overrides ends. The lock also guards the page in the table.
    first_expiry: Mutex<Option<Millis>>,
    /// This process may have edited the page without giving it a new tag.
    unannounced: AtomicBool,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum ChangeError {
    #[error("{0}")]
    Unsupported(&'static str),
    #[error("there can be at most {MAX_OVERRIDES} overrides; delete some first")]
    Full,
    #[error("{}", conflict_text(*expected, *found))]
    Conflict { expected: u64, found: u64 },
    #[error("this replica may not have the latest overrides: {0}")]
    OutOfDate(String),
    #[error("the store failed, and nothing was changed: {0}")]
    NotMade(StoreError),
    #[error("the store failed, and the change may or may not have been made; send it again: {0}")]
    PerhapsMade(StoreError),
}

fn conflict_text(expected: u64, found: u64) -> String {
    let what = match (expected, found) {
        (0, _) => format!("such an override was set meanwhile, with revision {found}"),
        (_, 0) => "the override has expired or was removed meanwhile".into(),
        _ => format!("the override was changed meanwhile, to revision {found}"),
    };
    format!("{what}, so nothing was changed")
}

/// The result of setting an override.
#[derive(Debug)]
pub(crate) enum Saved {
    Set {
        new: Arc<Override>,
        replaced: Option<Arc<Override>>,
    },
    /// A top-up with that reference was added before, so nothing has changed.
    Repeated(Arc<Override>),
}

/// Which override to remove.
#[derive(Clone, Copy)]
pub(crate) enum Selection {
    Id(OverrideId),
    NewestOf(ScopeId),
}

/// What replacing a set does.
#[derive(Debug, Default)]
pub(crate) struct Difference {
    pub added: Vec<Arc<Override>>,
    /// Each as it was, and as it is afterwards.
    pub changed: Vec<(Arc<Override>, Arc<Override>)>,
    pub removed: Vec<Arc<Override>>,
    pub unchanged: usize,
}

/// How many overrides of an import met each end.
#[derive(Debug, Default)]
pub(crate) struct Imported {
    pub set: u64,
    /// Those of `set` that replaced none.
    pub added: u64,
    /// The store has them already, or has a later change.
    pub kept: u64,
    pub ended: u64,
}

/// Room for new overrides, until it is dropped.
struct Reservation<'a> {
    reserved: &'a AtomicUsize,
    count: usize,
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.reserved.fetch_sub(self.count, Relaxed);
    }
}

/// Each change applies in this process by the time it returns. Its future must be run to its end.
///
/// `expected` is the revision that the override must have, with 0 for no override.
impl OverrideStore {
    pub(crate) fn new(
        replica: Arc<dyn Replica>,
        backend: Result<Box<dyn Backend>, &'static str>,
        restores: bool,
    ) -> Arc<Self> {
        let sync_error = backend
            .is_ok()
            .then(|| "the overrides are still being read; try again in a moment".into());
        Arc::new(Self {
            replica,
            backend,
            pages: (0..PAGES).map(|_| PageState::default()).collect(),
            restores,
            unreported_loss: Mutex::default(),
            reserved: AtomicUsize::new(0),
            set_lock: tokio::sync::Mutex::default(),
            sync_error: Mutex::new(sync_error),
        })
    }

    pub(crate) fn table(&self) -> &Overrides {
        self.replica.overrides()
    }

    /// Why an override would not outlast this process, if so.
    pub(crate) fn impermanence(&self) -> Option<&'static str> {
        match &self.backend {
            Ok(backend) => backend.impermanence(),
            Err(reason) => Some(reason),
        }
    }

    pub(crate) fn sync_error(&self) -> Option<String> {
        self.sync_error.lock().clone()
    }

    /// Sets an override, in place of any that has its id.
    pub(crate) async fn set(
        &self,
        new: Override,
        expected: Option<u64>,
    ) -> Result<Saved, ChangeError> {
        let mut reservation = None;
        let change = |page: &mut Page| {
            let old = page.get(new.id()).cloned();
            if let Some(old) = &old
                && matches!(old.effect, Effect::Add(_))
            {
                return Ok(Saved::Repeated(old.clone()));
            }
            check_revision(old.as_deref(), expected)?;
            reservation = Some(self.reserve(usize::from(old.is_none()))?);
            Ok(Saved::Set {
                new: page.set(new.clone()),
                replaced: old,
            })
        };
        self.change_page(new.scope_id, change).await
    }

    /// Replaces an override by a new form of itself, unless it has changed since it was read.
    pub(crate) async fn amend(&self, amended: Override) -> Result<(), ChangeError> {
        let change = |page: &mut Page| {
            let old = page.get(amended.id());
            if old.is_some_and(|old| old.revision == amended.revision) {
                page.set(amended.clone());
            }
            Ok(())
        };
        self.change_page(amended.scope_id, change).await
    }

    /// Returns the override that was removed, if there was one.
    pub(crate) async fn remove(
        &self,
        selection: Selection,
        expected: Option<u64>,
    ) -> Result<Option<Arc<Override>>, ChangeError> {
        let (Selection::Id(OverrideId { scope, .. }) | Selection::NewestOf(scope)) = selection;
        let change = |page: &mut Page| {
            let of_scope = page.live().filter(|each| each.scope_id == scope);
            let selected = of_scope.filter(|each| match selection {
                Selection::Id(id) => each.id() == id,
                Selection::NewestOf(_) => true,
            });
            let old = selected.max_by_key(|each| each.recency()).cloned();
            check_revision(old.as_deref(), expected)?;
            Ok(old.and_then(|old| page.remove(old.id())))
        };
        self.change_page(scope, change).await
    }

    /// Makes the set of this name hold just `members`, which have that name and distinct ids.
    ///
    /// A scope's new and old members are swapped in one edit of its page. Members whose scope is
    /// no longer listed go last, since a new member on another page may take over their subjects.
    pub(crate) async fn replace_set(
        &self,
        name: &str,
        members: Vec<Override>,
        dry_run: bool,
    ) -> Result<Difference, ChangeError> {
        let backend = self.backend()?;
        let _lock = self.set_lock.lock().await;
        let is_member = |each: &Override| each.set.as_deref() == Some(name);
        let known = self
            .table()
            .list(None, self.replica.now())
            .filter(|each| is_member(each))
            .count();
        let _reservation = self.reserve(members.len().saturating_sub(known))?;
        if !dry_run {
            // As in `change_page`, this shows that the index can be written.
            backend
                .announce(vec![0])
                .await
                .map_err(ChangeError::NotMade)?;
        }

        let mut listed = BTreeMap::<usize, Vec<Override>>::new();
        for member in members {
            listed
                .entry(member.scope_id.page())
                .or_default()
                .push(member);
        }
        let mut difference = Difference::default();
        let mut left_over = BTreeMap::<usize, Vec<OverrideId>>::new();
        let update = |number: usize, page: &mut Page| {
            let members = listed.remove(&number).unwrap_or_default();
            let scopes: BTreeSet<_> = members.iter().map(|member| member.scope_id).collect();
            let old = page.live().filter(|each| is_member(each));
            let mut old: BTreeMap<_, _> = old.map(|each| (each.id(), each.clone())).collect();
            for member in members {
                if page.repeats_top_up(member.id()) {
                    old.remove(&member.id());
                    difference.unchanged += 1;
                    continue;
                }
                match old.remove(&member.id()) {
                    Some(old) if old.is_equivalent_to(&member) => difference.unchanged += 1,
                    Some(old) => difference.changed.push((old, page.set(member))),
                    None => difference.added.push(page.set(member)),
                }
            }
            for (id, unlisted) in old {
                difference.removed.push(unlisted);
                if scopes.contains(&id.scope) {
                    page.remove(id);
                } else {
                    left_over.entry(number).or_default().push(id);
                }
            }
        };
        self.change_pages((0..PAGES).collect(), dry_run, update)
            .await?;
        if dry_run || left_over.is_empty() {
            return Ok(difference);
        }

        let mut moved = difference.added.iter().chain(&difference.removed);
        let may_overlap = moved.any(|each| each.scope.is_wide() || each.effect.is_everywhere());
        if may_overlap && !difference.added.is_empty() && backend.impermanence().is_none() {
            tokio::time::sleep(PROPAGATION).await;
        }
        let remove = |number: usize, page: &mut Page| {
            for &id in left_over.get(&number).into_iter().flatten() {
                page.remove(id);
            }
        };
        self.change_pages(left_over.keys().copied().collect(), false, remove)
            .await?;
        Ok(difference)
    }

    /// Every override, with the top-ups that have ended and are still remembered.
    pub(crate) async fn all(&self) -> Result<Vec<Arc<Override>>, ChangeError> {
        if let Some(cause) = self.sync_error() {
            return Err(ChangeError::OutOfDate(cause));
        }
        let mut all = Vec::new();
        for page in &self.pages {
            all.extend_from_slice(&page.remembered.lock().await.overrides);
        }
        Ok(all)
    }

    /// Sets each override, unless the store has one with its id that was set no earlier.
    pub(crate) async fn import(
        &self,
        overrides: Vec<Override>,
        dry_run: bool,
    ) -> Result<Imported, ChangeError> {
        self.backend()?;
        let now = self.replica.now();
        let is_new = |it: &&Override| it.is_live(now) && self.table().get(it.id(), now).is_none();
        let _reservation = self.reserve(overrides.iter().filter(is_new).count())?;
        let mut imported = Imported::default();
        let mut by_page = BTreeMap::<usize, Vec<Override>>::new();
        for each in overrides {
            if page::has_ended(&each, now) {
                imported.ended += 1;
            } else {
                by_page.entry(each.scope_id.page()).or_default().push(each);
            }
        }
        let numbers = by_page.keys().copied().collect();
        let update = |number: usize, page: &mut Page| {
            for each in by_page.remove(&number).unwrap_or_default() {
                let old = page.get(each.id());
                if old.is_some_and(|old| old.set_at >= each.set_at) {
                    imported.kept += 1;
                    continue;
                }
                imported.set += 1;
                imported.added += u64::from(old.is_none() && each.is_live(now));
                page.set(each);
            }
        };
        self.change_pages(numbers, dry_run, update).await?;
        Ok(imported)
    }

    fn backend(&self) -> Result<&dyn Backend, ChangeError> {
        self.backend
            .as_deref()
            .map_err(|reason| ChangeError::Unsupported(reason))
    }

    fn reserve(&self, count: usize) -> Result<Reservation<'_>, ChangeError> {
        let by_others = self.reserved.fetch_add(count, Relaxed);
        let reservation = Reservation {
            reserved: &self.reserved,
            count,
        };
        if count > 0 && self.table().count() + by_others + count > MAX_OVERRIDES {
            return Err(ChangeError::Full);
        }
        Ok(reservation)
    }

    /// Reads a scope's page, lets `change` change it, and stores the result.
    async fn change_page<T>(
        &self,
        scope: ScopeId,
        change: impl FnOnce(&mut Page) -> Result<T, ChangeError>,
    ) -> Result<T, ChangeError> {
        let backend = self.backend()?;
        let number = scope.page();
        let mut remembered = self.pages[number].remembered.lock().await;
        let mut page = self
            .read(backend, number, &mut remembered)
            .await
            .map_err(ChangeError::NotMade)?;
        let result = change(&mut page)?;
        if page.is_changed() {
            // If the index is out of reach, no other replica could learn of the change.
            backend
                .announce(vec![number])
                .await
                .map_err(ChangeError::NotMade)?;
            self.write(backend, number, &page, &mut remembered)
                .await
                .map_err(ChangeError::PerhapsMade)?;
            self.announce(backend, vec![number])
                .await
                .map_err(ChangeError::PerhapsMade)?;
        }
        Ok(result)
    }

    /// The same for many pages, which are announced together.
    async fn change_pages(
        &self,
        numbers: Vec<usize>,
        dry_run: bool,
        change: impl FnMut(usize, &mut Page),
    ) -> Result<(), ChangeError> {
        let backend = self.backend()?;
        let change = &Mutex::new(change);
        let updates = stream::iter(numbers).map(|number| async move {
            let mut remembered = self.pages[number].remembered.lock().await;
            let mut page = self.read(backend, number, &mut remembered).await?;
            change.lock()(number, &mut page);
            if dry_run || !page.is_changed() {
                return Ok(None);
            }
            self.write(backend, number, &page, &mut remembered).await?;
            Ok(Some(number))
        });
        let failure = if dry_run {
            ChangeError::NotMade
        } else {
            ChangeError::PerhapsMade
        };
        let mut updates = updates.buffer_unordered(PAGES_AT_ONCE);
        let mut written = Vec::new();
        while let Some(update) = updates.next().await {
            // After a failure, the next poll announces the pages that were written.
            written.extend(update.map_err(failure)?);
            // This thread also accepts connections.
            tokio::task::yield_now().await;
        }
        if written.is_empty() {
            return Ok(());
        }
        self.announce(backend, written).await.map_err(failure)
    }

    /// Reads a page, merges in what is remembered of it, and brings the table up to date.
    async fn read(
        &self,
        backend: &dyn Backend,
        number: usize,
        remembered: &mut Remembered,
    ) -> Result<Page, StoreError> {
        let lines = backend.page(number).await?;
        let has_copies = backend.impermanence().is_none();
        let mut page = Page::decode(number, lines, self.replica.now(), has_copies);
        page.recall(remembered, self.restores);
        page.tidy(remembered);
        self.replica.with_rules(&mut |rules| {
            if let Some(rules) = rules {
                page.hide_secrets(rules);
            }
        });
        if page.lost() > 0 {
            self.unreported_loss.lock().get_or_insert(0);
            self.pages[number].is_due.store(true, Relaxed);
        }
        self.adopt(number, &page, remembered);
        Ok(page)
    }

    /// Stores a page that was changed. The caller announces it afterwards.
    async fn write(
        &self,
        backend: &dyn Backend,
        number: usize,
        page: &Page,
        remembered: &mut Remembered,
    ) -> Result<(), StoreError> {
        self.write_news(backend, number, page, page.edit()).await?;
        self.adopt(number, page, remembered);
        Ok(())
    }

    /// Makes an edit that the other replicas must hear of. The caller holds the page's lock.
    async fn write_news(
        &self,
        backend: &dyn Backend,
        number: usize,
        page: &Page,
        edit: Edit,
    ) -> Result<(), StoreError> {
        let state = &self.pages[number];
        // Even a write that fails or is dropped may have reached the store.
        state.unannounced.store(true, Relaxed);
        // If the store loses both the edit and its tag, the index shows nothing of that.
        state.is_due.store(true, Relaxed);
        let outcome = backend.edit(number, page.complete(edit)).await;
        state.unannounced.store(true, Relaxed);
        outcome?;
        if self.restores && page.lost() > 0 {
            *self.unreported_loss.lock().get_or_insert(0) += page.lost();
        }
        Ok(())
    }

    /// Remembers a page, and puts its overrides in force.
    fn adopt(&self, number: usize, page: &Page, remembered: &mut Remembered) {
        *remembered = page.remembered();
        let is_used = !remembered.is_empty();
        self.pages[number].is_used.store(is_used, Relaxed);
        self.install(number, |_| page.live().cloned().collect());
    }

    /// If this fails, each poll tries again.
    async fn announce(&self, backend: &dyn Backend, numbers: Vec<usize>) -> Result<(), StoreError> {
        let mark = |unannounced| {
            for &number in &numbers {
                self.pages[number].unannounced.store(unannounced, Relaxed);
            }
        };
        mark(false);
        backend
            .announce(numbers.clone())
            .await
            .inspect_err(|_| mark(true))
    }

    /// Replaces a page of the table with what `update` makes of it.
    fn install(
        &self,
        number: usize,
        update: impl FnOnce(Vec<Arc<Override>>) -> Vec<Arc<Override>>,
    ) {
        let mut first_expiry = self.pages[number].first_expiry.lock();
        let mut overrides = update(self.table().page(number));
        *first_expiry = overrides.iter().filter_map(|each| each.end()).min();
        self.replica.with_rules(&mut |rules| {
            self.table()
                .replace_page(number, std::mem::take(&mut overrides), rules);
        });
    }
}

fn check_revision(old: Option<&Override>, expected: Option<u64>) -> Result<(), ChangeError> {
    let found = old.map_or(0, |old| old.revision);
    match expected {
        Some(expected) if expected != found => Err(ChangeError::Conflict { expected, found }),
        _ => Ok(()),
    }
}
