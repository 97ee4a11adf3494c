//! Works out the subject of a counter, and the limit that it is judged against, from its key.
//!
//! A key may hold digests in place of values. A digest is resolved if a rule or an override has the
//! same text, which is enough to match them. The subject is still shown with the digest.

use std::sync::{Arc, OnceLock};

use foldhash::HashMap;

use crate::admin::lists::ListedSubject;
use crate::admin::lists::{RuleFilter, short_rule_name};
use crate::http_api::subject::TextEntry;
use crate::model::{CountedAs, Entry, Key, KeyParts, KeyText, RateLimit, ValueDigest};
use crate::overrides::storage::Book;
use crate::overrides::{Clue, Cover, Coverage, Effect, Override, SubjectId, fitted};
use crate::rules::{Rule, Values};
use crate::runtime::{ActiveRules, Engine};

pub(super) struct Identified {
    pub key: Key,
    pub subject: ListedSubject,
    pub name: Option<String>,
    /// Not 0.
    pub limit: RateLimit,
    pub overridden: bool,
    pub guessed: bool,
}

pub(super) struct Identifier {
    engine: Arc<Engine>,
    rules: Arc<ActiveRules>,
    book: Arc<Book>,
    filter: RuleFilter,
    /// The rules' texts, and the overrides of single subjects, by digests. Each is made when first
    /// needed.
    texts: OnceLock<HashMap<ValueDigest, String>>,
    exact: OnceLock<HashMap<SubjectId, Arc<Override>>>,
}

/// A limit that a counter may belong to.
struct Candidate<'a> {
    rule: Option<&'a Rule>,
    name: &'a [u8],
    limit: RateLimit,
    overridden: bool,
}

impl Identifier {
    pub(super) fn new(
        engine: Arc<Engine>,
        rules: Arc<ActiveRules>,
        book: Arc<Book>,
        filter: RuleFilter,
    ) -> Self {
        Self {
            engine,
            rules,
            book,
            filter,
            texts: OnceLock::new(),
            exact: OnceLock::new(),
        }
    }

    /// The counters that are asked for, and how many more have no known limit.
    pub(super) fn identify(&self, names: &[String]) -> (Vec<Identified>, usize) {
        let keys = &self.engine.behaviour().keys;
        let mut known = Vec::new();
        let mut unknown = 0;
        for parts in names
            .iter()
            .filter(|name| keys.is_counter(name))
            .map(|name| keys.read(name))
        {
            let wanted = self.filter.domain.as_ref().zip(parts.as_ref());
            if wanted
                .is_some_and(|(domain, parts)| self.clear(&parts.domain) != Some(domain.as_bytes()))
            {
                continue;
            }
            match parts.and_then(|parts| self.counter(&parts)) {
                Some(one)
                    if self
                        .filter
                        .accepts(&one.subject.domain, one.subject.rule.as_deref()) =>
                {
                    known.push(one)
                }
                Some(_) => {}
                None => unknown += 1,
            }
        }
        (known, unknown)
    }

    fn counter(&self, parts: &KeyParts) -> Option<Identified> {
        let domain = self.clear(&parts.domain)?;
        let entries = parts.entries.iter().map(|(key, counted_as, text)| {
            let values = match (counted_as, self.clear(text)) {
                (CountedAs::Pattern, pattern) => Values::Sharing(str::from_utf8(pattern?).ok()?),
                (_, value) => value.map_or(Values::Unknown, Values::One),
            };
            Some((self.clear(key)?, values))
        });
        let entries: Vec<_> = entries.collect::<Option<_>>()?;
        let set = self.rules.set();
        let reached = set
            .domain(domain)
            .map_or_else(Vec::new, |domain| domain.reached_by(&entries));
        let rules: Vec<_> = reached.into_iter().map(|id| &set.rules()[id]).collect();
        let in_force = self.override_of(domain, parts, &entries);

        let candidates = candidates(&rules, in_force.as_ref().map(|found| &found.effect));
        let mut fitting: Vec<_> = candidates
            .filter_map(|each| Some((parts.key(each.limit.meter)?, each)))
            .collect();
        // An override's limit comes before the rule's that it replaces.
        fitting.sort_by_key(|(_, each)| (!each.overridden, each.limit.capacity()));
        let rivals = fitting
            .iter()
            .filter(|(_, each)| each.overridden == fitting[0].1.overridden);
        let guessed = rivals
            .clone()
            .any(|(_, each)| each.limit != fitting[0].1.limit);
        let (
            key,
            Candidate {
                rule,
                name,
                limit,
                overridden,
            },
        ) = fitting.into_iter().next()?;
        let subject = ListedSubject {
            rule: rule.map(short_rule_name),
            ..shown(domain, parts, &entries)
        };
        Some(Identified {
            key,
            subject,
            name: (!name.is_empty()).then(|| text(name)),
            limit,
            overridden,
            guessed,
        })
    }

    fn clear<'a>(&'a self, text: &'a KeyText) -> Option<&'a [u8]> {
        let digest = match text {
            KeyText::Clear(bytes) => return Some(bytes),
            KeyText::Digest(digest) => digest,
        };
        let texts = self.texts.get_or_init(|| {
            let rules = self.rules.set().rules().iter();
            let steps = rules
                .clone()
                .flat_map(|rule| &rule.path)
                .flat_map(|step| [&step.key, step.selector.text()]);
            // One text may be on the path of every rule, so those at the same address are hashed
            // once.
            let texts: HashMap<_, _> = rules
                .map(|rule| &*rule.domain)
                .chain(steps)
                .map(|it| (it.as_ptr(), it))
                .collect();
            texts
                .into_values()
                .map(|text| (ValueDigest::of(text.as_bytes()), text.to_owned()))
                .collect()
        });
        texts.get(digest).map(String::as_bytes)
    }

    fn override_of(
        &self,
        domain: &[u8],
        parts: &KeyParts,
        entries: &[(&[u8], Values)],
    ) -> Option<Arc<Override>> {
        let overrides = Some(self.engine.overrides()).filter(|overrides| overrides.count() > 0)?;
        let clues = entries
            .iter()
            .zip(&parts.entries)
            .map(
                |(&(key, _), (_, counted_as, text))| match (counted_as, text) {
                    (CountedAs::Pattern, _) | (CountedAs::Network, KeyText::Digest(_)) => {
                        (key, Clue::Unknown)
                    }
                    (CountedAs::Value, KeyText::Digest(digest)) => (key, Clue::Digest(*digest)),
                    (_, KeyText::Clear(value)) => {
                        (key, Clue::Text(shown_value(*counted_as, value)))
                    }
                },
            );
        let clear = |(key, clue)| {
            if let Clue::Text(value) = clue {
                Some(Entry::new(key, value))
            } else {
                None
            }
        };
        let exact = match clues.clone().map(clear).collect::<Option<Vec<_>>>() {
            Some(entries) => overrides.of_subject(SubjectId::of(domain, &entries)),
            None => self.exact_by_digests(domain, clues.clone()),
        };
        // A limit for one subject is counted under its values, so a counter of a network is still
        // the rule's.
        let by_values = parts
            .entries
            .iter()
            .all(|(_, counted_as, _)| *counted_as == CountedAs::Value);
        exact
            .filter(|found| by_values || !matches!(found.effect, Effect::Replace(_)))
            .or_else(|| overrides.covering(domain, clues, |_| true))
    }

    fn exact_by_digests<'a>(
        &self,
        domain: &[u8],
        clues: impl Iterator<Item = (&'a [u8], Clue<'a>)>,
    ) -> Option<Arc<Override>> {
        let entries = clues.map(|(key, clue)| Some((text(key), Cover::Value(clue.digest()?))));
        let coverage = Coverage {
            domain: text(domain),
            entries: entries.collect::<Option<_>>()?,
        };
        let exact = self.exact.get_or_init(|| {
            let records = self.book.list(None).filter(|record| !record.is_wide());
            records
                .map(|record| (record.coverage().id(), Arc::new(record.applied())))
                .collect()
        });
        exact.get(&coverage.id()).cloned()
    }
}

/// A limit of 0 counts nothing, so a counter that is left from before a block is listed under the
/// rule's limit.
fn candidates<'a>(
    rules: &'a [&'a Rule],
    effect: Option<&'a Effect>,
) -> impl Iterator<Item = Candidate<'a>> {
    let rule = rules.first().copied();
    let replacement = effect.and_then(|effect| match effect {
        Effect::Replace(limit) => Some(Candidate {
            rule,
            name: b"",
            limit: fitted(*limit, rule),
            overridden: true,
        }),
        _ => None,
    });
    let of_rules = rules
        .iter()
        .flat_map(|&rule| rule.limits.iter().map(move |named| (rule, named)));
    let of_rules = of_rules.map(move |(rule, named)| {
        let changed = effect
            .map(|effect| effect.on(named, rule))
            .filter(|limit| limit.capacity() > 0);
        let limit = changed.unwrap_or(named.limit);
        Candidate {
            rule: Some(rule),
            name: &named.name,
            limit,
            overridden: limit != named.limit,
        }
    });
    replacement
        .into_iter()
        .chain(of_rules)
        .filter(|each| each.limit.capacity() > 0)
}

fn shown(domain: &[u8], parts: &KeyParts, entries: &[(&[u8], Values)]) -> ListedSubject {
    let mut subject = ListedSubject {
        domain: text(domain),
        ..ListedSubject::default()
    };
    for (&(key, values), (_, counted_as, written)) in entries.iter().zip(&parts.entries) {
        let value = match (values, written) {
            (Values::Sharing(pattern), _) => {
                subject.shared.push(text(key));
                pattern.to_owned()
            }
            (_, KeyText::Digest(digest)) => {
                subject.values_hashed = true;
                digest.to_string()
            }
            (_, KeyText::Clear(value)) => text(shown_value(*counted_as, value)),
        };
        subject
            .networks
            .extend((*counted_as == CountedAs::Network && value.contains('/')).then(|| text(key)));
        subject.entries.push(TextEntry {
            key: text(key),
            value,
        });
    }
    subject
}

/// A network of one address is written as that address.
fn shown_value(counted_as: CountedAs, value: &[u8]) -> &[u8] {
    let full = if value.contains(&b':') {
        &b"/128"[..]
    } else {
        b"/32"
    };
    value
        .strip_suffix(full)
        .filter(|_| counted_as == CountedAs::Network)
        .unwrap_or(value)
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}
