//! A count that lasts until its window ends.

use super::{Ledger, Moment};
use crate::model::{Align, MAX_COUNT, Millis, Unit, Window};

const DAY: Millis = Unit::Day.seconds() * 1000;

/// Redis holds a window's end as a time to live, which reads back a little off. Windows last a second or
/// more, so ends this close belong to one window.
const SAME_WINDOW: Millis = 250;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct FixedWindow {
    pub count: u64,
    pub end: Millis,
}

impl Ledger for FixedWindow {
    fn used(&self, at: Moment) -> u64 {
        if at.now < self.end { self.count } else { 0 }
    }

    fn wait(&self, at: Moment, _level: u64) -> Millis {
        self.end - at.now
    }

    fn expires(&self, _window: Window) -> Millis {
        if self.count == 0 { 0 } else { self.end }
    }

    fn add(&mut self, at: Moment, cost: u64, ago: Millis) -> Millis {
        if ago > 0 || self.used(at) == 0 {
            let end = end_of_window(at.window, at.now - ago);
            let slack = if at.window.align() == Align::FirstHit { 0 } else { SAME_WINDOW };
            // The cost's own window is over, or the open one began after it.
            if end <= at.now || end + slack < self.end {
                return 0;
            } else if self.used(at) == 0 {
                *self = Self { count: 0, end };
            }
        }
        self.count = (self.count + cost).min(MAX_COUNT);
        self.end
    }

    fn refund(&mut self, _at: Moment, cost: u64) {
        self.count = self.count.saturating_sub(cost);
    }

    fn give_back(&mut self, at: Moment, cost: u64, receipt: Millis) {
        if self.end.abs_diff(receipt) < SAME_WINDOW {
            self.refund(at, cost);
        }
    }
}

fn end_of_window(window: Window, now: Millis) -> Millis {
    if let Some(months) = window.calendar_months() {
        // 400 years have 4,800 months and 146,097 days, so this guess is the current month or just after it.
        let mut month = now / DAY * 4800 / 146_097 + 1;
        while start_of_month(month) > now {
            month -= 1;
        }
        return start_of_month(month - month % months + months);
    }
    let length = window.millis();
    match window.align() {
        Align::FirstHit => now + length,
        Align::Epoch => now + length - now % length,
        // The epoch was three days after a Monday.
        Align::Calendar => now + length - (now + 3 * DAY) % length,
    }
}

/// Month 0 is January 1970. Years are taken to start in March, which puts a leap day last.
fn start_of_month(month: u64) -> Millis {
    let (year, since_march) = (1969 + (month + 10) / 12, (month + 10) % 12);
    let days = 365 * year + year / 4 - year / 100 + year / 400 + (153 * since_march + 2) / 5;
    (days - 719_468) * DAY
}
