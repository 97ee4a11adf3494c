//! Checks a request for an override against the rules and the store, and makes the override.
//!
//! The request is the body of `POST /config`, an item of a set, or a step of a `weir test` file.
//! Every error names the field at fault.

use std::sync::Arc;

use http::StatusCode;
use serde::Deserialize;
use utoipa::ToSchema;
use utoipa::openapi::schema::{Object, ObjectBuilder, SchemaType, Type};

use super::json::{self, ScopeEntry};
use crate::admin::counters::read_counter;
use crate::admin::guard::checked_reason;
use crate::algorithm::end_of_window;
use crate::http_api::{ApiError, Subject};
use crate::model::{
    Algorithm, Align, Anchor, Hashed, Intent, MAX_COUNT, MAX_WINDOW_MS, Meter, Millis, RateLimit,
    Window,
};
use crate::overrides::{
    Amendment, Effect, InForce, LimitRef, Override, Scope, TopUp, UndatedPeriod, compose, scaled,
};
use crate::rules::Rule;
use crate::runtime::{ActiveRules, Worker};
use crate::store::{self, Store, StoreError};

const MAX_SECONDS: u64 = MAX_WINDOW_MS / 1000;
const MAX_SCALE: f64 = 1e6;
/// The window that a block reports, and so the wait that a blocked client is told.
const BLOCK_WINDOW_SECONDS: u64 = 60;

/// Some subjects, and one of `limit`, `scale`, `add`, `block`, `exempt`, `shadow` and `anchor`.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "a JSON object")]
#[schema(examples(json!({
    "client_id": "alice", "endpoint": "/search", "algorithm": "token_bucket", "limit": 5,
    "window_seconds": 60, "expires_in_seconds": 3600, "reason": "a trial"
})))]
pub(crate) struct OverrideRequest {
    /// With `endpoint`, stands for those two entries in the domain `default`.
    client_id: Option<String>,
    /// Goes with `client_id`.
    endpoint: Option<String>,
    /// With `entries`, names any subjects.
    domain: Option<String>,
    /// The descriptor, as Envoy would send it.
    entries: Option<Vec<ScopeEntry>>,
    /// Hits per window, in place of all the rule's limits. 0 is a block.
    limit: Option<u64>,
    /// Required with `limit`, unless there is a `limit_name`.
    #[schema(minimum = 1)]
    window_seconds: Option<u64>,
    #[schema(schema_with = rate_algorithm_schema)]
    algorithm: Option<String>,
    /// What a token bucket holds; by default `limit`, or with `limit_name` what the rule says.
    #[schema(minimum = 1)]
    burst: Option<u64>,
    /// Makes `limit` or `add` change only the rule's limit of this name. A limit with no `name`
    /// goes by its size, such as `100-per-60s`.
    limit_name: Option<String>,
    /// Multiplies all the rule's limits and bursts.
    #[schema(minimum = 0, maximum = 1000000)]
    scale: Option<f64>,
    /// Adds this many to a limit. Without an expiry, it ends with the counter's present window.
    #[schema(minimum = 1)]
    add: Option<u64>,
    /// Required with `add`: your own id for it. The same one again changes nothing.
    reference: Option<String>,
    /// `true` denies every call, whatever else is set.
    block: Option<bool>,
    /// `true` makes a block cover every descriptor of the domain that contains its entries.
    everywhere: Option<bool>,
    /// `true` lets these subjects through a wider block. It may stand alone.
    exempt: Option<bool>,
    /// `true` counts against the limits, but denies nobody.
    shadow: Option<bool>,
    /// When billing periods start, such as `2026-07-21` or `2026-07-21T13:40`. The open period runs
    /// to its end. It may stand alone, or beside `limit` or `scale`.
    anchor: Option<String>,
    /// Without it or `expires_at`, the override lasts until it is removed.
    #[schema(minimum = 1)]
    expires_in_seconds: Option<u64>,
    /// In place of `expires_in_seconds`, in UTC.
    #[schema(format = DateTime)]
    expires_at: Option<String>,
    /// Free text of up to 1 KiB, for the list and the log.
    reason: Option<String>,
    /// The `revision` of the override that this replaces, or 0 for none. Otherwise it gets a 409.
    pub expected_revision: Option<u64>,
}

fn rate_algorithm_schema() -> Object {
    let names = Algorithm::NAMED
        .into_iter()
        .map(|algorithm| Some(algorithm.name()))
        .chain([None]);
    ObjectBuilder::new()
        .schema_type(SchemaType::from_iter([Type::String, Type::Null]))
        .enum_values(Some(names))
        .description(Some(
            "For `limit`. By default that of the rule, or else the default one.",
        ))
        .build()
}

/// An override that has been checked, and is not stored yet.
pub(crate) struct Draft {
    /// Its values are digests under `--hash-values` and `secret`.
    pub value: Override,
    /// Its scope, with the values as they were given.
    pub(super) scope: Scope,
    active: Option<Arc<ActiveRules>>,
    /// The ids of the rules that its subjects reach.
    rule_ids: Vec<usize>,
}

impl OverrideRequest {
    /// For a wide scope, this takes time in proportion to the rules.
    pub(crate) fn into_draft(mut self, worker: &Worker) -> Result<Draft, ApiError> {
        let engine = worker.engine();
        let mut scope = json::scope_from_fields(
            self.domain.take(),
            self.entries.take(),
            self.client_id.take(),
            self.endpoint.take(),
        )?;
        json::check_size(&scope)?;
        json::refuse_short_forms(&scope)?;
        let active = engine.rules();
        let mut rules = Vec::new();
        if let Some(active) = &active {
            scope.normalize(active.set());
            rules = scope.rules_reached(active.set());
        }
        let mut value = Override::new(
            scope.clone(),
            self.effect(&rules, worker)?,
            engine.clock.now(),
        );
        value.exempt = self.exempt == Some(true);
        value.anchor = self.anchor(&value.effect, &rules)?;
        value.expires_at = self.expiry(value.set_at)?;
        value.reason = checked_reason(self.reason)?.map(Box::from);
        value.scope_id = engine.overrides().ids_of(&scope)[0];
        if value.scope_id != scope.id() && !scope.hashed {
            // It joins overrides that were set by digests, and is found as they are.
            value.scope = value.scope.with_hashed_values(Hashed::ALL);
        }
        value.scope = engine.as_stored(value.scope);
        let rule_ids = rules.iter().map(|rule| rule.id).collect();
        Ok(Draft {
            value,
            scope,
            active,
            rule_ids,
        })
    }

    /// Subjects that reach no rule may have an anchor, since their rule may be still to come.
    fn anchor(&self, effect: &Effect, rules: &[&Rule]) -> Result<Option<Anchor>, ApiError> {
        let Some(text) = &self.anchor else {
            return Ok(None);
        };
        let refuse = |complaint: &str| Err(ApiError::field("anchor", complaint));
        let Ok(anchor) = text.parse() else {
            return refuse(&format!("must be {}", Anchor::FORMS));
        };
        let mut of_rules = rules.iter().flat_map(|rule| &rule.limits);
        let has_period = of_rules.any(|named| named.limit.meter.is_billing_period())
            || self.algorithm()? == Some(Algorithm::BillingPeriod);
        if effect.is_block() {
            refuse("does not go with a block")
        } else if !has_period && !rules.is_empty() {
            refuse("needs a billing_period, and the rules of these subjects have none")
        } else {
            Ok(Some(anchor))
        }
    }

    fn expiry(&self, now: Millis) -> Result<Option<Millis>, ApiError> {
        match (self.expires_in_seconds, &self.expires_at) {
            (None, None) => Ok(None),
            (Some(seconds @ 1..=MAX_SECONDS), None) => Ok(Some(now + seconds * 1000)),
            (Some(_), None) => Err(not_a_duration("expires_in_seconds")),
            (None, Some(text)) => match json::parse_expiry(text)? {
                time if time > now => Ok(Some(time)),
                _ => Err(ApiError::field("expires_at", "has passed")),
            },
            (Some(_), Some(_)) => Err(ApiError::field(
                "expires_at",
                "does not go with `expires_in_seconds`",
            )),
        }
    }

    /// The field that decides the kind of override, once no field is found that does not go with
    /// it.
    fn kind(&self) -> Result<&'static str, ApiError> {
        // In the order in which they decide, each with the kinds that it goes with.
        let fields: [(&'static str, bool, &[&str]); 13] = [
            ("block", self.block == Some(true), &["block"]),
            ("scale", self.scale.is_some(), &["scale"]),
            ("add", self.add.is_some(), &["add"]),
            ("shadow", self.shadow == Some(true), &["shadow"]),
            ("limit", self.limit.is_some(), &["limit"]),
            (
                "anchor",
                self.anchor.is_some(),
                &["anchor", "limit", "scale"],
            ),
            (
                "exempt",
                self.exempt == Some(true),
                &["scale", "add", "shadow", "limit", "exempt"],
            ),
            ("limit_name", self.limit_name.is_some(), &["limit", "add"]),
            ("window_seconds", self.window_seconds.is_some(), &["limit"]),
            ("algorithm", self.algorithm.is_some(), &["limit"]),
            ("burst", self.burst.is_some(), &["limit"]),
            ("reference", self.reference.is_some(), &["add"]),
            (
                "everywhere",
                self.everywhere == Some(true),
                &["block", "limit"],
            ),
        ];
        let mut given = fields.into_iter().filter(|&(_, is_given, _)| is_given);
        let Some((kind, ..)) = given
            .next()
            .filter(|(field, _, kinds)| kinds.contains(field))
        else {
            let complaint =
                "is missing; give it, `scale`, `add`, `block`, `exempt`, `shadow` or `anchor`";
            return Err(ApiError::field("limit", complaint));
        };
        match given.find(|(_, _, kinds)| !kinds.contains(&kind)) {
            Some((stray, ..)) => Err(ApiError::field(stray, format!("does not go with `{kind}`"))),
            None => Ok(kind),
        }
    }

    fn effect(&self, rules: &[&Rule], worker: &Worker) -> Result<Effect, ApiError> {
        let everywhere = self.everywhere == Some(true);
        let effect = match self.kind()? {
            "block" => {
                let window = parse_window(BLOCK_WINDOW_SECONDS)?;
                Effect::Block {
                    meter: Meter {
                        algorithm: Algorithm::FixedWindow,
                        window,
                    },
                    everywhere,
                }
            }
            "scale" => Effect::Scale(self.factor(rules, worker)?),
            "add" => Effect::Add(Box::new(self.top_up(rules)?)),
            "shadow" => Effect::Shadow,
            "exempt" => Effect::Exempt,
            "anchor" => Effect::Anchor,
            _ if self.limit_name.is_some() => {
                Effect::Amend(Box::new(self.amendment(rules, worker)?))
            }
            _ => match self.plain_limit(rules, worker)? {
                RateLimit {
                    requests_per_unit: 0,
                    meter,
                    ..
                } => Effect::Block { meter, everywhere },
                limit => Effect::Replace(limit),
            },
        };
        if everywhere && !effect.is_block() {
            Err(ApiError::field("everywhere", "goes only with a block"))
        } else if self.exempt == Some(true) && effect.is_block() {
            Err(ApiError::field("exempt", "does not go with a block"))
        } else {
            Ok(effect)
        }
    }

    fn factor(&self, rules: &[&Rule], worker: &Worker) -> Result<f64, ApiError> {
        let Some(factor @ 0.0..=MAX_SCALE) = self.scale else {
            return Err(ApiError::field(
                "scale",
                format!("must be from 0 to {MAX_SCALE}"),
            ));
        };
        for rule in rules {
            for named in &rule.limits {
                let limit = scaled(named.limit, factor);
                let checked = limit.check().and_then(|()| worker.check(&limit));
                checked.map_err(|reason| unfit("scale", rule, &reason))?;
            }
        }
        Ok(factor)
    }

    fn top_up(&self, rules: &[&Rule]) -> Result<TopUp, ApiError> {
        let Some(amount @ 1..=MAX_COUNT) = self.add else {
            return Err(ApiError::field(
                "add",
                format!("must be from 1 to {MAX_COUNT}"),
            ));
        };
        json::check_name("reference", self.reference.as_deref())?;
        let reference = self.reference.clone().ok_or_else(|| {
            ApiError::field(
                "reference",
                "is missing; give your own id, so that a retry adds nothing",
            )
        })?;
        Ok(TopUp {
            target: self.target(rules)?,
            amount,
            reference,
            undated: None,
        })
    }

    fn amendment(&self, rules: &[&Rule], worker: &Worker) -> Result<Amendment, ApiError> {
        let amendment = Amendment {
            target: self.target(rules)?,
            requests_per_unit: self.limit.unwrap_or_default(),
            algorithm: self.algorithm()?,
            window: self.window_seconds.map(parse_window).transpose()?,
            burst: self.burst,
        };
        for rule in rules {
            if let Some(index) = amendment.target.find(rule) {
                let checked = amendment
                    .apply(rule, index)
                    .and_then(|limit| worker.check(&limit));
                checked.map_err(|reason| unfit("limit", rule, &reason))?;
            }
        }
        Ok(amendment)
    }

    /// Subjects that reach no rule may name any limit, since their rule may be still to come.
    fn target(&self, rules: &[&Rule]) -> Result<LimitRef, ApiError> {
        json::check_name("limit_name", self.limit_name.as_deref())?;
        let name = self.limit_name.clone().unwrap_or_default();
        let mut target = LimitRef {
            name,
            window_seconds: None,
        };
        let found = rules
            .iter()
            .find_map(|rule| Some(&rule.limits[target.find_by_name(rule)?]));
        let at_fault = match &self.limit_name {
            Some(_) => rules.first().filter(|_| found.is_none()),
            None => rules.iter().find(|rule| rule.limits.len() > 1),
        };
        if let Some(rule) = at_fault {
            return Err(no_such_limit(rule, self.limit_name.is_some()));
        }
        // The window is kept only if it leads to no other limit of these rules.
        let window = found.map(|named| LimitRef::window_of(&named.limit));
        let is_ambiguous = rules.iter().any(|rule| {
            let own = target.find_by_name(rule);
            let mut others = rule
                .limits
                .iter()
                .enumerate()
                .filter(|&(index, _)| Some(index) != own);
            others.any(|(_, named)| Some(LimitRef::window_of(&named.limit)) == window)
        });
        target.window_seconds = window.filter(|_| !is_ambiguous);
        Ok(target)
    }

    fn plain_limit(&self, rules: &[&Rule], worker: &Worker) -> Result<RateLimit, ApiError> {
        let given = self.algorithm()?;
        let seconds = self
            .window_seconds
            .ok_or_else(|| ApiError::field("window_seconds", "is missing"))?;
        let window = parse_window(seconds)?;
        // Keeping the algorithm of the rule's limit with that window keeps what was spent.
        let of_rule = rules.first().into_iter().flat_map(|rule| &rule.limits);
        let meters = of_rule
            .map(|named| named.limit.meter)
            .filter(|meter| meter.algorithm.is_rate() && meter.algorithm.fits(window.unit()));
        let of_rule = meters.min_by_key(|meter| meter.window.seconds() != seconds);
        let by_default = worker
            .engine()
            .rules()
            .map(|rules| rules.set().defaults().algorithm);
        let algorithm = given
            .or(of_rule.map(|meter| meter.algorithm))
            .or(by_default);

        let hits = self.limit.unwrap_or_default();
        let without_burst = RateLimit::new(algorithm.unwrap_or_default(), hits, window);
        let limit = RateLimit {
            burst: self.burst,
            ..without_burst
        };
        for (field, limit) in [("limit", without_burst), ("burst", limit)] {
            let checked = limit.check().and_then(|()| worker.check(&limit));
            checked
                .map_err(|reason| ApiError::field(field, format!("cannot be applied: {reason}")))?;
        }
        Ok(limit)
    }

    fn algorithm(&self) -> Result<Option<Algorithm>, ApiError> {
        let Some(name) = &self.algorithm else {
            return Ok(None);
        };
        match Algorithm::NAMED
            .into_iter()
            .find(|it| it.name().eq_ignore_ascii_case(name))
        {
            Some(algorithm) => Ok(Some(algorithm)),
            None => {
                let names = Algorithm::NAMED.map(Algorithm::name).join(", ");
                Err(ApiError::field(
                    "algorithm",
                    format!("must be one of {names}"),
                ))
            }
        }
    }
}

impl Draft {
    /// The rules that its subjects reach. The first takes most of them.
    pub(super) fn rules(&self) -> Vec<&Rule> {
        let all = self
            .active
            .as_ref()
            .map_or(&[][..], |active| active.set().rules());
        self.rule_ids.iter().map(|&id| &all[id]).collect()
    }

    /// The subject that stands for the whole scope, if it has just one counter for each limit.
    pub(super) fn only_client(&self) -> Option<Subject> {
        json::only_client(&self.scope, self.rules().first().copied())
    }

    /// The overrides that cover its scope and that it does not replace. A member of a set is taken
    /// to replace all of that set.
    pub(super) fn others(&self, worker: &Worker) -> Vec<Arc<Override>> {
        let Override {
            scope_id,
            set_at,
            set,
            ..
        } = &self.value;
        let covering = worker
            .engine()
            .overrides()
            .covering_scope(*scope_id, &self.scope, *set_at);
        let stays = |other: &Arc<Override>| {
            other.id() != self.value.id() && (set.is_none() || other.set != *set)
        };
        covering.into_iter().filter(stays).collect()
    }

    /// What will apply to its subjects, under the first of their rules, once it is stored.
    pub(super) fn in_force(&self, worker: &Worker) -> InForce {
        let mut overrides = self.others(worker);
        overrides.push(Arc::new(self.value.clone()));
        let can_count = |limit: &RateLimit| worker.check(limit).is_ok();
        compose(&overrides, self.rules().first().copied(), None, &can_count)
    }

    /// Whether it is a top-up that must be given an end by [`Self::end_with_window`].
    pub(crate) fn needs_expiry(&self) -> bool {
        matches!(self.value.effect, Effect::Add(_)) && self.value.expires_at.is_none()
    }

    /// Makes a top-up end with the present window of the counter that it adds to.
    pub(crate) async fn end_with_window(
        &mut self,
        worker: &Worker,
        store: &dyn Store,
    ) -> Result<(), ApiError> {
        let required =
            |why: &str| ApiError::field("expires_in_seconds", format!("is missing; {why}"));
        let subject = self.only_client();
        let subject =
            subject.ok_or_else(|| required("this covers many counters, so it needs an expiry"))?;
        let mut limits = self.in_force(worker).limits.into_iter();
        let target = limits.find(|each| each.top_ups.iter().any(|it| **it == self.value));
        let limit = target
            .ok_or_else(|| ApiError::field("add", "finds no such limit in force to add to"))?
            .limit;
        let Meter { algorithm, window } = limit.meter;
        let now = self.value.set_at;
        // A reset is planned with every counter of the subject, even under a block.
        let counters = worker.counters(&subject.request(Intent::Reset, 0));
        let counter = counters.iter().find(|(_, own)| own.meter == limit.meter);
        let failed = |error: StoreError| {
            let message = format!("the store failed, and nothing was changed: {error}");
            ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message)
        };
        let end = match algorithm {
            Algorithm::Concurrent => return Err(required("a concurrent limit has no window")),
            Algorithm::BillingPeriod => {
                let (key, _) = counter.ok_or_else(|| required("its period is not known"))?;
                let read = store::read_periods(store, key, limit.anchoring()).await;
                let open = read.map_err(failed)?.open;
                if let (0, Effect::Add(top_up)) = (open.period.used, &mut self.value.effect) {
                    top_up.undated = Some(UndatedPeriod {
                        holds: now,
                        ends_by: now + window.longest_period(),
                    });
                }
                open.period.end.0
            }
            Algorithm::FixedWindow if window.align() == Align::FirstHit => {
                let mut left = 0;
                if let Some((key, _)) = counter {
                    left = read_counter(store, key, &limit)
                        .await
                        .map_err(failed)?
                        .reset;
                }
                now + if left > 0 { left } else { window.millis() }
            }
            Algorithm::FixedWindow => end_of_window(window, now),
            // These windows slide, so the present one is taken to start now.
            _ => now + window.millis(),
        };
        self.value.expires_at = Some(end);
        Ok(())
    }
}

fn parse_window(seconds: u64) -> Result<Window, ApiError> {
    Window::of_seconds(seconds, Align::Epoch).ok_or_else(|| not_a_duration("window_seconds"))
}

fn not_a_duration(field: &str) -> ApiError {
    ApiError::field(
        field,
        format!("must be from 1 to {MAX_SECONDS}, which is ten years"),
    )
}

fn unfit(field: &str, rule: &Rule, reason: &str) -> ApiError {
    ApiError::field(
        field,
        format!("cannot be applied to the rule at {}: {reason}", rule.place),
    )
}

/// The error for a `limit_name` that a rule does not have, or that is needed and not given.
pub(in crate::admin) fn no_such_limit(rule: &Rule, is_given: bool) -> ApiError {
    let names: Vec<_> = rule
        .limits
        .iter()
        .map(|it| format!("`{}`", LimitRef::name_of(it)))
        .collect();
    let names = if names.is_empty() {
        "none".into()
    } else {
        names.join(", ")
    };
    let fault = if is_given {
        "names no limit"
    } else {
        "is missing"
    };
    ApiError::field(
        "limit_name",
        format!("{fault}; the rule at {} has {names}", rule.place),
    )
}
