//! `GET /periods`: the billing periods of all subjects that ended in a span of time, for invoices.
//!
//! `walk` finds the keys. They are listed whatever the rules say now, so a history outlasts its
//! rule. An entry with `counted: false` is left out, since no period records its value.

use std::sync::Arc;

use axum::Extension;
use axum::extract::State;
use axum::response::Response;
use indexmap::IndexSet;
use serde::Serialize;
use utoipa::ToSchema;

use super::Admin;
use super::identify::{Identified, Identifier};
use super::lists::{ListedSubject, SubjectFilter, visible_entry, visible_value};
use super::walk::{self, Csv, HiddenCursors, Listing, Page, as_text};
use crate::http_api::{ApiError, EndedPeriod, Identity, Query, Scope, TextEntry};
use crate::model::{Anchor, Period, UnixTime};
use crate::rules::RuleSet;
use crate::runtime::Refusal;
use crate::store::{self, ListError, Store, StoreError};

/// The columns before and after those of the keys.
const FIRST_COLUMN: &str = "domain";
const LAST_COLUMNS: [&str; 5] = ["name", "start", "end", "used", "other_entries"];
const MAX_KEY_COLUMNS: usize = 64;

#[derive(Serialize, ToSchema)]
pub(super) struct PeriodPage {
    /// Those of one subject and limit are together, newest first. A page may have none and still
    /// not be the last.
    periods: Vec<ListedPeriod>,
    /// The `after` of the next page; null at the end.
    next: Option<String>,
    /// Counters left out because their subject cannot be told from their key.
    skipped: usize,
}

#[derive(Serialize, ToSchema)]
struct ListedPeriod {
    #[serde(flatten)]
    subject: ListedSubject,
    /// The limit's `name`, if it has one.
    name: Option<String>,
    #[serde(flatten)]
    period: EndedPeriod,
}

/// List ended billing periods
///
/// Those of all subjects, a page at a time. Each subject and limit keeps its last 12. Periods in
/// which nothing was used are left out.
#[utoipa::path(
    get,
    path = "/periods",
    params(
        ("domain" = Option<String>, Query, description = "Only those of this domain."),
        (
            "from" = Option<String>,
            Query,
            description = "Only those that ended after this: a date, or a date and time, in UTC.",
        ),
        ("to" = Option<String>, Query, description = "Only those that had ended by this."),
        (
            "rule" = Option<String>,
            Query,
            description = "Only those of the rule with this name, as in the metrics.",
        ),
        ("filter" = Option<String>, Query, description = "Words that must all be in the subject."),
        ("limit_name" = Option<String>, Query, description = "Only those of this limit."),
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
            description = "About how many subjects; 1,000 by default.",
        ),
        ("after" = Option<String>, Query, description = "The `next` of the previous page."),
    ),
    responses(
        (
            status = 200,
            description = "The periods.",
            content((PeriodPage = "application/json"), (String = "text/csv")),
        ),
        (status = 501, description = "The store cannot list its keys.", body = ApiError),
    ),
)]
pub(super) async fn periods(
    State(admin): State<Admin>,
    Extension(identity): Extension<Identity>,
    Extension(cursors): Extension<Arc<HiddenCursors>>,
    mut query: Query,
) -> Result<Response, ApiError> {
    let from = take_time(&mut query, "from")?.unwrap_or_default();
    let to = take_time(&mut query, "to")?.unwrap_or(UnixTime(u64::MAX));
    if to < from {
        return Err(ApiError::field("to", "must not be before `from`"));
    }
    let filter = SubjectFilter::take_from(&mut query, identity.scope)?;
    let engine = admin.context.worker.engine();
    let rules = engine.rules().ok_or(Refusal::NoRules)?;
    let keys = key_columns(rules.set(), filter.domain.as_deref());
    let store = admin.store().await?;
    let has_moved_counts = admin.context.worker.has_moved_counts(&*store).await;
    let listing = EndedPeriods {
        from,
        to,
        keys,
        has_moved_counts: has_moved_counts.map_err(ListError::Store)?,
    };
    walk::respond(listing, &admin, identity.scope, &cursors, filter, query).await
}

fn take_time(query: &mut Query, name: &str) -> Result<Option<UnixTime>, ApiError> {
    let Some(text) = query.take(name)?.filter(|text| !text.is_empty()) else {
        return Ok(None);
    };
    match text.parse::<Anchor>() {
        Ok(time) => Ok(Some(time.in_utc())),
        Err(()) => Err(ApiError::field(name, format!("must be {}", Anchor::FORMS))),
    }
}

/// A file's heading is written before any subject is seen, so it has the keys that the rules count
/// billing periods by.
fn key_columns(rules: &RuleSet, domain: Option<&str>) -> IndexSet<String> {
    let mut keys = IndexSet::new();
    for rule in rules.rules() {
        let has_period = rule
            .limits
            .iter()
            .any(|it| it.limit.meter.is_billing_period());
        if !has_period || domain.is_some_and(|domain| domain != &*rule.domain) {
            continue;
        }
        for step in rule.path.iter().filter(|step| step.is_counted) {
            if keys.len() < MAX_KEY_COLUMNS && !keys.contains(&step.key) {
                keys.insert(step.key.clone());
            }
        }
    }
    keys
}

struct EndedPeriods {
    from: UnixTime,
    to: UnixTime,
    /// The keys that have a column in a CSV file.
    keys: IndexSet<String>,
    /// Whether an edit has carried any billing period's count into another.
    has_moved_counts: bool,
}

/// The periods of one counter.
struct History {
    subject: ListedSubject,
    name: Option<String>,
    periods: Vec<Period>,
}

impl Listing for EndedPeriods {
    type Item = History;

    const NAME: &str = "periods";
    const TAG: &str = "bp:";
    const FOLLOWS_EDITS: bool = false;

    async fn read(
        &self,
        store: &dyn Store,
        identifier: &Identifier,
        mut counter: Identified,
    ) -> Result<Option<History>, StoreError> {
        // It repeats what an enforced limit has counted, so it must not reach an invoice.
        if counter.is_trial {
            return Ok(None);
        }
        let mut read = store::read_periods(store, &counter.key, Default::default()).await?;
        if counter.needs_last_limit() {
            counter = counter.with_last_limit(read.open.limit);
        }
        read.ended
            .retain(|period| self.from < period.end && period.end <= self.to);
        if self.has_moved_counts {
            (identifier.worker)
                .leave_out_moved_count(store, &counter.key, &mut read.ended)
                .await?;
        }
        if read.ended.is_empty() || !identifier.accepts(&counter) {
            return Ok(None);
        }
        let mut subject = counter.subject;
        let uncounted = std::mem::take(&mut subject.uncounted);
        subject
            .entries
            .retain(|entry| !uncounted.contains(&entry.key));
        Ok(Some(History {
            subject,
            name: counter.name,
            periods: read.ended,
        }))
    }

    fn json(page: Page<History>) -> impl Serialize {
        let mut periods = Vec::new();
        for history in page.items {
            periods.extend(history.periods.into_iter().map(|period| ListedPeriod {
                subject: history.subject.clone(),
                name: history.name.clone(),
                period: period.into(),
            }));
        }
        PeriodPage {
            periods,
            next: page.next,
            skipped: page.skipped,
        }
    }

    fn csv_heading(&self) -> Vec<String> {
        let mut heading = vec![FIRST_COLUMN.to_owned()];
        for key in &self.keys {
            let is_taken = key == FIRST_COLUMN || LAST_COLUMNS.contains(&key.as_str());
            let prefix = if is_taken { "entry_" } else { "" };
            heading.push(format!("{prefix}{key}"));
        }
        heading.extend(LAST_COLUMNS.map(String::from));
        heading
    }

    fn write_csv(&self, history: &History, scope: Scope, csv: &mut Csv) -> csv::Result<()> {
        let mut values = vec![None; self.keys.len()];
        let mut others = Vec::new();
        for TextEntry { key, value } in &history.subject.entries {
            match self
                .keys
                .get_index_of(key)
                .map(|column| &mut values[column])
            {
                Some(cell @ None) => *cell = Some(as_text(&visible_value(key, value, scope))),
                _ => others.push(visible_entry(key, value, scope)),
            }
        }
        let name = history.name.as_deref().unwrap_or_default();
        let [domain, name, others] =
            [&history.subject.domain, name, &others.join(",")].map(as_text);
        for &period in &history.periods {
            let EndedPeriod { start, end, used } = period.into();
            csv.serialize((&domain, &values, &name, start, end, used, &others))?;
        }
        Ok(())
    }
}
