//! What callers are told, held to the lines of the accuracy contract in `docs/algorithms.md`.

use std::collections::HashMap;

use super::Checked;
use super::history::{Claim, Expected, History, LocalEvent, Origin, is_long, unix};
use super::scenario::{LAST_READ, LENGTH, MS};
use crate::counters::{DebtKind, OnSuccess};
use crate::decide::{Behaviour, Call, Check, CheckKind, Habit, RateCheck, Target};
use crate::model::{Algorithm, Cost, Intent, Key, Op, Overdraft, RateOp, Request, Source};
use crate::overrides::InForce;
use crate::runtime::ActiveRules;

pub(super) fn check(history: &History) -> Checked {
    calls_are_planned_as_the_manual_says(history)?;
    never_too_much(history)?;
    a_denial_stands(history)?;
    caches_cannot_be_seen(history)?;
    nobody_stalls(history)?;
    an_outage_admits_only_a_share(history)
}

/// What the manual says of each check of a call, with its descriptor. Adds to `taught` what the
/// call teaches its replica.
pub(super) fn expected(
    behaviour: &Behaviour,
    rules: &ActiveRules,
    request: &Request,
    call: &Call,
    taught: &mut Vec<(String, Habit)>,
) -> Vec<(usize, Check, Expected)> {
    let mut all = Vec::new();
    let mut lessons = Vec::new();
    for (number, (part, descriptor)) in call.parts.iter().zip(&request.descriptors).enumerate() {
        let rule = &rules.set().rules()[part.matched.expect("every key has a rule")];
        let in_force = part.in_force.as_deref();
        let is_replacement = in_force.is_some_and(InForce::replaces_rule);
        let is_blocked = in_force.is_some_and(|in_force| {
            // A top-up adds to a limit that is scaled to 0.
            let limits = in_force.limits.iter().filter(|it| it.top_ups.is_empty());
            let mut changes = limits.flat_map(|each| &each.changed_by);
            in_force.block.is_some() || changes.any(|change| change.effect.denies_everything())
        });
        let is_own = part.target != Target::Rule && !is_replacement;
        let has = |habit| taught.contains(&(rule.path_text(), habit));
        for (check, _) in &call.checks()[part.checks.clone()] {
            let key_of = |meter| {
                behaviour
                    .keys
                    .key(meter, &request.domain, rule.counted(&descriptor.entries))
            };
            let named = rule
                .limits
                .iter()
                .find(|named| key_of(named.limit.meter) == check.key);
            let guards = rule.limits.iter().filter(|limit| match named {
                _ if limit.lockout.is_none() || is_replacement => false,
                _ if is_own => !rule.shadow_mode,
                named => named.is_some_and(|named| std::ptr::eq(named, *limit)),
            });
            let shadow = part.shadow || behaviour.shadow_mode;
            let lockout_key = |meter| behaviour.keys.lockout_key(&key_of(meter), shadow);
            let lockouts: Vec<_> = guards.map(|named| lockout_key(named.limit.meter)).collect();

            let must_refuse = matches!(descriptor.intent, Intent::Hold(_)) || !lockouts.is_empty();
            let spelled = if must_refuse {
                Some(Overdraft::Refuse)
            } else {
                check.limit.overdraft
            };
            let like_go = spelled.is_none()
                && !behaviour.all_or_nothing
                && check.limit.meter.algorithm == Algorithm::FixedWindow
                && !(rule.listed && part.target == Target::Rule);
            let is_bill = has(Habit::Refunds) || (descriptor.cost > 1 && has(Habit::ChecksAtZero));
            let by_default = if like_go || is_bill {
                Overdraft::Charge
            } else {
                Overdraft::Refuse
            };
            if spelled.is_none()
                && !like_go
                && descriptor.from_envoy
                && matches!(check.kind, CheckKind::Rate(_))
            {
                match descriptor.intent {
                    Intent::Charge if descriptor.cost == 0 => {
                        lessons.push((rule.path_text(), Habit::ChecksAtZero))
                    }
                    Intent::Refund => lessons.push((rule.path_text(), Habit::Refunds)),
                    _ => {}
                }
            }
            let source = if part.target == Target::Rule || !check.in_force {
                named
            } else {
                None
            };
            let expected = Expected {
                overdraft: spelled.unwrap_or(by_default),
                like_go,
                lockouts,
                clears_on_success: source.unwrap_or(&rule.limits[0]).clear_on_success,
                is_blocked,
            };
            all.push((number, check.clone(), expected));
        }
    }
    taught.extend(lessons);
    all
}

fn calls_are_planned_as_the_manual_says(history: &History) -> Checked {
    const LINE: &str = "the manual";
    for (number, claim) in history.claims.iter().enumerate() {
        let expected = &claim.expected;
        if let CheckKind::Rate(RateCheck::Spend {
            cost, overdraft, ..
        }) = claim.check.kind
        {
            let is_right = overdraft == expected.overdraft || cost.is_zero();
            require!(LINE, is_right, "claim {number} has the wrong `overdraft`");
            let lockouts = claim.check.lockouts.iter().map(|lockout| &lockout.key);
            require!(
                LINE,
                lockouts.eq(&expected.lockouts),
                "claim {number} has the wrong lockouts"
            );
        }
        if let CheckKind::Settle { hold, .. } = &claim.check.kind {
            let clears = matches!(hold.on_success, OnSuccess::Clear { .. });
            require!(
                LINE,
                clears == expected.clears_on_success,
                "claim {number} clears wrongly"
            );
        }
        if matches!(
            history.intent(claim),
            Intent::Settle(_) | Intent::Release(_)
        ) {
            require!(LINE, !expected.is_blocked, "a block took settle {number}");
        }
        let Some(verdict) = claim.verdict else {
            continue;
        };
        match history.intent(claim) {
            Intent::Settle(_) | Intent::Release(_) | Intent::Refund => {
                require!(
                    LINE,
                    verdict.admitted,
                    "claim {number} must never be denied"
                );
            }
            Intent::Charge | Intent::Hold(_) if expected.is_blocked => {
                require!(LINE, !verdict.admitted, "claim {number} got past a block");
            }
            _ => {}
        }
        if claim.spend() == Some(Cost::ZERO)
            && let Some(stored) = history
                .entry_of(claim)
                .and_then(|entry| entry.reply?.verdict())
        {
            let most = claim.check.limit.capacity() - u64::from(!expected.like_go);
            let is_right = stored.admitted == (stored.used <= most);
            require!(LINE, is_right, "claim {number} costs 0, and got {stored:?}");
        }
    }
    Ok(())
}

/// Whatever is admitted in the store's name, the store admitted, or a live lease had paid for.
fn never_too_much(history: &History) -> Checked {
    const LINE: &str = "never too much";
    let mut served = HashMap::<usize, u64>::new();
    for (number, claim) in history.claims.iter().enumerate() {
        let is_admitted =
            claim.is_from(Source::Store) && claim.verdict.is_some_and(|it| it.admitted);
        if !is_admitted || (claim.spend().is_none() && claim.slot().is_none()) {
            continue;
        }
        if !claim.is_leased() {
            let stored = history
                .entry_of(claim)
                .and_then(|entry| entry.reply?.verdict());
            require!(
                LINE,
                stored.is_some_and(|it| it.admitted),
                "the store never admitted claim {number}"
            );
            continue;
        }
        let is_lease = |index: &usize| {
            matches!(
                history.journal[*index].op,
                Op::Rate(_, RateOp::Lease { .. })
            )
        };
        let Some(index) = claim.rests_on.filter(is_lease) else {
            return Err(format!("{LINE}: claim {number} was admitted from no lease"));
        };
        let lease = &history.journal[index];
        let (at, _) = claim.told.unwrap();
        let window_end = unix(lease.at).plus(lease.reply.unwrap().verdict().unwrap().reset);
        let is_live = at - lease.at < 5000 * MS && unix(at) < window_end;
        require!(
            LINE,
            is_live,
            "claim {number} was admitted from a lease that had lapsed"
        );
        let (allowance, _) = lease.op.as_rate().unwrap();
        require!(
            LINE,
            allowance == claim.check.limit.allowance(),
            "claim {number} has another limit than its lease"
        );
        let total = served.entry(index).or_default();
        *total += claim.spend().unwrap().get();
        require!(
            LINE,
            *total <= lease.recorded,
            "claim {number} overdrew its lease"
        );
    }
    Ok(())
}

fn a_denial_stands(history: &History) -> Checked {
    for (number, claim) in history.claims.iter().enumerate() {
        let can_be_denied =
            history.intent(claim) != Intent::Refund && history.call_of(claim).reply.is_some();
        let stands = !(claim.denied_in_time && can_be_denied) || claim.is_over_limit();
        require!(
            "a denial stands",
            stands,
            "the store denied claim {number}, and its caller was not told"
        );
    }
    Ok(())
}

/// A cached denial is what the counter would still answer, as this worker last saw it, at most a
/// second ago and with nothing sent to it since.
fn caches_cannot_be_seen(history: &History) -> Checked {
    const LINE: &str = "caches cannot be seen";
    let behaviour = &history.scenario.behaviour;
    for (number, claim) in history.claims.iter().enumerate() {
        let Some((at, Source::Cache)) = claim.told else {
            continue;
        };
        let Some(cost) = claim.spend() else {
            return Err(format!("{LINE}: claim {number} spends nothing"));
        };
        let records = claim.expected.overdraft == Overdraft::Charge && !cost.is_zero();
        let may_lose = claim.expected.like_go && behaviour.caches_recorded_denials;
        require!(
            LINE,
            !records || may_lose,
            "claim {number} had to be recorded"
        );

        let seen = claim
            .rests_on
            .map(|entry| &history.journal[entry])
            .filter(|seen| at - seen.at <= 1000 * MS);
        let need = if claim.expected.like_go {
            cost
        } else {
            cost.max(Cost::ONE)
        };
        let question = Op::Rate(claim.check.limit.allowance(), RateOp::Peek { need });
        let verdict = seen.and_then(|seen| {
            seen.after
                .clone()?
                .step(&seen.key, &question, unix(at))
                .verdict()
        });
        require!(
            LINE,
            verdict.is_some_and(|it| !it.admitted),
            "claim {number} was denied with no cause"
        );
    }
    Ok(())
}

fn nobody_stalls(history: &History) -> Checked {
    const LINE: &str = "nobody stalls";
    for (number, call) in history.calls.iter().enumerate() {
        let in_time = match &call.reply {
            Some(reply) => reply.at <= call.deadline + 1,
            None => history.crashed.contains_key(&call.worker),
        };
        require!(LINE, in_time, "call {number} had no reply by its deadline");
    }
    for (number, claim) in history.claims.iter().enumerate() {
        let replied = history.call_of(claim).reply.as_ref().map(|reply| reply.at);
        let in_time = claim
            .sent
            .zip(replied)
            .is_none_or(|(sent, replied)| sent <= replied);
        require!(
            "a cost stays in its window",
            in_time,
            "claim {number} was sent after its reply"
        );
    }
    // At worst, a hold is denied late, written back, saved and corrected, with a read of a lockout.
    let operations = history
        .journal
        .iter()
        .filter(|entry| !entry.in_doubt && !matches!(entry.origin, Origin::Seed(_)))
        .count();
    let claims = history.claims.len();
    require!(
        LINE,
        operations <= 4 * claims,
        "{claims} limits were asked, with {operations} operations"
    );

    // The last second call, then the oldest lease, or else the last fault.
    let faults = &history.scenario.faults;
    let calm = [
        faults.outage.end,
        faults.partition.end,
        faults.freeze.end,
        LENGTH + 6500 * MS,
        if history.scenario.edits_team {
            LAST_READ
        } else {
            0
        },
        history.scenario.fleet.length + 1000 * MS,
    ];
    let soon =
        calm.into_iter().max().unwrap() + if faults.share > 0.0 { 10_000 } else { 1500 } * MS;
    require!(
        "soon after the reply",
        history.ended < soon,
        "debts were still sent at {}",
        history.ended
    );
    Ok(())
}

/// Under `local`, a replica admits its share of what the store last told it was left. This follows
/// a lower bound on each replica's copy of each long counter, in which a local cost counts once for
/// every replica.
fn an_outage_admits_only_a_share(history: &History) -> Checked {
    let replicas = history.scenario.replicas as u64;
    let scaled = |claim: &Claim| {
        let descriptor = &history.call_of(claim).request.descriptors[claim.descriptor];
        replicas * claim.spend().map_or(descriptor.cost, Cost::get)
    };
    let mut least = HashMap::<(usize, &Key), u64>::new();
    // The local admissions that will be rolled back.
    let mut doomed = Vec::<&Claim>::new();
    // What a refund found nothing to take from. It may have followed a cost of the same instant.
    let mut spare = HashMap::<(Option<u64>, &Key), u64>::new();
    for event in &history.local {
        match event {
            LocalEvent::Told {
                at,
                replica,
                key,
                used,
                certain,
            } => {
                let is_open = |claim: &&&Claim| {
                    let call = history.call_of(claim);
                    claim.check.key == *key
                        && history.replica_of(claim) == *replica
                        && call.reply.as_ref().is_none_or(|reply| reply.at >= *at)
                };
                let used =
                    used.saturating_sub(doomed.iter().filter(is_open).map(|it| scaled(it)).sum());
                let least = least.entry((*replica, key)).or_default();
                *least = if *certain { used } else { used.min(*least) };
            }
            LocalEvent::Owed { replica, debt } => {
                let least = least.entry((*replica, debt.key())).or_default();
                match debt.kind {
                    DebtKind::Rollback { cost, .. } => *least = least.saturating_sub(cost.get()),
                    DebtKind::ResetCounter(_) => *least = 0,
                    _ => {}
                }
            }
            LocalEvent::Refunded { replica, key, cost } => {
                let least = least.entry((*replica, key)).or_default();
                *least = least.saturating_sub(cost * replicas);
            }
            &LocalEvent::Counted(number) => {
                let claim = &history.claims[number];
                let least = least
                    .entry((history.replica_of(claim), &claim.check.key))
                    .or_default();
                match history.intent(claim) {
                    Intent::Reset => *least = 0,
                    Intent::Settle(_) if claim.expected.clears_on_success => *least = 0,
                    // No estimate is above 20.
                    Intent::Settle(_) => *least = least.saturating_sub(20 * replicas),
                    Intent::Refund => {
                        let at = claim.told.map(|(at, _)| at);
                        *spare.entry((at, &claim.check.key)).or_default() +=
                            scaled(claim).saturating_sub(*least);
                        *least = least.saturating_sub(scaled(claim));
                    }
                    _ if claim.spend().is_none()
                        || claim.is_over_limit()
                        || !is_long(&claim.check.key) => {}
                    _ if !history.keeps(claim) => doomed.push(claim),
                    _ => {
                        let at = claim.told.map(|(at, _)| at);
                        let spare = spare.entry((at, &claim.check.key)).or_default();
                        let refunded = scaled(claim).min(*spare);
                        *spare -= refunded;
                        *least += scaled(claim) - refunded;
                        // A bucket's refill can bring a part of a token back.
                        let refill =
                            u64::from(claim.check.limit.meter.algorithm == Algorithm::TokenBucket);
                        let fits = *least < claim.check.limit.capacity() + replicas + refill;
                        require!(
                            "an outage admits a share",
                            fits,
                            "`local` admitted claim {number}"
                        );
                    }
                }
            }
        }
    }
    Ok(())
}
