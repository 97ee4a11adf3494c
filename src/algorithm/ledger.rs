//! What an algorithm for a rate must provide: a record of costs that fade with time.

use crate::model::{Allowance, Millis, Verdict, Window};

/// Everything but the state that an operation's outcome depends on.
#[derive(Clone, Copy)]
pub(super) struct Moment {
    pub window: Window,
    pub allowance: Allowance,
    /// It may be earlier than the last operation's, if the clock stepped back.
    pub now: Millis,
}

/// A record of costs that fade. Without writes, `used` never rises as time goes on.
pub(super) trait Ledger: Default {
    fn used(&self, at: Moment) -> u64;

    /// How long until `used`, which is above `level`, has fallen to it.
    fn wait(&self, at: Moment, level: u64) -> Millis;

    /// A time by which it holds nothing any more. 0 for an unused ledger.
    fn expires(&self, window: Window) -> Millis;

    /// Records what still counts of a cost that was spent `ago`. Returns the receipt that `undo`
    /// takes, or `None` if the cost has expired already.
    fn add(&mut self, at: Moment, cost: u64, ago: Millis) -> Option<Millis>;

    /// Takes from the most recent costs first.
    fn refund(&mut self, at: Moment, cost: u64);

    fn undo(&mut self, at: Moment, cost: u64, receipt: Millis);

    /// Gives the whole limit back.
    fn reset(&mut self, _at: Moment) {
        *self = Self::default();
    }

    /// Called before a `Meet`, for a ledger that is worth keeping with no cost in it.
    fn create(&mut self, _at: Moment) {}

    /// Called after each `Meet` and `Take`, admitted or not, for a ledger that keeps its last
    /// allowance.
    fn meet(&mut self, _at: Moment) {}

    /// Makes this ledger agree with a store's verdict. A verdict does not say when each cost was
    /// spent, so they are taken to be as recent as it allows: the copy never has more left.
    fn copy(&mut self, at: Moment, verdict: Verdict);
}

/// `a * b / c` and its remainder, without overflow. The quotient saturates.
pub(super) fn mul_div(a: u64, b: u64, c: u64) -> (u64, u64) {
    if let Some(product) = a.checked_mul(b) {
        return (product / c, product % c);
    }
    let product = u128::from(a) * u128::from(b);
    let quotient = u64::try_from(product / u128::from(c)).unwrap_or(u64::MAX);
    (quotient, (product % u128::from(c)) as u64)
}
