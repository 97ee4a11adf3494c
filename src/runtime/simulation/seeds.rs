//! Nothing is given away and nobody is charged twice, when counts are carried or put back.

mod losses;

use std::collections::HashSet;

use super::Checked;
use super::history::{Claim, Entry, History, Origin, Purpose, is_long};
use super::scenario::{LAST_READ, Micros, go_count};
use crate::model::{Key, Op, Predecessor, RateOp, Reply, StateKind};

const TOO_MUCH: &str = "nobody is charged twice";
const TOO_LITTLE: &str = "nothing is given away";

pub(super) fn check(history: &History) -> Checked {
    let mut seen = HashSet::new();
    for entry in &history.journal {
        if is_long(&entry.key) && seen.insert(&entry.key) {
            let counter = Counter::of(history, &entry.key);
            match &counter.earlier_limits()[..] {
                [] => counter.is_carried_into_once()?,
                [first, rest @ ..] => counter.follows_once(first, rest)?,
            }
            counter.is_put_back_once()?;
        }
        if entry.key.kind() == StateKind::Estimates && seen.insert(&entry.key) {
            Counter::of(history, &entry.key).estimate_is_put_back()?;
        }
        if entry.key.kind() == StateKind::Lockout && seen.insert(&entry.key) {
            Counter::of(history, &entry.key).lockout_is_put_back()?;
        }
    }
    Ok(())
}

/// One long counter, lockout or estimate, and its entries in the journal before and after any loss
/// that hit it.
struct Counter<'a> {
    history: &'a History,
    key: &'a Key,
    before: Vec<&'a Entry>,
    after: Vec<&'a Entry>,
}

fn is_for(entry: &Entry, purpose: Purpose) -> bool {
    matches!(entry.origin, Origin::Seed(it) if it == purpose)
}

/// What the jobs with this purpose meant to add.
fn added<'a>(entries: impl IntoIterator<Item = &'a &'a Entry>, purpose: Purpose) -> i64 {
    let of_entry = |entry: &&Entry| match entry.op {
        _ if !is_for(entry, purpose) => 0,
        Op::Rate(_, RateOp::Refund { cost }) => -(cost.get() as i64),
        Op::Rate(_, RateOp::Reset) => -(entry.recorded as i64),
        _ => entry.recorded as i64,
    };
    entries.into_iter().map(of_entry).sum()
}

fn count_after(entry: &Entry) -> Option<i64> {
    Some(entry.reply?.verdict()?.used as i64)
}

impl<'a> Counter<'a> {
    fn of(history: &'a History, key: &'a Key) -> Self {
        let mut counter = Self {
            history,
            key,
            before: Vec::new(),
            after: Vec::new(),
        };
        for (number, entry) in history.journal.iter().enumerate() {
            match entry.key == *key {
                true if history.is_lost_before(key, number) => counter.after.push(entry),
                true => counter.before.push(entry),
                false => {}
            }
        }
        counter
    }

    fn entries(&self) -> impl Iterator<Item = &&'a Entry> {
        self.before.iter().chain(&self.after)
    }

    /// Whether a worker was still there at the end.
    fn stays(&self, worker: usize) -> bool {
        self.history.lasting.contains(&worker)
    }

    /// Whether a transfer may have been cut short, so that its count could only be raised to.
    fn has_broken_transfer(&self) -> bool {
        let is_raised = |entry: &&Entry| matches!(entry.op, Op::Rate(_, RateOp::RaiseTo { .. }));
        let locks = self.history.registers.iter().filter(
            |entry| matches!(entry.reply, Some(Reply::Register(it)) if it.swapped && it.is_locked),
        );
        let is_unlocked = |lock: &Entry| {
            let later = |it: &&Entry| it.key == lock.key && it.at > lock.at;
            (self.history.registers.iter().filter(later))
                .any(|it| matches!(it.reply, Some(Reply::Register(it)) if !it.is_locked))
        };
        self.entries().any(is_raised) || locks.into_iter().any(|lock| !is_unlocked(lock))
    }

    /// Whether a count was on its way into this counter while the store lost the record of that.
    fn loss_has_split_a_transfer(&self) -> bool {
        let Some(loss) = self.history.scenario.loss else {
            return false;
        };
        let is_split = |change: &&Entry| {
            let is_claim = |it: &&Entry| {
                let is_lock = matches!(it.reply, Some(Reply::Register(it)) if it.is_locked);
                is_lock && it.worker == change.worker && it.at < change.at
            };
            let claim = self.history.registers.iter().rfind(is_claim);
            is_for(change, Purpose::Follow)
                && claim.is_some_and(|claim| (claim.at..change.at).contains(&loss.at))
        };
        self.entries().any(is_split)
    }

    fn claims(&self) -> impl Iterator<Item = &'a Claim> {
        let key = self.key;
        self.history
            .claims
            .iter()
            .filter(move |claim| claim.check.key == *key)
    }

    /// The counters of the same limit on the other side of an edit. There are two where a request's
    /// own limit shares today's counter with the rule's, and had its own before.
    fn earlier_limits(&self) -> Vec<Self> {
        let mut keys = Vec::new();
        for predecessor in self.claims().flat_map(|it| it.check.key.predecessors()) {
            if let Predecessor::Counter { key, .. } = predecessor
                && !keys.contains(&key)
            {
                keys.push(key);
            }
        }
        let counter = |key| Self::of(self.history, key);
        keys.into_iter().map(counter).collect()
    }

    /// What was spent on this counter itself, after each store call.
    fn own_counts(&self) -> Vec<i64> {
        let mut carried = 0;
        let mut counts = vec![0];
        for entry in self.entries() {
            carried += added([entry], Purpose::Follow);
            counts.extend(count_after(entry).map(|count| (count - carried).max(0)));
        }
        counts
    }

    /// After an edit, each counter gets what was spent on the other, and never its own count back.
    fn follows_once(&self, other: &Self, rest: &[Self]) -> Checked {
        let history = self.history;
        let key = self.key.as_str();
        let both = || self.entries().chain(other.entries());
        let is_reset = both().any(|entry| entry.op.is_reset());
        let is_lost = [self.key, other.key]
            .iter()
            .any(|key| history.is_lost_before(key, usize::MAX));
        let from_go = history
            .scenario
            .behaviour
            .keys
            .carry_over
            .as_ref()
            .map_or(0, |_| go_count(Micros::MAX) as i64);
        let peak = |counter: &Self| counter.own_counts().into_iter().max().unwrap();
        let from_others = from_go + rest.iter().map(peak).sum::<i64>();
        let carried = added(self.entries(), Purpose::Follow);
        if is_reset || is_lost || self.has_broken_transfer() || other.has_broken_transfer() {
            // Whatever went wrong, the two do not feed each other.
            let spent = both().filter(|it| !matches!(it.origin, Origin::Seed(_)));
            let spent: i64 = spent.map(|it| it.recorded as i64).sum();
            let most = 2 * (spent + from_others);
            require!(TOO_MUCH, carried <= most, "{key} got {carried} of {spent}");
            return Ok(());
        }

        let own = other.own_counts();
        let most = peak(other) + from_others + 1;
        require!(TOO_MUCH, carried <= most, "{key} got {carried} of {own:?}");
        let is_read_last = self
            .entries()
            .any(|it| it.at >= LAST_READ && it.heard.is_some());
        if !is_read_last || history.scenario.faults.share > 0.0 {
            return Ok(());
        }
        // What the other counter was given and has lost again is taken for a part of its own.
        let mut given = 0;
        let mut most_given = 0;
        for entry in other.entries() {
            given += added([entry], Purpose::Follow);
            most_given = most_given.max(given);
        }
        let last = *own.last().unwrap();
        let is_capped = self.entries().any(|entry| match entry.op {
            Op::Rate(_, RateOp::AddCapped { cost, .. }) => entry.recorded < cost.get(),
            _ => false,
        });
        // A fall to nothing, or in a counter that fades, is not known to be a refund.
        let is_followed_down =
            last > 0 && !other.key.meter().unwrap().algorithm.fades() && history.lost.is_none();
        let least = last - (most_given - given) - 1;
        require!(
            TOO_LITTLE,
            carried >= least || is_capped,
            "{key} got {carried} of {last}"
        );
        require!(
            TOO_MUCH,
            carried <= last + from_others + 1 || !is_followed_down,
            "{key} kept {carried} of {last}"
        );
        Ok(())
    }

    /// The Go service's count is added once, and on a calm store before the first call counts.
    fn is_carried_into_once(&self) -> Checked {
        let key = self.key.as_str();
        let mut carried = 0;
        // What only a replica that is gone knew of is lost with the counter, and carried again.
        let is_lost = self.history.is_lost_before(self.key, usize::MAX);
        let kept = self.before.iter();
        let kept = kept.filter(|it| !is_lost || self.stays(it.worker));
        for entry in kept.chain(&self.after) {
            carried += added([entry], Purpose::Follow);
            let most = go_count(entry.at) as i64;
            let is_right = carried <= most || self.loss_has_split_a_transfer();
            require!(TOO_MUCH, is_right, "{key} got {carried} of {most}");
        }
        let scenario = &self.history.scenario;
        let first_call = self.before.iter().find(|it| !is_for(it, Purpose::Follow));
        let has_predecessor = self.history.claims.iter().any(|claim| {
            claim.check.key == *self.key && !claim.check.key.predecessors().is_empty()
        });
        if let Some(first) = first_call.filter(|_| has_predecessor && scenario.faults.is_none()) {
            let is_patient = match first.origin {
                Origin::Claim(claim) => {
                    let call = self.history.call_of(&self.history.claims[claim]);
                    call.deadline - call.arrived > 40 * scenario.faults.delay.end
                }
                _ => false,
            };
            let carried = added(
                self.before.iter().filter(|it| it.at <= first.at),
                Purpose::Follow,
            );
            let is_first = carried > 0 || !is_patient || self.history.lost.is_some();
            require!(
                TOO_LITTLE,
                is_first,
                "{key} counted before it was carried into"
            );
        }
        Ok(())
    }
}
