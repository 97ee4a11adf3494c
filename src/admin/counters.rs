//! `GET /counters`: the live counters of the whole store, as JSON pages or as one CSV file.
//!
//! A page scans the store's keys in a bounded number of short steps. [`Identifier`] works out the
//! subject and the limit of each key, and the counter is then read without spending anything. All
//! this uses a store connection of its own, and no worker's thread.

use std::collections::VecDeque;
use std::sync::Arc;

use axum::BoxError;
use axum::body::Body;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use futures_util::{StreamExt, stream};
use http::StatusCode;
use http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use parking_lot::Mutex;
use serde::Serialize;
use utoipa::ToSchema;

use super::identify::{Identified, Identifier};
use super::lists::ListedSubject;
use super::lists::{SubjectFilter, page_size, visible_entry};
use super::{Admin, in_background};
use crate::http_api::{ApiError, Query, algorithm_schema};
use crate::http_api::{Identity, Scope, TextEntry};
use crate::model::{Key, LockoutOp, Op, RateLimit, RateOp, Reply, SlotOp, Verdict};
use crate::runtime::Refusal;
use crate::store::{KeyWalk, ListError, Store, StoreError};
use crate::telemetry::logs::escape_controls;

const DEFAULT_PAGE_SIZE: usize = 1000;
const MIN_KEYS_PER_STEP: usize = 10;
/// Redis serves nobody else during a step, and scans this many keys in well under a millisecond.
const MAX_KEYS_PER_STEP: usize = 500;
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
    /// Counters left out because their subject or window cannot be told from their key.
    skipped: usize,
}

#[derive(Serialize, ToSchema)]
struct LiveCounter {
    #[serde(flatten)]
    subject: ListedSubject,
    /// The limit's `name`, if it has one.
    name: Option<String>,
    #[schema(schema_with = algorithm_schema)]
    algorithm: &'static str,
    /// Hits per window. Null if no rule or override gives it, as with a request's own `limit`.
    limit: Option<u64>,
    /// What a token bucket holds, if that was set.
    burst: Option<u64>,
    /// Null for `concurrent`.
    window_seconds: Option<u64>,
    /// What counts against the limit now. It can exceed the limit, since a fixed window counts
    /// denied hits too.
    used: u64,
    /// Null if `limit` is.
    remaining: Option<u64>,
    /// Seconds until the whole limit is back.
    reset_after: u64,
    /// Present, and true, during a `lockout`. `reset_after` then lasts at least to its end.
    #[serde(skip_serializing_if = "Option::is_none")]
    locked_out: Option<bool>,
    /// Whether an override has changed the limit.
    overridden: bool,
    /// Whether a digest hides which of several rules it reaches. The limit is then the lowest of
    /// theirs.
    guessed: bool,
}

/// List live counters
///
/// Those of the whole store that have counted something, a page at a time. Spends nothing. A
/// counter that lasts from the first page to the last is listed at least once.
#[utoipa::path(
    get,
    path = "/counters",
    params(
        ("domain" = Option<String>, Query, description = "Only those of this domain."),
        (
            "rule" = Option<String>,
            Query,
            description = "Only those of the rule with this name, as in the metrics.",
        ),
        ("filter" = Option<String>, Query, description = "Words that must all be in the subject."),
        ("limit_name" = Option<String>, Query, description = "Only those of this limit."),
        (
            "min_used" = Option<f64>,
            Query,
            minimum = 0,
            description = "Only those that have used this share of their limit, such as 0.8.",
        ),
        (
            "format" = Option<String>,
            Query,
            description = "`json`, the default; or `csv`, which gives all the pages as one file.",
        ),
        (
            "page_size" = Option<u32>,
            Query,
            minimum = 1,
            maximum = 10000,
            description = "About how many; 1,000 by default.",
        ),
        ("after" = Option<String>, Query, description = "The `next` of the previous page."),
    ),
    responses(
        (
            status = 200,
            description = "The counters.",
            content((CounterPage = "application/json"), (String = "text/csv")),
        ),
        (status = 501, description = "The store cannot list its keys.", body = ApiError),
    ),
)]
pub(super) async fn counters(
    State(admin): State<Admin>,
    Extension(identity): Extension<Identity>,
    Extension(cursors): Extension<Arc<HiddenCursors>>,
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
    let size = page_size(&mut query, DEFAULT_PAGE_SIZE)?;
    let mut after = query.take("after")?;
    if identity.scope == Scope::Read {
        after = after.map(|handle| cursors.find(&handle)).transpose()?;
    }
    let limit_name = query.take("limit_name")?.filter(|name| !name.is_empty());
    let filter = SubjectFilter::take_from(&mut query, identity.scope)?;
    query.finish()?;

    let store = admin.store().await?;
    let engine = admin.context.worker.engine().clone();
    let rules = engine.rules().ok_or(Refusal::NoRules)?;
    let prefix = engine.behaviour().keys.namespace().to_owned();
    let identifier = Arc::new(Identifier::new(engine, rules, filter));
    let search = CounterSearch {
        store,
        identifier,
        prefix,
        limit_name,
        min_used,
        size,
    };
    let mut page = search.page(after).await?;
    if as_csv {
        return Ok(csv_response(search, page, identity.scope));
    }
    if identity.scope == Scope::Read {
        page.next = page.next.map(|cursor| cursors.hide(cursor));
    }
    Ok(Json(page).into_response())
}

/// The latest cursors of `read` tokens, which get a handle in place of each. MongoDB's cursor is a
/// key, and may hold a secret value.
#[derive(Default)]
pub(super) struct HiddenCursors(Mutex<VecDeque<(String, String)>>);

impl HiddenCursors {
    const CAPACITY: usize = 1024;

    fn hide(&self, cursor: String) -> String {
        let handle = format!("{:016x}", fastrand::u64(..));
        let mut cursors = self.0.lock();
        cursors.truncate(Self::CAPACITY - 1);
        cursors.push_front((handle.clone(), cursor));
        handle
    }

    fn find(&self, handle: &str) -> Result<String, ListError> {
        let cursors = self.0.lock();
        let found = cursors.iter().find(|(each, _)| each == handle);
        Ok(found.ok_or(ListError::Cursor)?.1.clone())
    }
}

struct CounterSearch {
    store: Arc<dyn Store>,
    identifier: Arc<Identifier>,
    prefix: String,
    limit_name: Option<String>,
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
            let count =
                (self.size - page.counters.len()).clamp(MIN_KEYS_PER_STEP, MAX_KEYS_PER_STEP);
            let step = self
                .store
                .keys(KeyWalk {
                    prefix: &self.prefix,
                    after: page.next.as_deref(),
                    count,
                })
                .await?;
            page.next = step.next;
            looked_at += step.keys.len();
            let identifier = self.identifier.clone();
            let (mut known, unknown) =
                in_background(move || Ok(identifier.identify(&step.keys))).await?;
            page.skipped += unknown;
            known.retain(|each| self.limit_name.is_none() || each.limit_name == self.limit_name);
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
            key, meter, limit, ..
        } = &counter;
        let mut locked_for = 0;
        if let Some(lockout) = &counter.lockout {
            let replies = self
                .store
                .apply(lockout, &[Op::Lockout(LockoutOp::Peek)])
                .await?;
            if let Some(Reply::Lockout(reply)) = replies.first() {
                locked_for = reply.wait;
            }
        }
        let is_locked = locked_for > 0;
        if counter.is_marker && !is_locked {
            return Ok(None);
        }
        let stand_in = RateLimit::new(meter.algorithm, 1, meter.window);
        let verdict = read_counter(&*self.store, key, &limit.unwrap_or(stand_in)).await?;
        let capacity = limit.map(|limit| limit.capacity());
        let share = capacity.map_or(0.0, |capacity| verdict.used as f64 / capacity as f64);
        // A locked subject is listed by its counter while that has a count, and then by its marker.
        let is_listed = if counter.is_marker {
            verdict.used == 0
        } else {
            verdict.used > 0
        };
        if !is_listed || (share < self.min_used && !is_locked) {
            return Ok(None);
        }
        let spent = if is_locked { u64::MAX } else { verdict.used };
        Ok(Some(LiveCounter {
            algorithm: meter.algorithm.name(),
            limit: limit.map(|limit| limit.requests_per_unit),
            burst: limit.and_then(|limit| limit.burst),
            window_seconds: meter.algorithm.is_rate().then(|| meter.window.seconds()),
            used: verdict.used,
            remaining: capacity.map(|capacity| capacity.saturating_sub(spent)),
            reset_after: verdict.reset.max(locked_for).div_ceil(1000),
            locked_out: is_locked.then_some(true),
            overridden: counter.overridden,
            guessed: counter.guessed,
            subject: counter.subject,
            name: counter.name,
        }))
    }
}

/// Reads a counter, and spends nothing. The limit must not be 0.
pub(super) async fn read_counter(
    store: &dyn Store,
    key: &Key,
    limit: &RateLimit,
) -> Result<Verdict, StoreError> {
    let read = if limit.meter.algorithm.is_rate() {
        Op::Rate(limit.allowance(), RateOp::READ)
    } else {
        Op::Slots(SlotOp::Peek {
            limit: limit.capacity(),
        })
    };
    let replies = store.apply(key, &[read]).await?;
    Ok(replies[0].verdict().unwrap_or_default())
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

const CSV_HEADING: &str = "domain,subject,rule,name,algorithm,limit,burst,window_seconds,\
    used,remaining,reset_after,overridden,guessed,locked_out\n";

/// Streams the pages as the caller reads them. If the store fails after the first page, the
/// transfer is broken off, so that a partial file cannot be taken for a whole one.
fn csv_response(search: CounterSearch, first: CounterPage, scope: Scope) -> Response {
    let later = stream::try_unfold(
        (search, first.next.clone()),
        move |(search, after)| async move {
            let Some(after) = after else { return Ok(None) };
            let page = search.page(Some(after)).await?;
            Ok::<_, BoxError>(Some((
                csv_rows(&page, Vec::new(), scope)?,
                (search, page.next),
            )))
        },
    );
    let body =
        Body::from_stream(stream::iter([csv_rows(&first, CSV_HEADING.into(), scope)]).chain(later));
    let headers = [
        (CONTENT_TYPE, "text/csv; charset=utf-8"),
        (CONTENT_DISPOSITION, "attachment; filename=counters.csv"),
    ];
    (headers, body).into_response()
}

fn csv_rows(page: &CounterPage, start: Vec<u8>, scope: Scope) -> Result<Vec<u8>, BoxError> {
    let mut writer = csv::Writer::from_writer(start);
    for counter in &page.counters {
        let LiveCounter {
            subject,
            algorithm,
            limit,
            burst,
            window_seconds,
            used,
            remaining,
            reset_after,
            ..
        } = counter;
        let entries: Vec<_> = subject
            .entries
            .iter()
            .map(|TextEntry { key, value }| visible_entry(key, value, scope))
            .collect();
        let rule = subject.rule.as_deref().unwrap_or_default();
        let name = counter.name.as_deref().unwrap_or_default();
        let texts = [&subject.domain, &entries.join(","), rule, name].map(as_text);
        let terms = (algorithm, limit, burst, window_seconds);
        writer.serialize((
            texts,
            terms,
            used,
            remaining,
            reset_after,
            counter.overridden,
            counter.guessed,
            counter.locked_out.is_some(),
        ))?;
    }
    Ok(writer.into_inner()?)
}

/// A spreadsheet runs a cell that starts like a formula. In many locales it also starts a new cell
/// at each `;`, whatever the quotes. Tabs and line breaks, which would too, are escaped.
fn as_text(cell: &str) -> String {
    let escaped = escape_controls(cell);
    let defuse = |part: &str| {
        let start = part.trim_start_matches([' ', '"']);
        let mark = if start.starts_with(['=', '+', '-', '@']) {
            "'"
        } else {
            ""
        };
        format!("{mark}{part}")
    };
    escaped.split_inclusive(';').map(defuse).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_cell_starts_a_formula_whatever_separates_the_cells() {
        for (cell, written) in [
            ("user=a-b", "user=a-b"),
            ("=1+1", "'=1+1"),
            ("user=a;=1+1;\" @b", "user=a;'=1+1;'\" @b"),
            ("user=a\t=1\n+2\u{202e}", r"user=a\t=1\n+2\u202e"),
        ] {
            assert_eq!(as_text(cell), written);
        }
    }
}
