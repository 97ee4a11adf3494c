//! One stored page: the overrides that its lines mean, and the edit that makes it mean others.
//!
//! A page is a set of lines, which are added and removed but never rewritten. So writers need no
//! lock, and removing an old line cannot remove its successor. Of the lines with one id, the
//! highest revision counts. A line that cannot be read may be of a later version, and is left.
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
//! removes the copy, the original is removed.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::{Arc, Once};

use super::format::{self, Kind, legacy_version};
use crate::model::Millis;
use crate::overrides::{Effect, Override, OverrideId, ScopeId};

/// How long a top-up is remembered after it has ended, so that a late retry adds nothing.
const REFERENCE_MEMORY: Millis = 7 * 86_400_000;
const REFERENCE_RENEWAL: Millis = 86_400_000;

pub(super) struct Page {
    scopes: BTreeMap<ScopeId, ScopeLines>,
    read_at: Millis,
    has_copies: bool,
    is_changed: bool,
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

/// Lines to add to a page in one step, and lines to remove after that.
#[derive(Default)]
pub(crate) struct Edit {
    pub add: Vec<Vec<u8>>,
    pub remove: Vec<Vec<u8>>,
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
        for bytes in lines {
            let decoded = format::decode(&bytes).filter(|it| it.value.scope_id.page() == number);
            let Some(format::Decoded {
                value,
                kind,
                stored_revision,
            }) = decoded
            else {
                WARNED.call_once(|| {
                    tracing::warn!(page = number, "ignoring an override in an unknown format");
                });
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
            scope.interpret(now, has_copies);
        }
        Self {
            scopes,
            read_at: now,
            has_copies,
            is_changed: false,
        }
    }

    /// In the order of their ids.
    pub(super) fn live(&self) -> impl Iterator<Item = &Arc<Override>> {
        let all = self
            .scopes
            .values()
            .flat_map(|scope| scope.overrides.values());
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
        let scope = self.scopes.entry(new.scope_id).or_default();
        new.revision = scope.next_revision().max(self.read_at);
        let new = Arc::new(new);
        scope.overrides.insert(new.id(), new.clone());
        self.is_changed = true;
        new
    }

    pub(super) fn remove(&mut self, id: OverrideId) -> Option<Arc<Override>> {
        let removed = self.scopes.get_mut(&id.scope)?.overrides.remove(&id)?;
        self.is_changed = true;
        Some(removed)
    }

    /// Whether an override was set or removed since the page was read.
    pub(super) fn is_changed(&self) -> bool {
        self.is_changed
    }

    /// What makes the stored page hold just its overrides, and their copies.
    pub(super) fn edit(&self) -> Edit {
        let mut edit = Edit::default();
        for scope in self.scopes.values() {
            scope.edit(&mut edit, self.read_at, self.has_copies);
        }
        edit
    }
}

impl ScopeLines {
    /// Works out the overrides from the lines.
    fn interpret(&mut self, now: Millis, has_copies: bool) {
        let legacy = newest_old_line(self.lines.iter().filter(|line| line.kind == Kind::Legacy));
        let current = self.lines.iter().filter(|line| line.kind == Kind::Current);
        let mut lines: Vec<_> = current.chain(legacy).collect();
        lines.sort_by_key(|&line| (line.value.revision, line.kind == Kind::Current, &line.bytes));
        self.overrides = lines
            .iter()
            .map(|line| (line.value.id(), line.value.clone()))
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
            && let Some(deleted) = self.to_copy(now).map(Override::id)
        {
            self.overrides.remove(&deleted);
        }
        self.overrides.retain(|_, each| match each.effect {
            Effect::Add(_) => each.is_live(now.saturating_sub(REFERENCE_MEMORY)),
            _ => each.is_live(now),
        });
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
        if let [line] = &self.lines[..]
            && line.kind == Kind::Legacy
            && self.overrides.values().eq([&line.value])
        {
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
                }
                _ => {
                    let old_lines = self.lines.iter().filter(|line| line.kind != Kind::Current);
                    let set_at = old_lines
                        .map(|it| it.value.set_at)
                        .fold(original.set_at, u64::max);
                    edit.add
                        .extend(format::encode_copy(original, self.next_revision(), set_at));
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
