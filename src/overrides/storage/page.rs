//! One stored page: the overrides that its lines mean, and the edit that makes it mean others.
//!
//! A page is a set of lines, which are added and removed but never rewritten. So writers need no
//! lock, and removing an old line cannot remove its successor. Of the lines with one id, the
//! highest revision counts. A line that cannot be read may be of a later version, and is left.
//!
//! # After a loss of data
//!
//! A replica remembers each page as it last saw it, and merges that into every later reading. For
//! each id the highest revision wins, whether that is an override or its [tombstone]. So the order
//! in which replicas write a lost page back does not matter, and neither does how often.
//!
//! [tombstone]: super::tombstones
//!
//! # Beside the previous release
//!
//! That release applies one line of version 1 or 2 for each scope, deletes the scope's other lines
//! of those versions, and ignores version 3. So that it keeps blocks and plans during a rolling
//! update, each scope in a shared store also has a copy of its most important override in an old
//! version. Copies are derived data: they are not applied here, and are renewed when out of date.
//!
//! What that release does is understood here too. A line that it writes is one more override. It
//! is left where it is while it is alone in its scope, and otherwise rewritten in version 3. If it
//! removes the copy, the original is removed. It leaves no tombstone when it removes a line of its
//! own. So a page with such lines is given a horizon: while that is there, the page was not lost.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Once};

use super::format::{self, Kind, legacy_version};
use super::tombstones::{Tombstone, Tombstones};
use crate::model::Millis;
use crate::overrides::{Effect, Override, OverrideId, ScopeId};
use crate::rules::RuleSet;
use crate::store::sets::Edit;

/// How long a top-up is remembered after it has ended, so that a late retry adds nothing.
const REFERENCE_MEMORY: Millis = 7 * 86_400_000;
const REFERENCE_RENEWAL: Millis = 86_400_000;

pub(super) struct Page {
    scopes: BTreeMap<ScopeId, ScopeLines>,
    tombstones: Tombstones,
    /// The lines that those were read from.
    tombstone_lines: BTreeSet<Vec<u8>>,
    read_at: Millis,
    has_copies: bool,
    is_changed: bool,
    /// How many changes to overrides this replica remembers, and the store has lost.
    lost: usize,
}

/// A page as a replica last read or wrote it.
#[derive(Default)]
pub(super) struct Remembered {
    /// With the top-ups that have ended. In the order of their ids.
    pub overrides: Vec<Arc<Override>>,
    /// The scopes that had only a line of the previous release, in order.
    legacy_scopes: Vec<ScopeId>,
    tombstones: Tombstones,
}

impl Remembered {
    pub(super) fn is_empty(&self) -> bool {
        self.overrides.is_empty() && self.tombstones.is_empty()
    }
}

#[derive(Default)]
struct ScopeLines {
    lines: Vec<Line>,
    /// What the scope should hold: its live overrides, and the top-ups that are remembered.
    overrides: BTreeMap<OverrideId, Arc<Override>>,
}

struct Line {
    bytes: Vec<u8>,
    value: Arc<Override>,
    kind: Kind,
    stored_revision: u64,
}

impl Page {
    /// `has_copies` says whether the store is one that the previous release may share.
    pub(super) fn decode(
        number: usize,
        lines: Vec<Vec<u8>>,
        now: Millis,
        has_copies: bool,
    ) -> Self {
        static WARNED: Once = Once::new();
        let mut scopes = BTreeMap::<ScopeId, ScopeLines>::new();
        let mut tombstones = Tombstones::default();
        let mut tombstone_lines = BTreeSet::new();
        for bytes in lines {
            let decoded = format::decode(&bytes).filter(|it| it.value.scope_id.page() == number);
            let Some(format::Decoded {
                value,
                kind,
                stored_revision,
            }) = decoded
            else {
                if tombstones.read(&bytes) {
                    tombstone_lines.insert(bytes);
                } else {
                    WARNED.call_once(|| {
                        tracing::warn!(
                            page = number,
                            "ignoring an override in an unknown format; upgrade this replica to \
                             apply it"
                        );
                    });
                }
                continue;
            };
            let scope = scopes.entry(value.scope_id).or_default();
            scope.lines.push(Line {
                bytes,
                value: Arc::new(value),
                kind,
                stored_revision,
            });
        }
        for scope in scopes.values_mut() {
            scope.interpret(&mut tombstones, now, has_copies);
        }
        Self {
            scopes,
            tombstones,
            tombstone_lines,
            read_at: now,
            has_copies,
            is_changed: false,
            lost: 0,
        }
    }

    /// Finds the changes that the store has lost, and makes them again if `restores`.
    pub(super) fn recall(&mut self, remembered: &Remembered, restores: bool) {
        let mut unknown: BTreeMap<_, _> = self.all().map(|(id, it)| (id, it.clone())).collect();
        let mut missing = Vec::new();
        for known in &remembered.overrides {
            let id = known.id();
            let stored = unknown.remove(&id);
            if stored
                .as_ref()
                .is_some_and(|it| it.revision >= known.revision)
            {
                continue;
            }
            let is_legacy = remembered.legacy_scopes.binary_search(&id.scope).is_ok();
            if is_legacy && self.tombstones.has_horizon() {
                if stored.is_none() {
                    self.tombstones.add(id, tombstone_of(known, self.read_at));
                }
            } else if !self.tombstones.explains_absence(id, known.revision) {
                missing.push((id, known));
            }
        }
        unknown.retain(|id, it| remembered.tombstones.explains_absence(*id, it.revision));
        let removed = unknown;

        let changed = missing
            .iter()
            .map(|(_, each)| *each)
            .chain(removed.values());
        self.lost = changed.filter(|each| each.is_live(self.read_at)).count();
        if !restores {
            return;
        }
        for (id, known) in missing {
            let scope = self.scopes.entry(id.scope).or_default();
            scope.overrides.insert(id, known.clone());
        }
        for id in removed.into_keys() {
            self.take(id);
        }
        self.tombstones.merge(&remembered.tombstones);
    }

    /// Replaces overrides that have ended by tombstones, and old tombstones by the horizon.
    pub(super) fn tidy(&mut self, remembered: &Remembered) {
        let now = self.read_at;
        for scope in self.scopes.values_mut() {
            for (id, ended) in scope.overrides.extract_if(.., |_, it| has_ended(it, now)) {
                let at = ended.end().unwrap_or(now);
                self.tombstones.add(id, tombstone_of(&ended, at));
            }
            if scope.is_legacy() {
                self.tombstones.raise_horizon(0);
            }
        }
        self.tombstones.prune(&remembered.tombstones, now);
    }

    /// Gives digests to the overrides that were set before their keys were listed under `secret`.
    /// Each keeps its revision, so this never outranks a change by an operator.
    pub(super) fn hide_secrets(&mut self, rules: &RuleSet) {
        let scopes = self.scopes.values_mut();
        for each in scopes.flat_map(|scope| scope.overrides.values_mut()) {
            if let Some(scope) = each.scope.with_secrets_hashed(rules) {
                *each = Arc::new(Override {
                    scope,
                    ..Override::clone(each)
                });
            }
        }
    }

    pub(super) fn remembered(&self) -> Remembered {
        let legacy = self.scopes.iter().filter(|(_, scope)| scope.is_legacy());
        Remembered {
            overrides: self.all().map(|(_, each)| each.clone()).collect(),
            legacy_scopes: legacy.map(|(id, _)| *id).collect(),
            tombstones: self.tombstones.clone(),
        }
    }

    pub(super) fn lost(&self) -> usize {
        self.lost
    }

    /// With the top-ups that have ended.
    fn all(&self) -> impl Iterator<Item = (OverrideId, &Arc<Override>)> {
        let all = self.scopes.values().flat_map(|scope| &scope.overrides);
        all.map(|(id, each)| (*id, each))
    }

    /// In the order of their ids.
    pub(super) fn live(&self) -> impl Iterator<Item = &Arc<Override>> {
        let all = self.all().map(|(_, each)| each);
        all.filter(|each| each.is_live(self.read_at))
    }

    /// It may be a top-up that has ended.
    pub(super) fn get(&self, id: OverrideId) -> Option<&Arc<Override>> {
        self.scopes.get(&id.scope)?.overrides.get(&id)
    }

    /// Whether a top-up with this id has been added before. One that is still being sent long after
    /// its end is remembered afresh, so that a set which lists it for ever adds it once.
    pub(super) fn repeats_top_up(&mut self, id: OverrideId) -> bool {
        let Some(known) = self
            .get(id)
            .filter(|it| matches!(it.effect, Effect::Add(_)))
        else {
            return false;
        };
        if !known.is_live(self.read_at.saturating_sub(REFERENCE_RENEWAL)) {
            let expires_at = Some(self.read_at - REFERENCE_RENEWAL / 2);
            self.set(Override {
                expires_at,
                ..Override::clone(known)
            });
        }
        true
    }

    /// Gives the override its revision. That starts from the time, so that an override which is
    /// removed and set again never repeats one.
    pub(super) fn set(&mut self, mut new: Override) -> Arc<Override> {
        let id = new.id();
        new.revision = self.next_revision(id);
        let new = Arc::new(new);
        let scope = self.scopes.entry(id.scope).or_default();
        scope.overrides.insert(id, new.clone());
        self.is_changed = true;
        new
    }

    /// The tombstone gets a new revision, so it also outranks a change that the store has lost.
    pub(super) fn remove(&mut self, id: OverrideId) -> Option<Arc<Override>> {
        let tombstone = Tombstone {
            revision: self.next_revision(id),
            at: self.read_at,
        };
        let removed = self.take(id)?;
        self.tombstones.add(id, tombstone);
        self.is_changed = true;
        Some(removed)
    }

    fn take(&mut self, id: OverrideId) -> Option<Arc<Override>> {
        self.scopes.get_mut(&id.scope)?.overrides.remove(&id)
    }

    fn next_revision(&self, id: OverrideId) -> u64 {
        let in_scope = self.scopes.get(&id.scope).map(ScopeLines::next_revision);
        let lowest = self.tombstones.next_revision(id).max(self.read_at);
        lowest.max(in_scope.unwrap_or(1))
    }

    /// Whether an override was set or removed since the page was read.
    pub(super) fn is_changed(&self) -> bool {
        self.is_changed
    }

    /// What makes the stored page hold just its overrides, their copies and its tombstones.
    pub(super) fn edit(&self) -> Edit {
        let mut edit = Edit::default();
        for scope in self.scopes.values() {
            scope.edit(&mut edit, self.read_at, self.has_copies);
        }
        let wanted = self.tombstones.tombstone_lines();
        let wanted: BTreeSet<_> = wanted.chain(self.tombstones.horizon_line()).collect();
        let stored = &self.tombstone_lines;
        edit.add.extend(wanted.difference(stored).cloned());
        edit.remove.extend(stored.difference(&wanted).cloned());
        edit
    }

    /// Whether the other replicas must read the page after this edit of it. They need not if it
    /// only tidies, or only gives lines of the previous release their horizon.
    pub(super) fn is_news(&self, edit: &Edit) -> bool {
        let is_first_horizon = edit.add.iter().eq(&self.tombstones.horizon_line())
            && self.scopes.values().any(ScopeLines::is_legacy);
        self.lost > 0 || !(edit.add.is_empty() || is_first_horizon)
    }

    /// Makes an edit safe for a store that may have lost the page since it was read. A horizon
    /// says that what is missing was removed, so a new one is added together with every line.
    pub(super) fn complete(&self, mut edit: Edit) -> Edit {
        let horizon = self.tombstones.horizon_line();
        if horizon.is_some_and(|horizon| edit.add.contains(&horizon)) {
            let removed: BTreeSet<_> = edit.remove.iter().collect();
            let lines = self.scopes.values().flat_map(|scope| &scope.lines);
            let lines = lines.map(|line| &line.bytes).chain(&self.tombstone_lines);
            let kept = lines.filter(|line| !removed.contains(line));
            edit.add.extend(kept.cloned());
        }
        edit
    }
}

/// Whether a page need no longer keep it.
pub(super) fn has_ended(each: &Override, now: Millis) -> bool {
    match each.effect {
        Effect::Add(_) => !each.is_live(now.saturating_sub(REFERENCE_MEMORY)),
        _ => !each.is_live(now),
    }
}

/// For an override that has gone with no change by this release.
fn tombstone_of(gone: &Override, at: Millis) -> Tombstone {
    Tombstone {
        revision: gone.revision,
        at,
    }
}

impl ScopeLines {
    /// Works out the overrides from the lines.
    fn interpret(&mut self, tombstones: &mut Tombstones, now: Millis, has_copies: bool) {
        let legacy = newest_old_line(self.lines.iter().filter(|line| line.kind == Kind::Legacy));
        let current = self.lines.iter().filter(|line| line.kind == Kind::Current);
        let mut lines: Vec<_> = current.chain(legacy).collect();
        lines.sort_by_key(|&line| (line.value.revision, line.kind == Kind::Current, &line.bytes));
        self.overrides = lines
            .iter()
            .map(|line| (line.value.id(), line.value.clone()))
            .filter(|(id, each)| !tombstones.outranks(*id, each.revision))
            .collect();

        // Here a copy is always replaced before it is removed. The previous release removes one
        // when it expires, and when an operator deletes the override.
        let has_no_copy = has_copies && self.lines.iter().all(|line| line.kind == Kind::Current);
        let may_have_expired = self
            .overrides
            .values()
            .any(|it| legacy_version(it).is_some() && !it.is_live(now));
        if has_no_copy
            && !may_have_expired
            && let Some(id) = self.to_copy(now).map(Override::id)
            && let Some(deleted) = self.overrides.remove(&id)
        {
            tombstones.add(id, tombstone_of(&deleted, now));
        }
    }

    /// Whether the scope has just one line, which the previous release wrote and which applies.
    fn is_legacy(&self) -> bool {
        matches!(
            &self.lines[..],
            [line] if line.kind == Kind::Legacy && self.overrides.values().eq([&line.value])
        )
    }

    /// The override that the previous release should apply: a block, or else the limit that comes
    /// first when they are composed.
    fn to_copy(&self, now: Millis) -> Option<&Override> {
        let candidates = self.overrides.values().map(|each| &**each);
        let candidates = candidates.filter(|it| it.is_live(now) && legacy_version(it).is_some());
        candidates.min_by_key(|&each| match each.effect {
            Effect::Block { .. } => (0, Reverse(each.expires_at.unwrap_or(Millis::MAX)), None),
            Effect::Shadow => (3, Reverse(0), None),
            // That release knows a limit only by its `name`.
            Effect::Amend(ref amendment) if amendment.target.goes_by_size() => {
                (4, Reverse(0), None)
            }
            _ => {
                let names_limit = each.effect.target().is_some();
                let rank = if each.expires_at.is_some() { 1 } else { 2 };
                (rank, Reverse(u64::from(names_limit)), each.set.as_deref())
            }
        })
    }

    fn next_revision(&self) -> u64 {
        let stored = self
            .lines
            .iter()
            .map(|line| line.stored_revision.max(line.value.revision));
        let pending = self.overrides.values().map(|each| each.revision);
        stored.chain(pending).max().unwrap_or(0).saturating_add(1)
    }

    fn edit(&self, edit: &mut Edit, now: Millis, has_copies: bool) {
        if self.is_legacy() {
            return;
        }
        let mut kept = Vec::new();
        let mut is_adding = false;
        for each in self.overrides.values() {
            let holds_it =
                |line: &&Line| line.kind == Kind::Current && Arc::ptr_eq(&line.value, each);
            if let Some(line) = self.lines.iter().find(holds_it) {
                kept.push(&line.bytes);
            } else {
                edit.add.push(format::encode(each));
                is_adding = true;
            }
        }
        if has_copies && let Some(original) = self.to_copy(now) {
            let applied = newest_old_line(self.lines.iter().filter(|it| it.kind != Kind::Current));
            // Writers that race can give a block and a plan the same revision.
            let is_its_copy = |line: &Line| {
                line.kind == Kind::CopyOf(original.revision)
                    && line.value.effect.is_block() == original.effect.is_block()
            };
            match applied {
                // A new line always comes with a new copy: another writer may be removing this one.
                Some(line) if is_its_copy(line) && !is_adding => {
                    kept.push(&line.bytes);
                    // The store may lose this copy before it removes the others. None would be
                    // left, which looks like a removal by the previous release.
                    let old_lines = self.lines.iter().filter(|line| line.kind != Kind::Current);
                    if old_lines.count() > 1 {
                        edit.add.push(line.bytes.clone());
                    }
                }
                _ => {
                    let old_lines = self.lines.iter().filter(|line| line.kind != Kind::Current);
                    let set_at = old_lines
                        .map(|it| it.value.set_at)
                        .fold(original.set_at, u64::max);
                    // With the time in it, it is no line that another writer may be removing.
                    let revision = self.next_revision().max(now);
                    edit.add
                        .extend(format::encode_copy(original, revision, set_at));
                }
            }
        }
        let obsolete = self
            .lines
            .iter()
            .filter(|line| !kept.contains(&&line.bytes));
        edit.remove.extend(obsolete.map(|line| line.bytes.clone()));
    }
}

/// Of a scope's lines in versions 1 and 2, the one that the previous release applies. That is the
/// highest revision, unless version 1 was written later: its writer may not have seen version 2.
fn newest_old_line<'a>(lines: impl Iterator<Item = &'a Line> + Clone) -> Option<&'a Line> {
    let order = |line: &&'a Line| (line.stored_revision, &line.bytes);
    let newest_in = |version| {
        let of_version = lines
            .clone()
            .filter(|line| legacy_version(&line.value) == Some(version));
        of_version.max_by_key(order)
    };
    match (newest_in(1), newest_in(2)) {
        (Some(one), Some(two)) if one.value.set_at > two.value.set_at => Some(one),
        _ => lines.max_by_key(order),
    }
}
