//! One call of a test: the request that it stands for, and how its outcome is judged.

use std::fmt::Write as _;
use std::io::{self, Write};

use crate::cli::check::parse_descriptor;
use crate::cli::rehearsal::Rehearsal;
use crate::model::{Descriptor, Entry, Intent, Request};
use crate::rules::suite::{CallSpec, Expectation};
use crate::rules::{Choice, Problems, descriptor_text, limit_text};
use crate::runtime::Outcome;

pub(super) struct TestCall<'s> {
    spec: &'s CallSpec,
    request: Request,
}

impl<'s> TestCall<'s> {
    pub(super) fn new(spec: &'s CallSpec, problems: &mut Problems) -> Self {
        let marks = [("weir.hold", &spec.hold), ("weir.settle", &spec.settle)];
        let descriptors = spec.descriptors.iter().filter_map(|text| {
            let parsed = parse_descriptor(text.value.as_bytes());
            let mut entries = parsed
                .map_err(|cause| problems.error(text.place.clone(), cause))
                .ok()?;
            entries.extend(
                marks
                    .iter()
                    .filter_map(|(key, id)| Some(Entry::new(key, id.as_ref()?))),
            );
            Some(Descriptor::new(entries, Intent::Charge, spec.cost))
        });
        Self {
            spec,
            request: Request {
                domain: spec.domain.clone().into(),
                descriptors: descriptors.collect(),
            },
        }
    }

    /// Makes the call as often as it says, even after a failure, so that later calls meet the counts meant for them.
    /// The error has the call's place, and what it got the first time that it failed.
    pub(super) fn make(&self, rehearsal: &Rehearsal) -> Result<(), String> {
        let CallSpec {
            place, at, times, ..
        } = self.spec;
        let mut failure = None;
        for time in 1..=*times {
            let outcome = rehearsal
                .decide(*at, &self.request)
                .map_err(|refusal| format!("{place}: {refusal}"))?;
            if failure.is_some() {
                continue;
            } else if let Some(mismatch) = self.mismatch(&outcome, time == *times) {
                let which = if *times > 1 {
                    format!(" on call {time} of {times}")
                } else {
                    String::new()
                };
                failure = Some(format!(
                    "{place}: {mismatch}{which}{}",
                    self.standings(rehearsal, &outcome)
                ));
            } else if time == 1
                && self.spec.expect == Some(Expectation::Allowed)
                && reaches_no_rule(&outcome)
            {
                let advice = "this passes only because it reaches no rule; if that is meant, write `expect: no_rule`";
                _ = writeln!(
                    io::stderr(),
                    "{place}: warning: {advice}{}",
                    self.standings(rehearsal, &outcome)
                );
            }
        }
        failure.map_or(Ok(()), Err)
    }

    fn mismatch(&self, outcome: &Outcome, is_last: bool) -> Option<String> {
        let got = if outcome.over_limit {
            Expectation::Denied
        } else {
            Expectation::Allowed
        };
        let is_met = |expected| {
            expected == got || expected == Expectation::NoRule && reaches_no_rule(outcome)
        };
        if let Some(expected) = self.spec.expect.filter(|&expected| !is_met(expected)) {
            return Some(format!("expected {}, got {}", expected.word(), got.word()));
        }
        let remaining = outcome.readings().map(|reading| reading.remaining()).min();
        let retry_after = outcome
            .longest_denial()
            .map_or(0, |(_, reading)| reading.retry_after());
        let figures = [
            ("remaining", self.spec.remaining, remaining),
            ("retry_after", self.spec.retry_after, Some(retry_after)),
        ];
        figures
            .into_iter()
            .filter(|_| is_last)
            .find_map(|(field, expected, got)| {
                let expected = expected.filter(|_| expected != got)?;
                Some(format!(
                    "expected {field} {expected}, got {}",
                    got.map_or("no limit".into(), |got| got.to_string())
                ))
            })
    }

    /// A line for each limit of each descriptor, or for why it has none.
    fn standings(&self, rehearsal: &Rehearsal, outcome: &Outcome) -> String {
        let mut text = String::new();
        // Writing to a `String` cannot fail.
        for (Descriptor { entries, .. }, status) in
            self.request.descriptors.iter().zip(&outcome.statuses)
        {
            let descriptor = descriptor_text(entries);
            let Some(rule) = outcome.matched(status) else {
                let miss = rehearsal
                    .rules
                    .set()
                    .explain(&self.request.domain, entries)
                    .miss;
                _ = write!(
                    text,
                    "\n  {descriptor}: no rule: {}",
                    miss.map(|miss| miss.cause).unwrap_or_default()
                );
                continue;
            };
            if status.readings().is_empty() {
                let why = if rule.limits.is_empty() {
                    "unlimited"
                } else {
                    "replaced by another rule"
                };
                _ = write!(text, "\n  {descriptor}: {why}, at {}", rule.place);
            }
            for reading in status.readings() {
                let state = match (reading.verdict.admitted, status.over_limit) {
                    (true, _) => format!("{} left", reading.remaining()),
                    (false, true) => format!("denied for {} s", reading.retry_after()),
                    (false, false) => "over, but in shadow mode".into(),
                };
                let limit = limit_text(&reading.limit, &reading.name);
                _ = write!(
                    text,
                    "\n  {descriptor}: {state} under {limit}, at {}",
                    rule.place
                );
            }
        }
        text
    }
}

fn reaches_no_rule(outcome: &Outcome) -> bool {
    outcome
        .statuses
        .iter()
        .all(|status| status.matched.is_none())
}
