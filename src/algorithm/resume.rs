//! A counter rebuilt from a store's verdict, so that counting can go on without the store. A verdict does not say
//! when each cost was spent, so they are taken to be as recent as it allows: the copy never has more room.

use super::{FixedWindow, Kind, Ledger, Lockout, Moment, SlidingLog, State, TokenBucket};
use crate::model::{Allowance, Millis, Verdict, Window};

impl State {
    pub(crate) fn resume(
        &mut self,
        window: Window,
        allowance: Allowance,
        verdict: &Verdict,
        now: Millis,
    ) {
        let (at, Verdict { used, reset, .. }) = (
            Moment {
                window,
                allowance,
                now,
            },
            *verdict,
        );
        match &mut self.0 {
            Kind::FixedWindow(ledger) => {
                *ledger = FixedWindow {
                    count: used,
                    end: if used == 0 { 0 } else { now + reset },
                }
            }
            Kind::SlidingLog(ledger) if used == 0 => *ledger = SlidingLog::default(),
            Kind::SlidingLog(ledger) => {
                ledger.hits.clear();
                ledger.push((now + reset).saturating_sub(window.millis()), used);
            }
            // The last window's count is as this copy last saw it, and the rest belongs to this window.
            Kind::SlidingCounter(ledger) => match used.checked_sub(ledger.used(at)) {
                Some(0) => {}
                Some(more) => _ = ledger.add(at, more, 0),
                None => {
                    ledger.refund(at, ledger.used(at) - used);
                    if ledger.used(at) != used {
                        *ledger = Default::default();
                        ledger.add(at, used, 0);
                    }
                }
            },
            Kind::TokenBucket(ledger) => {
                *ledger = TokenBucket::default();
                ledger.add(at, used, 0);
            }
            Kind::Lockout(lockout) if used == 0 => *lockout = Lockout::default(),
            Kind::Lockout(lockout) => *lockout = Lockout::starting(used, verdict.retry, now),
            // A verdict does not give the ids, without which a copy's slots could never be freed.
            Kind::Slots(_) | Kind::Estimates(_) => {}
        }
    }
}
