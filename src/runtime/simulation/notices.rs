//! The events of a run: each share is announced once in a period, and each lockout once. Also that
//! a shadow limit denies nothing.

use std::collections::HashSet;

use super::Checked;
use super::history::{History, LocalEvent, Origin, unix};
use crate::counters::{Debt, DebtKind};
use crate::model::{
    Align, Key, KeyFormat, Mark, NoticeKind, Receipt, Reply, Source, UnixTime, Watch,
};

pub(super) fn check(history: &History) -> Checked {
    let announced = announced(history);
    a_share_is_announced_once_and_only_if_reached(history, &announced)?;
    a_share_that_is_reached_is_announced(history, &announced)?;
    a_lockout_is_announced_once(history)?;
    a_shadow_limit_denies_nothing(history)
}

struct Announced<'a> {
    replica: usize,
    watch: &'a Watch,
    marks_key: Key,
    mark: Mark,
    period_end: UnixTime,
}

impl Announced<'_> {
    fn is_in_period(&self, watch: &Watch, end: UnixTime) -> bool {
        // After a change of its anchor, a billing period can be much shorter than its window.
        let slack = if self.watch.meter.is_billing_period() || watch.meter.is_billing_period() {
            120_000
        } else {
            watch.meter.window.millis() / 2
        };
        self.period_end.0.abs_diff(end.0) < slack
    }

    /// Whether it is for a period that runs at the same time as the one until `end`. A billing
    /// period shares its marks with a fixed window of its length. And if its only cost is taken
    /// back, it may begin again at another anchor.
    fn runs_beside(&self, watch: &Watch, end: UnixTime, history: &History) -> bool {
        (self.watch.meter.is_billing_period() || watch.meter.is_billing_period())
            && self.period_end.min(end) > unix(history.ended)
    }
}

fn marks_key(watch: &Watch) -> Key {
    KeyFormat::default().marks_key(&watch.counter, watch.meter.window.seconds(), watch.number)
}

fn announced(history: &History) -> Vec<Announced<'_>> {
    let mut all = Vec::new();
    for (replica, notice) in &history.notices {
        if let NoticeKind::Threshold {
            watch,
            share,
            period_end,
            ..
        } = &notice.kind
        {
            all.push(Announced {
                replica: *replica,
                marks_key: marks_key(watch),
                watch,
                mark: Mark {
                    share: *share,
                    count: share.of(watch.about.limit),
                },
                period_end: *period_end,
            });
        }
    }
    all
}

fn a_share_is_announced_once_and_only_if_reached(
    history: &History,
    announced: &[Announced],
) -> Checked {
    const LINE: &str = "a share is announced once";
    for (index, one) in announced.iter().enumerate() {
        let Announced { watch, mark, .. } = one;
        // Until the marks are put back, only the replica that announced a share knows of that.
        let lost = history.lost.as_ref();
        let was_lost = lost.is_some_and(|lost| lost.left.contains_key(&one.marks_key));
        let is_repeated = announced[..index].iter().any(|other| {
            other.mark == *mark
                && other.marks_key == one.marks_key
                && other.is_in_period(watch, one.period_end)
                && !(was_lost && other.replica != one.replica)
        });
        require!(LINE, !is_repeated, "{mark:?} came twice for {watch:?}");

        let was_reached = history.journal.iter().any(|entry| {
            let used = entry.reply.and_then(|reply| reply.verdict());
            used.is_some_and(|it| it.used >= mark.count) && entry.key == watch.counter
        });
        require!(LINE, was_reached, "{mark:?} was not reached by {watch:?}");
    }
    Ok(())
}

/// Every count that a worker was told of for a cost that stays, with the end of its period.
fn reached(history: &History) -> Vec<(&Watch, u64, UnixTime)> {
    let mut all = Vec::new();
    for entry in &history.journal {
        let Some(Reply::Rate(reply)) = entry.reply else {
            continue;
        };
        let watch = match &entry.origin {
            _ if entry.in_doubt || history.crashed.contains_key(&entry.worker) => None,
            Origin::Claim(claim) => {
                let claim = &history.claims[*claim];
                claim.check.watch.as_ref().filter(|_| history.keeps(claim))
            }
            // A late cost can go into a billing period that has ended.
            Origin::Debt(_) if reply.receipt.is_some_and(|end| end.0 <= unix(entry.at)) => None,
            Origin::Debt(debt) => match &debt.kind {
                DebtKind::Charge { counter, .. } | DebtKind::Bill { counter, .. } => {
                    counter.watch.as_ref()
                }
                DebtKind::ChargeHold { hold, .. } => hold.counter.watch.as_ref(),
                _ => None,
            },
            _ => None,
        };
        if let (Some(watch), Some(Receipt(end))) = (watch, reply.receipt) {
            all.push((&**watch, reply.verdict.used, end));
        }
    }
    for claim in &history.claims {
        if claim.is_leased()
            && history.keeps(claim)
            && !history.crashed.contains_key(&history.call_of(claim).worker)
            && let (Some(watch), Some(verdict)) = (&claim.check.watch, claim.verdict)
            && let Some(lease) = claim
                .rests_on
                .and_then(|entry| history.journal[entry].reply)
            && let Some(Receipt(end)) = lease.as_rate().and_then(|reply| reply.receipt)
        {
            all.push((watch, verdict.used, end));
        }
    }
    all
}

/// Whether an announcement of this period was given up, or was owed by a replica that died.
fn is_excused(history: &History, marks_key: &Key, end: UnixTime) -> bool {
    let is_its = |debt: &Debt| {
        matches!(&debt.kind, DebtKind::Announce { op, .. }
            if op.period_end.0.abs_diff(end.0) < op.period_length / 2)
            && debt.key() == marks_key
    };
    let has_died = |replica: usize| {
        let first_worker = replica * history.scenario.workers;
        history.crashed.contains_key(&first_worker)
    };
    let died_with_it = |event: &LocalEvent| match event {
        LocalEvent::Owed { replica, debt } => has_died(*replica) && is_its(debt),
        _ => false,
    };
    history.expired.iter().any(|(_, debt)| is_its(debt)) || history.local.iter().any(died_with_it)
}

fn a_share_that_is_reached_is_announced(history: &History, announced: &[Announced]) -> Checked {
    for (watch, used, end) in reached(history) {
        if used < watch.shares[0].of(watch.about.limit) {
            continue;
        }
        let key = marks_key(watch);
        let of_period = || {
            let of_limit = announced.iter().filter(|it| it.marks_key == key);
            // Resets can open a `first_hit` window again and again, each within the last one's
            // slack.
            let window = watch.meter.window;
            let is_reopened = move |it: &Announced| {
                window.align() == Align::FirstHit
                    && end.since(it.period_end) < window.millis()
                    && it.period_end <= end
            };
            of_limit.filter(move |it| {
                it.is_in_period(watch, end)
                    || it.runs_beside(watch, end, history)
                    || is_reopened(it)
            })
        };
        for &share in watch.shares.iter() {
            let count = share.of(watch.about.limit);
            let is_announced = of_period().any(|it| it.mark.share == share)
                && of_period().any(|it| it.mark.count >= count);
            require!(
                "a share that is reached is announced",
                used < count || is_announced || is_excused(history, &key, end),
                "{share} of {watch:?} was not, in the period until {end:?}"
            );
        }
    }
    Ok(())
}

fn a_lockout_is_announced_once(history: &History) -> Checked {
    // A repeated debt starts its lockout again after a reset, and is still one violation.
    let mut certain = HashSet::new();
    let mut most = 0;
    for entry in &history.journal {
        let Origin::Debt(Debt {
            kind: DebtKind::Lock { about: Some(_), .. },
            at,
        }) = &entry.origin
        else {
            continue;
        };
        let started = matches!(entry.reply, Some(Reply::Lockout(reply)) if reply.started);
        if started && !history.crashed.contains_key(&entry.worker) {
            certain.insert((&entry.key, *at));
        }
        most += usize::from(started || entry.in_doubt);
    }
    let least = certain.len();
    let notices = history.notices.iter();
    let lockouts = notices.filter(|(_, notice)| matches!(notice.kind, NoticeKind::Lockout { .. }));
    let count = lockouts.count();
    require!(
        "a lockout is announced once",
        (least..=most).contains(&count),
        "there were {count} events, not {least} to {most}"
    );
    Ok(())
}

fn a_shadow_limit_denies_nothing(history: &History) -> Checked {
    for (number, claim) in history.claims.iter().enumerate() {
        let call = history.call_of(claim);
        let Some(reply) = call.reply.as_ref().filter(|_| claim.check.shadow) else {
            continue;
        };
        let has_cause = history.claims[call.claims.clone()].iter().any(|other| {
            let may_deny = other.is_over_limit()
                || other.lockout_wait.is_some()
                || other.is_from(Source::Policy);
            other.descriptor == claim.descriptor && !other.check.shadow && may_deny
        });
        require!(
            "a shadow limit denies nothing",
            has_cause || !reply.denied[claim.descriptor],
            "claim {number} denied its descriptor"
        );
    }
    Ok(())
}
