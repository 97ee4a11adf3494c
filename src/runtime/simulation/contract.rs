//! The lines of the accuracy contract in `docs/algorithms.md`, each checked against a finished run.

use std::collections::{HashMap, HashSet};
use std::fmt;

use super::history::{Applied, Claim, History, Knowledge, unix};
use super::scenario::{CARRIED, LENGTH, MS};
use crate::algorithm::State;
use crate::model::{Action, Algorithm, Allowance, Key, Micros, Operation, Overdraft, Source};

pub(super) struct Breach {
    pub line: u8,
    what: String,
}

impl fmt::Display for Breach {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "line {} of the contract is broken: {}",
            self.line, self.what
        )
    }
}

macro_rules! require {
    ($line:expr, $holds:expr, $($what:tt)+) => {
        if !$holds {
            return Err(Breach { line: $line, what: format!($($what)+) });
        }
    };
}

pub(super) fn check(history: &History) -> Result<(), Breach> {
    a_denial_stands(history)?;
    a_carried_count_comes_first_and_once(history)?;
    a_cost_stays_in_its_window(history)?;
    never_too_much(history)?;
    each_cost_is_recorded_once_or_given_back(history)?;
    caches_cannot_be_seen(history)?;
    nobody_stalls(history)?;
    an_outage_admits_only_a_share(history)
}

/// Replays the calls one by one, in the store's order, on counters that never see a cost that is given back and
/// that see at once each cost answered from a cache. Whatever was admitted must fit there.
fn never_too_much(history: &History) -> Result<(), Breach> {
    let mut cached = HashMap::<usize, Vec<&Claim>>::new();
    for claim in history
        .claims
        .iter()
        .filter(|claim| kept_from_a_cache(claim) > 0)
    {
        cached
            .entry(
                claim
                    .cached
                    .and_then(|(_, entry)| entry)
                    .unwrap_or(usize::MAX),
            )
            .or_default()
            .push(claim);
    }
    let mut counters = HashMap::<&Key, (State, [Option<Micros>; 2], u64)>::new();
    for (entry, applied) in history
        .journal
        .iter()
        .enumerate()
        .filter(|(_, applied)| applied.verdict.is_some())
    {
        let Applied {
            at, key, operation, ..
        } = applied;
        let (ideal, [lowered, cleared], kept_refill) = counters
            .entry(key)
            .or_insert_with(|| (State::unused(key.meter().algorithm), [None; 2], 0));
        let mut step = |action,
                        Operation {
                            cost, allowance, ..
                        }| {
            let allowance = Allowance {
                overdraft: Overdraft::Charge,
                ..allowance
            };
            ideal.step(
                key.meter().window,
                &Operation::new(action, cost, allowance),
                unix(*at),
            )
        };
        let own = applied
            .claim
            .map(|claim| &history.claims[claim])
            .filter(|_| applied.recorded > 0);
        for claim in own
            .into_iter()
            .chain(cached.remove(&entry).into_iter().flatten())
            .filter(|it| !it.gives_back())
        {
            let verdict = step(Action::Charge, claim.operation);
            let fits = verdict.admitted
                || verdict.used <= claim.operation.allowance.capacity + *kept_refill;
            let admitted = claim
                .answer()
                .is_some_and(|it| it.verdict.admitted && !is_by_policy(it.source));
            require!(
                1,
                fits || !admitted,
                "store {entry} let in too much of {}",
                key.as_str()
            );
        }
        // The contract's exception: a bucket keeps what it gained while reservations were out, here for 100 ms.
        if matches!(operation.action, Action::GiveBack(_))
            && key.meter().algorithm == Algorithm::TokenBucket
        {
            *kept_refill = (100 * operation.allowance.rate).div_ceil(key.meter().window.millis());
            *kept_refill *= u64::from(key.meter().window.seconds() == 1);
        }
        let recent = |time: Option<Micros>| time.is_some_and(|time| at - time < LENGTH);
        match operation.action {
            Action::Refund | Action::Reset => {
                let emptied = step(operation.action, *operation).used == 0;
                (*lowered, *cleared) = (Some(*at), if emptied { Some(*at) } else { *cleared });
            }
            Action::Late(_) => _ = step(operation.action, *operation),
            Action::Carry(at) => {
                _ = step(
                    Action::Late(at),
                    Operation {
                        cost: applied.recorded,
                        ..*operation
                    },
                )
            }
            // The reset or refund may have cleared this cost already. It then clears as much again, which is as if
            // those later hits had come before it.
            Action::GiveBack(_) if recent(*lowered) => _ = step(operation.action, *operation),
            Action::Rebate(_) if recent(*cleared) => _ = step(operation.action, *operation),
            _ => {}
        }
    }
    Ok(())
}

fn is_by_policy(source: Source) -> bool {
    matches!(source, Source::Local | Source::Policy)
}

fn kept_from_a_cache(claim: &Claim) -> u64 {
    let kept = claim.answer().is_some_and(|it| it.verdict.admitted) && !claim.gives_back();
    if claim.cached.is_some() && (kept || claim.operation.records_a_denial()) {
        claim.operation.cost
    } else {
        0
    }
}

/// Lines 2 and 3: for each key, what was sent to be recorded, less what was sent back, is what callers must pay.
fn each_cost_is_recorded_once_or_given_back(history: &History) -> Result<(), Breach> {
    if history.scenario.crash.is_some() {
        return Ok(());
    }
    // What the store holds beyond what it should, and what it may still be charged for denials.
    let mut balances = HashMap::<&Key, (i64, i64)>::new();
    let mut own = vec![None; history.claims.len()];
    for applied in &history.journal {
        let ((surplus, denied), cost) = (
            balances.entry(&applied.key).or_default(),
            applied.operation.cost as i64,
        );
        match (applied.operation.action, applied.claim) {
            (_, Some(claim)) => own[claim] = Some(applied),
            (Action::Late(_), _) => *surplus += cost,
            (Action::GiveBack(_) | Action::Rebate(_), _) => *surplus -= cost,
            (Action::Carry(_), _) => {}
            (Action::Overdraw(_), _) => *denied -= cost,
            _ if !applied.lost => *surplus += applied.recorded as i64,
            _ => {}
        }
    }
    for (claim, own) in history
        .claims
        .iter()
        .zip(own)
        .filter(|(claim, _)| claim.operation.is_charge())
    {
        let (recorded, cost) = (own.map_or(0, |own| own.recorded), claim.operation.cost);
        let admitted = claim.answer().is_some_and(|answer| answer.verdict.admitted);
        let due = match claim.answer().map(|answer| answer.source) {
            // Its worker cannot know what became of it, and must leave it alone.
            _ if own.is_some_and(|own| own.lost) => recorded,
            _ if claim.gives_back() => 0,
            Some(Source::Store | Source::Local) if admitted => cost,
            Some(Source::Local) if claim.billed => cost,
            _ => recorded + kept_from_a_cache(claim),
        };
        let (surplus, denied) = balances.entry(&claim.key).or_default();
        *surplus += recorded as i64 - due as i64;
        if !admitted && claim.operation.allowance.overdraft == Overdraft::Charge {
            *denied += cost as i64;
        }
    }
    let mut keys = HashSet::new();
    for claim in history
        .claims
        .iter()
        .filter(|claim| keys.insert(&claim.key))
    {
        // A refund that `local` answers comes off what is owed. The rest of a block is not sent once its window ends.
        let is_refund = |it: &&Claim| {
            it.key == claim.key
                && it.operation.action == Action::Refund
                && it.is_from(Source::Local)
        };
        let refunded: i64 = history
            .claims
            .iter()
            .filter(is_refund)
            .map(|it| it.operation.cost as i64)
            .sum();
        let blocks_end =
            history.scenario.behaviour.prefetch && claim.key.meter().window.seconds() == 1;
        let (key, (surplus, denied)) = (
            claim.key.as_str(),
            balances.get(&claim.key).copied().unwrap_or_default(),
        );
        // A debt whose window is over is not sent.
        let lasts = history.scenario.is_fair() || claim.key.meter().window.seconds() > 1;
        require!(
            2,
            surplus >= -refunded || !lasts,
            "{key} lacks {}",
            -surplus
        );
        require!(
            3,
            surplus <= 0 || !lasts || blocks_end,
            "{key} keeps {surplus} too much"
        );
        require!(
            3,
            denied >= 0,
            "{key} is charged for {} that it did not deny",
            -denied
        );
    }
    let soon = LENGTH
        + if history.scenario.behaviour.prefetch {
            5500
        } else {
            2000
        } * MS;
    require!(
        3,
        history.ended < soon || !history.scenario.is_fair(),
        "debts were still sent at {}",
        history.ended
    );
    Ok(())
}

/// Whatever resets and refunds follow. No run is as long as a window that is carried over.
fn a_carried_count_comes_first_and_once(history: &History) -> Result<(), Breach> {
    let mut opened = HashSet::new();
    for (entry, applied) in history
        .journal
        .iter()
        .enumerate()
        .filter(|(_, applied)| applied.verdict.is_some())
    {
        let carried = if matches!(applied.operation.action, Action::Carry(_)) {
            applied.recorded
        } else {
            0
        };
        let due = if applied.key.forerunner().is_some() && opened.insert(&applied.key) {
            CARRIED
        } else {
            0
        };
        require!(
            1,
            carried == due,
            "store {entry} carried {carried} over, not {due}"
        );
    }
    Ok(())
}

fn a_denial_stands(history: &History) -> Result<(), Breach> {
    for (number, claim) in history
        .claims
        .iter()
        .enumerate()
        .filter(|(_, claim)| claim.denied_in_time)
    {
        let stands = claim.reply.is_none()
            || claim
                .answer()
                .is_some_and(|answer| !answer.verdict.admitted);
        require!(
            4,
            stands,
            "the store denied claim {number}, and its caller was not told so"
        );
    }
    Ok(())
}

fn a_cost_stays_in_its_window(history: &History) -> Result<(), Breach> {
    let mut spent = HashMap::<(&Key, u64), u64>::new();
    // Only these two have windows that all costs share.
    let window_of = |key: &Key, time: u64| match key.meter().algorithm {
        Algorithm::FixedWindow | Algorithm::SlidingCounter => time / key.meter().window.millis(),
        _ => 0,
    };
    for (number, claim) in history.claims.iter().enumerate() {
        let in_time = claim
            .sent
            .zip(claim.reply)
            .is_none_or(|(sent, reply)| sent <= reply.at);
        require!(
            5,
            in_time,
            "claim {number} was sent after its reply, with no window named"
        );
        if claim.is_from(Source::Local) || claim.reply.is_none() {
            *spent
                .entry((&claim.key, window_of(&claim.key, unix(claim.arrived))))
                .or_default() += claim.operation.cost;
        }
    }
    for (entry, Applied { key, operation, .. }) in history.journal.iter().enumerate() {
        if let Action::Late(at) = operation.action {
            let left = spent.entry((key, window_of(key, at))).or_default();
            let known = history
                .claims
                .iter()
                .any(|claim| claim.key == *key && unix(claim.arrived) == at);
            require!(
                5,
                known && *left >= operation.cost,
                "store {entry} names a time at which that was not spent"
            );
            *left -= operation.cost;
        }
    }
    Ok(())
}

/// A block is used within its window and 5 s. A cached denial is what the counter, as this worker saw it within the last second, would still answer.
fn caches_cannot_be_seen(history: &History) -> Result<(), Breach> {
    for (number, claim) in history.claims.iter().enumerate() {
        let Some((at, entry)) = claim.cached else {
            continue;
        };
        if claim
            .answer()
            .is_none_or(|answer| answer.source == Source::Store)
            && claim.operation.is_charge()
        {
            let block = entry
                .map(|entry| &history.journal[entry])
                .filter(|it| it.operation.action == Action::Fetch);
            let window = |time| unix(time) / claim.key.meter().window.millis();
            let is_live = block
                .is_some_and(|block| at - block.at < 5000 * MS && window(at) == window(block.at));
            require!(
                5,
                is_live || claim.reply.is_none(),
                "claim {number} was admitted from no block of its window"
            );
            continue;
        }
        let seen = entry
            .map(|entry| &history.journal[entry])
            .filter(|seen| at - seen.at <= 1000 * MS);
        let question = Operation {
            action: Action::DryRun,
            ..claim.operation
        };
        let verdict = seen.map(|seen| {
            seen.after
                .clone()
                .step(claim.key.meter().window, &question, unix(at))
        });
        require!(
            6,
            verdict.is_some_and(|verdict| !verdict.admitted),
            "claim {number} was denied with no cause"
        );
    }
    Ok(())
}

fn nobody_stalls(history: &History) -> Result<(), Breach> {
    for (number, claim) in history.claims.iter().enumerate() {
        let in_time = claim
            .reply
            .map_or(history.scenario.crash.is_some(), |reply| {
                reply.at <= claim.deadline + 1
            });
        require!(7, in_time, "claim {number} had no reply by its deadline");
    }
    // At worst a reservation, its give-back and a read; or a charge, a prepayment and its rebate.
    let is_guard =
        |applied: &&Applied| matches!(applied.operation.action, Action::Expect | Action::Carry(_));
    let (operations, claims) = (
        history.journal.len() - history.journal.iter().filter(is_guard).count(),
        history.claims.len(),
    );
    require!(
        7,
        operations <= 3 * claims,
        "{claims} limits were asked, and the store had {operations} operations"
    );
    Ok(())
}

/// Under `local`, a replica admits its share of what the store last told it was left, and no more until it is told
/// again. This is checked where nothing frees room: on limits of an hour, with no refund, reset, reload or
/// reservation.
fn an_outage_admits_only_a_share(history: &History) -> Result<(), Breach> {
    let scenario = &history.scenario;
    if scenario.refunds + scenario.resets > 0.0 || scenario.reloads {
        return Ok(());
    }
    let reserves = history
        .claims
        .iter()
        .filter(|claim| claim.operation.action == Action::Reserve);
    let reserved: HashSet<_> = reserves.map(|claim| &claim.key).collect();
    // For each replica and key: the count last told, and what has been admitted since.
    let mut known = HashMap::<(usize, &Key), (u64, u64)>::new();
    for event in &history.local {
        match *event {
            Knowledge::Told {
                replica,
                ref key,
                used,
            } => _ = known.insert((replica, key), (used, 0)),
            Knowledge::Counted(number) => {
                let claim @ Claim {
                    key,
                    operation,
                    replica,
                    ..
                } = &history.claims[number];
                let kept = claim.answer().is_some_and(|answer| answer.verdict.admitted)
                    && !claim.gives_back();
                let (used, admitted) = known.entry((*replica, key)).or_default();
                *admitted += if kept && operation.is_charge() {
                    operation.cost
                } else {
                    0
                };
                let share = operation
                    .allowance
                    .capacity
                    .saturating_sub(*used)
                    .div_ceil(scenario.replicas as u64);
                require!(
                    1,
                    *admitted <= share
                        || key.meter().window.seconds() == 1
                        || reserved.contains(key),
                    "`local` admitted claim {number}"
                );
            }
        }
    }
    Ok(())
}
