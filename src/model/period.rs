//! Billing periods, and the anchors at which they start.
//!
//! An [`Anchor`] is a date and time as a user wrote it. The planner picks one for each call, and an
//! operation carries it to the store as an [`Anchoring`], on the wall clock of the limit's zone.

use std::fmt;
use std::str::FromStr;

use jiff::Timestamp;
use jiff::civil::{DateTime, Time};
use jiff::tz::Offset;

use super::{
    Allowance, Cost, MAX_WINDOW_MS, Millis, Op, OpenPeriod, Overdraft, PeriodOp, PeriodReply,
    RateOp, Reply, Unit, UnixTime, Window,
};

/// How many ended periods a subject's counter keeps.
pub(crate) const KEPT_PERIODS: usize = 12;

/// What was used from `start` until just before `end`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Period {
    pub start: UnixTime,
    pub end: UnixTime,
    pub used: u64,
}

/// What the counter of a `billing_period` holds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Periods {
    pub open: OpenPeriod,
    /// Newest first. None is unused.
    pub ended: Vec<Period>,
}

impl Periods {
    /// The operations whose replies [`Self::from_replies`] takes.
    pub(crate) fn reads(anchoring: Anchoring) -> [Op; KEPT_PERIODS + 1] {
        std::array::from_fn(|index| match index.checked_sub(1) {
            None => Op::Period(PeriodOp::ReadOpen(anchoring)),
            Some(ended) => Op::Period(PeriodOp::ReadEnded(ended as u8)),
        })
    }

    pub(crate) fn from_replies(replies: &[Reply]) -> Self {
        let mut periods = Self::default();
        for reply in replies {
            match *reply {
                Reply::Period(PeriodReply::Open(open)) => periods.open = open,
                Reply::Period(PeriodReply::Ended(ended)) => periods.ended.extend(ended),
                _ => {}
            }
        }
        periods
    }

    /// The operations that put back periods, newest first, and the limit and the anchor that their
    /// counter last met. They lower nothing, and can be repeated.
    pub(crate) fn restoring(
        periods: impl IntoIterator<Item = Period>,
        limit: u64,
        anchoring: Anchoring,
    ) -> Vec<Op> {
        let restore = |period| Op::Period(PeriodOp::Restore(period));
        let mut ops: Vec<_> = periods.into_iter().map(restore).collect();
        if limit > 0 && !ops.is_empty() {
            let meet = RateOp::Take {
                cost: Cost::ZERO,
                overdraft: Overdraft::Refuse,
            };
            ops.push(Op::Rate(Allowance::of_period(limit, anchoring), meet));
        }
        ops
    }
}

impl Window {
    /// No billing period is longer, whatever its months and its changes of the clocks.
    pub(crate) fn longest_period(self) -> Millis {
        let day = Unit::Day.seconds() * 1000;
        let days = self.calendar_months().map(|months| 31 * months * day);
        days.unwrap_or(self.millis()) + day
    }

    /// How long a billing period's counter is kept after its last period. One more than
    /// [`KEPT_PERIODS`] makes up for months that are longer than 30 days.
    pub(crate) fn retention(self) -> Millis {
        ((KEPT_PERIODS as u64 + 1) * self.millis()).min(MAX_WINDOW_MS)
    }
}

/// A moment at which a period starts. All others lie a whole number of periods before or after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Anchor {
    /// What the clocks of the limit's time zone show, in seconds since they showed 1970.
    WallClock(u32),
    /// Unix seconds.
    Instant(u32),
}

impl Anchor {
    /// Completes the message "must be ...".
    pub(crate) const FORMS: &str =
        "a date or a date and time from 1970 to 2105, such as 2026-07-21 or 2026-07-21T13:40";

    /// The 1st of January, Monday or midnight: where the calendar's own windows start.
    fn of_calendar(window: Window) -> Self {
        if window.unit() == Unit::Week {
            // The epoch was three days after a Monday.
            Self::WallClock((window.seconds() - 3 * Unit::Day.seconds()) as u32)
        } else {
            Self::WallClock(0)
        }
    }

    /// The moment that it names in UTC.
    pub(crate) fn in_utc(self) -> UnixTime {
        let (Self::WallClock(seconds) | Self::Instant(seconds)) = self;
        UnixTime(u64::from(seconds) * 1000)
    }
}

impl FromStr for Anchor {
    type Err = ();

    /// Reads ISO 8601, with or without an offset, or the Unix seconds that JWT claims often hold.
    fn from_str(text: &str) -> Result<Self, ()> {
        let text = text.trim();
        let seconds = |time: Timestamp| u32::try_from(time.as_second()).map_err(drop);
        // Fewer digits may be a date without hyphens, and more are milliseconds.
        if text.len() == 10 && text.bytes().all(|byte| byte.is_ascii_digit()) {
            return text.parse().map(Self::Instant).map_err(drop);
        }
        if let Ok(instant) = text.parse() {
            return seconds(instant).map(Self::Instant);
        }
        // A zone's name in brackets would be ignored.
        if text.contains('[') {
            return Err(());
        }
        let wall_clock: DateTime = text.parse().map_err(drop)?;
        seconds(Offset::UTC.to_timestamp(wall_clock).map_err(drop)?).map(Self::WallClock)
    }
}

impl fmt::Display for Anchor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let instant = Timestamp::from_millisecond(self.in_utc().0 as i64).unwrap_or_default();
        let wall_clock = Offset::UTC.to_datetime(instant);
        match self {
            Self::Instant(_) => instant.fmt(f),
            Self::WallClock(_) if wall_clock.time() == Time::midnight() => wall_clock.date().fmt(f),
            Self::WallClock(_) => wall_clock.fmt(f),
        }
    }
}

/// What a descriptor's entry `weir.anchor` held.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum SentAnchor {
    #[default]
    Absent,
    Unreadable,
    Given(Anchor),
}

impl SentAnchor {
    pub(crate) fn read(value: &[u8]) -> Self {
        let anchor = str::from_utf8(value).ok().and_then(|it| it.parse().ok());
        anchor.map_or(Self::Unreadable, Self::Given)
    }
}

/// Where a call's anchor is from. A counter remembers an anchor that came in an entry, because a
/// settle or a read of usage may not bring that entry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum AnchorSource {
    /// The limit or the calendar, for a call that spends nothing. A remembered anchor goes first.
    #[default]
    Fallback,
    /// An override. Or the limit or the calendar, for a call that spends.
    Settings,
    /// The entry `weir.anchor`.
    Entry,
}

/// An anchor as an operation carries it, and as a counter keeps it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Anchoring {
    /// As in [`Anchor::WallClock`].
    pub wall_clock: u32,
    pub source: AnchorSource,
}

impl Anchoring {
    /// Without an anchor, periods are those of the calendar.
    pub(crate) fn new(anchor: Option<Anchor>, source: AnchorSource, window: Window) -> Self {
        let anchor = anchor.unwrap_or_else(|| Anchor::of_calendar(window));
        let wall_clock = match (anchor, window.zone()) {
            (Anchor::Instant(seconds), Some(zone)) => {
                u32::try_from(zone.wall_clock(anchor.in_utc().0) / 1000).unwrap_or(seconds)
            }
            (Anchor::WallClock(seconds) | Anchor::Instant(seconds), _) => seconds,
        };
        Self { wall_clock, source }
    }

    /// The wall clock, above two bits for the source. This is stored data.
    pub(crate) fn to_number(self) -> u64 {
        u64::from(self.wall_clock) << 2 | self.source as u64
    }

    pub(crate) fn from_number(number: u64) -> Option<Self> {
        let source = match number & 3 {
            0 => AnchorSource::Fallback,
            1 => AnchorSource::Settings,
            2 => AnchorSource::Entry,
            _ => return None,
        };
        let wall_clock = u32::try_from(number >> 2).ok()?;
        Some(Self { wall_clock, source })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_anchor_is_read_as_users_write_it_and_shown_in_one_form() {
        for (typed, shown) in [
            ("2026-07-21", "2026-07-21"),
            (" 20260721\n", "2026-07-21"),
            ("2026-07-21 13:40", "2026-07-21T13:40:00"),
            ("2026-07-21T13:40:05.999", "2026-07-21T13:40:05"),
            ("2026-07-21T00:00:00Z", "2026-07-21T00:00:00Z"),
            ("2026-07-21T13:40-04:00", "2026-07-21T17:40:00Z"),
            ("1784592000", "2026-07-21T00:00:00Z"),
            ("2105-12-31", "2105-12-31"),
        ] {
            let anchor: Anchor = typed.parse().expect(typed);
            assert_eq!(anchor.to_string(), shown);
            assert_eq!(shown.parse(), Ok(anchor));
        }
    }

    #[test]
    fn other_algorithms_pay_nothing_in_the_size_of_operations_and_replies() {
        assert!(size_of::<PeriodOp>() <= size_of::<(Allowance, RateOp)>());
        assert!(size_of::<PeriodReply>() < size_of::<crate::model::RateReply>());
    }

    #[test]
    fn anything_else_is_unreadable() {
        let texts = "|21|soon|2026-02-30|07/21/2026|13:40|1969-12-31|0001-01-01T00:00:00Z\
            |2107-01-01|1784592000000|9999999999|2026-07-21T13:40[Asia/Tokyo]";
        for text in texts.split('|') {
            assert_eq!(
                SentAnchor::read(text.as_bytes()),
                SentAnchor::Unreadable,
                "{text}"
            );
        }
        assert_eq!(SentAnchor::read(b"\xff"), SentAnchor::Unreadable);
    }
}
