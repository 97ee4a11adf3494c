//! Turns a replay's totals into a report, which is printed as text or as JSON.
//!
//! Scripts depend on the names of the JSON fields, and docs/cli.md lists them.

use std::cmp::Reverse;
use std::fmt;

use serde::Serialize;

use super::log::{LineCounts, Skipped};
use super::totals::{SubjectTotals, Totals};
use crate::cli::plural;
use crate::model::Algorithm;
use crate::rules::{Rule, limit_text, shown};

const SUBJECTS_LISTED: usize = 20;

#[derive(Serialize)]
pub(super) struct Report {
    calls: u64,
    allowed: u64,
    denied: u64,
    skipped: u64,
    skipped_because: Skipped,
    unmatched: u64,
    rules: Vec<RuleReport>,
    most_denied: Vec<SubjectReport>,
    against: Option<Comparison>,
    warnings: Vec<String>,
}

#[derive(Serialize)]
struct RuleReport {
    rule: String,
    place: String,
    shadow_mode: bool,
    calls: u64,
    denied: u64,
    subjects: usize,
    limits: Vec<LimitReport>,
}

#[derive(Serialize)]
struct LimitReport {
    limit: String,
    /// The rule field that the two figures are values of.
    field: &'static str,
    admits_99_percent: u64,
    admits_all: u64,
}

#[derive(Serialize)]
struct SubjectReport {
    subject: String,
    calls: u64,
    denied: u64,
}

#[derive(Serialize)]
struct Comparison {
    newly_denied: u64,
    newly_allowed: u64,
    /// In these, `denied` counts only the calls that are newly denied.
    subjects: Vec<SubjectReport>,
    subject_count: usize,
}

impl Report {
    pub(super) fn new(totals: &Totals, lines: LineCounts, is_comparison: bool) -> Self {
        let mut warnings = lines.warnings;
        if let Some(first) = &totals.first_unmatched
            && let Some(miss) = &first.miss
        {
            let all = plural(totals.unmatched, "descriptor");
            warnings.push(format!(
                "{all} reached no rule, such as {}: {}",
                first.descriptor, miss.cause
            ));
        }
        let mut rules = Vec::new();
        for (rule, subjects) in totals.rules.set().rules().iter().zip(&totals.subjects) {
            if subjects.is_empty() {
                continue;
            }
            rules.push(RuleReport::new(rule, &Vec::from_iter(subjects.values())));
            if rule.has_slots() {
                warnings.push(format!(
                    "a replay frees no slot before `max_hold`, so it overstates the denials of {}",
                    rule.place
                ));
            }
        }
        let against = is_comparison.then(|| {
            let (subjects, subject_count) = most_denied(totals, |subject| subject.newly_denied);
            Comparison {
                newly_denied: totals.newly_denied,
                newly_allowed: totals.newly_allowed,
                subjects,
                subject_count,
            }
        });
        Self {
            calls: totals.calls,
            allowed: totals.calls - totals.denied,
            denied: totals.denied,
            skipped: lines.skipped.total(),
            skipped_because: lines.skipped,
            unmatched: totals.unmatched,
            rules,
            most_denied: most_denied(totals, |subject| subject.over_limit).0,
            against,
            warnings,
        }
    }
}

impl RuleReport {
    /// There is at least one subject.
    fn new(rule: &Rule, subjects: &[&SubjectTotals]) -> Self {
        let limits = rule.limits.iter().enumerate().map(|(index, named)| {
            let mut peaks: Vec<u64> = subjects
                .iter()
                .map(|subject| subject.demands[index].peak)
                .collect();
            peaks.sort_unstable();
            let admitting = |percent: usize| peaks[(peaks.len() * percent).div_ceil(100) - 1];
            LimitReport {
                limit: limit_text(&named.limit, &named.name),
                field: match named.limit.meter.algorithm {
                    Algorithm::TokenBucket => "burst",
                    rate if rate.is_rate() => "requests_per_unit",
                    _ => "concurrent",
                },
                admits_99_percent: admitting(99),
                admits_all: admitting(100),
            }
        });
        Self {
            rule: shown(
                rule.path
                    .iter()
                    .map(ToString::to_string)
                    .collect::<Vec<_>>()
                    .join(","),
            ),
            place: rule.place.to_string(),
            shadow_mode: rule.shadow_mode,
            calls: subjects.iter().map(|subject| subject.calls).sum(),
            denied: subjects.iter().map(|subject| subject.over_limit).sum(),
            subjects: subjects.len(),
            limits: limits.collect(),
        }
    }
}

/// The subjects with the highest count of `denied`, and how many subjects have any.
fn most_denied(totals: &Totals, denied: fn(&SubjectTotals) -> u64) -> (Vec<SubjectReport>, usize) {
    let mut all: Vec<_> = totals
        .subjects
        .iter()
        .flatten()
        .filter(|(_, subject)| denied(subject) > 0)
        .collect();
    all.sort_unstable_by_key(|&(name, subject)| (Reverse(denied(subject)), name, subject.calls));
    let listed = all
        .iter()
        .take(SUBJECTS_LISTED)
        .map(|&(name, subject)| SubjectReport {
            subject: shown(name),
            calls: subject.calls,
            denied: denied(subject),
        });
    (listed.collect(), all.len())
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "calls {}, allowed {}, denied {}, skipped {}",
            self.calls, self.allowed, self.denied, self.skipped
        )?;
        if self.skipped > 0 {
            let why = &self.skipped_because;
            write!(
                f,
                " ({} unreadable, {} with no time, {} with no descriptor)",
                why.unreadable, why.no_time, why.no_descriptor
            )?;
        }
        writeln!(f)?;
        for warning in &self.warnings {
            writeln!(f, "warning: {warning}")?;
        }
        for rule in &self.rules {
            write!(f, "\n{rule}")?;
        }
        if !self.most_denied.is_empty() {
            writeln!(f, "\nmost denied")?;
        }
        for subject in &self.most_denied {
            writeln!(f, "  {subject}")?;
        }
        if let Some(comparison) = &self.against {
            write!(f, "\n{comparison}")?;
        }
        Ok(())
    }
}

impl fmt::Display for RuleReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let calls = plural(self.calls, "call");
        let subjects = plural(self.subjects as u64, "subject");
        let mode = if self.shadow_mode {
            " in shadow mode"
        } else {
            ""
        };
        writeln!(f, "{} at {}", self.rule, self.place)?;
        writeln!(f, "  {calls} from {subjects}, {} denied{mode}", self.denied)?;
        for limit in &self.limits {
            writeln!(
                f,
                "  {}: a {} of {} admits 99% of the subjects, and {} admits all",
                limit.limit, limit.field, limit.admits_99_percent, limit.admits_all
            )?;
        }
        Ok(())
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "newly denied: {} from {}; newly allowed: {}",
            plural(self.newly_denied, "call"),
            plural(self.subject_count as u64, "subject"),
            plural(self.newly_allowed, "call")
        )?;
        for subject in &self.subjects {
            writeln!(f, "  {subject}")?;
        }
        Ok(())
    }
}

impl fmt::Display for SubjectReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let calls = plural(self.calls, "call");
        write!(f, "{}: {} of {calls}", self.subject, self.denied)
    }
}
