//! Works out the subject of a counter, and the limit that it is judged against, from its key.
//!
//! A key may hold digests in place of values. A digest is resolved if a rule or an override has the
//! same text, which is enough to match them. The subject is still shown with the digest.
//!
//! A key has no value for an entry with `counted: false`, so each rule that it may reach is tried
//! with its own. A billing period knows the limit that it last met, which settles that.

mod edited;

use std::sync::{Arc, OnceLock};

use foldhash::HashMap;

use crate::admin::lists::ListedSubject;
use crate::admin::lists::{SubjectFilter, short_rule_name};
use crate::http_api::TextEntry;
use crate::model::{CountedAs, Entry, Key, KeyParts, KeyText, Meter, RateLimit, ValueDigest};

use crate::overrides::{Effect, Known, LimitRef, Override, ScopeId, compose};
use crate::rules::{NamedLimit, Rule, Selector, Values};
use crate::runtime::{ActiveRules, Engine, Worker};
pub(super) use edited::earlier_keys;

pub(super) struct Identified {
    pub key: Key,
    pub subject: ListedSubject,
    pub name: Option<String>,
    /// What `limit_name` calls the limit, even if it has no name.
    pub limit_name: Option<String>,
    pub meter: Meter,
    /// Not 0. `None` if no rule or override gives one, as for a request's own `limit`.
    pub limit: Option<RateLimit>,
    /// The key of its lockout, if its limit has one.
    pub lockout: Option<Key>,
    /// Whether it was found by the marker of a lockout, which may outlast the counter.
    pub is_marker: bool,
    /// The key that it was found by, if that is one from before an edit.
    pub found_by: Option<Key>,
    pub overridden: bool,
    pub guessed: bool,
    /// Whether its limit is only being tried, beside a billing period that is enforced.
    pub is_trial: bool,
    /// For a billing period under `counted: false`, what else it may be.
    alternatives: Vec<Self>,
}

impl Identified {
    /// For a counter that is not its rule's own: from before an edit, or that of an override. A
    /// billing period stands for the rule's only one, so that an invoice finds it by that name.
    fn named_by(mut self, rule: Option<&Rule>) -> Self {
        let enforced = rule.into_iter().flat_map(billing_limits);
        let enforced: Vec<_> = enforced.filter(|named| !named.shadow_mode).collect();
        if let ([only], true) = (&enforced[..], self.meter.is_billing_period()) {
            self.name = (!only.name.is_empty()).then(|| text(&only.name));
            self.limit_name = Some(LimitRef::name_of(only).into_owned());
        }
        self
    }

    /// Whether only the counter itself can tell its limit.
    pub(super) fn needs_last_limit(&self) -> bool {
        self.meter.is_billing_period() && (self.guessed || self.limit.is_none())
    }

    /// Gives a billing period the limit that it last met, which is 0 if it has met none.
    pub(super) fn with_last_limit(mut self, last: u64) -> Self {
        if last == 0 {
            return self;
        }
        let has_it = |each: &Self| each.limit.is_some_and(|limit| limit.capacity() == last);
        if let Some(index) = self.alternatives.iter().position(has_it)
            && !has_it(&self)
        {
            self = self.alternatives.swap_remove(index);
        }
        if !has_it(&self) {
            self.subject.forget_uncounted();
            self.limit = Some(RateLimit::new(
                self.meter.algorithm,
                last,
                self.meter.window,
            ));
            self.overridden = false;
        }
        self.guessed = false;
        self
    }
}

impl ListedSubject {
    /// For a subject whose uncounted values, and so whose rule, cannot be told.
    fn forget_uncounted(&mut self) {
        for entry in &mut self.entries {
            if self.uncounted.contains(&entry.key) {
                entry.value.clear();
                self.rule = None;
            }
        }
    }
}

pub(super) struct Identifier {
    pub worker: Arc<Worker>,
    engine: Arc<Engine>,
    rules: Arc<ActiveRules>,
    filter: SubjectFilter,
    limit_name: Option<String>,
    /// Whether a counter from before an edit stands for today's.
    follows_edits: bool,
    /// The rules' texts by their digests. It is made when first needed.
    texts: OnceLock<HashMap<ValueDigest, String>>,
}

type Entries<'a> = Vec<(&'a [u8], Values<'a>)>;

/// A limit that a counter may belong to.
struct Candidate<'a> {
    rule: Option<&'a Rule>,
    named: Option<&'a NamedLimit>,
    limit: RateLimit,
    overridden: bool,
}

impl Identifier {
    pub(super) fn new(
        worker: Arc<Worker>,
        rules: Arc<ActiveRules>,
        filter: SubjectFilter,
        limit_name: Option<String>,
        follows_edits: bool,
    ) -> Self {
        Self {
            engine: worker.engine().clone(),
            worker,
            rules,
            filter,
            limit_name,
            follows_edits,
            texts: OnceLock::new(),
        }
    }

    /// The counters that are asked for, and how many more have no known limit.
    pub(super) fn identify(&self, names: &[String]) -> (Vec<Identified>, usize) {
        let keys = &self.engine.behaviour().keys;
        let mut known = Vec::new();
        let mut unknown = 0;
        for name in names {
            let marked = keys.marked_counter(name);
            let name = marked.as_ref().unwrap_or(name);
            if !keys.is_counter(name) {
                continue;
            }
            let parts = keys.read(name);
            let wanted = self.filter.domain.as_ref().zip(parts.as_ref());
            if wanted
                .is_some_and(|(domain, parts)| self.clear(&parts.domain) != Some(domain.as_bytes()))
            {
                continue;
            }
            match parts.and_then(|parts| self.counter_of_today(&parts)) {
                Some(mut counter) if self.may_accept(&counter) => {
                    counter.is_marker = marked.is_some();
                    for other in &mut counter.alternatives {
                        other.is_marker = counter.is_marker;
                    }
                    known.push(counter);
                }
                None if marked.is_none() => unknown += 1,
                _ => {}
            }
        }
        (known, unknown)
    }

    /// Whether the caller's filters let it through.
    pub(super) fn accepts(&self, counter: &Identified) -> bool {
        let has_name = self.limit_name.is_none() || counter.limit_name == self.limit_name;
        has_name && self.filter.accepts(&counter.subject)
    }

    fn may_accept(&self, counter: &Identified) -> bool {
        self.accepts(counter) || counter.alternatives.iter().any(|it| self.accepts(it))
    }

    /// After an edit, a counter is taken for that of its limit today.
    fn counter_of_today(&self, parts: &KeyParts) -> Option<Identified> {
        let Some(today) = self.today(parts).filter(|_| self.follows_edits) else {
            return self.counter(parts);
        };
        let keys = &self.engine.behaviour().keys;
        let mut counter = self.counter(&keys.read(today.check.key.as_str())?)?;
        let link = |counter: &mut Identified| {
            counter.key = today.check.key.clone();
            counter.found_by = today.earlier.clone();
            if let Some(own) = &mut counter.lockout
                && let Some(planned) = today.check.lockouts.iter().find(|it| it.key == *own)
            {
                *own = planned.key.clone();
            }
        };
        link(&mut counter);
        for other in &mut counter.alternatives {
            link(other);
        }
        Some(counter)
    }

    /// A key's domain, and what it says of the value of each entry.
    fn values_of<'a>(&'a self, parts: &'a KeyParts) -> Option<(&'a [u8], Entries<'a>)> {
        let domain = self.clear(&parts.domain)?;
        let entries = parts.entries.iter().map(|(key, counted_as, text)| {
            let values = match (counted_as, self.clear(text)) {
                (CountedAs::Pattern, pattern) => Values::Sharing(str::from_utf8(pattern?).ok()?),
                (CountedAs::Uncounted, _) => Values::Uncounted,
                (_, value) => value.map_or(Values::Unknown, Values::One),
            };
            Some((self.clear(key)?, values))
        });
        Some((domain, entries.collect::<Option<_>>()?))
    }

    fn counter(&self, parts: &KeyParts) -> Option<Identified> {
        let (domain, entries) = self.values_of(parts)?;
        let set = self.rules.set();
        let reached = set
            .domain(domain)
            .map_or_else(Vec::new, |domain| domain.reached_by(&entries));
        let rules: Vec<_> = reached.into_iter().map(|id| &set.rules()[id]).collect();
        let subject = shown(domain, parts, &entries);
        let mut fitting = Vec::new();
        let no_rule = rules.is_empty().then_some(None);
        for rule in rules.iter().copied().map(Some).chain(no_rule) {
            let overrides = self.overrides_of(domain, parts, &entries, rule);
            for each in candidates(rule, &overrides) {
                if each.named.is_some_and(|named| named.counts_apart) == parts.counts_apart {
                    fitting.extend(parts.key(each.limit.meter).map(|key| (key, each)));
                }
            }
        }
        // An override's limit comes before the rule's that it replaces.
        fitting.sort_by_key(|(_, each)| (!each.overridden, each.limit.capacity()));
        let Some((_, first)) = fitting.first() else {
            let rule = rules.first().copied().map(short_rule_name);
            let counter = without_limit(parts, ListedSubject { rule, ..subject })?;
            // With another length, it may as well be of a second limit that has been removed.
            let seconds = counter.meter.window.seconds();
            let is_alike = |named: &NamedLimit| named.limit.meter.window.seconds() == seconds;
            let rule = rules.first().copied();
            return Some(counter.named_by(rule.filter(|it| billing_limits(it).all(is_alike))));
        };
        let is_rival =
            |each: &Candidate| each.overridden == first.overridden && each.limit != first.limit;
        let guessed =
            !subject.uncounted.is_empty() || fitting.iter().any(|(_, each)| is_rival(each));
        let mut all = fitting
            .into_iter()
            .map(|(key, each)| self.as_candidate(key, &each, subject.clone(), guessed));
        let mut counter = all.next()?;
        if counter.needs_last_limit() {
            counter.alternatives = all.collect();
        }
        Some(counter)
    }

    fn as_candidate(
        &self,
        key: Key,
        candidate: &Candidate,
        mut subject: ListedSubject,
        guessed: bool,
    ) -> Identified {
        let Candidate { rule, named, .. } = *candidate;
        subject.rule = rule.map(short_rule_name);
        let steps = rule.iter().flat_map(|rule| &rule.path);
        for (entry, step) in subject.entries.iter_mut().zip(steps) {
            if !step.is_counted {
                entry.value = step.selector.text().to_owned();
            }
        }
        let has_lockout = named.is_some_and(|named| named.lockout.is_some());
        Identified {
            subject,
            name: named
                .filter(|it| !it.name.is_empty())
                .map(|it| text(&it.name)),
            limit_name: named.map(|named| LimitRef::name_of(named).into_owned()),
            meter: candidate.limit.meter,
            limit: Some(candidate.limit),
            lockout: has_lockout.then(|| self.engine.behaviour().keys.lockout_key(&key, false)),
            is_marker: false,
            found_by: None,
            key,
            overridden: candidate.overridden,
            guessed,
            is_trial: named.is_some_and(|named| named.shadow_mode)
                && rule.is_some_and(|rule| billing_limits(rule).any(|it| !it.shadow_mode)),
            alternatives: Vec::new(),
        }
        .named_by(rule.filter(|_| named.is_none()))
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

    fn overrides_of(
        &self,
        domain: &[u8],
        parts: &KeyParts,
        entries: &[(&[u8], Values)],
        rule: Option<&Rule>,
    ) -> Vec<Arc<Override>> {
        let table = self.engine.overrides();
        if table.count() == 0 {
            return Vec::new();
        }
        let mut known = Vec::new();
        for (level, (_, counted_as, text)) in parts.entries.iter().enumerate() {
            let (key, _) = entries[level];
            let value = match (counted_as, text) {
                (CountedAs::Uncounted, _) => match rule.map(|rule| &rule.path[level].selector) {
                    Some(Selector::Exact(value)) => Known::Text(value.as_bytes()),
                    _ => Known::Nothing,
                },
                (CountedAs::Pattern, _) | (CountedAs::Network, KeyText::Digest(_)) => {
                    Known::Nothing
                }
                (CountedAs::Value, KeyText::Digest(digest)) => Known::Digest(*digest),
                (_, KeyText::Clear(value)) => Known::Text(shown_value(*counted_as, value)),
            };
            known.push((key, value));
        }
        let ids = self.subject_ids(domain, &known);
        let mut found = table.covering(domain, &ids, known.into_iter(), self.engine.clock.now());
        // A plain limit for one subject is counted by its values, so a network's counter is not
        // its.
        if !is_by_values(parts) {
            found.retain(|each| each.scope.is_wide() || !matches!(each.effect, Effect::Replace(_)));
        }
        found.into_vec()
    }

    /// The ids under which a subject's own overrides are found.
    fn subject_ids(&self, domain: &[u8], known: &[(&[u8], Known)]) -> Vec<ScopeId> {
        let clear = known.iter().map(|(key, value)| match value {
            Known::Text(text) => Some(Entry::new(key, text)),
            _ => None,
        });
        if let Some(entries) = clear.collect::<Option<Vec<_>>>() {
            return vec![ScopeId::of_subject(domain, &entries)];
        }
        let id = ScopeId::of_digests(domain, known.iter().copied());
        self.engine.overrides().ids_with_digests(id)
    }
}

/// The limits in force under a rule, and the rule's own. A limit of 0 counts nothing, so a counter
/// that is left from before one is listed under the rule's limit.
fn candidates<'a>(rule: Option<&'a Rule>, overrides: &[Arc<Override>]) -> Vec<Candidate<'a>> {
    let mut candidates = Vec::new();
    let of_rule = rule.map_or(&[][..], |rule| &rule.limits);
    let in_force = compose(overrides, rule, None, &|_| true).limits;
    for each in in_force.iter().filter(|each| each.is_overridden()) {
        let named = each.rule_index().map(|index| &of_rule[index]);
        candidates.push(Candidate {
            rule,
            named,
            limit: each.limit,
            overridden: true,
        });
    }
    for named in of_rule {
        candidates.push(Candidate {
            rule,
            named: Some(named),
            limit: named.limit,
            overridden: false,
        });
    }
    candidates.retain(|each| each.limit.capacity() > 0);
    candidates
}

fn billing_limits(rule: &Rule) -> impl Iterator<Item = &NamedLimit> {
    let limits = rule.limits.iter();
    limits.filter(|named| named.limit.meter.is_billing_period())
}

/// Whether no entry is counted by a network or a pattern.
fn is_by_values(parts: &KeyParts) -> bool {
    let mut kinds = parts.entries.iter().map(|(_, counted_as, _)| counted_as);
    kinds.all(|kind| matches!(kind, CountedAs::Value | CountedAs::Uncounted))
}

/// A counter that a request's own `limit` may have made: one by values, with a window of one unit.
/// Or a billing period, whose history outlasts its rule.
fn without_limit(parts: &KeyParts, subject: ListedSubject) -> Option<Identified> {
    let meter = parts.meter()?;
    let may_be_requested = is_by_values(parts) && meter.window.multiplier() == 1;
    if !may_be_requested && !meter.is_billing_period() {
        return None;
    }
    let key = parts.key(meter)?;
    Some(Identified {
        key,
        subject,
        name: None,
        limit_name: None,
        meter,
        limit: None,
        lockout: None,
        is_marker: false,
        found_by: None,
        overridden: false,
        guessed: false,
        is_trial: parts.counts_apart,
        alternatives: Vec::new(),
    })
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
            (Values::Uncounted, _) => {
                subject.uncounted.push(text(key));
                String::new()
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
