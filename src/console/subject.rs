//! What the subject view needs besides `/usage`: the rules that some subjects reach, and the
//! override that applies.

use serde::{Deserialize, Serialize};

use crate::admin::Admin;
use crate::admin::config::ListedOverride;
use crate::admin::covered::{CoverEntry, Covered};
use crate::http_api::Scope;
use crate::http_api::subject::{ApiError, Subject, TextEntry};
use crate::model::{Counted, Entry, is_secret_key};
use crate::overrides::{Clue, Cover};
use crate::rules::{Explanation, NamedLimit, Quoting, Rule, Selector};
use crate::runtime::Refusal;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct LookUp {
    domain: String,
    entries: Vec<CoverEntry>,
}

#[derive(Serialize)]
pub(super) struct Findings {
    /// The subject whose usage is theirs, if they have just one counter.
    counted_as: Option<Longhand>,
    explanation: Option<Explanation>,
    rule_count: usize,
    /// Those of the first rule, which the override form starts from.
    limits: Vec<RuleLimit>,
    #[serde(rename = "override")]
    in_force: Option<ListedOverride>,
    /// Whether that override has just these entries.
    is_own: bool,
}

/// A subject without the shorthand, so that it can be sent back as it is.
#[derive(Serialize)]
pub(super) struct Longhand {
    domain: String,
    entries: Vec<TextEntry>,
}

#[derive(Serialize)]
struct RuleLimit {
    name: String,
    algorithm: &'static str,
    limit: u64,
    burst: Option<u64>,
    window_seconds: u64,
    has_lockout: bool,
}

impl LookUp {
    pub(super) fn answer(self, admin: &Admin, scope: Scope) -> Result<Findings, ApiError> {
        let mut covered = Covered::from_fields(Some(self.domain), Some(self.entries), None, None)?;
        let engine = admin.context.worker.engine();
        let as_typed = covered.clone();
        let active = engine.rules().ok_or(Refusal::NoRules)?;
        let rules = covered.resolve(active.set());
        let counted_as = as_typed
            .only_subject()
            .or_else(|| one_network(&covered, &rules));
        let own = admin.book.get(as_typed.id()).or_else(|| {
            admin
                .book
                .get(engine.overrides().of_subject(covered.id())?.id)
        });
        let clues = covered.entries.iter().map(|(key, cover)| match cover {
            Cover::Value(value) => (key.as_bytes(), Clue::Text(value.as_bytes())),
            Cover::Range(range) => (key.as_bytes(), Clue::Range(*range)),
            Cover::Any => (key.as_bytes(), Clue::Unknown),
        });
        let wider = || {
            admin.book.get(
                engine
                    .overrides()
                    .covering(covered.domain.as_bytes(), clues, |_| true)?
                    .id,
            )
        };
        let explain = |subject: &Subject| {
            let entries = subject.descriptor_entries();
            // An explanation may also quote the values that the rules have for a key.
            let has_secret = entries.iter().any(|entry| is_secret_key(&entry.key));
            let quoting = match scope {
                Scope::Read if has_secret => Quoting::KeysOnly,
                _ => Quoting::KeysAndValues,
            };
            active
                .set()
                .explain_with(subject.domain.as_bytes(), &entries, quoting)
        };
        Ok(Findings {
            explanation: counted_as.as_ref().map(explain),
            counted_as: counted_as.map(|subject| Longhand {
                domain: subject.domain,
                entries: subject.entries,
            }),
            rule_count: rules.len(),
            limits: rules
                .iter()
                .take(1)
                .flat_map(|rule| &rule.limits)
                .map(rule_limit)
                .collect(),
            is_own: own.is_some(),
            in_force: own
                .or_else(wider)
                .map(|record| ListedOverride::from(&*record)),
        })
    }
}

/// A subject for ranges that are each just what the rule counts as one client.
fn one_network(covered: &Covered, rules: &[&Rule]) -> Option<Subject> {
    let starts = covered.entries.iter().map(|(key, cover)| match cover {
        Cover::Value(value) => Some(Entry::new(key, value)),
        Cover::Range(range) => Some(Entry::new(key, range.addr().to_string())),
        Cover::Any => None,
    });
    let starts: Vec<_> = starts.collect::<Option<_>>()?;
    let mut counted = covered.entries.iter().zip(rules.first()?.counted(&starts));
    let is_one = counted.all(|((_, cover), (_, counted))| match (cover, counted) {
        (Cover::Range(range), Counted::Network(network)) => network.contains(range),
        (cover, _) => cover.value().is_some(),
    });
    is_one.then(|| covered.example())
}

fn rule_limit(
    NamedLimit {
        limit,
        name,
        lockout,
        ..
    }: &NamedLimit,
) -> RuleLimit {
    RuleLimit {
        name: String::from_utf8_lossy(name).into_owned(),
        algorithm: limit.meter.algorithm.name(),
        limit: limit.requests_per_unit,
        burst: limit.burst,
        window_seconds: limit.meter.window.seconds(),
        has_lockout: lockout.is_some(),
    }
}

/// Which rule of the table was chosen. The place tells whether a reload has given its id to
/// another.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Chosen {
    id: usize,
    place: String,
}

impl Chosen {
    /// The rule's keys, with the values that it spells out, in full.
    pub(super) fn subject(&self, admin: &Admin) -> Result<Longhand, ApiError> {
        let active = admin
            .context
            .worker
            .engine()
            .rules()
            .ok_or(Refusal::NoRules)?;
        let rule = active
            .set()
            .rules()
            .get(self.id)
            .filter(|rule| rule.place.to_string() == self.place);
        let rule = rule.ok_or_else(|| {
            ApiError::field("id", "is out of date, because the rules have changed")
        })?;
        let entries = rule.path.iter().map(|step| {
            let value = if let Selector::Exact(value) = &step.selector {
                value.clone()
            } else {
                String::new()
            };
            TextEntry {
                key: step.key.clone(),
                value,
            }
        });
        Ok(Longhand {
            domain: rule.domain.to_string(),
            entries: entries.collect(),
        })
    }
}
