//! Why a descriptor reaches a rule, or none. All text in an explanation is escaped and of bounded length.

mod miss;

use std::fmt;
use std::time::Duration;

use serde::Serialize;

use super::fields::Choice;
use super::normalize::Normalizer;
use super::wording::{quoted, shown};
use super::{Domain, MAX_LEVELS, NamedLimit, Rule, RuleSet};
use crate::model::{Algorithm, Align, DEFAULT_MAX_HOLD, Entry, Intent, RateLimit};

/// Displays as several lines, with no newline at the end.
#[derive(Clone, Debug, Serialize)]
pub(crate) struct Explanation {
    pub domain: String,
    /// `key=value,key=value`
    pub descriptor: String,
    /// The descriptor after `normalize`, if that changed it. The rest is about this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub normalized: Option<String>,
    /// One for each entry that matched a node, from the first.
    pub levels: Vec<MatchedLevel>,
    /// Exactly one of `rule` and `miss` is set.
    pub rule: Option<ReachedRule>,
    pub miss: Option<Miss>,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct MatchedLevel {
    pub entry: String,
    pub node: String,
    pub place: String,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct ReachedRule {
    pub id: usize,
    pub place: String,
    /// In words, one for each limit, or just "unlimited".
    pub limits: Vec<String>,
    /// The rule's other settings, in words.
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
pub(crate) struct Miss {
    pub kind: MissKind,
    pub cause: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum MissKind {
    UnknownDomain,
    UnknownKey,
    UnknownValue,
    LetterCase,
    WrongOrder,
    TooFewEntries,
    TooManyEntries,
    NoLimit,
}

impl RuleSet {
    /// Takes time in proportion to the rules on one level, so it is not for every request.
    pub(crate) fn explain(&self, name: &[u8], sent: &[Entry]) -> Explanation {
        let domain = self.domain(name);
        let whole = &*domain.map_or(sent.into(), |domain| domain.normalize(sent));
        let marked = domain.and_then(|domain| domain.marked(whole));
        let entries = &whole[..whole.len() - usize::from(marked.is_some())];
        let path = domain
            .map(|domain| domain.walk(entries))
            .unwrap_or_default();
        let outcome = domain
            .ok_or_else(|| miss::unknown_domain(self, name))
            .and_then(|domain| {
                let id = domain
                    .find(entries)
                    .ok_or_else(|| miss::in_domain(domain, entries, &path))?;
                Ok(ReachedRule::new(domain, &self.rules[id], marked))
            });
        let levels = path.iter().zip(entries).map(|(node, entry)| MatchedLevel {
            entry: entry_text(entry),
            node: shown(node.step.to_string()),
            place: node.place.to_string(),
        });
        Explanation {
            domain: shown(name),
            descriptor: descriptor_text(sent),
            normalized: (whole != sent).then(|| descriptor_text(whole)),
            levels: levels.collect(),
            miss: outcome.as_ref().err().cloned(),
            rule: outcome.ok(),
        }
    }
}

fn entry_text(entry: &Entry) -> String {
    format!("{}={}", shown(&entry.key), shown(&entry.value))
}

/// `key=value,key=value`, escaped and of bounded length.
pub(crate) fn descriptor_text(entries: &[Entry]) -> String {
    let more = (entries.len() > MAX_LEVELS).then(|| "...".to_owned());
    entries
        .iter()
        .take(MAX_LEVELS)
        .map(entry_text)
        .chain(more)
        .collect::<Vec<_>>()
        .join(",")
}

impl Rule {
    /// One text for each limit, or just "unlimited". A comma follows the rate.
    pub(crate) fn limits_in_words(&self) -> Vec<String> {
        let texts = self.limits.iter().map(named_limit_text);
        if self.limits.is_empty() {
            vec!["unlimited".into()]
        } else {
            texts.collect()
        }
    }
}

impl ReachedRule {
    fn new(domain: &Domain, rule: &Rule, marked: Option<Intent>) -> Self {
        let mut notes = Vec::from_iter(marked.map(|intent| {
            match intent {
                Intent::Hold(_) => {
                    "a hold: it takes a slot, or charges its cost as an estimate".to_owned()
                }
                _ => "a settle: it frees its hold's slot, or replaces the estimate by its cost"
                    .to_owned(),
            }
        }));
        notes.extend(
            rule.shadow_mode
                .then(|| "shadow mode: a denial is counted, but the reply is OK".to_owned()),
        );
        notes.extend(
            rule.quota_mode.then(|| {
                "quota mode: denies only once all quotas of the call are spent".to_owned()
            }),
        );
        notes.extend(
            rule.replaces
                .iter()
                .take(MAX_LEVELS)
                .map(|name| format!("replaces {}", quoted(name))),
        );
        let normalized = rule
            .path
            .iter()
            .filter_map(|step| domain.normalizers.get_key_value(step.key.as_bytes()));
        notes.extend(normalized.map(|(key, steps)| {
            format!(
                "normalize: {} for {}",
                Normalizer::listed(steps),
                quoted(key)
            )
        }));
        notes.extend(
            rule.on_deny
                .iter()
                .map(|on_deny| format!("on_deny: sets {}", on_deny.summary())),
        );
        Self {
            id: rule.id,
            place: rule.place.to_string(),
            limits: rule.limits_in_words(),
            notes,
        }
    }
}

/// `5 per 15 minutes, sliding_log`
pub(crate) fn limit_text(limit: &RateLimit, name: &[u8]) -> String {
    let (count, window) = (limit.requests_per_unit, limit.meter.window);
    let mut parts = vec![match window.multiplier() {
        _ if limit.meter.algorithm == Algorithm::Concurrent => format!("{count} in flight"),
        1 => format!("{count} per {}", window.unit().name()),
        units => format!("{count} per {units} {}s", window.unit().name()),
    }];
    parts.push(limit.meter.algorithm.name().into());
    parts.extend(
        (window.align() != Align::Epoch).then(|| format!("align {}", window.align().word())),
    );
    parts.extend(
        window
            .zone()
            .map(|zone| format!("timezone {}", zone.name())),
    );
    parts.extend(limit.burst.map(|burst| format!("burst {burst}")));
    parts.extend(
        limit
            .overdraft
            .map(|overdraft| format!("overdraft {}", overdraft.word())),
    );
    parts.extend(
        limit
            .on_store_failure
            .map(|policy| format!("on_store_failure {}", policy.word())),
    );
    parts.extend(
        limit
            .prefetch
            .map(|prefetch| format!("prefetch {prefetch}")),
    );
    parts.extend((!name.is_empty()).then(|| format!("named {}", quoted(name))));
    parts.join(", ")
}

fn named_limit_text(
    NamedLimit {
        limit,
        name,
        max_hold,
        lockout,
    }: &NamedLimit,
) -> String {
    let duration = |millis| humantime::format_duration(Duration::from_millis(millis)).to_string();
    let mut parts = vec![limit_text(limit, name)];
    if !limit.meter.algorithm.is_rate() || *max_hold != DEFAULT_MAX_HOLD {
        parts.push(format!("max_hold {}", duration(max_hold.millis())));
    }
    let waits = lockout
        .as_ref()
        .map(|waits| waits.iter().copied().map(duration).collect::<Vec<_>>());
    parts.extend(waits.map(|waits| format!("lockout [{}]", waits.join(", "))));
    parts.join(", ")
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.domain, self.descriptor)?;
        self.normalized
            .iter()
            .try_for_each(|normalized| write!(f, "\n  normalized: {normalized}"))?;
        for (level, MatchedLevel { entry, node, place }) in (1..).zip(&self.levels) {
            write!(f, "\n  level {level}: {entry} matches `{node}` at {place}")?;
        }
        if let Some(rule) = &self.rule {
            write!(f, "\n  rule: {}", rule.place)?;
            rule.notes
                .iter()
                .try_for_each(|note| write!(f, "\n  note: {note}"))?;
            rule.limits
                .iter()
                .try_for_each(|limit| write!(f, "\n  limit: {limit}"))?;
        }
        self.miss
            .iter()
            .try_for_each(|miss| write!(f, "\n  no rule: {}", miss.cause))
    }
}
