//! The store `memory://`: a table of states in this process, shared by its workers.

use super::cursor;
use super::{Applying, Clock, KeyPage, KeyStep, KeyWalk, Store};
use crate::algorithm::table::{Eviction, Rank, Table};
use crate::model::{Key, Op, Replies, UnixTime};

pub(crate) struct MemoryStore {
    table: Table,
    eviction: Eviction,
    clock: Clock,
}

impl MemoryStore {
    pub(crate) fn new(max_keys: usize, clock: Clock) -> Self {
        Self {
            table: Table::new(max_keys),
            eviction: Eviction {
                max_keys,
                unspent_share: 16,
                is_copy: false,
            },
            clock,
        }
    }

    /// Keeps each counter's key, so that they can be listed. That takes half as much memory again.
    pub(crate) fn listable(mut self, listable: bool) -> Self {
        self.table.keeps_names = listable;
        self
    }

    pub(crate) fn clock(&self) -> &Clock {
        &self.clock
    }

    pub(crate) fn max_keys(&self) -> usize {
        self.eviction.max_keys
    }

    pub(crate) fn table(&self) -> &Table {
        &self.table
    }

    pub(crate) fn apply_now(&self, key: &Key, ops: &[Op]) -> Replies {
        let now = UnixTime(self.clock.now());
        self.table.update(key, self.eviction, now, |state| {
            let replies = state.apply(key, ops, now);
            let last = ops.last().zip(replies.last());
            let rank = last.map_or(Rank::Unspent, |(op, reply)| Rank::after(op, reply));
            (replies, rank)
        })
    }
}

impl Store for MemoryStore {
    fn apply<'a>(&'a self, key: &'a Key, ops: &'a [Op]) -> Applying<'a> {
        Box::pin(async move { Ok(self.apply_now(key, ops)) })
    }

    fn keys<'a>(&'a self, walk: KeyWalk<'a>) -> KeyStep<'a> {
        Box::pin(async move {
            let (mut keys, next) = self
                .table
                .names(walk.position()?.unwrap_or_default(), walk.count);
            keys.retain(|key| key.starts_with(walk.prefix));
            Ok(KeyPage {
                keys,
                next: next.map(cursor),
            })
        })
    }

    fn in_process(&self) -> Option<&MemoryStore> {
        Some(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{
        Algorithm, Align, Allowance, Cost, Counted, KeyFormat, Meter, Overdraft, RateOp, Window,
    };

    const HIT: RateOp = RateOp::Take {
        cost: Cost::ONE,
        overdraft: Overdraft::Charge,
    };

    fn used_after(store: &MemoryStore, op: RateOp, name: &str, seconds: u64) -> u64 {
        let window = Window::of_seconds(seconds, Align::FirstHit).unwrap();
        let entries = [(&b"k"[..], Counted::Value(name.as_bytes()))];
        let meter = Meter {
            algorithm: Algorithm::FixedWindow,
            window,
        };
        let key = KeyFormat::new("t", false)
            .unwrap()
            .key(meter, b"d", entries);
        let op = Op::Rate(
            Allowance {
                rate: 9,
                capacity: 9,
            },
            op,
        );
        store.apply_now(&key, &[op])[0].verdict().unwrap().used
    }

    #[test]
    fn expired_keys_go_first_and_then_the_least_recently_used() {
        let clock = Clock::manual(1000);
        let store = MemoryStore::new(3, clock.clone());
        for (name, seconds) in [("old", 60), ("busy", 60), ("brief", 1)] {
            used_after(&store, HIT, name, seconds);
        }
        clock.set(3000);
        used_after(&store, HIT, "fourth", 60);
        assert_eq!((store.table.keys(), store.table.evictions()), (3, 0));

        assert_eq!(used_after(&store, HIT, "old", 60), 2);
        used_after(&store, HIT, "fifth", 60);
        assert_eq!((store.table.keys(), store.table.evictions()), (3, 1));
        let used = ["old", "busy", "fourth", "fifth"]
            .map(|name| used_after(&store, RateOp::READ, name, 60));
        assert_eq!(used, [2, 0, 1, 1]);
    }

    #[test]
    fn a_flood_of_new_values_frees_no_spent_key_and_spent_keys_leave_room_for_new_ones() {
        let store = MemoryStore::new(32, Clock::manual(1000));
        let spend = |name: &str, hits| (0..hits).map(|_| used_after(&store, HIT, name, 60)).last();
        spend("denied", 10);
        spend("spent", 9);
        for name in 0..100 {
            spend(&format!("new {name}"), 1);
        }
        assert_eq!(
            ["denied", "spent"].map(|name| used_after(&store, RateOp::READ, name, 60)),
            [10, 9]
        );

        for name in 0..100 {
            spend(&format!("spent at once {name}"), 9);
        }
        assert_eq!(used_after(&store, RateOp::READ, "denied", 60), 10);
        assert_eq!(
            ["a", "b", "a", "b"].map(|name| spend(name, 1)),
            [1, 1, 2, 2].map(Some)
        );
    }

    #[test]
    fn a_sharded_store_holds_exactly_its_limit() {
        let store = MemoryStore::new(20_000, Clock::manual(1000));
        for name in 0..20_000 {
            used_after(&store, HIT, &name.to_string(), 60);
        }
        assert_eq!((store.table.keys(), store.table.evictions()), (20_000, 0));
        used_after(&store, HIT, "one more", 60);
        assert_eq!((store.table.keys(), store.table.evictions()), (20_000, 1));
    }

    #[test]
    fn a_counter_that_is_whole_takes_no_room() {
        let store = MemoryStore::new(3, Clock::manual(1000));
        used_after(&store, RateOp::READ, "a", 60);
        used_after(&store, HIT, "b", 60);
        used_after(&store, RateOp::Refund { cost: Cost::ONE }, "b", 60);
        assert_eq!(store.table.keys(), 0);
    }
}
