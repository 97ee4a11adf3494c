//! Prefetch: a worker charges a block of a fixed window's allowance in one store call, and admits from it with none.
//!
//! Whatever is admitted here is in the store already, so nothing is ever admitted too much, even if the process dies.
//! The price is that a block counts as spent while it is held. So it is sized to the key's recent rate, is at most a
//! hundredth of what is left, and goes back when it is 4 s old. A key that is seen once takes none.

use hashbrown::HashMap;

use super::Ask;
use crate::model::{Action, Allowance, Key, Micros, Millis, Operation, Verdict};

const MAX_ENTRIES: usize = 65_536;
/// With the sweep, this keeps a reset, and the return of an unused block, within 5 s.
const MAX_AGE: Micros = 4_000_000;
const SWEEP_INTERVAL: Micros = 500_000;
/// A block is meant to last this long, so that a steady key uses it up before it lapses.
const LASTS: Micros = 3_000_000;
/// Two calls that happen to come together are no rate. A block is at most this many times what its last one served.
const MAX_GROWTH: u64 = 16;

#[derive(Default)]
pub(super) struct Blocks {
    entries: HashMap<Key, Block>,
    next_sweep: Micros,
}

/// An empty one only measures the key's rate.
struct Block {
    allowance: Allowance,
    left: u64,
    receipt: Millis,
    /// The store's count, with the whole block in it.
    used: u64,
    /// The costs since `sent`, which give the rate.
    served: u64,
    sent: Micros,
    /// No later than the window's end in the store.
    ends: Micros,
    /// The reply's count-down to that end, as of `received`.
    reset: Millis,
    received: Micros,
}

impl Block {
    fn lapses(&self) -> Micros {
        self.ends.min(self.sent + MAX_AGE)
    }

    fn give_back(&self, now: Micros) -> Option<Operation> {
        let window_is_over = now >= self.received + 1000 * self.reset;
        (self.left > 0 && !window_is_over)
            .then(|| Operation::new(Action::GiveBack(self.receipt), self.left, self.allowance))
    }
}

impl Blocks {
    /// Takes note of a store call for `asks`, and the verdict of the last. `fetched` is the verdict of any `Fetch`.
    pub(super) fn learn(
        &mut self,
        key: &Key,
        asks: &[Ask],
        verdict: Verdict,
        fetched: Option<Verdict>,
        sent: Micros,
        received: Micros,
    ) {
        let Some(&Ask {
            operation: Operation {
                cost, allowance, ..
            },
            ..
        }) = asks.last().filter(|ask| ask.may_prefetch())
        else {
            return;
        };
        let Verdict {
            used,
            reset,
            receipt,
            ..
        } = fetched.unwrap_or(verdict);
        let left = used.saturating_sub(verdict.used);
        let worth_measuring = allowance.capacity.saturating_sub(used) / 100 >= cost;
        if left > 0 || worth_measuring && self.entries.len() < MAX_ENTRIES {
            let served = asks
                .iter()
                .fold(0, |sum: u64, ask| sum.saturating_add(ask.operation.cost));
            // The store's clock drops up to a millisecond.
            let ends = sent + 1000 * reset.saturating_sub(1);
            let block = Block {
                allowance,
                left,
                receipt,
                used,
                served,
                sent,
                ends,
                reset,
                received,
            };
            self.entries.insert(key.clone(), block);
        }
    }

    pub(super) fn answer(&mut self, key: &Key, ask: &Ask, now: Micros) -> Option<Verdict> {
        let Operation {
            action,
            cost,
            allowance,
        } = Some(ask).filter(|ask| ask.may_prefetch())?.operation;
        let block = self.entries.get_mut(key)?;
        if block.allowance != allowance || now >= block.lapses() {
            return None;
        }
        block.left = block.left.checked_sub(cost)?;
        block.served = block.served.saturating_add(cost);
        Some(Verdict {
            admitted: true,
            used: block.used - block.left,
            reset: block
                .reset
                .saturating_sub(now.saturating_sub(block.received) / 1000),
            retry: 0,
            receipt: if action == Action::Reserve {
                block.receipt
            } else {
                0
            },
        })
    }

    /// Drops a key's block before `next` is sent. Returns the give-back of its rest, and the fetch of the next one.
    pub(super) fn retire(
        &mut self,
        key: &Key,
        next: Option<&Ask>,
        now: Micros,
    ) -> [Option<Operation>; 2] {
        let entry = if self.entries.is_empty() {
            None
        } else {
            self.entries.remove(key)
        };
        let Some(block) = entry else { return [None; 2] };
        let fetch =
            next.filter(|next| next.may_prefetch())
                .and_then(|Ask { operation, .. }| {
                    let size = block.served.saturating_mul(LASTS)
                        / now.saturating_sub(block.sent).max(LASTS / MAX_GROWTH);
                    (size >= operation.cost)
                        .then(|| Operation::new(Action::Fetch, size, operation.allowance))
                });
        [block.give_back(now), fetch]
    }

    /// Drops lapsed blocks, or all of them, and returns their give-backs.
    pub(super) fn sweep(&mut self, now: Micros, all: bool) -> Vec<(Key, Operation)> {
        if now < self.next_sweep && !all {
            return Vec::new();
        }
        self.next_sweep = now + SWEEP_INTERVAL;
        // A block whose window has ended is kept a while, for its rate.
        let lapsed = self
            .entries
            .extract_if(|_, block| all || block.sent + MAX_AGE <= now);
        lapsed
            .filter_map(|(key, block)| Some((key, block.give_back(now)?)))
            .collect()
    }

    pub(super) fn next_sweep(&self) -> Option<Micros> {
        (!self.entries.is_empty()).then_some(self.next_sweep)
    }
}
