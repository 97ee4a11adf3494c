//! A replay's result, for people and for scripts. The JSON field names are an interface.

use std::cmp::Reverse;
use std::fmt;

use serde::Serialize;

use super::log::{LineCounts, Skipped};
use super::tally::{SubjectTally, Tally};
use crate::cli::validate::count;
use crate::model::Algorithm;
use crate::rules::{Rule, limit_text, shown};

const SUBJECTS_LISTED: usize = 20;

#[derive(Serialize)]
pub(super) struct ReplayReport {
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

impl ReplayReport {
    pub(super) fn new(tally: &Tally, lines: LineCounts, compared: bool) -> Self {
        let LineCounts {
            skipped,
            mut warnings,
            ..
        } = lines;
        warnings.extend(tally.first_unmatched.iter().filter_map(|first| {
            let (all, cause) = (
                count(tally.unmatched, "descriptor"),
                &first.miss.as_ref()?.cause,
            );
            Some(format!(
                "{all} reached no rule, such as {}: {cause}",
                first.descriptor
            ))
        }));
        let reached = tally
            .rules
            .set()
            .rules()
            .iter()
            .zip(&tally.subjects)
            .filter(|(_, each)| !each.is_empty());
        warnings.extend(reached.clone().filter(|(rule, _)| rule.has_slots()).map(|(rule, _)| {
            format!("a replay frees no slot before `max_hold`, so it overstates the denials of {}", rule.place)
        }));
        let (subjects, subject_count) = worst(tally, |subject| subject.newly_denied);
        let (newly_denied, newly_allowed) = (tally.newly_denied, tally.newly_allowed);
        Self {
            calls: tally.calls,
            allowed: tally.calls - tally.denied,
            denied: tally.denied,
            skipped: skipped.not_json + skipped.no_time + skipped.no_descriptor,
            skipped_because: skipped,
            unmatched: tally.unmatched,
            rules: reached
                .map(|(rule, subjects)| RuleReport::new(rule, &Vec::from_iter(subjects.values())))
                .collect(),
            most_denied: worst(tally, |subject| subject.over_limit).0,
            against: compared.then_some(Comparison {
                newly_denied,
                newly_allowed,
                subjects,
                subject_count,
            }),
            warnings,
        }
    }
}

impl RuleReport {
    /// There is at least one subject.
    fn new(rule: &Rule, subjects: &[&SubjectTally]) -> Self {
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

/// The subjects with the most of some denials, and how many have any.
fn worst(tally: &Tally, denied: fn(&SubjectTally) -> u64) -> (Vec<SubjectReport>, usize) {
    let all = tally
        .subjects
        .iter()
        .flatten()
        .map(|(name, subject)| (Reverse(denied(subject)), name, subject.calls));
    let mut all: Vec<_> = all.filter(|(Reverse(denied), ..)| *denied > 0).collect();
    all.sort_unstable();
    let listed = all.iter().take(SUBJECTS_LISTED);
    (
        listed
            .map(|&(Reverse(denied), name, calls)| SubjectReport {
                subject: shown(name),
                calls,
                denied,
            })
            .collect(),
        all.len(),
    )
}

impl fmt::Display for ReplayReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            calls,
            allowed,
            denied,
            skipped,
            ..
        } = self;
        write!(
            f,
            "calls {calls}, allowed {allowed}, denied {denied}, skipped {skipped}"
        )?;
        let Skipped {
            not_json,
            no_time,
            no_descriptor,
        } = self.skipped_because;
        match skipped {
            0 => writeln!(f)?,
            _ => writeln!(
                f,
                " ({not_json} not JSON, {no_time} with no time, {no_descriptor} with no descriptor)"
            )?,
        }
        self.warnings
            .iter()
            .try_for_each(|warning| writeln!(f, "warning: {warning}"))?;
        for RuleReport {
            rule,
            place,
            shadow_mode,
            calls,
            denied,
            subjects,
            limits,
        } in &self.rules
        {
            let (calls, subjects) = (count(*calls, "call"), count(*subjects as u64, "subject"));
            let mode = if *shadow_mode { " in shadow mode" } else { "" };
            writeln!(
                f,
                "\n{rule} at {place}\n  {calls} from {subjects}, {denied} denied{mode}"
            )?;
            for LimitReport {
                limit,
                field,
                admits_99_percent: most,
                admits_all: all,
            } in limits
            {
                writeln!(
                    f,
                    "  {limit}: a {field} of {most} admits 99% of the subjects, and {all} admits all"
                )?;
            }
        }
        if !self.most_denied.is_empty() {
            writeln!(f, "\nmost denied")?;
        }
        self.most_denied
            .iter()
            .try_for_each(|subject| subject.fmt(f))?;
        if let Some(Comparison {
            newly_denied,
            newly_allowed,
            subjects,
            subject_count,
        }) = &self.against
        {
            let (calls, of) = (
                count(*newly_denied, "call"),
                count(*subject_count as u64, "subject"),
            );
            writeln!(
                f,
                "\nnewly denied: {calls} from {of}; newly allowed: {}",
                count(*newly_allowed, "call")
            )?;
            subjects.iter().try_for_each(|subject| subject.fmt(f))?;
        }
        Ok(())
    }
}

impl fmt::Display for SubjectReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "  {}: {} of {}",
            self.subject,
            self.denied,
            count(self.calls, "call")
        )
    }
}
