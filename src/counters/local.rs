//! What the failure policy `local` counts with: the last state that the store gave for each key, shared by the
//! workers of a process, and from there this replica's share of the limit.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::carry::Sightings;
use crate::algorithm::table::{Rank, Room, Table};
use crate::model::{Action, Align, Allowance, Key, Millis, Operation, Verdict};

/// Half are kept for counters with room, so the 100,000 most recent of each kind are there.
/// Logs are the largest, at about 164 bytes each, and this many of them stay under 32 MiB.
const REMEMBERED_KEYS: usize = 202_000;
/// For this long after `local` has admitted a call, the store's counts may lack costs that are being written back.
const WRITE_BACK_TIME: Millis = 2000;

pub(crate) struct Local {
    table: Table,
    max_keys: usize,
    replicas: u32,
    last_admitted: AtomicU64,
    /// For carry-over, which the workers also share.
    pub(super) sightings: Sightings,
}

impl Local {
    pub(crate) fn new(max_keys: usize, replicas: u32) -> Self {
        let (last_admitted, sightings) = Default::default();
        Self {
            table: Table::new(max_keys.min(REMEMBERED_KEYS)),
            max_keys,
            replicas,
            last_admitted,
            sightings,
        }
    }

    pub(crate) fn table(&self) -> &Table {
        &self.table
    }

    pub(crate) fn remember(&self, key: &Key, allowance: Allowance, verdict: &Verdict, now: Millis) {
        let room = Room {
            max_keys: self.max_keys.min(REMEMBERED_KEYS),
            unspent_share: 2,
            is_copy: true,
        };
        let (window, read) = (
            key.meter().window,
            Operation::new(Action::DryRun, 0, allowance),
        );
        let store_is_behind = now < self.last_admitted.load(Relaxed) + WRITE_BACK_TIME;
        self.table.update(key, room, now, |state| {
            if store_is_behind
                && let own = state.step(window, &read, now)
                && own.used > verdict.used
            {
                return ((), Rank::of(&own, allowance));
            }
            state.resume(window, allowance, verdict, now);
            ((), Rank::of(verdict, allowance))
        });
    }

    /// The store's last word included this cost, which is now on its way back.
    pub(crate) fn forgive(&self, key: &Key, give_back: &Operation, now: Millis) {
        self.step(
            key,
            &Operation {
                action: Action::Refund,
                ..*give_back
            },
            give_back.allowance,
            now,
        );
    }

    /// Each cost counts once for every replica, as if all were as busy as this one. With 10 left and 3 replicas,
    /// hits take 3, 3, 3 and the last 1: a third, rounded up. Slots start from none, so their limit is divided.
    pub(crate) fn apply(&self, key: &Key, operation: &Operation, now: Millis) -> Verdict {
        let mut allowance = operation.allowance;
        if !key.meter().algorithm.is_rate() {
            allowance.capacity = allowance.capacity.div_ceil(self.replicas.into());
            return self.step(
                key,
                &Operation {
                    allowance,
                    ..*operation
                },
                allowance,
                now,
            );
        } else if operation.cost > 0 {
            allowance.capacity = allowance
                .capacity
                .saturating_add((self.replicas - 1).into());
        }
        let scaled = Operation::new(
            operation.action,
            operation.cost.saturating_mul(self.replicas.into()),
            allowance,
        );
        let mut verdict = self.step(key, &scaled, operation.allowance, now);
        // Its write-back must know the window, which the time alone does not tell.
        if key.meter().window.align() == Align::FirstHit && operation.cost > 0 {
            verdict.receipt = now + verdict.reset;
        }
        if verdict.admitted && operation.is_charge() {
            self.last_admitted.store(now, Relaxed);
        }
        verdict
    }

    fn step(&self, key: &Key, operation: &Operation, unscaled: Allowance, now: Millis) -> Verdict {
        self.table.update(
            key,
            Room {
                max_keys: self.max_keys,
                unspent_share: 2,
                is_copy: false,
            },
            now,
            |state| {
                let verdict = state.step(key.meter().window, operation, now);
                (verdict, Rank::of(&verdict, unscaled))
            },
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Algorithm, Counted, KeyFormat, Overdraft};
    use crate::store::contract::START;
    use crate::store::contract::generate::{allowance, meter};

    fn key(algorithm: Algorithm, name: usize) -> Key {
        KeyFormat::default().key(
            meter(algorithm, 60),
            b"d",
            [(&b"k"[..], Counted::Value(&name.to_le_bytes()))],
        )
    }

    fn tell(local: &Local, key: &Key, used: u64) {
        let verdict = Verdict {
            admitted: true,
            used,
            reset: 60_000,
            ..Verdict::default()
        };
        local.remember(key, allowance(100, Overdraft::Refuse), &verdict, START);
    }

    fn passing(local: &Local, key: &Key, calls: usize, now: Millis) -> usize {
        let hit = Operation::new(Action::Charge, 1, allowance(100, Overdraft::Refuse));
        (0..calls)
            .filter(|_| local.apply(key, &hit, now).admitted)
            .count()
    }

    #[test]
    fn a_replica_admits_its_share_of_what_was_left_and_of_each_later_window() {
        for algorithm in Algorithm::ALL {
            for (replicas, of_the_rest, of_a_window) in
                [(1, 10, 100), (2, 5, 50), (3, 4, 34), (200, 1, 1)]
            {
                let (local, key) = (Local::new(10, replicas), key(algorithm, 0));
                tell(&local, &key, 90);
                assert_eq!(
                    passing(&local, &key, 50, START),
                    of_the_rest,
                    "{algorithm:?}"
                );
                assert_eq!(
                    passing(&local, &key, 200, START + 600_000),
                    of_a_window,
                    "{algorithm:?}"
                );
            }
        }
    }

    #[test]
    fn a_bucket_refills_at_its_share_of_the_rate() {
        let (local, key) = (Local::new(10, 4), key(Algorithm::TokenBucket, 0));
        tell(&local, &key, 100);
        assert_eq!(
            (1..=600)
                .map(|tick| passing(&local, &key, 1, START + 100 * tick))
                .sum::<usize>(),
            25
        );
    }

    #[test]
    fn a_reply_that_lacks_what_was_admitted_here_frees_nothing() {
        let (local, key) = (Local::new(10, 1), key(Algorithm::FixedWindow, 0));
        tell(&local, &key, 90);
        assert_eq!(passing(&local, &key, 10, START), 10);
        tell(&local, &key, 91);
        assert_eq!(passing(&local, &key, 10, START), 0);
    }

    #[test]
    fn a_flood_of_new_values_leaves_the_spent_and_the_most_recent_keys() {
        let (local, key) = (Local::new(1_000_000, 1), |name| {
            key(Algorithm::FixedWindow, name)
        });
        tell(&local, &key(0), 100);
        (1..=230_000).for_each(|name| tell(&local, &key(name), 99));
        assert_eq!(
            (local.table.keys(), local.table.evictions()),
            (REMEMBERED_KEYS, 0)
        );
        assert_eq!(
            [0, 1, 130_000].map(|name| passing(&local, &key(name), 5, START)),
            [0, 5, 1]
        );
    }
}
