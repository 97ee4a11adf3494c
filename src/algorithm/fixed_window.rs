//! A count that lasts until its window ends.

use super::{Ledger, Moment};
use crate::model::{Align, MAX_COUNT, Millis, Unit, Window};

const DAY: Millis = Unit::Day.seconds() * 1000;

/// Redis holds a window's end as a time to live, which reads back a little off. Windows last a second or
/// more, so ends this close belong to one window.
pub(super) const SAME_WINDOW: Millis = 250;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct FixedWindow {
    pub count: u64,
    pub end: Millis,
}

impl FixedWindow {
    /// With nothing spent. Only carry-over keeps such a state, as a sign that the window has had its count.
    pub(super) fn open(window: Window, now: Millis) -> Self {
        Self {
            count: 0,
            end: end_of_window(window, now),
        }
    }
}

impl Ledger for FixedWindow {
    fn used(&self, at: Moment) -> u64 {
        if at.now < self.end { self.count } else { 0 }
    }

    fn wait(&self, at: Moment, _level: u64) -> Millis {
        self.end - at.now
    }

    fn expires(&self, _window: Window) -> Millis {
        self.end
    }

    fn add(&mut self, at: Moment, cost: u64, ago: Millis) -> Millis {
        if ago > 0 || at.now >= self.end {
            let end = end_of_window(at.window, at.now - ago);
            let slack = if at.window.align() == Align::FirstHit {
                0
            } else {
                SAME_WINDOW
            };
            // The cost's own window is over, or the open one began after it.
            if end <= at.now || end + slack < self.end {
                return 0;
            } else if at.now >= self.end {
                *self = Self { count: 0, end };
            }
        }
        self.count = (self.count + cost).min(MAX_COUNT);
        self.end
    }

    fn refund(&mut self, _at: Moment, cost: u64) {
        self.count = self.count.saturating_sub(cost);
        if self.count == 0 {
            self.end = 0;
        }
    }

    fn give_back(&mut self, at: Moment, cost: u64, receipt: Millis) {
        if self.end.abs_diff(receipt) < SAME_WINDOW {
            self.refund(at, cost);
        }
    }
}

/// The end of the window that holds `now`.
pub(crate) fn end_of_window(window: Window, now: Millis) -> Millis {
    let Some(zone) = window.zone() else {
        return end_in_utc(window, now);
    };
    let midnight = end_in_utc(window, zone.wall_clock(now));
    // Clocks that were put back across midnight have shown it once already.
    Some(zone.time_of(midnight))
        .filter(|&end| end > now)
        .unwrap_or_else(|| zone.time_of(end_in_utc(window, midnight)))
}

/// Lua has no time zones, so a script is told the ends of the windows around the process's time, in order.
pub(super) fn ends_around(window: Window, now: Millis) -> [Millis; 4] {
    // No window is twice its nominal length, so this time lies in an earlier one.
    let mut end = end_of_window(window, now.saturating_sub(2 * window.millis()));
    let mut start = end;
    while end <= now {
        (start, end) = (end, end_of_window(window, end));
    }
    let next = end_of_window(window, end);
    [start, end, next, end_of_window(window, next)]
}

fn end_in_utc(window: Window, now: Millis) -> Millis {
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
        // The epoch was three days after a Monday.
        Align::Calendar if window.unit() == Unit::Week => now + length - (now + 3 * DAY) % length,
        Align::Epoch | Align::Calendar => now + length - now % length,
    }
}

/// Month 0 is January 1970. Years are taken to start in March, which puts a leap day last.
fn start_of_month(month: u64) -> Millis {
    let (year, since_march) = (1969 + (month + 10) / 12, (month + 10) % 12);
    let days = 365 * year + year / 4 - year / 100 + year / 400 + (153 * since_march + 2) / 5;
    (days - 719_468) * DAY
}

/// Not for `first_hit`, whose windows have no common start.
pub(crate) fn start_of_window(window: Window, now: Millis) -> Millis {
    ends_around(window, now)[0]
}
