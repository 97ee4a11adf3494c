//! A subject's usage of its limits, as `/check` and the admin routes report it in JSON.
//!
//! The doc comments of these types are also the descriptions in the OpenAPI document.

use std::time::{Duration, SystemTime};

use serde::Serialize;
use utoipa::ToSchema;
use utoipa::openapi::schema::{Object, ObjectBuilder, SchemaType, Type};

use super::Subject;
use crate::decide::Reading;
use crate::model::{Algorithm, Meter, Period, Periods, UnixTime, Window};
use crate::runtime::{Outcome, Source, Standing};

/// Where a subject stands against its limits. If none applies, the fields that describe one are
/// null.
#[derive(Debug, Serialize, ToSchema)]
#[schema(as = Usage)]
pub(crate) struct SubjectUsage {
    #[serde(flatten)]
    pub subject: Subject,
    /// Of several limits, the denial with the longest wait, else the one with the least left.
    #[serde(flatten)]
    pub tightest: LimitUsage,
    /// Each limit of the subject, in the rule's order.
    limits: Vec<NamedUsage>,
}

#[derive(Debug, Serialize, ToSchema)]
struct NamedUsage {
    /// The limit's `name`, if it has one.
    name: Option<String>,
    /// Present, and true, if the limit has `shadow_mode`, and so denies nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    shadow: Option<bool>,
    #[serde(flatten)]
    usage: LimitUsage,
}

/// The use of one limit.
#[derive(Debug, Default, Serialize, ToSchema)]
pub(crate) struct LimitUsage {
    #[schema(schema_with = algorithm_schema)]
    pub algorithm: Option<&'static str>,
    /// Hits per window, or for `concurrent` the most in flight.
    pub limit: Option<u64>,
    /// What a token bucket holds, if that was set.
    pub burst: Option<u64>,
    /// Null for `concurrent`.
    window_seconds: Option<u64>,
    /// What counts against the limit now. It can exceed the limit, since a fixed window counts
    /// denied hits too.
    requests_in_window: Option<u64>,
    /// What is left; 0 in a denial.
    pub remaining: Option<u64>,
    /// Seconds until the whole limit is back.
    pub reset_after: Option<u64>,
    /// Present, and true, during a `lockout`.
    #[serde(skip_serializing_if = "Option::is_none")]
    locked_out: Option<bool>,
    /// Whether an override bears on the limit; outside `limits`, on any of them.
    overridden: bool,
    counted_by: Option<CountedBy>,
    /// When the open period of a `billing_period` began. This and the next two are present only
    /// on the admin port, and only if the store could be read. Outside `limits`, they are those of
    /// the first billing period if the tightest limit is none.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(format = DateTime)]
    period_start: Option<String>,
    /// When it renews.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(format = DateTime)]
    period_end: Option<String>,
    /// The last 12 ended periods in which anything was used, newest first.
    #[serde(skip_serializing_if = "Option::is_none")]
    periods: Option<Vec<EndedPeriod>>,
    #[serde(skip)]
    meter: Option<Meter>,
}

/// A billing period that has ended.
#[derive(Debug, Serialize, ToSchema)]
pub(crate) struct EndedPeriod {
    #[schema(format = DateTime)]
    pub start: String,
    /// The first moment that is no longer part of it.
    #[schema(format = DateTime)]
    pub end: String,
    pub used: u64,
}

impl From<Period> for EndedPeriod {
    fn from(period: Period) -> Self {
        let date = |time: UnixTime| {
            let time = SystemTime::UNIX_EPOCH + Duration::from_millis(time.0);
            humantime::format_rfc3339_seconds(time).to_string()
        };
        Self {
            start: date(period.start),
            end: date(period.end),
            used: period.used,
        }
    }
}

/// `store`, unless the store failed: then `local` for this process's own count, or `policy` for no
/// count at all.
#[derive(Debug, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum CountedBy {
    Store,
    Local,
    Policy,
}

pub(crate) fn algorithm_schema() -> Object {
    let names = Algorithm::NAMED
        .into_iter()
        .chain([Algorithm::Concurrent])
        .map(|it| Some(it.name()))
        .chain([None]);
    ObjectBuilder::new()
        .schema_type(SchemaType::from_iter([Type::String, Type::Null]))
        .enum_values(Some(names))
        .build()
}

impl SubjectUsage {
    pub(crate) fn new(subject: Subject, outcome: &Outcome) -> Self {
        let mut usage = Self {
            subject,
            tightest: LimitUsage::default(),
            limits: Vec::new(),
        };
        if let Some(status) = outcome.statuses.first()
            && let Standing::Limited(tightest) = &status.standing
        {
            let overridden = status.readings().iter().any(|reading| reading.overridden);
            usage.tightest = LimitUsage::new(tightest, overridden);
            usage
                .limits
                .extend(status.readings().iter().map(|reading| NamedUsage {
                    name: (!reading.name.is_empty()).then(|| reading.public_name().into()),
                    shadow: reading.shadow.then_some(true),
                    usage: LimitUsage::new(reading, reading.overridden),
                }));
        }
        usage
    }

    /// Adds what [`Worker::periods`](crate::runtime::Worker::periods) has read.
    pub(crate) fn add_periods(&mut self, all: &[(Meter, Periods)]) {
        let of = |usage: &LimitUsage| all.iter().find(|(meter, _)| Some(*meter) == usage.meter);
        if let Some((_, periods)) = of(&self.tightest).or(all.first()) {
            self.tightest.set_periods(periods);
        }
        // A shadow limit can have an enforced one's meter, but not its periods.
        let mut enforced = self.limits.iter().filter(|named| named.shadow.is_none());
        let has_enforced = enforced.any(|named| of(&named.usage).is_some());
        for NamedUsage { usage, shadow, .. } in &mut self.limits {
            if let Some((_, periods)) = of(usage).filter(|_| shadow.is_none() || !has_enforced) {
                usage.set_periods(periods);
            }
        }
    }

    pub(crate) fn has_counted(&self) -> bool {
        let mut limits = self.limits.iter().map(|named| &named.usage);
        limits.any(|usage| usage.requests_in_window > Some(0) || usage.locked_out.is_some())
    }
}

impl LimitUsage {
    fn set_periods(&mut self, periods: &Periods) {
        let open = EndedPeriod::from(periods.open.period);
        self.period_start = Some(open.start);
        self.period_end = Some(open.end);
        self.periods = Some(periods.ended.iter().copied().map(Into::into).collect());
    }

    fn new(reading: &Reading, overridden: bool) -> Self {
        Self {
            algorithm: Some(reading.limit.meter.algorithm.name()),
            limit: Some(reading.limit.requests_per_unit),
            burst: reading.limit.burst,
            window_seconds: reading.window().map(Window::seconds),
            locked_out: reading.locked_out.then_some(true),
            requests_in_window: Some(reading.verdict.used),
            remaining: Some(reading.remaining()),
            reset_after: Some(reading.verdict.reset.div_ceil(1000)),
            overridden,
            counted_by: Some(match reading.source {
                Source::Store | Source::Cache => CountedBy::Store,
                Source::Local => CountedBy::Local,
                Source::Policy => CountedBy::Policy,
            }),
            meter: Some(reading.limit.meter),
            ..Self::default()
        }
    }
}
