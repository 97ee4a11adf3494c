//! Keeps the history of the rules (see `edits`) equal in this replica and in the store.
//!
//! The store has it in a few sets. All are read, merged and written when a replica starts or stops
//! running some generation. Otherwise each poll reads one of them in turn, and only compares it
//! with what it should hold. So a set that the store has lost is back within as many polls.

use std::sync::Arc;

use futures_util::future::try_join_all;

use crate::edits::{GenerationId, SHARDS, Shards, is_history_line};
use crate::model::{Millis, UnixTime};
use crate::runtime::Engine;
use crate::store::StoreError;
use crate::store::sets::{Edit, Line, Sets};

/// How often the history is merged although nothing has changed, to drop what has ended.
const MERGE_INTERVAL: Millis = 600_000;

pub(super) struct StoredHistory {
    keys: [String; SHARDS],
    /// The last merge, unless its writes have failed.
    merged: Option<Merged>,
    is_read: bool,
    next_shard: usize,
    /// What the log last said of `Engine::carried_rules`.
    logged: (usize, usize),
}

struct Merged {
    at: UnixTime,
    /// As `Engine::history_revision`.
    own: (Option<GenerationId>, u64),
    alive: Vec<GenerationId>,
    /// What it left in each set, sorted.
    sets: Vec<Vec<Line>>,
}

impl StoredHistory {
    pub(super) fn new(namespace: &str) -> Self {
        Self {
            keys: std::array::from_fn(|shard| format!("{namespace}history:{shard}")),
            merged: None,
            is_read: false,
            next_shard: 0,
            logged: (0, 0),
        }
    }

    pub(super) fn is_read(&self) -> bool {
        self.is_read
    }

    /// `alive` has the generations that the other replicas announce, sorted.
    pub(super) async fn poll(
        &mut self,
        sets: &Sets,
        engine: &Arc<Engine>,
        alive: Vec<GenerationId>,
    ) -> Result<(), StoreError> {
        let own = engine.history_revision();
        let now = engine.now();
        if let Some(merged) = &self.merged
            && (merged.own, &merged.alive) == (own, &alive)
            && now.since(merged.at) < MERGE_INTERVAL
        {
            self.next_shard = (self.next_shard + 1) % SHARDS;
            let found = sets.read(&self.keys[self.next_shard]).await?;
            if sorted(found) == merged.sets[self.next_shard] {
                return Ok(());
            }
        }
        self.merged = None;
        let found = try_join_all(self.keys.iter().map(|key| sets.read(key))).await?;
        let wanted = merge(engine.clone(), found.concat(), alive.clone()).await?;
        self.is_read = true;
        self.log_carried_rules(engine);

        let shards = self.keys.iter().zip(found).zip(wanted);
        let writes = shards.map(|((key, found), wanted)| write(sets, key, found, wanted));
        self.merged = Some(Merged {
            sets: try_join_all(writes).await?,
            at: now,
            own,
            alive,
        });
        Ok(())
    }

    fn log_carried_rules(&mut self, engine: &Engine) {
        let carried = engine.carried_rules();
        let (rules, running_elsewhere) = carried;
        if carried != self.logged && rules > 0 {
            tracing::info!(
                rules,
                running_elsewhere,
                "these rules start from what was counted under another version of them"
            );
        }
        self.logged = carried;
    }
}

/// With many rules this takes too long for the thread that accepts connections.
async fn merge(
    engine: Arc<Engine>,
    lines: Vec<Line>,
    alive: Vec<GenerationId>,
) -> Result<Shards, StoreError> {
    let merged = tokio::task::spawn_blocking(move || engine.merge_history(&lines, &alive));
    let failed = |error: tokio::task::JoinError| StoreError::NotApplied(error.to_string().into());
    merged.await.map_err(failed)
}

/// Makes a set hold the wanted lines, and returns all that it holds then.
async fn write(
    sets: &Sets,
    key: &str,
    found: Vec<Line>,
    wanted: Vec<Line>,
) -> Result<Vec<Line>, StoreError> {
    let found = sorted(found);
    let wanted = sorted(wanted);
    let lacking_in = |lines: &[Line], line: &Line| lines.binary_search(line).is_err();
    let add = wanted.iter().filter(|line| lacking_in(&found, line));
    let add: Vec<_> = add.cloned().collect();
    let others = found.into_iter().filter(|line| lacking_in(&wanted, line));
    let (remove, foreign): (Vec<_>, Vec<_>) = others.partition(|line| is_history_line(line));
    let edit = Edit { add, remove };
    if !edit.is_empty() {
        sets.edit(key, &edit).await?;
    }
    Ok(sorted([wanted, foreign].concat()))
}

fn sorted(mut lines: Vec<Line>) -> Vec<Line> {
    lines.sort_unstable();
    lines
}
