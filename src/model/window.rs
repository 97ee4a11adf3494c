//! The stretch of time that a limit applies to: a unit, a multiplier, and where it starts.

use super::{Millis, Zone};

/// Ten years: the longest window, and the most that a bucket can owe.
pub(crate) const MAX_WINDOW_MS: Millis = 10 * Unit::Year.seconds() * 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Unit {
    Second,
    Minute,
    Hour,
    Day,
    Week,
    Month,
    Year,
}

impl Unit {
    /// Shortest first.
    pub(crate) const ALL: [Self; 7] = [
        Self::Second,
        Self::Minute,
        Self::Hour,
        Self::Day,
        Self::Week,
        Self::Month,
        Self::Year,
    ];

    pub(crate) const fn seconds(self) -> u64 {
        match self {
            Self::Second => 1,
            Self::Minute => 60,
            Self::Hour => 3600,
            Self::Day => 86_400,
            Self::Week => 7 * 86_400,
            Self::Month => 30 * 86_400,
            Self::Year => 365 * 86_400,
        }
    }

    pub(crate) const fn name(self) -> &'static str {
        match self {
            Self::Second => "second",
            Self::Minute => "minute",
            Self::Hour => "hour",
            Self::Day => "day",
            Self::Week => "week",
            Self::Month => "month",
            Self::Year => "year",
        }
    }
}

/// Where a fixed window starts. The other algorithms always carry `Epoch`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum Align {
    #[default]
    Epoch,
    FirstHit,
    /// Months, years, and weeks from Monday, in UTC or a time zone. Shorter units have it only with
    /// a zone.
    Calendar,
}

/// How long a hold lasts if it is never settled, where its limit does not say.
pub(crate) const DEFAULT_MAX_HOLD: Window = Window {
    unit: Unit::Minute,
    multiplier: 10,
    align: Align::Epoch,
    zone: None,
};

/// Between one second and [`MAX_WINDOW_MS`] long.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Window {
    unit: Unit,
    multiplier: u32,
    align: Align,
    zone: Option<Zone>,
}

impl Window {
    /// `None` if the window would be empty or longer than ten years.
    pub(crate) fn new(unit: Unit, multiplier: u32, align: Align) -> Option<Self> {
        let shorter_than_a_week = unit.seconds() < Unit::Week.seconds();
        let align = if align == Align::Calendar && shorter_than_a_week {
            Align::Epoch
        } else {
            align
        };
        let window = Self {
            unit,
            multiplier,
            align,
            zone: None,
        };
        (1..=MAX_WINDOW_MS / 1000)
            .contains(&window.seconds())
            .then_some(window)
    }

    /// A window of this length, in the largest unit that divides it.
    pub(crate) fn of_seconds(seconds: u64, align: Align) -> Option<Self> {
        let unit = Unit::ALL
            .into_iter()
            .rev()
            .find(|unit| seconds.is_multiple_of(unit.seconds()))?;
        Self::new(unit, u32::try_from(seconds / unit.seconds()).ok()?, align)
    }

    /// This window, by the calendar of a time zone. `None` for a unit shorter than a day.
    pub(crate) fn in_zone(self, zone: Zone) -> Option<Self> {
        let zoned = if zone.name() == "UTC" {
            self
        } else {
            Self {
                align: Align::Calendar,
                zone: Some(zone),
                ..self
            }
        };
        (self.unit.seconds() >= Unit::Day.seconds()).then_some(zoned)
    }

    /// This window, starting where `other` does, as far as that fits its unit.
    pub(crate) fn aligned_like(self, other: Self) -> Self {
        // In another unit, `Epoch` is only the default, and says nothing of where to start.
        if other.align == Align::Epoch && other.unit != self.unit {
            return self;
        }
        let aligned = Self::new(self.unit, self.multiplier, other.align).unwrap_or(self);
        other
            .zone
            .and_then(|zone| aligned.in_zone(zone))
            .unwrap_or(aligned)
    }

    pub(crate) fn zone(self) -> Option<Zone> {
        self.zone
    }

    pub(crate) fn unit(self) -> Unit {
        self.unit
    }

    pub(crate) fn multiplier(self) -> u32 {
        self.multiplier
    }

    pub(crate) fn align(self) -> Align {
        self.align
    }

    /// The nominal length: a calendar month counts as 30 days here.
    pub(crate) fn seconds(self) -> u64 {
        self.unit.seconds() * u64::from(self.multiplier)
    }

    pub(crate) fn millis(self) -> Millis {
        self.seconds() * 1000
    }

    /// The length in months, for a window that follows the calendar's months.
    pub(crate) fn calendar_months(self) -> Option<u64> {
        match (self.align, self.unit) {
            (Align::Calendar, Unit::Month) => Some(self.multiplier.into()),
            (Align::Calendar, Unit::Year) => Some(u64::from(self.multiplier) * 12),
            _ => None,
        }
    }
}
