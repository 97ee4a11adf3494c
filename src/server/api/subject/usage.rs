//! Asks the limiter about a subject, and puts its answer as every HTTP route reports it.

use std::sync::Arc;

use serde::Serialize;
use utoipa::ToSchema;
use utoipa::openapi::schema::{Object, ObjectBuilder, SchemaType, Type};

use super::{Problem, Subject};
use crate::model::{Algorithm, Intent};
use crate::runtime::{Source, Standing, Worker};

/// Where a subject stands against its limit. If no limit applies, the fields that describe one are null.
#[derive(Debug, Serialize, ToSchema)]
#[schema(as = Usage)]
pub(crate) struct SubjectUsage {
    #[serde(flatten)]
    pub subject: Subject,
    #[schema(schema_with = algorithm_schema)]
    pub algorithm: Option<&'static str>,
    /// Hits per window.
    pub limit: Option<u32>,
    /// What a token bucket holds, if that was set.
    burst: Option<u32>,
    window_seconds: Option<u64>,
    /// What counts against the limit now. It can exceed the limit, since a fixed window counts denied hits too.
    requests_in_window: Option<u64>,
    /// What is left; 0 in a denial.
    pub remaining: Option<u32>,
    /// Seconds until the whole limit is back.
    pub reset_after: Option<u64>,
    /// Whether the limit is an override.
    overridden: bool,
    counted_by: Option<CountedBy>,
}

/// `store`, unless the store failed: then `local` for this process's own count, or `policy` for no count at all.
#[derive(Debug, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
enum CountedBy {
    Store,
    Local,
    Policy,
}

pub(crate) fn algorithm_schema() -> Object {
    let names = Algorithm::ALL.map(|algorithm| Some(algorithm.name())).into_iter().chain([None]);
    ObjectBuilder::new().schema_type(SchemaType::from_iter([Type::String, Type::Null])).enum_values(Some(names)).build()
}

/// The outcome of one decision.
pub(crate) struct Checked {
    pub usage: SubjectUsage,
    /// For a denial, the seconds until the same call would pass.
    pub retry_after: Option<u64>,
}

impl Subject {
    pub(crate) async fn decide(self, worker: &Arc<Worker>, intent: Intent, cost: u64) -> Result<Checked, Problem> {
        let decision = worker.decide(&self.request(intent, cost), None).await?;
        let limited = decision.statuses.first().and_then(|status| match &status.standing {
            Standing::Limited(usage) => Some((usage, decision.rule(status).is_none())),
            Standing::NoLimit | Standing::Unlimited => None,
        });
        let counted = limited.map(|(usage, _)| usage);
        let usage = SubjectUsage {
            subject: self,
            algorithm: counted.map(|usage| usage.limit.meter.algorithm.name()),
            limit: counted.map(|usage| usage.limit.requests_per_unit),
            burst: counted.and_then(|usage| usage.limit.burst),
            window_seconds: counted.map(|usage| usage.limit.meter.window.seconds()),
            requests_in_window: counted.map(|usage| usage.verdict.used),
            remaining: counted.map(|usage| usage.remaining()),
            reset_after: counted.map(|usage| usage.verdict.reset.div_ceil(1000)),
            overridden: limited.is_some_and(|(_, overridden)| overridden),
            counted_by: counted.map(|usage| match usage.source {
                Source::Store | Source::Cache => CountedBy::Store,
                Source::Local => CountedBy::Local,
                Source::Policy => CountedBy::Policy,
            }),
        };
        let retry_after = decision.over_limit.then(|| counted.map_or(0, |usage| usage.wait()).div_ceil(1000).max(1));
        Ok(Checked { usage, retry_after })
    }
}
