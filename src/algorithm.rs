//! The four algorithms, as one pure [`State::step`].
//!
//! Each has a twin in the Lua file beside it, which must leave the same state behind. `step` holds what they
//! share: what is admitted, and what is recorded. An algorithm only says how recorded costs fade with time.
//!
//! Slots, estimates and lockouts are states too, each with a small `step` of its own.

mod encoding;
mod estimates;
mod fixed_window;
mod fixed_window_lean;
mod lockout;
mod resume;
pub(crate) mod script;
mod sliding_counter;
mod sliding_log;
mod slots;
pub(crate) mod table;
#[cfg(test)]
mod tests;
mod token_bucket;

use estimates::Estimates;
use fixed_window::FixedWindow;
pub(crate) use fixed_window::{end_of_window, start_of_window};
use lockout::Lockout;
use sliding_counter::SlidingCounter;
use sliding_log::SlidingLog;
use slots::Slots;
use token_bucket::TokenBucket;

use crate::model::{
    Action, Algorithm, Allowance, Millis, Operation, Overdraft, Verdict, Verdicts, Window,
};

/// One counter.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct State(Kind);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Kind {
    FixedWindow(FixedWindow),
    SlidingLog(SlidingLog),
    SlidingCounter(SlidingCounter),
    TokenBucket(TokenBucket),
    Slots(Box<Slots>),
    Estimates(Estimates),
    Lockout(Lockout),
}

impl State {
    /// A counter with its whole limit left.
    pub(crate) fn unused(algorithm: Algorithm) -> Self {
        Self(match algorithm {
            Algorithm::FixedWindow => Kind::FixedWindow(FixedWindow::default()),
            Algorithm::SlidingLog => Kind::SlidingLog(SlidingLog::default()),
            Algorithm::SlidingCounter => Kind::SlidingCounter(SlidingCounter::default()),
            Algorithm::TokenBucket => Kind::TokenBucket(TokenBucket::default()),
            Algorithm::Concurrent => Kind::Slots(Box::default()),
            Algorithm::Estimate => Kind::Estimates(Estimates::default()),
            Algorithm::Lockout => Kind::Lockout(Lockout::default()),
        })
    }

    /// Applies an operation. One that records nothing leaves the state exactly as it was.
    pub(crate) fn step(&mut self, window: Window, operation: &Operation, now: Millis) -> Verdict {
        let moment = Moment {
            window,
            allowance: operation.allowance,
            now,
        };
        match &mut self.0 {
            Kind::FixedWindow(ledger) => step(ledger, operation, moment),
            Kind::SlidingLog(ledger) => step(ledger, operation, moment),
            Kind::SlidingCounter(ledger) => step(ledger, operation, moment),
            Kind::TokenBucket(ledger) => step(ledger, operation, moment),
            Kind::Slots(slots) => slots.step(operation, moment),
            Kind::Estimates(estimates) => estimates.step(operation, moment),
            Kind::Lockout(lockout) => lockout.step(operation, now),
        }
    }

    /// Applies the operations of one store call.
    pub(crate) fn apply(
        &mut self,
        window: Window,
        operations: &[Operation],
        now: Millis,
    ) -> Verdicts {
        let guard = operations
            .first()
            .filter(|first| matches!(first.action, Action::Expect | Action::Carry(_)));
        let Some(guard) = guard else {
            return operations
                .iter()
                .map(|each| self.step(window, each, now))
                .collect();
        };
        match guard.action {
            _ if self.expires(window) > now => {}
            Action::Carry(at) => {
                _ = self.step(
                    window,
                    &Operation {
                        action: Action::Late(at),
                        ..*guard
                    },
                    now,
                )
            }
            _ => return operations.iter().map(|_| Verdict::default()).collect(),
        }
        let verdicts = operations
            .iter()
            .map(|each| self.step(window, each, now))
            .collect();
        if self.expires(window) <= now {
            self.0 = Kind::FixedWindow(FixedWindow::open(window, now));
        }
        verdicts
    }

    /// When the limit, as last written, is whole again, so that a store may forget the counter. 0 if unused.
    pub(crate) fn expires(&self, window: Window) -> Millis {
        match &self.0 {
            Kind::FixedWindow(ledger) => ledger.expires(window),
            Kind::SlidingLog(ledger) => ledger.expires(window),
            Kind::SlidingCounter(ledger) => ledger.expires(window),
            Kind::TokenBucket(ledger) => ledger.expires(window),
            Kind::Slots(slots) => slots.expires(),
            Kind::Estimates(estimates) => estimates.expires(),
            Kind::Lockout(lockout) => lockout.expires,
        }
    }
}

/// Everything but the state that an operation's outcome depends on. `now` may be earlier than the last one.
#[derive(Clone, Copy)]
struct Moment {
    window: Window,
    allowance: Allowance,
    now: Millis,
}

/// A record of costs that fade. Without writes, `used` never rises as time goes on.
trait Ledger: Default {
    fn used(&self, at: Moment) -> u64;
    /// How long until `used`, which is above `level`, has fallen to it.
    fn wait(&self, at: Moment, level: u64) -> Millis;
    fn expires(&self, window: Window) -> Millis;
    /// Records what still counts of a cost that was spent `ago`. Returns the receipt that `give_back` takes.
    fn add(&mut self, at: Moment, cost: u64, ago: Millis) -> Millis;
    /// Takes from the most recent costs first.
    fn refund(&mut self, at: Moment, cost: u64);
    fn give_back(&mut self, at: Moment, cost: u64, receipt: Millis);
}

fn step<L: Ledger>(ledger: &mut L, operation: &Operation, at: Moment) -> Verdict {
    let Operation {
        action,
        cost,
        allowance,
    } = *operation;
    let capacity = allowance.capacity;
    let used = ledger.used(at);
    let fits = used + operation.need() <= capacity;
    let admitted = fits || !matches!(action, Action::Charge | Action::Reserve | Action::DryRun);

    let cost = match action {
        Action::DryRun | Action::Hold(_) | Action::Lock | Action::Expect | Action::Carry(_) => 0,
        Action::Charge if !fits && allowance.overdraft == Overdraft::Refuse => 0,
        Action::Reserve if !fits => 0,
        Action::Overdraw(_) if fits => 0,
        Action::Prepay if used <= capacity => 0,
        Action::Rebate(_) => cost.min(used.saturating_sub(capacity)),
        Action::Fetch => cost.min(capacity.saturating_sub(used) / 100),
        _ => cost,
    };
    let mut receipt = 0;
    match action {
        Action::Reset => *ledger = L::default(),
        _ if cost == 0 => {}
        Action::Charge
        | Action::DryRun
        | Action::Hold(_)
        | Action::Lock
        | Action::Expect
        | Action::Carry(_) => _ = ledger.add(at, cost, 0),
        Action::Reserve | Action::Prepay | Action::Fetch => receipt = ledger.add(at, cost, 0),
        Action::Late(time) | Action::Overdraw(time) => {
            _ = ledger.add(at, cost, at.now.saturating_sub(time))
        }
        Action::Refund => ledger.refund(at, cost),
        Action::GiveBack(receipt) | Action::Rebate(receipt) => ledger.give_back(at, cost, receipt),
    }
    if cost > 0 && ledger.expires(at.window) <= at.now {
        *ledger = L::default();
    }

    let used = ledger.used(at);
    let reset = if used == 0 { 0 } else { ledger.wait(at, 0) };
    let retry = match capacity.checked_sub(operation.need()) {
        _ if admitted => 0,
        Some(level) => ledger.wait(at, level),
        None => at.window.millis(),
    };
    Verdict {
        admitted,
        used,
        reset,
        retry,
        receipt,
    }
}

/// `a * b / c` and its remainder, without overflow. The quotient saturates.
fn mul_div(a: u64, b: u64, c: u64) -> (u64, u64) {
    if let Some(product) = a.checked_mul(b) {
        return (product / c, product % c);
    }
    let (product, c) = (u128::from(a) * u128::from(b), u128::from(c));
    (
        u64::try_from(product / c).unwrap_or(u64::MAX),
        (product % c) as u64,
    )
}
