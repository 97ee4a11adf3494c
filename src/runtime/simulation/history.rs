//! All that happened in one run: what callers asked and were told, and what the store did.

use std::collections::HashMap;
use std::fmt;
use std::hash::BuildHasher;
use std::ops::Range;

use foldhash::quality::FixedState;

use super::proxies::{GivenBack, ProxyRecord};
use super::scenario::{Flow, Micros, Scenario};
use crate::algorithm::State;
use crate::counters::Debt;
use crate::decide::{Check, CheckKind, RateCheck, SlotCheck};
use crate::model::{
    self, Cost, HoldId, Intent, Key, Millis, Notice, Op, Overdraft, RateOp, Reply, Request, Source,
    StateKind, UnixTime, Verdict,
};
use crate::store::contract::START;

/// The seeds must use each of these. A run that uses none proves nothing about it.
pub(super) const MECHANISMS: &[&str] = &[
    "BillingPeriod",
    "Take",
    "Peek",
    "Add",
    "Undo",
    "Refund",
    "Lease",
    "Reset",
    "RaiseTo",
    "Follow",
    "Restore",
    "Free",
    "Start",
    "Save",
    "Claim",
    "Claimed",
    "Settled",
    "Charge",
    "ChargeHold",
    "Bill",
    "Rollback",
    "ResetCounter",
    "ClearViolations",
    "FreeLateSlot",
    "Announce",
    "Cancelled",
    "CostIfHeld",
    "KeepEstimate",
    "Cache",
    "Local",
    "Policy",
];

pub(super) struct History {
    pub scenario: Scenario,
    pub calls: Vec<CallRecord>,
    pub claims: Vec<Claim>,
    /// In the order in which the store took them, or would have.
    pub journal: Vec<Entry>,
    /// The debts that a worker gave up as too old, each with that time.
    pub expired: Vec<(Micros, Debt)>,
    /// What each replica learnt and counted for the policy `local`, in order.
    pub local: Vec<LocalEvent>,
    /// The events that were raised, each with its replica.
    pub notices: Vec<(usize, Notice)>,
    /// For each worker that died, the last time at which it owed nothing.
    pub crashed: HashMap<usize, Micros>,
    /// One for each proxy of the scenario's fleet.
    pub proxies: Vec<ProxyRecord>,
    pub given_back: Vec<GivenBack>,
    /// The operations on registers, which no check of a count needs.
    pub registers: Vec<Entry>,
    pub lost: Option<Lost>,
    /// The workers that were neither stopped nor killed.
    pub lasting: Vec<usize>,
    /// When a replica told its operator of a loss.
    pub loss_reports: Vec<Micros>,
    /// The store at the end, and that time.
    pub store: HashMap<Key, State>,
    pub ended: Micros,
}

/// What a loss of data did.
pub(super) struct Lost {
    /// The first entry of the journal after it.
    pub first_entry: usize,
    /// What it left under each key that it hit.
    pub left: HashMap<Key, State>,
}

pub(super) struct CallRecord {
    pub request: Request,
    pub flow: Flow,
    pub worker: usize,
    pub arrived: Micros,
    pub deadline: Micros,
    pub claims: Range<usize>,
    /// The subjects whose limits another replica had changed, unknown to this call's replica.
    pub unheard_edits: Vec<model::Entry>,
    /// When its caller hung up.
    pub cancelled: Option<Micros>,
    /// `None` if its replica died first.
    pub reply: Option<CallReply>,
}

pub(super) struct CallReply {
    pub at: Micros,
    /// Before `--shadow-mode`.
    pub over_limit: bool,
    /// It ended in UNAVAILABLE.
    pub failed: bool,
    /// For each descriptor.
    pub denied: Vec<bool>,
}

/// One limit of one call.
pub(super) struct Claim {
    pub call: usize,
    pub descriptor: usize,
    pub check: Check,
    /// What the manual says of it.
    pub expected: Expected,
    /// When its operation left the worker, and its entry in the journal.
    pub sent: Option<Micros>,
    pub entry: Option<usize>,
    /// The entries of its reads of lockouts that were answered before its reply.
    pub lockout_entries: Vec<usize>,
    /// The store's denial reached the worker before the caller had a reply.
    pub denied_in_time: bool,
    /// When it was answered, and by whom.
    pub told: Option<(Micros, Source)>,
    /// For an answer that needed no store call, the last entry that its worker had heard of.
    pub rests_on: Option<usize>,
    /// As the reply has it, before any lockout.
    pub verdict: Option<Verdict>,
    pub lockout_wait: Option<Millis>,
}

/// What the manual says of a claim, worked out apart from the planner.
pub(super) struct Expected {
    pub overdraft: Overdraft,
    /// Whether it counts as the Go service does.
    pub like_go: bool,
    pub lockouts: Vec<Key>,
    pub clears_on_success: bool,
    pub is_blocked: bool,
}

/// One operation that reached the store, or that its worker cannot know did not.
pub(super) struct Entry {
    pub sent: Micros,
    pub at: Micros,
    pub worker: usize,
    pub key: Key,
    pub op: Op,
    pub origin: Origin,
    /// `None` if it never arrived.
    pub reply: Option<Reply>,
    /// By how much it raised the count of a rate. For a reset by `seed`, what that cleared.
    pub recorded: u64,
    /// The worker got no reply.
    pub in_doubt: bool,
    /// When its worker got the reply.
    pub heard: Option<Micros>,
    /// For the last entry of a store call, the state after it.
    pub after: Option<State>,
}

#[derive(Clone, Debug)]
pub(super) enum Origin {
    Claim(usize),
    LockoutOf(usize),
    Debt(Debt),
    /// A lease.
    Worker,
    Seed(Purpose),
}

/// What a job of `seed` is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purpose {
    Follow,
    Restore,
}

pub(super) enum LocalEvent {
    /// The store told a replica a count. If `certain`, the replica must have remembered it.
    Told {
        at: Micros,
        replica: usize,
        key: Key,
        used: u64,
        certain: bool,
    },
    /// A debt arose at a replica.
    Owed { replica: usize, debt: Debt },
    /// A proxy left a part of a grant that the policy gave it.
    Refunded { replica: usize, key: Key, cost: u64 },
    /// The policy answered this claim, or it was a reset.
    Counted(usize),
}

pub(super) fn unix(time: Micros) -> UnixTime {
    UnixTime(START + time / 1000)
}

/// Whether nothing under this key fades during a run.
pub(super) fn is_long(key: &Key) -> bool {
    key.meter()
        .is_some_and(|meter| meter.window.seconds() > 1 && !meter.is_billing_period())
}

pub(super) const NODES: [&str; 3] = ["stable", "first", "second"];

/// Long counters, lockouts, estimates and registers are spread over all nodes. The rest is on one
/// that loses nothing.
pub(super) fn node_of(key: &Key, seed: u64) -> usize {
    if key.is_long() || matches!(key.kind(), StateKind::Register | StateKind::Estimates) {
        FixedState::with_seed(seed).hash_one(key.as_str()) as usize % NODES.len()
    } else {
        0
    }
}

impl Claim {
    pub(super) fn source(&self) -> Option<Source> {
        self.told.map(|(_, source)| source)
    }

    pub(super) fn is_from(&self, source: Source) -> bool {
        self.source() == Some(source)
    }

    pub(super) fn is_over_limit(&self) -> bool {
        self.verdict.is_some_and(|verdict| !verdict.admitted)
    }

    /// The cost of a call that asks to go ahead on a rate.
    pub(super) fn spend(&self) -> Option<Cost> {
        match self.check.kind {
            CheckKind::Rate(RateCheck::Spend { cost, .. }) => Some(cost),
            _ => None,
        }
    }

    /// The id of the slot that it asks for.
    pub(super) fn slot(&self) -> Option<HoldId> {
        match self.check.kind {
            CheckKind::Slot(_, SlotCheck::Take { id, .. }) => Some(id),
            _ => None,
        }
    }

    /// Whether a lease admitted it.
    pub(super) fn is_leased(&self) -> bool {
        self.spend().is_some() && self.is_from(Source::Store) && self.sent.is_none()
    }
}

impl History {
    /// The store's count under a key now, by the allowance of `op`.
    pub(super) fn count(&self, key: &Key, op: &Op, now: Micros) -> u64 {
        let count = || {
            let read = Op::Rate(op.as_rate()?.0, RateOp::READ);
            let reply = self.store.get(key)?.clone().step(key, &read, unix(now));
            Some(reply.verdict()?.used)
        };
        count().unwrap_or(0)
    }

    /// Whether a loss hit this key before this entry of the journal.
    pub(super) fn is_lost_before(&self, key: &Key, entry: usize) -> bool {
        let is_hit = |lost: &Lost| lost.first_entry <= entry && lost.left.contains_key(key);
        self.lost.as_ref().is_some_and(is_hit)
    }

    pub(super) fn call_of(&self, claim: &Claim) -> &CallRecord {
        &self.calls[claim.call]
    }

    pub(super) fn intent(&self, claim: &Claim) -> Intent {
        self.call_of(claim).request.descriptors[claim.descriptor].intent
    }

    pub(super) fn replica_of(&self, claim: &Claim) -> usize {
        self.call_of(claim).worker / self.scenario.workers
    }

    pub(super) fn entry_of(&self, claim: &Claim) -> Option<&Entry> {
        claim.entry.map(|entry| &self.journal[entry])
    }

    /// Whether its worker died before it was certain to have paid for this claim.
    pub(super) fn is_lost_in_crash(&self, claim: &Claim) -> bool {
        let call = self.call_of(claim);
        let last_event = call.cancelled.unwrap_or(call.arrived);
        self.crashed
            .get(&call.worker)
            .is_some_and(|&last_idle| last_event >= last_idle)
    }

    /// By the manual: whether the limit keeps this claim's cost or slot.
    pub(super) fn keeps(&self, claim: &Claim) -> bool {
        let call = self.call_of(claim);
        let Some(reply) = &call.reply else {
            return false;
        };
        let behaviour = &self.scenario.behaviour;
        let is_hold = matches!(self.intent(claim), Intent::Hold(_));
        if claim.spend().is_some() && claim.expected.overdraft == Overdraft::Charge {
            return true;
        }
        if claim.is_over_limit() || (is_hold && (call.cancelled.is_some() || reply.failed)) {
            return false;
        }
        let goes_with_call = reply.over_limit && (behaviour.all_or_nothing || is_hold);
        behaviour.shadow_mode || !(goes_with_call || reply.denied[claim.descriptor])
    }

    /// The claims that end each hold on each key.
    pub(super) fn settles(&self) -> HashMap<(HoldId, &Key), Vec<&Claim>> {
        let mut settles = HashMap::<_, Vec<_>>::new();
        for claim in &self.claims {
            if let Intent::Settle(id) | Intent::Release(id) = self.intent(claim) {
                settles
                    .entry((id, &claim.check.key))
                    .or_default()
                    .push(claim);
            }
        }
        settles
    }

    /// Whether a call ends this hold of a rate, and must find its limit.
    pub(super) fn must_be_reached(&self, hold: &Claim, id: HoldId) -> bool {
        let subject = &self.call_of(hold).request.descriptors[hold.descriptor].entries[0];
        let is_edited = self.scenario.edits_team && *subject == Scenario::team();
        // A short window starts afresh after an edit.
        if is_edited && !hold.check.key.is_long() {
            return false;
        }
        let must_reach = |call: &CallRecord| {
            let mut intents = call.request.descriptors.iter().map(|it| it.intent);
            // A release changes no rate, so it is not sent to the limit from before an edit.
            let ends = |intent| {
                intent == Intent::Settle(id) || (intent == Intent::Release(id) && !is_edited)
            };
            intents.any(ends) && !call.unheard_edits.contains(subject)
        };
        self.calls.iter().any(must_reach)
    }

    /// The names of the operations, replies, debts and sources that the run had.
    pub(super) fn mechanisms(&self) -> impl Iterator<Item = String> {
        let mut text = String::new();
        for Entry {
            op, origin, reply, ..
        } in &self.journal
        {
            text += &format!("{op:?} {reply:?} {} ", origin_text(origin));
        }
        for claim in &self.claims {
            text += &format!("{:?} ", claim.check.limit.meter.algorithm);
        }
        for source in self.claims.iter().filter_map(Claim::source) {
            text += &format!("{source:?} ");
        }
        let words: std::collections::HashSet<_> =
            text.split(|c: char| !c.is_alphabetic()).collect();
        let used: Vec<_> = MECHANISMS
            .iter()
            .filter(|name| words.contains(**name))
            .collect();
        used.into_iter().map(|name| name.to_string())
    }
}

fn origin_text(origin: &Origin) -> String {
    use crate::counters::DebtKind::*;
    let Origin::Debt(debt) = origin else {
        return format!("{origin:?}");
    };
    match &debt.kind {
        Charge { .. } => "Charge".into(),
        Refund { .. } => "Refund".into(),
        Bill { .. } => "Bill".into(),
        Rollback { .. } => "Rollback".into(),
        ResetCounter(_) => "ResetCounter".into(),
        Read(_) => "Read".into(),
        ChargeHold { hold, .. } => format!("ChargeHold {}", hold.estimate_key.as_str()),
        SaveEstimate { hold, .. } => format!("SaveEstimate {}", hold.counter.key.as_str()),
        Settle { hold, ending } => format!("Settle {ending:?} {}", hold.counter.key.as_str()),
        FreeSlot { .. } => "FreeSlot".into(),
        FreeLateSlot { .. } => "FreeLateSlot".into(),
        Lock { .. } => "Lock".into(),
        Announce { .. } => "Announce".into(),
        ClearViolations { .. } => "ClearViolations".into(),
    }
}

impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (number, claim) in self.claims.iter().enumerate() {
            let CallRecord {
                worker,
                arrived,
                cancelled,
                request,
                ..
            } = self.call_of(claim);
            let Claim {
                call,
                told,
                verdict,
                lockout_wait,
                ..
            } = claim;
            let key = claim.check.key.as_str();
            let descriptor = &request.descriptors[claim.descriptor];
            write!(
                f,
                "claim {number}: call {call} at {arrived} µs, worker {worker}, {key} "
            )?;
            write!(
                f,
                "{:?} {}: {told:?} {verdict:?}",
                descriptor.intent, descriptor.cost
            )?;
            let keeps = self.keeps(claim);
            writeln!(
                f,
                ", lockout {lockout_wait:?}, cancelled {cancelled:?}, keeps {keeps}"
            )?;
        }
        for (number, entry) in self.journal.iter().chain(&self.registers).enumerate() {
            let Entry {
                at,
                worker,
                key,
                op,
                reply,
                in_doubt,
                ..
            } = entry;
            write!(
                f,
                "store {number}: at {at} µs, worker {worker}, {} {op:?} ",
                key.as_str()
            )?;
            writeln!(
                f,
                "of {}: {reply:?}, in doubt {in_doubt}",
                origin_text(&entry.origin)
            )?;
        }
        Ok(())
    }
}
