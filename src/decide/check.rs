//! A check: what one call wants of one limit, and how far it has got.
//!
//! The [`Check`] is made by the planner and never changes. Its [`Progress`] keeps what the caller
//! is told apart from what the store recorded, because the two differ whenever the store is late
//! or fails.

use std::sync::Arc;

use bytes::Bytes;

use crate::counters::{Caching, CounterRef, Ending, Hold, Shortcuts, Sighting, SlotLimit};
use crate::model::{
    AnchorSource, Answer, Cost, FailurePolicy, HoldId, Key, LockoutOp, LockoutReply, Millis, Op,
    Overdraft, RateLimit, RateOp, Receipt, Reply, SlotOp, Source, StoreError, SubjectLimit,
    Verdict, Watch,
};

#[derive(Clone)]
pub(crate) struct Check {
    pub limit: RateLimit,
    pub name: Bytes,
    pub key: Key,
    pub kind: CheckKind,
    /// False for a limit that an override or the request's own limit has replaced. A settle or a
    /// reset still reaches it, but the reply does not describe it.
    pub in_force: bool,
    /// True for a limit of a list that is only being tried. It denies nothing.
    pub shadow: bool,
    /// Present if the limit has `notify_at`.
    pub watch: Option<Arc<Watch>>,
    pub(super) policy: FailurePolicy,
    pub(super) shortcuts: Shortcuts,
    /// The lockouts that guard it. A violation starts the first.
    pub lockouts: Box<[Lockout]>,
}

#[derive(Clone)]
pub(crate) enum CheckKind {
    /// A limit of 0, which needs no store. It admits only a refund.
    Zero {
        admits: bool,
    },
    Rate(RateCheck),
    Slot(SlotLimit, SlotCheck),
    /// The end of a hold on a rate.
    Settle {
        hold: Arc<Hold>,
        ending: Ending,
    },
}

#[derive(Clone)]
pub(crate) enum RateCheck {
    /// The caller asks to go ahead, and pays the cost if it may.
    Spend {
        cost: Cost,
        /// What must be left. For a cost of 0 it is 1, unless the limit counts as the Go service.
        need: Cost,
        overdraft: Overdraft,
        /// Present if the cost is an estimate.
        hold: Option<Arc<Hold>>,
    },
    DryRun {
        need: Cost,
    },
    Refund(Cost),
    /// A cost that a proxy has admitted already, over RLQS.
    Record(Cost),
    /// A proxy has denied requests on this spent limit. It starts the limit's lockout.
    Violation,
    Reset,
}

#[derive(Clone, Copy)]
pub(crate) enum SlotCheck {
    /// A call that is no hold gets a made-up id, so that it can still be rolled back.
    Take {
        id: HoldId,
        is_hold: bool,
    },
    DryRun,
    /// Changes nothing, and is never denied.
    Refund,
    /// If `timed`, it also finds out how long the hold lasted.
    Free {
        id: HoldId,
        timed: bool,
    },
    Reset,
}

#[derive(Clone)]
pub(crate) struct Lockout {
    pub key: Key,
    /// The lengths of the first, second and later lockouts. Never empty.
    pub lengths: Arc<[Millis]>,
    /// Written when it starts, so that the admin API can list it.
    pub marker: Option<Key>,
    /// For the event of its start. Shadow mode locks nobody out, and has none.
    pub about: Option<Arc<SubjectLimit>>,
}

impl Check {
    /// The operation that the call waits for. `None` for a limit of 0, and for the end of a hold,
    /// which is a debt from the start. With `only_peek`, a spending call records nothing.
    pub(super) fn op(&self, only_peek: bool) -> Option<Op> {
        let rate = |op| Op::Rate(self.limit.allowance(), op);
        Some(match &self.kind {
            CheckKind::Rate(check) => rate(match *check {
                RateCheck::Spend {
                    cost,
                    need,
                    hold: Some(_),
                    ..
                } if cost.is_zero()
                    && !only_peek
                    && self.limit.anchor_source == AnchorSource::Entry =>
                {
                    RateOp::Meet { need }
                }
                RateCheck::Spend { cost, need, .. } if only_peek || cost.is_zero() => {
                    RateOp::Peek { need }
                }
                RateCheck::Spend {
                    cost, overdraft, ..
                } => RateOp::Take { cost, overdraft },
                RateCheck::DryRun { need } => RateOp::Peek { need },
                RateCheck::Refund(cost) => RateOp::Refund { cost },
                RateCheck::Record(cost) => RateOp::Add {
                    cost,
                    spent_at: None,
                },
                RateCheck::Violation => RateOp::READ,
                RateCheck::Reset => RateOp::Reset,
            }),
            CheckKind::Slot(limit, check) => Op::Slots(match *check {
                SlotCheck::Take { id, .. } if !only_peek => SlotOp::Take {
                    id,
                    limit: limit.slots,
                    lifetime: limit.max_hold,
                },
                SlotCheck::Take { .. } | SlotCheck::DryRun | SlotCheck::Refund => {
                    SlotOp::Peek { limit: limit.slots }
                }
                SlotCheck::Reset => SlotOp::Reset,
                SlotCheck::Free { .. } => return None,
            }),
            CheckKind::Zero { .. } | CheckKind::Settle { .. } => return None,
        })
    }

    /// The operation on each of its lockouts, and how that may use the denial cache.
    pub(super) fn lockout_op(&self) -> (Op, Caching) {
        if self.is_reset() {
            (Op::Lockout(LockoutOp::Reset), Caching::Off)
        } else if self.spends() && self.shortcuts.caching != Caching::Off {
            (Op::Lockout(LockoutOp::Peek), Caching::ReadAndWrite)
        } else {
            (Op::Lockout(LockoutOp::Peek), Caching::Off)
        }
    }

    pub(super) fn counter(&self) -> CounterRef {
        CounterRef {
            key: self.key.clone(),
            meter: self.limit.meter,
            allowance: self.limit.allowance(),
            remember: self.shortcuts.remember,
            watch: self.watch.clone(),
        }
    }

    /// Whether the caller asks to go ahead.
    pub(super) fn spends(&self) -> bool {
        matches!(
            self.kind,
            CheckKind::Rate(RateCheck::Spend { .. })
                | CheckKind::Slot(_, SlotCheck::Take { .. })
                | CheckKind::Zero { admits: false }
        )
    }

    /// Whether a denial of the call can take its cost back. Under `overdraft: charge` a cost stays,
    /// since it may be the bill for work that is done.
    pub(super) fn is_reversible(&self) -> bool {
        matches!(
            self.kind,
            CheckKind::Rate(RateCheck::Spend {
                overdraft: Overdraft::Refuse,
                ..
            }) | CheckKind::Slot(_, SlotCheck::Take { .. })
        )
    }

    pub(super) fn is_hold(&self) -> bool {
        matches!(
            self.kind,
            CheckKind::Rate(RateCheck::Spend { hold: Some(_), .. })
                | CheckKind::Slot(_, SlotCheck::Take { is_hold: true, .. })
        )
    }

    pub(super) fn is_refund(&self) -> bool {
        matches!(
            self.kind,
            CheckKind::Rate(RateCheck::Refund(_)) | CheckKind::Slot(_, SlotCheck::Refund)
        )
    }

    /// A refund is never denied, though on slots it is only a read, which can be.
    pub(super) fn verdict_for_caller(&self, verdict: Verdict) -> Verdict {
        if self.is_refund() {
            Verdict {
                admitted: true,
                retry: 0,
                ..verdict
            }
        } else {
            verdict
        }
    }

    pub(super) fn is_reset(&self) -> bool {
        matches!(
            self.kind,
            CheckKind::Rate(RateCheck::Reset) | CheckKind::Slot(_, SlotCheck::Reset)
        )
    }

    /// What a report over RLQS records on this limit.
    #[cfg(test)]
    pub(crate) fn recorded_cost(&self) -> Cost {
        match self.kind {
            CheckKind::Rate(RateCheck::Record(cost)) => cost,
            _ => Cost::ZERO,
        }
    }
}

/// What is known of a check so far.
#[derive(Clone, Default)]
pub(crate) struct Progress {
    /// What the caller is told, once that is known. An error stands under the policy `error`.
    pub told: Option<Result<Told, StoreError>>,
    /// The same for each of the check's lockouts.
    pub(super) lockouts: Box<[Option<Result<ToldLockout, StoreError>>]>,
    pub(super) stored: Stored,
    /// For a limit with `notify_at`, the count that the store gave, even if that came late.
    pub(super) sighting: Option<Sighting>,
    /// The call was known to be denied before the check was asked, so it records nothing.
    pub(super) only_peeks: bool,
    /// Set when the call is decided.
    pub(super) fate: Option<Fate>,
    /// For the end of a hold, whether there was one.
    pub(super) found_hold: bool,
    /// For a timed end of a hold, how long the hold lasted.
    pub(super) held_for: Option<Millis>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Told {
    pub verdict: Verdict,
    pub source: Source,
    /// For a cost that `local` recorded, where it is in the local count.
    pub(super) local_receipt: Option<Receipt>,
}

impl Told {
    pub(super) fn new(verdict: Verdict, source: Source) -> Self {
        Self {
            verdict,
            source,
            local_receipt: None,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct ToldLockout {
    pub reply: LockoutReply,
    pub source: Source,
}

/// What the check's operation did in the store.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Stored {
    #[default]
    NotAsked,
    /// The store has yet to answer, or to fail.
    Pending,
    /// It took effect. There is a receipt if it recorded a cost.
    Applied(Option<Receipt>),
    /// It was denied, or failed, and certainly left no trace.
    Nothing,
    /// Nobody can know.
    InDoubt,
}

impl Stored {
    pub(super) fn of(result: &Result<Answer, StoreError>) -> Self {
        match result {
            Ok(Answer {
                reply: Reply::Rate(reply),
                ..
            }) if reply.verdict.admitted || reply.receipt.is_some() => Self::Applied(reply.receipt),
            Ok(Answer {
                reply: Reply::Slots(reply),
                ..
            }) if reply.admitted => Self::Applied(None),
            Ok(_) | Err(StoreError::NotApplied(_)) => Self::Nothing,
            Err(StoreError::PerhapsApplied(_) | StoreError::Key(_)) => Self::InDoubt,
        }
    }
}

/// What the call's decision means for a check's cost or slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    Keep,
    RollBack,
}

impl Progress {
    pub(super) fn new(check: &Check) -> Self {
        Self {
            lockouts: check.lockouts.iter().map(|_| None).collect(),
            ..Self::default()
        }
    }

    pub(crate) fn answer(&self) -> Option<&Told> {
        self.told.as_ref()?.as_ref().ok()
    }

    pub(super) fn is_from(&self, source: Source) -> bool {
        self.answer().is_some_and(|told| told.source == source)
    }

    /// Whether the limit itself denies the call.
    pub(super) fn is_over_limit(&self) -> bool {
        self.answer().is_some_and(|told| !told.verdict.admitted)
    }

    /// The running lockout with the longest wait, if any.
    pub(super) fn running_lockout(&self) -> Option<&ToldLockout> {
        let told = self.lockouts.iter().flatten().flatten();
        told.filter(|told| told.reply.is_locked())
            .max_by_key(|told| told.reply.wait)
    }

    #[cfg(test)]
    pub(crate) fn lockout_wait(&self) -> Option<Millis> {
        let told = self
            .running_lockout()
            .filter(|told| told.source != Source::Policy)?;
        Some(told.reply.wait)
    }

    pub(super) fn is_denied(&self) -> bool {
        self.is_over_limit() || self.running_lockout().is_some()
    }

    /// The first failure that no policy answered for.
    pub(super) fn failure(&self) -> Option<&StoreError> {
        if let Some(Err(error)) = &self.told {
            return Some(error);
        }
        // A call that its count denies is denied whatever its lockout says.
        let lockouts = self.lockouts.iter().flatten();
        let mut failures = lockouts.filter_map(|told| told.as_ref().err());
        failures.next().filter(|_| !self.is_over_limit())
    }
}
