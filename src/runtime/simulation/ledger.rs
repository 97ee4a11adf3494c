//! Every cost is counted once: the books of each counter, after a run.
//!
//! On one side is what callers must pay, by the manual and by what they were told. On the other is
//! what the workers had the store record. The two must be equal, except by the very operations
//! whose replies were lost, or whose worker died.

use std::collections::{HashMap, HashSet};

use super::Checked;
use super::history::{Claim, Entry, History, Origin, is_long, unix};
use super::proxies::OWN_KEY;
use super::scenario::RENEWAL;
use crate::counters::{DebtKind, Ending};
use crate::decide::{CheckKind, RateCheck};
use crate::model::{
    Algorithm, Align, EstimateReply, Intent, Key, MAX_WINDOW_MS, Op, RateOp, Receipt, Reply, Source,
};

pub(super) fn check(history: &History) -> Checked {
    what_is_sent_is_what_is_due(history)?;
    what_is_sent_takes_effect(history)?;
    a_rollback_names_its_own_cost(history)?;
    a_cost_stays_in_its_window(history)
}

/// The least and the most that may be due. They differ only by what is in doubt.
#[derive(Clone, Copy, Debug, Default)]
struct Due {
    least: i64,
    most: i64,
}

impl Due {
    fn exactly(amount: i64) -> Self {
        Self {
            least: amount,
            most: amount,
        }
    }

    fn or(self, amount: i64) -> Self {
        Self {
            least: self.least.min(amount),
            most: self.most.max(amount),
        }
    }

    fn add(&mut self, other: Self) {
        self.least += other.least;
        self.most += other.most;
    }

    fn allows(self, amount: i64) -> bool {
        (self.least..=self.most).contains(&amount)
    }
}

#[derive(Default)]
struct Books {
    due: Due,
    sent: i64,
    /// The same for the resets of `clear_on_success`.
    clears_due: Due,
    clears_sent: i64,
}

fn what_is_sent_is_what_is_due(history: &History) -> Checked {
    let mut books = HashMap::<&Key, Books>::new();
    enter_what_was_sent(history, &mut books)?;
    enter_what_is_due(history, &mut books)?;
    // In the order of the claims, so that a seed always fails in the same way.
    for key in history.claims.iter().map(|claim| &claim.check.key) {
        let Some(Books {
            due,
            sent,
            clears_due,
            clears_sent,
        }) = books.remove(key)
        else {
            continue;
        };
        let key = key.as_str();
        require!(
            "admitted means charged",
            sent >= due.least,
            "{key} got {sent} of {due:?}"
        );
        require!(
            "denied means not charged",
            sent <= due.most,
            "{key} got {sent} of {due:?}"
        );
        let is_cleared = clears_due.allows(clears_sent);
        require!(
            "a good login clears",
            is_cleared,
            "{key} was cleared {clears_sent} times, not {clears_due:?}"
        );
    }
    Ok(())
}

/// What an operation is meant to add to a count, if it is not a caller's own.
fn nominal(op: RateOp) -> i64 {
    match op {
        RateOp::Add { cost, .. } | RateOp::AddCapped { cost, .. } => cost.get() as i64,
        RateOp::Undo { cost, .. } | RateOp::Refund { cost } => -(cost.get() as i64),
        _ => 0,
    }
}

/// What a caller's own operation did.
pub(super) fn own_effect(entry: &Entry) -> i64 {
    match (entry.op, entry.reply) {
        (Op::Rate(_, RateOp::Take { cost, .. }), Some(Reply::Rate(reply)))
            if reply.receipt.is_some() =>
        {
            cost.get() as i64
        }
        (Op::Rate(_, op), Some(_)) => nominal(op),
        _ => 0,
    }
}

fn enter_what_was_sent<'a>(history: &'a History, books: &mut HashMap<&'a Key, Books>) -> Checked {
    for (number, entry) in history.journal.iter().enumerate() {
        let Op::Rate(_, op) = entry.op else { continue };
        let books = books.entry(&entry.key).or_default();
        match entry.origin {
            // A debt in doubt was sent once, which is all that a worker can do.
            Origin::Debt(_) => {
                books.sent += nominal(op);
                books.clears_sent += i64::from(op == RateOp::Reset);
            }
            Origin::Seed(_) => {}
            _ if entry.in_doubt => {}
            Origin::Worker if matches!(op, RateOp::Lease { .. }) => {
                books.sent += entry.recorded as i64;
                let served = history
                    .claims
                    .iter()
                    .filter(|it| it.is_leased() && it.rests_on == Some(number));
                let served: u64 = served.filter_map(Claim::spend).map(|cost| cost.get()).sum();
                // The rest need not go back once its window is over, and cannot after a crash.
                let has_died = history
                    .crashed
                    .get(&entry.worker)
                    .is_some_and(|&idle| entry.sent >= idle);
                if !is_long(&entry.key) || has_died {
                    books.due.most += entry.recorded as i64 - served as i64;
                }
            }
            _ => books.sent += own_effect(entry),
        }
    }
    for (at, debt) in &history.expired {
        let age = unix(*at).since(debt.at);
        let window = debt.key().meter().map_or(0, |meter| meter.window.millis());
        let (amount, least_age) = match debt.kind {
            DebtKind::Charge { cost, .. } | DebtKind::Bill { cost, .. } => {
                (cost.get() as i64, 2 * window)
            }
            DebtKind::Rollback { cost, .. } => (-(cost.get() as i64), 2 * window),
            DebtKind::Refund { cost, .. } => (
                -(cost.get() as i64),
                (window / 10).min(window - debt.at.0 % window),
            ),
            DebtKind::ResetCounter(_) => (0, 2 * window),
            _ => (0, u64::MAX),
        };
        require!(
            "a debt outlives its caller",
            age >= least_age,
            "{debt:?} was given up after {age} ms"
        );
        let books = books.entry(debt.key()).or_default();
        books.sent += amount;
        books.clears_sent += i64::from(matches!(debt.kind, DebtKind::ResetCounter(_)));
    }
    Ok(())
}

fn enter_what_is_due<'a>(history: &'a History, books: &mut HashMap<&'a Key, Books>) -> Checked {
    let mut settles = history.settles();
    let in_doubt: HashSet<&Key> = (history.journal.iter().filter(|entry| entry.in_doubt))
        .filter_map(|entry| match &entry.origin {
            Origin::Debt(debt) => match &debt.kind {
                DebtKind::ChargeHold { hold, .. }
                | DebtKind::SaveEstimate { hold, .. }
                | DebtKind::Settle { hold, .. } => Some(&hold.estimate_key),
                _ => None,
            },
            _ => None,
        })
        .collect();

    for (number, claim) in history.claims.iter().enumerate() {
        let key = &claim.check.key;
        let books = books.entry(key).or_default();
        match (&claim.check.kind, history.intent(claim)) {
            (
                CheckKind::Rate(RateCheck::Spend {
                    hold: Some(hold), ..
                }),
                Intent::Hold(id),
            ) => {
                let ends = settles.remove(&(id, key)).unwrap_or_default();
                let is_reached = !ends.is_empty() || !history.must_be_reached(claim, id);
                require!(
                    "a settle reaches its hold",
                    is_reached,
                    "none reached claim {number}"
                );
                enter_hold(
                    history,
                    claim,
                    &ends,
                    // `seeds` checks that a lost estimate is made up for.
                    in_doubt.contains(&hold.estimate_key)
                        || history.is_lost_before(&hold.estimate_key, usize::MAX),
                    books,
                );
            }
            (CheckKind::Rate(RateCheck::Spend { cost, .. } | RateCheck::Record(cost)), _) => {
                books.due.add(due_for(history, claim, cost.get() as i64));
            }
            (CheckKind::Rate(RateCheck::Refund(cost)), _) => {
                books.due.add(due_for(history, claim, -(cost.get() as i64)));
            }
            _ => {}
        }
    }
    // `proxies` checks that these are the right amounts.
    for given in &history.given_back {
        let mut due = Due::exactly(-(given.cost() as i64));
        if given.is_lost_in_crash(history) {
            due = due.or(0);
        }
        books.entry(given.debt.key()).or_default().due.add(due);
    }
    // These found a limit that their hold never asked.
    for ((_, key), ends) in settles {
        for end in ends {
            let due = Due::exactly(real_cost(end).filter(|_| end.check.in_force).unwrap_or(0));
            books
                .entry(key)
                .or_default()
                .due
                .add(if history.is_lost_in_crash(end) {
                    due.or(0)
                } else {
                    due
                });
        }
    }
    Ok(())
}

/// Whether a cost that its caller must pay was counted, by the store or by `local`. One whose reply
/// was lost is left out of both sides of the books.
fn is_counted(history: &History, claim: &Claim) -> bool {
    let entry = history.entry_of(claim);
    let is_applied = |entry: &Entry| {
        own_effect(entry) != 0
            || entry
                .reply
                .and_then(|it| it.verdict())
                .is_some_and(|it| it.admitted)
    };
    !entry.is_some_and(|entry| entry.in_doubt)
        && (claim.is_from(Source::Local) || claim.is_leased() || entry.is_some_and(is_applied))
}

fn due_for(history: &History, claim: &Claim, amount: i64) -> Due {
    let must_pay = claim.spend().is_none() || history.keeps(claim);
    let due = Due::exactly(if must_pay && is_counted(history, claim) {
        amount
    } else {
        0
    });
    if history.is_lost_in_crash(claim) {
        due.or(0).or(amount)
    } else {
        due
    }
}

fn real_cost(settle: &Claim) -> Option<i64> {
    match settle.check.kind {
        CheckKind::Settle {
            ending: Ending::Cost(cost) | Ending::CostIfHeld(cost),
            ..
        } => Some(cost.get() as i64),
        _ => None,
    }
}

/// A request that was held pays its real cost, or its estimate if no settle gives one.
fn enter_hold(
    history: &History,
    hold: &Claim,
    ends: &[&Claim],
    is_in_doubt: bool,
    books: &mut Books,
) {
    let estimate = hold.spend().unwrap().get() as i64;
    let was_counted = is_counted(history, hold);
    let is_held = was_counted && history.keeps(hold);
    let real = ends.first().and_then(|end| real_cost(end));
    // A limit in force is charged for every settle. Any other only for the one that finds its hold.
    let is_in_force = ends.iter().all(|end| end.check.in_force);
    let in_force = ends.iter().filter(|end| end.check.in_force);
    let unmatched: i64 = in_force.filter_map(|end| real_cost(end)).sum();
    let clears = real == Some(0) && ends[0].expected.clears_on_success;
    let matched = match real {
        // A reset takes the place of the rollback.
        _ if clears => estimate,
        Some(real) => real.max(unmatched),
        None => estimate,
    };
    let mut due = Due::exactly(if is_held { matched } else { unmatched });
    let mut clears_due = Due::exactly((is_held && clears).into());

    // Its cancellation raced with its settle, and either may have found the estimate.
    let is_raced = was_counted && history.call_of(hold).cancelled.is_some() && !ends.is_empty();
    let has_crashed = [hold]
        .iter()
        .chain(ends)
        .any(|claim| history.is_lost_in_crash(claim));
    if is_raced && (clears || !is_in_force || real.is_none()) {
        due = due.or(matched);
    }
    if is_in_doubt || has_crashed {
        due = due.or(estimate).or(estimate + unmatched).or(matched);
    }
    if has_crashed {
        due = due.or(0);
    }
    // An override came between the two. Whichever reaches the store second applies its own limit.
    if real == Some(0) && hold.expected.clears_on_success != ends[0].expected.clears_on_success {
        due = due.or(0).or(estimate);
        clears_due = clears_due.or(0).or(1);
    }
    if clears && (is_raced || is_in_doubt || has_crashed) {
        clears_due = clears_due.or(0).or(1);
    }
    books.due.add(due);
    books.clears_due.add(clears_due);
}

/// Where nothing fades and nothing is cleared, the count at the end is the sum of what arrived. So
/// every receipt and every date was one that the store could use.
fn what_is_sent_takes_effect(history: &History) -> Checked {
    let mut sums = HashMap::<&Key, Option<i64>>::new();
    for (number, entry) in (history.journal.iter().enumerate())
        .filter(|(_, entry)| entry.reply.is_some() && is_long(&entry.key))
    {
        let (allowance, op) = entry.op.as_rate().unwrap();
        let sum = sums.entry(&entry.key).or_insert(Some(0));
        *sum = match op {
            // `seeds` has the books of a counter that was lost.
            _ if history.is_lost_before(&entry.key, number) => None,
            RateOp::Reset | RateOp::Refund { .. } => None,
            RateOp::Lease { .. } | RateOp::RaiseTo { .. } => {
                sum.map(|sum| sum + entry.recorded as i64)
            }
            // Write-back leaves a bucket at most one refill short of admitting again.
            RateOp::AddCapped { .. } => {
                let most = 2 * allowance.capacity as i64 - 1;
                sum.map(|sum| (sum + own_effect(entry)).min(sum.max(most)))
            }
            _ => sum.map(|sum| sum + own_effect(entry)),
        };
        // A bucket owes ten years of refill at most, which only a proxy's report can reach.
        let meter = entry.key.meter().unwrap();
        if meter.algorithm == Algorithm::TokenBucket && own_effect(entry) > 0 {
            let most = allowance.rate * MAX_WINDOW_MS / meter.window.millis() + allowance.capacity;
            *sum = sum.map(|sum| sum.min(most as i64));
        }
        if let (Some(sum), Some(after)) = (*sum, &entry.after) {
            let read = Op::Rate(allowance, RateOp::READ);
            let used = after
                .clone()
                .step(&entry.key, &read, unix(entry.at))
                .verdict()
                .unwrap()
                .used;
            // A bucket refills a part of a token during a run.
            let refill = i64::from(entry.key.meter().unwrap().algorithm == Algorithm::TokenBucket);
            let key = entry.key.as_str();
            let is_right = (used as i64 - sum).abs() <= refill;
            require!(
                "admitted means charged",
                is_right,
                "{key} has {used} at {} µs, not {sum}",
                entry.at
            );
        }
    }
    Ok(())
}

fn a_rollback_names_its_own_cost(history: &History) -> Checked {
    let mut recorded = HashMap::<(&Key, Receipt), u64>::new();
    for (number, entry) in history.journal.iter().enumerate() {
        match (
            entry.op,
            entry.reply.and_then(|reply| reply.as_rate()?.receipt),
        ) {
            // A late refund names its billing period as a rollback does, but is of no one cost.
            _ if matches!(&entry.origin, Origin::Debt(debt) if debt.is_write_back())
                && matches!(entry.op, Op::Rate(_, RateOp::Undo { .. })) => {}
            // So does the correction of a count that was put back.
            (Op::Rate(_, RateOp::Undo { .. }), _) if matches!(entry.origin, Origin::Seed(_)) => {}
            (Op::Rate(_, RateOp::Undo { cost, receipt }), _) if receipt != Receipt::EXPIRED => {
                let left = recorded.entry((&entry.key, receipt)).or_default();
                require!(
                    "never too much",
                    *left >= cost.get(),
                    "store {number} undoes what was not recorded"
                );
                *left -= cost.get();
            }
            (Op::Rate(_, RateOp::Take { cost, .. } | RateOp::Add { cost, .. }), Some(receipt)) => {
                *recorded.entry((&entry.key, receipt)).or_default() += cost.get();
            }
            (_, Some(receipt)) => {
                *recorded.entry((&entry.key, receipt)).or_default() += entry.recorded
            }
            _ => {}
        }
    }
    Ok(())
}

/// A write-back goes to the window in which it was spent, and a bill to that of its settle.
fn a_cost_stays_in_its_window(history: &History) -> Checked {
    const LINE: &str = "a cost stays in its window";
    // Only these have windows that all costs share.
    let window_of = |key: &Key, time: u64| {
        let meter = key.meter().unwrap();
        let is_shared = matches!(
            meter.algorithm,
            Algorithm::FixedWindow | Algorithm::SlidingCounter
        ) && meter.window.align() == Align::Epoch;
        // The proxies' own budget has no anchor, and does not renew during a run.
        if meter.is_billing_period() && !key.as_str().contains(OWN_KEY) {
            // Anchors that move give no common periods. `periods` checks those.
            u64::from(!history.scenario.moves_anchors && time >= RENEWAL.in_utc().0)
        } else if is_shared {
            time / meter.window.millis()
        } else {
            0
        }
    };
    let mut unwritten = HashMap::<(&Key, u64), u64>::new();
    let mut settle_times = HashSet::new();
    for claim in history
        .claims
        .iter()
        .filter(|claim| claim.check.key.meter().is_some())
    {
        let key = &claim.check.key;
        let arrived = unix(history.call_of(claim).arrived);
        if claim.is_from(Source::Local) {
            let cost = claim.spend().unwrap_or(claim.check.recorded_cost());
            *unwritten
                .entry((key, window_of(key, arrived.0)))
                .or_default() += cost.get();
        }
        if real_cost(claim).is_some() {
            settle_times.insert((key, arrived));
        }
    }
    // A settle that came first is billed by its hold's replica, when that learns of it.
    let is_early = |entry: &&Entry| {
        matches!(
            entry.reply,
            Some(Reply::Estimate(EstimateReply::Settled(_)))
        )
    };
    let early_settles: Vec<_> = history.journal.iter().filter(is_early).collect();

    for (number, entry) in history.journal.iter().enumerate() {
        let (Origin::Debt(debt), Op::Rate(_, op)) = (&entry.origin, entry.op) else {
            continue;
        };
        let (cost, spent_at) = match op {
            RateOp::Add { cost, spent_at } => (cost, spent_at),
            RateOp::AddCapped { cost, spent_at } => (cost, Some(spent_at)),
            _ => continue,
        };
        if matches!(debt.kind, DebtKind::Bill { .. }) {
            let is_early = early_settles
                .iter()
                .any(|it| it.worker == entry.worker && unix(it.at) <= debt.at);
            let is_of_a_settle = settle_times.contains(&(&entry.key, debt.at)) || is_early;
            let is_fresh = unix(entry.sent).since(debt.at) < 1000;
            let is_dated = spent_at == Some(debt.at) || (spent_at.is_none() && is_fresh);
            require!(
                LINE,
                is_of_a_settle && is_dated,
                "store {number} bills the wrong time"
            );
            continue;
        }
        let Some(spent_at) = spent_at else {
            return Err(format!("{LINE}: store {number} has no date"));
        };
        let left = unwritten
            .entry((&entry.key, window_of(&entry.key, spent_at.0)))
            .or_default();
        require!(
            LINE,
            *left >= cost.get(),
            "store {number} names a time at which that was not spent"
        );
        *left -= cost.get();
    }
    Ok(())
}
