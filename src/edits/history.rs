//! The generations that replicas run, and what is still needed of those that they have run.
//!
//! A running generation is kept whole. When no replica runs it any more, it is *retired*: each of
//! its rules is kept with that time, unless a running generation gives the rule the same keys. So
//! an edit that only adds rules or changes numbers leaves nothing behind.
//!
//! A merge takes the union of this replica's history and the store's, and the result depends only
//! on that and on who is alive. So replicas that race, or that serve different rules, all come to
//! the same lines. Any of them also puts back what the store has lost.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use super::earlier::{EarlierRules, KEPT_FOR_OTHER_LIMITS, end_of_limit};
use super::generation::{Generation, Records};
use super::record::{
    Entry, GenerationId, Group, ID_DIGITS, RuleId, RuleRecord, SHARDS, Standing, grouped,
};
use crate::model::UnixTime;
use crate::rules::RuleSet;

/// The most that retired rules take in the store. Those whose counts end first are dropped.
const MAX_RETIRED_BYTES: usize = 4 << 20;
/// Their ids take 120 KB.
const RULES_PER_EXPORTED_LINE: usize = 10_000;

/// The lines of each of the store's sets.
pub(crate) type Shards = [Vec<Vec<u8>>; SHARDS];

#[derive(Default)]
pub(crate) struct History {
    own: Option<Generation>,
    /// With this replica's own.
    running: BTreeMap<GenerationId, Records>,
    retired: BTreeMap<(RuleId, Arc<RuleRecord>), UnixTime>,
    /// How many retired rules have been dropped before their counts had ended.
    dropped: usize,
}

impl History {
    pub(crate) fn own_id(&self) -> Option<GenerationId> {
        self.own.as_ref().map(|own| own.id)
    }

    /// Makes a generation this replica's own. The one that it replaces is retired, until a merge
    /// shows that another replica still runs it.
    pub(crate) fn run(&mut self, generation: Generation, now: UnixTime) {
        if let Some(replaced) = self.own_id() {
            self.retire(replaced, now);
        }
        self.running
            .insert(generation.id, generation.records.clone());
        self.own = Some(generation);
        self.forget(now);
    }

    /// Takes in the store's lines. `alive` has the generations that the other replicas announce.
    pub(crate) fn merge(&mut self, lines: &[Vec<u8>], alive: &[GenerationId], now: UnixTime) {
        for group in lines.iter().filter_map(|line| Group::decode(line)) {
            for rule in group.rules {
                let record = group.record.clone();
                match group.standing {
                    Standing::RunBy(id) if Some(id) == self.own_id() => {}
                    Standing::RunBy(id) => {
                        self.running.entry(id).or_default().insert(rule, record);
                    }
                    Standing::RetiredAt(time) => self.add_retired(rule, record, UnixTime(time)),
                }
            }
        }
        let mut stopped: Vec<_> = self.running.keys().copied().collect();
        stopped.retain(|id| !alive.contains(id) && Some(*id) != self.own_id());
        for id in stopped {
            self.retire(id, now);
        }
        self.forget(now);
    }

    /// The lines of this replica's own generation, for an export.
    pub(crate) fn own_lines(&self) -> Vec<Vec<u8>> {
        let own_id = self.own_id().map(Standing::RunBy);
        let own = self.entries().filter(|it| Some(it.0) == own_id);
        let mut lines = Vec::new();
        for group in grouped(own) {
            for rules in group.rules.chunks(RULES_PER_EXPORTED_LINE) {
                let part = Group {
                    standing: group.standing,
                    record: group.record.clone(),
                    rules: rules.to_vec(),
                };
                lines.push(part.encode());
            }
        }
        lines
    }

    /// Takes in such lines from an import, as if those rules had been edited just now.
    pub(crate) fn import(&mut self, lines: &[Vec<u8>], now: UnixTime) {
        for group in lines.iter().filter_map(|line| Group::decode(line)) {
            for rule in group.rules {
                self.add_retired(rule, group.record.clone(), now);
            }
        }
        self.forget(now);
    }

    /// All that the store should hold.
    pub(crate) fn lines(&self) -> Shards {
        std::array::from_fn(|shard| {
            let entries = self.entries().filter(|(_, id, _)| id.shard() == shard);
            grouped(entries).iter().map(Group::encode).collect()
        })
    }

    /// The other versions of this replica's rules, which are `set`. `None` if there are none.
    pub(crate) fn earlier_rules(&self, set: &RuleSet) -> Option<EarlierRules> {
        let own = self.own.as_ref()?;
        let others = self
            .entries()
            .filter(|(standing, ..)| *standing != Standing::RunBy(own.id));
        EarlierRules::new(set, own, others)
    }

    /// How many retired rules have been dropped for lack of room since this was last asked.
    pub(crate) fn take_dropped(&mut self) -> usize {
        std::mem::take(&mut self.dropped)
    }

    fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        let running = self.running.iter().flat_map(|(&generation, records)| {
            let standing = Standing::RunBy(generation);
            records.iter().map(move |(&id, it)| (standing, id, it))
        });
        running.chain(self.retired_entries())
    }

    fn retired_entries(&self) -> impl Iterator<Item = Entry<'_>> {
        let retired = self.retired.iter();
        retired.map(|((id, record), time)| (Standing::RetiredAt(time.0), *id, record))
    }

    fn retire(&mut self, generation: GenerationId, now: UnixTime) {
        for (rule, record) in self.running.remove(&generation).unwrap_or_default() {
            self.add_retired(rule, record, now);
        }
    }

    fn add_retired(&mut self, rule: RuleId, record: Arc<RuleRecord>, time: UnixTime) {
        let latest = self.retired.entry((rule, record)).or_default();
        *latest = time.max(*latest);
    }

    /// Drops the retired rules that are no longer needed, or have no room.
    fn forget(&mut self, now: UnixTime) {
        let running = &self.running;
        let running_versions = |id: RuleId| running.values().filter_map(move |it| it.get(&id));
        self.retired
            .retain(|(id, record), _| !running_versions(*id).any(|it| it.has_keys_of(record)));

        let mut groups = grouped(self.retired_entries());
        groups.sort_by_cached_key(|group| Reverse(end_of_group(group)));
        let mut bytes = 0;
        for group in groups {
            let has_ended = end_of_group(&group) <= now;
            let is_recent = group
                .standing
                .retired_at()
                .is_some_and(|time| now.since(time) < KEPT_FOR_OTHER_LIMITS);
            // Each shard that has some of its rules repeats the record.
            let record_bytes = serde_json::to_vec(&group.record).map_or(0, |json| json.len());
            bytes += group.rules.len().min(SHARDS) * record_bytes + group.rules.len() * ID_DIGITS;
            for id in group.rules {
                let is_needed = !has_ended || (is_recent && running_versions(id).next().is_some());
                if !is_needed || bytes > MAX_RETIRED_BYTES {
                    self.retired.remove(&(id, group.record.clone()));
                    self.dropped += usize::from(!has_ended);
                }
            }
        }
    }
}

/// When nothing is left of what a group's own limits have counted.
fn end_of_group(group: &Group) -> UnixTime {
    let retired_at = group.standing.retired_at();
    let limits = group.record.limits().unwrap_or_default();
    let ends = limits.iter().map(|named| end_of_limit(named, retired_at));
    ends.max().unwrap_or_default()
}
