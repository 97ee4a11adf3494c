//! What a file for `weir test` says. It is read as rules are, so it has the same YAML and the same messages.

use super::Place;
use super::fields::{Choice, Grammar, Shape};
use super::spec::Located;
use crate::model::Millis;

/// 2024-01-01T00:00Z: a Monday, and the start of a month and a year.
pub(super) const DEFAULT_START: Millis = 1_704_067_200_000;

pub(super) const SUITE: Shape = Shape {
    location: "at the top of the file",
    fields: &["rules", "tests", "start", "domain"],
};
pub(super) const CASE: Shape = Shape {
    location: "on a test, beside `name`",
    fields: &["name", "calls", "start", "domain"],
};
pub(super) const CALL: Shape = Shape {
    location: "on a call",
    fields: &[
        "descriptors",
        "at",
        "domain",
        "cost",
        "hold",
        "settle",
        "times",
        "expect",
        "remaining",
        "retry_after",
    ],
};
pub(super) const TESTS: Grammar = Grammar {
    shapes: &[&CALL, &CASE, &SUITE],
    tolerated: &[],
};

#[derive(Debug)]
pub(crate) struct Suite {
    /// A path, relative to the file.
    pub rules: Located<String>,
    pub cases: Vec<Case>,
}

#[derive(Debug)]
pub(crate) struct Case {
    pub name: String,
    /// In the order of their times.
    pub calls: Vec<CallSpec>,
}

#[derive(Debug)]
pub(crate) struct CallSpec {
    pub place: Place,
    /// Since the Unix epoch.
    pub at: Millis,
    pub domain: String,
    /// Each as `key=value,key=value`.
    pub descriptors: Vec<Located<String>>,
    pub cost: u64,
    pub hold: Option<String>,
    pub settle: Option<String>,
    pub times: u64,
    /// Of each time that the call is made.
    pub expect: Option<Expectation>,
    /// After the last time, of the limit with the least left.
    pub remaining: Option<u64>,
    /// After the last time, in seconds.
    pub retry_after: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Expectation {
    Allowed,
    Denied,
    /// Allowed because no descriptor reaches a rule.
    NoRule,
}

impl Choice for Expectation {
    fn choices() -> impl IntoIterator<Item = (&'static str, Self)> {
        [
            ("allowed", Self::Allowed),
            ("denied", Self::Denied),
            ("no_rule", Self::NoRule),
        ]
    }
}

/// A date and time as ISO 8601 writes it, in UTC unless it has an offset. `None` also before 1970.
pub(crate) fn parse_time(text: &str) -> Option<Millis> {
    let in_utc = || jiff::tz::Offset::UTC.to_timestamp(text.parse().ok()?).ok();
    text.parse::<jiff::Timestamp>()
        .ok()
        .or_else(in_utc)?
        .as_millisecond()
        .try_into()
        .ok()
}
