//! All that happened in one run: what callers asked and were told, and what the store did.

use std::fmt;

use super::scenario::Scenario;
use crate::algorithm::State;
use crate::model::{Answer, Key, Micros, Millis, Operation, Request, Source, Verdict};
use crate::store::contract::START;

/// A run that uses none of these proves nothing about it.
pub(super) const MECHANISMS: &[&str] = &[
    "Charge", "Reserve", "Refund", "Reset", "GiveBack", "Late", "Overdraw", "Prepay", "Rebate",
    "Fetch", "Carry", "Cache", "Local",
];

pub(super) struct History {
    pub scenario: Scenario,
    pub claims: Vec<Claim>,
    /// Each call that got a reply, with its first claim, and whether it was denied.
    pub calls: Vec<(Request, usize, bool)>,
    /// In the order in which the store took them, or would have.
    pub journal: Vec<Applied>,
    /// What each replica learnt and counted for `local`, in order.
    pub local: Vec<Knowledge>,
    /// When the last worker had nothing left to send.
    pub ended: Micros,
}

pub(super) enum Knowledge {
    Told {
        replica: usize,
        key: Key,
        used: u64,
    },
    /// `local` answered this claim.
    Counted(usize),
}

/// One limit of one call.
pub(super) struct Claim {
    /// The first claim of its call.
    pub call: usize,
    pub replica: usize,
    /// Whether it is in [`History::local`].
    pub counted: bool,
    pub key: Key,
    /// As planned.
    pub operation: Operation,
    /// Its limit spells out `overdraft: charge`.
    pub billed: bool,
    pub arrived: Micros,
    pub deadline: Micros,
    /// When its operation left the worker.
    pub sent: Option<Micros>,
    /// The store's denial reached the worker before the caller had a reply.
    pub denied_in_time: bool,
    /// For an answer that needed no store call: when it was given, and the journal's entry that it rests on.
    pub cached: Option<(Micros, Option<usize>)>,
    /// `None` if its replica died first.
    pub reply: Option<Reply>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Reply {
    pub at: Micros,
    /// `None` under the policy `error`.
    pub answer: Option<Answer>,
    /// By the rules of the manual, the call's denial means that this limit keeps nothing.
    pub gives_back: bool,
}

/// One operation that reached the store, or that its worker cannot know did not.
pub(super) struct Applied {
    pub at: Micros,
    pub worker: usize,
    pub key: Key,
    pub operation: Operation,
    pub claim: Option<usize>,
    /// `None` if it never arrived.
    pub verdict: Option<Verdict>,
    /// By how much it raised the count.
    pub recorded: u64,
    /// The worker got no reply.
    pub lost: bool,
    /// The counter after the whole store call.
    pub after: State,
}

pub(super) fn unix(time: Micros) -> Millis {
    START + time / 1000
}

impl Claim {
    pub(super) fn answer(&self) -> Option<Answer> {
        self.reply?.answer
    }

    pub(super) fn is_from(&self, source: Source) -> bool {
        self.answer().is_some_and(|answer| answer.source == source)
    }

    pub(super) fn gives_back(&self) -> bool {
        self.reply.is_some_and(|reply| reply.gives_back)
    }
}

impl History {
    pub(super) fn mechanisms(&self) -> impl Iterator<Item = String> {
        let actions = self
            .journal
            .iter()
            .map(|applied| format!("{:?}", applied.operation.action));
        let sources = self
            .claims
            .iter()
            .filter_map(Claim::answer)
            .map(|answer| format!("{:?}", answer.source));
        actions
            .chain(sources)
            .map(|name| name.split('(').next().unwrap().to_owned())
    }
}

impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (
            number,
            Claim {
                key,
                operation,
                arrived,
                reply,
                cached,
                ..
            },
        ) in self.claims.iter().enumerate()
        {
            let Operation { action, cost, .. } = operation;
            writeln!(
                f,
                "claim {number}: {arrived} µs {} {action:?} {cost}: {reply:?} {cached:?}",
                key.as_str()
            )?;
        }
        for (
            number,
            Applied {
                at,
                worker,
                key,
                operation,
                claim,
                verdict,
                lost,
                ..
            },
        ) in self.journal.iter().enumerate()
        {
            let Operation { action, cost, .. } = operation;
            let what = format!("{} {action:?} {cost} of claim {claim:?}", key.as_str());
            writeln!(
                f,
                "store {number}: {at} µs worker {worker} {what}: {verdict:?}, lost: {lost}"
            )?;
        }
        Ok(())
    }
}
