//! The billing period: a calendar window that starts at an anchor, and is kept after it has ended.
//!
//! A period gets its start and end when its first cost is recorded, and keeps them. So a changed
//! anchor shows only in the next period, which starts no earlier than the last one ended. A late
//! cost goes into the period in which it was spent, and a rollback comes out of the one that was
//! charged, even if that has ended. A receipt is the end of a cost's period.
//!
//! A settle or a carried count may come with no anchor. If it is a counter's first cost, its
//! period's dates are a guess, which the first call that spends corrects.

use super::fixed_window::start_of_month;
use super::ledger::{Ledger, Moment};
use crate::model::{
    AnchorSource, Anchoring, KEPT_PERIODS, MAX_COUNT, Millis, OpenPeriod, Period, PeriodOp,
    PeriodReply, Unit, UnixTime, Verdict, Window,
};

const DAY: Millis = Unit::Day.seconds() * 1000;
/// 400 years have 4,800 months and 146,097 days.
const MEAN_MONTH: Millis = 146_097 * DAY / 4800;
/// How far a replica may find a period's end from the store's, by latency and clock skew.
pub(crate) const END_SLACK: Millis = 60_000;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct BillingPeriod {
    /// The limit that it last met.
    pub(super) limit: u64,
    /// The anchor that it last met.
    pub(super) anchoring: Anchoring,
    /// Newest first, and none overlap. Only the newest may be unused.
    pub(super) periods: Vec<Period>,
}

impl BillingPeriod {
    pub(super) fn step(&mut self, window: Window, op: PeriodOp, now: UnixTime) -> PeriodReply {
        let mut unused = Self::default();
        let is_expired = self.expires(window) <= now.0;
        let state = if is_expired { &mut unused } else { &mut *self };
        match op {
            PeriodOp::ReadOpen(anchoring) => PeriodReply::Open(OpenPeriod {
                period: state.find(window, anchoring, now, now).period(),
                limit: state.limit,
                anchoring: state.anchoring,
            }),
            PeriodOp::ReadEnded(index) => {
                let skipped = usize::from(state.open(now).is_some());
                let mut ended = state.periods[skipped..].iter().filter(|it| it.used > 0);
                PeriodReply::Ended(ended.nth(index.into()).copied())
            }
            PeriodOp::Restore(period) | PeriodOp::Merge(period) => {
                if !is_expired || period.end.plus(window.retention()) > now {
                    state.restore(period, matches!(op, PeriodOp::Merge(_)), now);
                    *self = std::mem::take(state);
                }
                PeriodReply::Restored
            }
        }
    }

    /// The newest period, unless it has ended. A clock that stepped back reopens no earlier one.
    fn open(&self, now: UnixTime) -> Option<&Period> {
        self.periods.first().filter(|newest| now < newest.end)
    }

    /// The period that holds a time, which is `now` or earlier.
    fn find(&self, window: Window, anchoring: Anchoring, time: UnixTime, now: UnixTime) -> Found {
        if let Some(open) = self.open(now).filter(|open| time >= open.start.min(now)) {
            return Found::Kept(0, *open);
        }
        let index = self.periods.partition_point(|period| period.start > time);
        let older = self.periods.get(index);
        if let Some(period) = older.filter(|period| time < period.end) {
            return Found::Kept(index, *period);
        }
        let is_remembered = anchoring.source == AnchorSource::Fallback
            && self.anchoring.source == AnchorSource::Entry;
        let anchoring = if is_remembered {
            self.anchoring
        } else {
            anchoring
        };
        let mut period = period_at(window, anchoring, time);
        if let Some(older) = older {
            period.start = period.start.max(older.end);
        }
        if let Some(newer) = self.periods[..index].last() {
            period.end = period.end.min(newer.start);
        }
        Found::New(index, period)
    }

    /// Raises a period to the count that it had elsewhere, or `adds` that. Two open periods are
    /// one, and it ends as the restored one does, which was opened first.
    fn restore(&mut self, period: Period, adds: bool, now: UnixTime) {
        let mut index = self.periods.partition_point(|own| own.end > period.end);
        let mut is_same = self
            .periods
            .get(index)
            .is_some_and(|own| own.end == period.end);
        let has_older_open = self.periods.get(1).is_some_and(|own| now < own.end);
        if now < period.end && self.open(now).is_some() && !has_older_open {
            index = 0;
            is_same = true;
        }
        if now < period.end {
            self.fix_dates();
        }
        if is_same {
            let own = self.periods[index].used;
            let used = if adds {
                (own + period.used).min(MAX_COUNT)
            } else {
                own.max(period.used)
            };
            self.periods[index] = Period { used, ..period };
        } else {
            self.periods.insert(index, period);
        }
        for index in 1..self.periods.len() {
            let older_end = self.periods[index].end;
            let newer = &mut self.periods[index - 1];
            newer.start = newer.start.max(older_end);
        }
        self.tidy();
    }

    /// Gives the open period the dates of a call's anchor, if it is unused or they were a guess.
    fn adopt_anchor(&mut self, at: Moment) {
        let anchoring = at.allowance.anchoring();
        let now = UnixTime(at.now);
        let Some(&open) = self.open(now).filter(|open| open.start <= now) else {
            return;
        };
        let is_fixed = open.used > 0 && self.anchoring.source != AnchorSource::Fallback;
        if is_fixed || anchoring.source == AnchorSource::Fallback {
            return;
        }
        let dates = period_at(at.window, anchoring, now);
        let older_end = self.periods.get(1).map(|older| older.end);
        self.periods[0] = Period {
            start: dates.start.max(older_end.unwrap_or_default()),
            end: dates.end,
            used: open.used,
        };
    }

    /// Notes the limit and the anchor of a call.
    fn note(&mut self, at: Moment) {
        let anchoring = at.allowance.anchoring();
        if anchoring.source != AnchorSource::Fallback {
            self.anchoring = anchoring;
            self.limit = at.allowance.capacity;
        } else if self.limit == 0 {
            self.limit = at.allowance.capacity;
        }
    }

    /// For an open period whose dates are known from elsewhere.
    fn fix_dates(&mut self) {
        if self.anchoring.source == AnchorSource::Fallback {
            self.anchoring.source = AnchorSource::Settings;
        }
    }

    fn tidy(&mut self) {
        let newest = self.periods.first().copied();
        self.periods
            .retain(|period| period.used > 0 || Some(*period) == newest);
        self.periods.truncate(KEPT_PERIODS + 1);
    }
}

/// A period, and its index in a counter or the index that it would get.
#[derive(Clone, Copy)]
enum Found {
    Kept(usize, Period),
    New(usize, Period),
}

impl Found {
    fn period(self) -> Period {
        let (Self::Kept(_, period) | Self::New(_, period)) = self;
        period
    }
}

impl Ledger for BillingPeriod {
    fn used(&self, at: Moment) -> u64 {
        self.open(UnixTime(at.now)).map_or(0, |open| open.used)
    }

    fn wait(&self, at: Moment, _level: u64) -> Millis {
        self.periods[0].end.since(UnixTime(at.now))
    }

    fn expires(&self, window: Window) -> Millis {
        let newest = self.periods.first();
        newest.map_or(0, |newest| newest.end.0 + window.retention())
    }

    fn add(&mut self, at: Moment, cost: u64, ago: Millis) -> Option<Millis> {
        if self.expires(at.window) <= at.now {
            *self = Self::default();
        }
        if ago >= at.window.retention() {
            return None;
        }
        self.adopt_anchor(at);
        let now = UnixTime(at.now);
        let index = match self.find(at.window, at.allowance.anchoring(), now.minus(ago), now) {
            Found::Kept(index, _) => index,
            Found::New(index, period) => {
                self.periods.reserve_exact(1);
                self.periods.insert(index, period);
                index
            }
        };
        let period = &mut self.periods[index];
        period.used = (period.used + cost).min(MAX_COUNT);
        let receipt = period.end.0;
        if index == 0 {
            self.note(at);
        }
        self.tidy();
        Some(receipt)
    }

    fn refund(&mut self, at: Moment, cost: u64) {
        if let Some(open) = self.open(UnixTime(at.now)) {
            self.undo(at, cost, open.end.0);
        }
    }

    /// Any time after a period's start, up to its end, serves as its receipt.
    fn undo(&mut self, _at: Moment, cost: u64, receipt: Millis) {
        for period in &mut self.periods {
            if period.start.0 < receipt && receipt <= period.end.0 {
                period.used = period.used.saturating_sub(cost);
            }
        }
        self.tidy();
        if self.periods.iter().all(|period| period.used == 0) {
            *self = Self::default();
        }
    }

    /// Only the counter remembers an anchor that came in an entry, so then it is kept.
    fn reset(&mut self, at: Moment) {
        if self.anchoring.source == AnchorSource::Entry && self.open(UnixTime(at.now)).is_some() {
            self.periods[0].used = 0;
        } else {
            self.refund(at, MAX_COUNT);
        }
    }

    fn create(&mut self, at: Moment) {
        if self.expires(at.window) <= at.now {
            let period = period_at(at.window, at.allowance.anchoring(), UnixTime(at.now));
            *self = Self {
                periods: vec![period],
                ..Self::default()
            };
        }
    }

    fn meet(&mut self, at: Moment) {
        if at.now < self.expires(at.window) {
            self.adopt_anchor(at);
            self.note(at);
        }
    }

    /// A copy has only the open period. A verdict gives its end only roughly, so that is taken from
    /// the copy itself or from the anchor, where they agree.
    fn copy(&mut self, at: Moment, verdict: Verdict) {
        if verdict.used == 0 {
            return self.reset(at);
        }
        let now = UnixTime(at.now);
        let end = now.plus(verdict.reset);
        let is_near = |period: &Period| period.end.0.abs_diff(end.0) <= END_SLACK;
        let known = self.periods.first().copied().filter(is_near);
        let mut period = known.unwrap_or_else(|| {
            let by_anchor = period_at(at.window, at.allowance.anchoring(), end.minus(END_SLACK));
            let end = if is_near(&by_anchor) {
                by_anchor.end
            } else {
                end
            };
            let start = by_anchor.start.min(now);
            Period {
                start,
                end,
                used: 0,
            }
        });
        period.used = verdict.used;
        self.periods.clear();
        self.periods.reserve_exact(1);
        self.periods.push(period);
        self.note(at);
        self.fix_dates();
    }
}

/// The unused period that holds a time, by an anchor alone.
pub(crate) fn period_at(window: Window, anchoring: Anchoring, time: UnixTime) -> Period {
    let anchor = u64::from(anchoring.wall_clock) * 1000;
    let mean_length = window
        .calendar_months()
        .map_or(window.millis(), |months| months * MEAN_MONTH);
    let start_of = |number| UnixTime(start_of_period(window, anchor, number));
    let mut number = (time.0 as i64 - anchor as i64).div_euclid(mean_length as i64);
    let mut start = start_of(number);
    while start > time {
        number -= 1;
        start = start_of(number);
    }
    let mut end = start_of(number + 1);
    while end <= time {
        number += 1;
        start = end;
        end = start_of(number + 1);
    }
    Period {
        start,
        end,
        used: 0,
    }
}

/// Period 0 starts at the anchor. One that would start before 1970 starts then.
fn start_of_period(window: Window, anchor: Millis, number: i64) -> Millis {
    let wall_clock = match window.calendar_months() {
        Some(months) => add_months(anchor, number * months as i64),
        None => anchor.checked_add_signed(number * window.millis() as i64),
    };
    match (wall_clock, window.zone()) {
        (None, _) => 0,
        (Some(wall_clock), None) => wall_clock,
        (Some(wall_clock), Some(zone)) => zone.time_of(wall_clock),
    }
}

/// The same day and time in another month, or on the last day of one that is too short.
fn add_months(time: Millis, months: i64) -> Option<Millis> {
    let mut own_month = time / MEAN_MONTH + 1;
    while start_of_month(own_month) > time {
        own_month -= 1;
    }
    let month = own_month.checked_add_signed(months)?;
    let on_same_day = start_of_month(month) + time - start_of_month(own_month);
    let on_last_day = start_of_month(month + 1) - DAY + time % DAY;
    Some(on_same_day.min(on_last_day))
}

#[cfg(test)]
mod tests {
    use jiff::civil::DateTime;
    use jiff::tz::{Offset, TimeZoneDatabase};
    use jiff::{Span, Timestamp};
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;
    use crate::algorithm::end_of_window;
    use crate::model::{Align, Anchor, Zone};
    use crate::store::contract::generate::runner;

    /// Their clocks change at 02:00, at midnight, by half an hour, by a whole day, and never.
    const ZONES: [&str; 7] = [
        "UTC",
        "America/New_York",
        "America/Havana",
        "America/Sao_Paulo",
        "Australia/Lord_Howe",
        "Pacific/Apia",
        "Asia/Kathmandu",
    ];
    const UNITS: [Unit; 4] = [Unit::Day, Unit::Week, Unit::Month, Unit::Year];

    fn window(unit: Unit, times: u32, zone: &str) -> Window {
        let window = Window::new(unit, times, Align::Calendar).unwrap();
        window.in_zone(Zone::named(zone).unwrap()).unwrap()
    }

    /// Follows the periods of an anchor from before it to after it. Each must start where the last
    /// one ended, and where jiff says.
    fn agrees_with_jiff(unit: Unit, times: u32, zone: &str, anchor: DateTime, periods: i64) {
        let window = window(unit, times, zone);
        let parsed: Anchor = anchor.to_string().parse().unwrap();
        let anchoring = Anchoring::new(Some(parsed), AnchorSource::Settings, window);
        let zone = TimeZoneDatabase::bundled().get(zone).unwrap();
        let start_of = |number: i64| {
            let count = number * i64::from(times);
            let span = match unit {
                Unit::Day => Span::new().days(count),
                Unit::Week => Span::new().weeks(count),
                Unit::Month => Span::new().months(count),
                _ => Span::new().years(count),
            };
            let start = zone.to_timestamp(anchor.checked_add(span).unwrap());
            UnixTime(start.unwrap().as_millisecond() as u64)
        };
        let mut start = start_of(-2);
        for number in -1..periods {
            let end = start_of(number);
            // A day that the zone skipped has no period.
            if end == start {
                continue;
            }
            for time in [start, start.plus(end.since(start) / 2), end.minus(1)] {
                let period = period_at(window, anchoring, time);
                assert_eq!(
                    (period.start, period.end),
                    (start, end),
                    "{anchor} {window:?}"
                );
            }
            start = end;
        }
    }

    #[test]
    fn months_and_years_from_every_day_of_a_leap_year_agree_with_the_calendar() {
        let new_year = DateTime::constant(2096, 1, 1, 2, 30, 0, 0);
        // These run through 2100, which is no leap year.
        for anchor in new_year.series(Span::new().days(1)).take(366) {
            agrees_with_jiff(Unit::Month, 1, "America/New_York", anchor, 52);
            agrees_with_jiff(Unit::Year, 1, "UTC", anchor, 9);
        }
    }

    #[test]
    fn days_agree_with_the_calendar_through_every_change_of_the_clocks() {
        for zone in ZONES {
            for (hour, minute) in [(0, 0), (0, 30), (1, 45), (2, 15), (13, 40), (23, 30)] {
                let anchor = DateTime::constant(2011, 2, 1, hour, minute, 0, 0);
                agrees_with_jiff(Unit::Day, 1, zone, anchor, 400);
            }
        }
    }

    #[test]
    fn periods_of_any_anchor_never_overlap_and_leave_no_gap() {
        let cases = (
            select(UNITS.to_vec()),
            select(vec![1, 1, 2, 3, 10]),
            select(ZONES.to_vec()),
            700_000_000..i64::from(u32::MAX),
        );
        let outcome = runner(500).run(&cases, |(unit, times, zone, seconds)| {
            let anchor = Offset::UTC.to_datetime(Timestamp::from_second(seconds).unwrap());
            agrees_with_jiff(unit, times, zone, anchor, 30);
            Ok(())
        });
        outcome.unwrap();
    }

    #[test]
    fn without_an_anchor_periods_are_the_windows_of_the_calendar() {
        let cases = (
            select(UNITS.to_vec()),
            1..=10u32,
            select(ZONES.to_vec()),
            0..5_000_000_000_000u64,
        );
        let outcome = runner(2000).run(&cases, |(unit, times, zone, now)| {
            let window = window(unit, times, zone);
            let anchoring = Anchoring::new(None, AnchorSource::Fallback, window);
            let period = period_at(window, anchoring, UnixTime(now));
            prop_assert_eq!(period.end.0, end_of_window(window, now));
            Ok(())
        });
        outcome.unwrap();
    }
}
