//! `GET /counters`: the live counters of the whole store.
//!
//! A page is a bounded number of short steps, on a store connection of its own and off the workers' threads.

mod csv;
mod identify;

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use http::StatusCode;
use serde::Serialize;
use utoipa::ToSchema;

use super::seen::SeenSubject;
use super::selection::{Narrowing, page_size};
use super::{Admin, in_background};
use crate::http_api::subject::{ApiError, Query, algorithm_schema};
use crate::model::{Action, Allowance, Key, Operation, Overdraft, RateLimit, Verdict};
use crate::runtime::Refusal;
use crate::store::{KeyWalk, ListError, Store, StoreError};
use identify::{Identified, Identifier};

const DEFAULT_PAGE_SIZE: usize = 1000;
/// Redis serves nobody else during a step, which at the most takes it well under a millisecond.
const KEYS_PER_STEP: (usize, usize) = (10, 500);
/// A page ends after this many steps, or once it has looked at this many counters.
const STEPS_PER_PAGE: usize = 200;
const KEYS_PER_PAGE: usize = 20_000;
/// Enough to hide the round trips, and few enough not to hold up the store's other callers.
const READS_AT_ONCE: usize = 16;

#[derive(Default, Serialize, ToSchema)]
pub(super) struct CounterPage {
    /// In no order. A page may have none and still not be the last.
    counters: Vec<LiveCounter>,
    /// The `after` of the next page; null at the end.
    next: Option<String>,
    /// Counters left out because no rule or override gives their limit, as with a request's own `limit`, or because
    /// their key was too long to keep whole.
    skipped: usize,
}

#[derive(Serialize, ToSchema)]
struct LiveCounter {
    #[serde(flatten)]
    subject: SeenSubject,
    /// The limit's `name`, if it has one.
    name: Option<String>,
    #[schema(schema_with = algorithm_schema)]
    algorithm: &'static str,
    /// Hits per window.
    limit: u64,
    /// What a token bucket holds, if that was set.
    burst: Option<u64>,
    /// Null for `concurrent`.
    window_seconds: Option<u64>,
    /// What counts against the limit now. It can exceed the limit, since a fixed window counts denied hits too.
    used: u64,
    remaining: u64,
    /// Seconds until the whole limit is back.
    reset_after: u64,
    /// Whether an override has changed the limit.
    overridden: bool,
    /// Whether a digest hides which of several rules it reaches. The limit is then the lowest of theirs.
    guessed: bool,
}

/// List live counters
///
/// Those of the whole store that have counted something, a page at a time. Spends nothing. A counter that lasts from
/// the first page to the last is listed at least once.
#[utoipa::path(
    get,
    path = "/counters",
    params(
        ("domain" = Option<String>, Query, description = "Only those of this domain."),
        ("rule" = Option<String>, Query, description = "Only those of the rule with this name, as in the metrics."),
        ("min_used" = Option<f64>, Query, minimum = 0, description = "Only those that have used this share of their limit, such as 0.8."),
        ("format" = Option<String>, Query, description = "`json`, the default; or `csv`, which gives all the pages as one file."),
        ("page_size" = Option<u32>, Query, minimum = 1, maximum = 10000, description = "About how many; 1,000 by default."),
        ("after" = Option<String>, Query, description = "The `next` of the previous page."),
    ),
    responses(
        (status = 200, description = "The counters.", content((CounterPage = "application/json"), (String = "text/csv"))),
        (status = 501, description = "The store cannot list its keys.", body = ApiError),
    ),
)]
pub(super) async fn counters(
    State(admin): State<Admin>,
    mut query: Query,
) -> Result<Response, ApiError> {
    let min_used = query
        .take("min_used")?
        .map_or(Some(0.0), |text| text.parse().ok());
    let min_used = min_used.filter(|share: &f64| share.is_finite() && *share >= 0.0);
    let min_used = min_used
        .ok_or_else(|| ApiError::field("min_used", "must be a share of the limit, such as 0.8"))?;
    let as_csv = match query.take("format")?.as_deref() {
        None | Some("json") => false,
        Some("csv") => true,
        Some(_) => return Err(ApiError::field("format", "must be `json` or `csv`")),
    };
    let (size, after) = (
        page_size(&mut query, DEFAULT_PAGE_SIZE)?,
        query.take("after")?,
    );
    let narrowing = Narrowing::take_from(&mut query)?;
    query.finish()?;

    let store = admin.store().await?;
    let engine = admin.context.worker.engine().clone();
    let rules = engine.rules().ok_or(Refusal::NoRules)?;
    let prefix = engine.behaviour().keys.namespace().to_owned();
    let identifier = Arc::new(Identifier::new(engine, rules, admin.book, narrowing));
    let listing = CounterSearch {
        store,
        identifier,
        prefix,
        min_used,
        size,
    };
    let page = listing.page(after).await?;
    Ok(if as_csv {
        csv::response(listing, page)
    } else {
        Json(page).into_response()
    })
}

struct CounterSearch {
    store: Arc<dyn Store>,
    identifier: Arc<Identifier>,
    prefix: String,
    min_used: f64,
    size: usize,
}

impl CounterSearch {
    async fn page(&self, after: Option<String>) -> Result<CounterPage, ApiError> {
        let mut page = CounterPage {
            next: after,
            ..CounterPage::default()
        };
        let mut looked_at = 0;
        for _ in 0..STEPS_PER_PAGE {
            let count = (self.size - page.counters.len()).clamp(KEYS_PER_STEP.0, KEYS_PER_STEP.1);
            let step = self
                .store
                .keys(KeyWalk {
                    prefix: &self.prefix,
                    after: page.next.as_deref(),
                    count,
                })
                .await?;
            (page.next, looked_at) = (step.next, looked_at + step.keys.len());
            let identifier = self.identifier.clone();
            let (known, unknown) =
                in_background(move || Ok(identifier.identify(&step.keys))).await?;
            page.skipped += unknown;
            let mut readings = stream::iter(known)
                .map(|each| self.read(each))
                .buffer_unordered(READS_AT_ONCE);
            while let Some(reading) = readings.next().await {
                match reading {
                    Ok(counter) => page.counters.extend(counter),
                    Err(StoreError::Key(_)) => page.skipped += 1,
                    Err(error) => return Err(ListError::Store(error).into()),
                }
            }
            if page.next.is_none() || page.counters.len() >= self.size || looked_at >= KEYS_PER_PAGE
            {
                break;
            }
        }
        Ok(page)
    }

    async fn read(&self, counter: Identified) -> Result<Option<LiveCounter>, StoreError> {
        let Identified {
            key,
            subject,
            name,
            limit,
            overridden,
            guessed,
        } = counter;
        let (rate, capacity) = (limit.requests_per_unit, limit.capacity());
        let verdict = look_at(&*self.store, &key, &limit).await?;
        let wanted = verdict.used > 0 && verdict.used as f64 / capacity as f64 >= self.min_used;
        Ok(wanted.then(|| LiveCounter {
            subject,
            name,
            algorithm: limit.meter.algorithm.name(),
            limit: rate,
            burst: limit.burst,
            window_seconds: limit
                .meter
                .algorithm
                .is_rate()
                .then(|| limit.meter.window.seconds()),
            used: verdict.used,
            remaining: capacity.saturating_sub(verdict.used),
            reset_after: verdict.reset.div_ceil(1000),
            overridden,
            guessed,
        }))
    }
}

/// Reads a counter, and spends nothing. The limit must not be 0.
pub(super) async fn look_at(
    store: &dyn Store,
    key: &Key,
    limit: &RateLimit,
) -> Result<Verdict, StoreError> {
    let allowance = Allowance {
        rate: limit.requests_per_unit,
        capacity: limit.capacity(),
        overdraft: Overdraft::Refuse,
    };
    Ok(store
        .apply(key, &[Operation::new(Action::DryRun, 0, allowance)])
        .await?
        .pop()
        .unwrap_or_default())
}

impl From<ListError> for ApiError {
    fn from(error: ListError) -> Self {
        match error {
            ListError::Unsupported(_) => Self::new(StatusCode::NOT_IMPLEMENTED, error),
            ListError::Cursor => Self::field("after", error),
            ListError::Store(_) => Self::new(StatusCode::SERVICE_UNAVAILABLE, error),
        }
    }
}
