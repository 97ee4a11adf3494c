//! The accuracy contract for `concurrent` limits and for lockouts.

use std::collections::{HashMap, HashSet};

use super::Checked;
use super::history::{Claim, History, Origin, unix};
use super::scenario::{MS, Micros};
use crate::counters::{DebtKind, OnSuccess};
use crate::decide::CheckKind;
use crate::decide::RateCheck;
use crate::model::{Intent, Key, LockoutOp, Op, Reply, SlotOp, Source, UnixTime};

/// A worker counts a wait down from the reply, which can take this long to come.
const REPLY_TIME: u64 = 150;

pub(super) fn check(history: &History) -> Checked {
    no_more_in_flight_than_the_limit(history)?;
    only_open_requests_have_slots(history)?;
    an_outage_gives_a_share_of_the_slots(history)?;
    every_violation_starts_a_lockout(history)?;
    every_lockout_is_stored_and_has_a_cause(history)
}

/// A request that has its slot from the store.
struct InFlight<'a> {
    claim: &'a Claim,
    granted: Micros,
    /// When its settle came, its slot lapsed, or a reset freed all slots.
    ended: Micros,
}

fn in_flight(history: &History) -> Vec<InFlight<'_>> {
    let settles = history.settles();
    let mut requests = Vec::new();
    for claim in history
        .claims
        .iter()
        .filter(|it| it.is_from(Source::Store) && history.keeps(it))
    {
        let (Some(id), Some(entry)) = (claim.slot(), history.entry_of(claim)) else {
            continue;
        };
        let lapses = entry.at / MS * MS + claim.check.limit.meter.window.millis() * MS;
        let settled = settles.get(&(id, &claim.check.key)).into_iter().flatten();
        let settled = settled.map(|settle| history.call_of(settle).arrived);
        let resets = history.journal[claim.entry.unwrap()..].iter();
        let resets =
            resets.filter(|it| it.key == entry.key && it.op.is_reset() && it.reply.is_some());
        let ended = settled
            .chain(resets.map(|reset| reset.at))
            .fold(lapses, Micros::min);
        requests.push(InFlight {
            claim,
            granted: entry.at,
            ended,
        });
    }
    requests
}

fn no_more_in_flight_than_the_limit(history: &History) -> Checked {
    let requests = in_flight(history);
    for new in &requests {
        let is_open = |other: &&InFlight| {
            other.claim.check.key == new.claim.check.key
                && other.claim.entry < new.claim.entry
                && other.ended > new.granted
        };
        let open = requests.iter().filter(is_open).count() as u64;
        let call = new.claim.call;
        require!(
            "never too much",
            open < new.claim.check.limit.capacity(),
            "call {call} joined {open} others"
        );
    }
    Ok(())
}

/// Once all is quiet, the store has the slots of the requests that are still open, and no others.
fn only_open_requests_have_slots(history: &History) -> Checked {
    let settles = history.settles();
    let settled_calls: HashSet<_> = settles.keys().map(|&(id, _)| id).collect();
    let requests = in_flight(history);
    let end = history.journal.last().map_or(0, |entry| entry.at);
    for (number, claim) in history.claims.iter().enumerate() {
        let (Some(id), Some(state)) = (claim.slot(), history.store.get(&claim.check.key)) else {
            continue;
        };
        let ends = settles
            .get(&(id, &claim.check.key))
            .map_or(&[][..], Vec::as_slice);
        let is_reached = !ends.is_empty() || !settled_calls.contains(&id);
        require!(
            "a settle reaches its hold",
            is_reached,
            "none reached claim {number}"
        );
        if [claim]
            .iter()
            .chain(ends)
            .any(|claim| history.is_lost_in_crash(claim))
        {
            continue;
        }
        let free = Op::Slots(SlotOp::Free { id, timed: false });
        let reply = state.clone().step(&claim.check.key, &free, unix(end));
        let has_slot = matches!(reply, Reply::Slots(it) if it.freed);
        let is_open = requests
            .iter()
            .any(|it| std::ptr::eq(it.claim, claim) && it.ended > end);
        require!(
            "a slot is freed",
            !has_slot || is_open,
            "claim {number} leaked its slot"
        );
        require!(
            "admitted means charged",
            has_slot || !is_open || !ends.is_empty(),
            "claim {number} lost its slot"
        );
    }
    Ok(())
}

/// A local slot lasts for a second at least, unless a settle or a reset comes to its replica.
fn an_outage_gives_a_share_of_the_slots(history: &History) -> Checked {
    // For each replica and key, when the slots were granted that nothing can have freed yet.
    let mut granted = HashMap::<(usize, &Key), Vec<Micros>>::new();
    let mut events = Vec::new();
    for (number, claim) in history.claims.iter().enumerate() {
        let call = history.call_of(claim);
        match history.intent(claim) {
            _ if !matches!(claim.check.kind, CheckKind::Slot(..)) => {}
            Intent::Reset => events.push((call.arrived, true, number)),
            Intent::Settle(_) | Intent::Release(_) => {
                events.extend(claim.told.map(|(at, _)| (at, true, number)))
            }
            _ if claim.slot().is_some() && claim.is_from(Source::Local) && history.keeps(claim) => {
                events.extend(claim.told.map(|(at, _)| (at, false, number)));
            }
            _ => {}
        }
    }
    events.sort_unstable();
    for &(at, frees, number) in &events {
        let claim = &history.claims[number];
        let granted = granted
            .entry((history.replica_of(claim), &claim.check.key))
            .or_default();
        let is_ambiguous = events.iter().any(|&(time, frees, _)| frees && time == at);
        granted.retain(|&time| !frees && !is_ambiguous && at - time < 999 * MS);
        if !frees {
            granted.push(at);
            let share = claim
                .check
                .limit
                .capacity()
                .div_ceil(history.scenario.replicas as u64);
            require!(
                "an outage admits a share",
                granted.len() as u64 <= share,
                "`local` admitted claim {number}"
            );
        }
    }
    Ok(())
}

/// Whether a limit with a lockout denied this claim, by its own count.
fn is_violation(claim: &Claim) -> bool {
    let was_counted = claim.is_from(Source::Store) || claim.is_from(Source::Local);
    let is_reported = matches!(claim.check.kind, CheckKind::Rate(RateCheck::Violation));
    let was_denied = is_reported || (claim.spend().is_some() && claim.is_over_limit());
    was_denied && !claim.expected.lockouts.is_empty() && was_counted
}

fn every_violation_starts_a_lockout(history: &History) -> Checked {
    const LINE: &str = "a violation locks out";
    for (number, claim) in history.claims.iter().enumerate() {
        if history.call_of(claim).reply.is_none() || claim.spend().is_none() {
            continue;
        }
        let reads =
            claim
                .lockout_entries
                .iter()
                .filter_map(|&entry| match history.journal[entry].reply {
                    Some(Reply::Lockout(reply)) => Some(reply),
                    _ => None,
                });
        let reads: Vec<_> = reads.collect();
        let was_locked = reads.iter().any(|read| read.is_locked());
        // A denial from the cache is no violation, so only a subject that is locked out may get
        // one.
        let is_cached = claim.is_from(Source::Cache) && !claim.expected.lockouts.is_empty();
        let must_be_locked = was_locked || is_cached || is_violation(claim);
        require!(
            LINE,
            !must_be_locked || claim.lockout_wait.is_some(),
            "claim {number} was not locked out"
        );
        if let ([read], [lockout], false) = (&reads[..], &claim.check.lockouts[..], was_locked) {
            let length = lockout
                .lengths
                .get(read.violations as usize)
                .or(lockout.lengths.last());
            let due = length.copied().filter(|_| is_violation(claim));
            require!(
                LINE,
                claim.lockout_wait == due,
                "claim {number} was told {:?}",
                claim.lockout_wait
            );
        }
    }
    Ok(())
}

/// The key that is started along with a claim's lockout, so that it can be listed.
fn marker_of(claim: &Claim) -> Option<&Key> {
    claim.check.lockouts.first()?.marker.as_ref()
}

fn every_lockout_is_stored_and_has_a_cause(history: &History) -> Checked {
    const LINE: &str = "a lockout is stored";
    let mut stored_until = HashMap::<&Key, UnixTime>::new();
    let violations: Vec<_> = history
        .claims
        .iter()
        .filter(|claim| is_violation(claim))
        .collect();
    let caused_by = |key: &Key| {
        violations
            .iter()
            .filter(|it| it.expected.lockouts[0] == *key || marker_of(it) == Some(key))
            .collect::<Vec<_>>()
    };
    let mut cleared = HashSet::new();
    for (number, entry) in history.journal.iter().enumerate() {
        match (entry.op, &entry.origin) {
            (Op::Lockout(LockoutOp::Start { length, elapsed }), _) => {
                let began = unix(entry.sent).minus(elapsed);
                let is_its_time = |claim: &&&Claim| {
                    history.call_of(claim).reply.as_ref().is_none_or(|reply| {
                        (unix(history.call_of(claim).arrived)..=unix(reply.at)).contains(&began)
                    })
                };
                let has_cause = caused_by(&entry.key).iter().any(is_its_time)
                    || history.crashed.contains_key(&entry.worker);
                require!(
                    LINE,
                    has_cause,
                    "store {number} starts a lockout with no violation"
                );
                if entry.reply.is_some() {
                    let until = stored_until.entry(&entry.key).or_default();
                    *until = unix(entry.at).minus(elapsed).plus(length).max(*until);
                }
            }
            (Op::Lockout(LockoutOp::ClearViolations { .. }), Origin::Debt(_)) => {
                _ = cleared.insert(&entry.key)
            }
            _ => {}
        }
    }
    for (number, claim) in history.claims.iter().enumerate() {
        let (Some(wait), Some(_)) = (claim.lockout_wait, claim.spend()) else {
            continue;
        };
        let until = unix(history.call_of(claim).arrived)
            .plus(wait)
            .minus(REPLY_TIME);
        let is_stored = |key| {
            stored_until.get(key).is_some_and(|&stored| stored >= until)
                || caused_by(key)
                    .iter()
                    .any(|cause| history.is_lost_in_crash(cause))
        };
        require!(
            LINE,
            claim.expected.lockouts.iter().any(is_stored),
            "claim {number} was told of one that is not"
        );
    }

    // A good login clears the violations along with the count.
    let is_clear = |origin: &Origin| match origin {
        Origin::Debt(debt) => matches!(debt.kind, DebtKind::ResetCounter(_)),
        _ => false,
    };
    let cleared_counters: HashSet<_> = history
        .journal
        .iter()
        .filter(|it| is_clear(&it.origin))
        .map(|it| &it.key)
        .collect();
    for counter in cleared_counters
        .into_iter()
        .filter(|_| history.crashed.is_empty())
    {
        let mut lockouts = history
            .claims
            .iter()
            .filter_map(|claim| match &claim.check.kind {
                CheckKind::Settle { hold, .. } if claim.check.key == *counter => {
                    match &hold.on_success {
                        OnSuccess::Clear { lockout } => Some(lockout),
                        OnSuccess::Nothing => None,
                    }
                }
                _ => None,
            });
        let is_cleared =
            lockouts.any(|lockout| lockout.as_ref().is_none_or(|key| cleared.contains(key)));
        require!(
            "a good login clears",
            is_cleared,
            "{} keeps its violations",
            counter.as_str()
        );
    }
    Ok(())
}
