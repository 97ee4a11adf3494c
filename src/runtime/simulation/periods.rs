//! The history of each billing period's counter: it holds all that was charged, each cost in the
//! period in which it was spent, and a period keeps the end that it began with. After a loss of
//! data, what a replica knew is put back, and only once.

use std::collections::HashMap;

use super::Checked;
use super::history::{Entry, History, Origin, Purpose, unix};
use super::ledger::own_effect;
use super::scenario::{LossKind, MS};
use crate::algorithm::{State, period_at};
use crate::model::{AnchorSource, Anchoring, Key, Op, Period, Periods, RateOp, UnixTime};

pub(super) fn check(history: &History) -> Checked {
    let mut counters = HashMap::<&Key, Books>::new();
    for (number, entry) in history.journal.iter().enumerate() {
        let key = &entry.key;
        if !key.meter().is_some_and(|it| it.is_billing_period()) {
            continue;
        }
        let books = counters.entry(key).or_default();
        if history.is_lost_before(key, number) && !books.has_lost {
            let left = &history.lost.as_ref().expect("there was a loss").left[key];
            books.start_from(used_periods(key, left, unix(entry.at)));
            books.source = read_periods(key, left, unix(entry.at))
                .open
                .anchoring
                .source;
            books.has_lost = true;
        }
        // An earlier operation of the same store call may have opened a period.
        if matches!(entry.op, Op::Rate(_, RateOp::Undo { .. })) {
            let mut rest = history.journal[number..].iter();
            let state = rest.find_map(|it| it.after.as_ref());
            let opened = used_periods(key, state.expect("a call leaves a state"), unix(entry.at));
            books.periods.extend(opened);
        }
        books.follow_anchor(entry);
        books.enter(entry);
        match entry
            .after
            .as_ref()
            .map(|it| used_periods(key, it, unix(entry.at)))
        {
            Some(periods) if is_restoring(entry) => books.start_from(periods),
            Some(periods) => books.compare(number, periods)?,
            None => {}
        }
        if let Some(state) = &entry.after {
            books.source = read_periods(key, state, unix(entry.at))
                .open
                .anchoring
                .source;
        }
    }
    let mut keys: Vec<_> = counters.into_keys().collect();
    keys.sort_by_key(|key| key.as_str());
    keys.into_iter()
        .try_for_each(|key| a_loss_is_made_good_once(history, key))
}

fn is_restoring(entry: &Entry) -> bool {
    matches!(entry.origin, Origin::Seed(Purpose::Restore))
}

/// For a node that has restarted empty.
fn a_loss_is_made_good_once(history: &History, key: &Key) -> Checked {
    let scenario = &history.scenario;
    let (Some(loss), Some(lost)) = (scenario.loss, &history.lost) else {
        return Ok(());
    };
    if !matches!(loss.kind, LossKind::Empty { .. }) || !lost.left.contains_key(key) {
        return Ok(());
    }
    let total = |state: &State| {
        let periods = used_periods(key, state, unix(history.ended));
        periods.iter().map(|period| period.used).sum::<u64>()
    };
    let (before, after) = history.journal.split_at(lost.first_entry);
    let before: Vec<_> = before.iter().filter(|it| it.key == *key).collect();
    let after: Vec<_> = after.iter().filter(|it| it.key == *key).collect();
    let charged = before.iter().chain(&after).filter(|it| !is_restoring(it));
    let charged: u64 = charged.map(|entry| cost_of(entry)).sum();
    let kept = total(&history.store[key]);
    let name = key.as_str();
    require!(
        "nobody is charged twice",
        kept <= charged,
        "{name} has {kept} of {charged}"
    );

    let lowers = |entry: &&Entry| {
        let op = entry.op.as_rate().map(|(_, op)| op);
        matches!(
            op,
            Some(RateOp::Reset | RateOp::Undo { .. } | RateOp::Refund { .. })
        )
    };
    let all_stay = scenario.shutdown.is_none() && scenario.crash.is_none();
    if !all_stay || !scenario.faults.is_none() || before.iter().chain(&after).any(lowers) {
        return Ok(());
    }
    // A replica reads a history after its first reply, and a second later if it has changed.
    let known = before.iter().filter(|it| it.at + 1200 * MS < loss.at);
    let known = known.filter_map(|it| it.after.as_ref()).map(total).max();
    require!(
        "nothing is given away",
        kept >= known.unwrap_or(0),
        "{name} has {kept}, and had {known:?}"
    );
    Ok(())
}

/// What an operation has recorded, in whichever period.
fn cost_of(entry: &Entry) -> u64 {
    match entry.op {
        Op::Rate(_, RateOp::Take { .. } | RateOp::Add { .. }) => own_effect(entry) as u64,
        _ => entry.recorded,
    }
}

/// What one counter must hold, by the operations that reached it.
#[derive(Default)]
struct Books {
    /// By the end of their period.
    counts: HashMap<UnixTime, u64>,
    /// When each cost was spent, and the end of the period that took it.
    costs: Vec<(UnixTime, UnixTime)>,
    /// As the last store call left them.
    periods: Vec<Period>,
    has_lost: bool,
    /// That of the anchor which the counter last met.
    source: AnchorSource,
}

impl Books {
    fn start_from(&mut self, periods: Vec<Period>) {
        self.counts = periods.iter().map(|it| (it.end, it.used)).collect();
        self.costs.clear();
        self.periods = periods;
    }

    /// A period that was opened with no anchor takes the dates of the first one.
    fn follow_anchor(&mut self, entry: &Entry) {
        let (Op::Rate(allowance, op), Some(_)) = (entry.op, entry.reply) else {
            return;
        };
        let anchoring = allowance.anchoring();
        let meets = matches!(op, RateOp::Take { .. } | RateOp::Meet { .. });
        if anchoring.source == AnchorSource::Fallback || !(meets || cost_of(entry) > 0) {
            return;
        }
        let now = unix(entry.at);
        self.counts.retain(|&end, count| *count > 0 || end <= now);
        let open_end = self.counts.keys().copied().find(|&end| end > now);
        let end = period_at(entry.key.meter().unwrap().window, anchoring, now).end;
        if let Some(guess) = open_end.filter(|_| self.source == AnchorSource::Fallback) {
            let count = self.counts.remove(&guess).unwrap();
            self.counts.insert(end, count);
            self.costs.retain(|&(_, end)| end != guess);
        }
        let receipt = entry.reply.and_then(|reply| reply.as_rate()?.receipt);
        let is_newest = |end: UnixTime| self.counts.keys().all(|&other| other <= end);
        if meets || receipt.is_some_and(|receipt| is_newest(receipt.0)) {
            self.source = anchoring.source;
        }
    }

    fn enter(&mut self, entry: &Entry) {
        let (Op::Rate(_, op), Some(reply)) = (entry.op, entry.reply.and_then(|it| it.as_rate()))
        else {
            return;
        };
        let now = unix(entry.at);
        // The period that holds a time is the first to end after it.
        let mut take_from = |time: UnixTime, cost: u64| {
            let later = self.counts.iter_mut().filter(|(end, _)| **end > time);
            let has_begun = |end: &UnixTime| {
                let mut periods = self.periods.iter();
                !periods.any(|period| period.end == *end && period.start > time)
            };
            if let Some((_, count)) = later
                .min_by_key(|(end, _)| **end)
                .filter(|it| has_begun(it.0))
            {
                *count = count.saturating_sub(cost);
            }
        };
        match op {
            RateOp::Reset => take_from(now, u64::MAX),
            RateOp::Refund { cost } => take_from(now, cost.get()),
            RateOp::Undo { cost, receipt } => take_from(receipt.0.minus(1), cost.get()),
            _ => {}
        }
        // A counter that has been emptied is gone, and so is its anchor.
        let is_emptied = match op {
            RateOp::Reset => self.source != AnchorSource::Entry,
            RateOp::Refund { cost } | RateOp::Undo { cost, .. } => !cost.is_zero(),
            _ => false,
        };
        if is_emptied && self.counts.values().all(|&count| count == 0) {
            self.source = AnchorSource::Fallback;
        }
        let cost = cost_of(entry);
        if cost > 0 {
            let end = reply.receipt.map_or(UnixTime(0), |receipt| receipt.0);
            *self.counts.entry(end).or_default() += cost;
            let spent_at = match op {
                RateOp::Add { spent_at, .. } => spent_at.unwrap_or(now),
                _ => now,
            };
            self.costs.push((spent_at, end));
        }
    }

    fn compare(&mut self, number: usize, periods: Vec<Period>) -> Checked {
        self.counts.retain(|_, count| *count > 0);
        let stored: HashMap<_, _> = periods.iter().map(|it| (it.end, it.used)).collect();
        require!(
            "the periods hold what was charged",
            stored == self.counts,
            "store {number} left {periods:?}, not {:?}",
            self.counts
        );
        for (spent_at, end) in self.costs.drain(..) {
            let period = periods.iter().find(|period| period.end == end);
            require!(
                "a cost stays in its window",
                period.is_none_or(|period| (period.start..period.end).contains(&spent_at)),
                "store {number} put a cost of {spent_at:?} into {period:?}"
            );
        }
        self.periods = periods;
        Ok(())
    }
}

fn read_periods(key: &Key, state: &State, now: UnixTime) -> Periods {
    let reads = Periods::reads(Anchoring::default());
    Periods::from_replies(&state.clone().apply(key, &reads, now))
}

fn used_periods(key: &Key, state: &State, now: UnixTime) -> Vec<Period> {
    let read = read_periods(key, state, now);
    let all = std::iter::once(read.open.period).chain(read.ended);
    all.filter(|period| period.used > 0).collect()
}
