//! `GET /export`, the route behind `weir export`. [`crate::backup`] has the format.
//!
//! An export is made as its caller reads it: the overrides, how the rules count, the lockouts that
//! have a marker, and then every other long key of the store.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use axum::body::Body;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, TryStreamExt, stream};
use http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use serde_json::{Value, json};

use super::guard::Caller;
use super::identify::{Identified, Identifier, earlier_keys};
use super::lists::SubjectFilter;
use super::overrides::json::date;
use super::{Admin, in_background};
use crate::backup::{
    AnnouncedRecord, CounterRecord, Header, LockoutRecord, PeriodsRecord, Record, Writer,
};
use crate::http_api::{ApiError, Query};
use crate::model::{
    Allowance, Anchoring, Key, LockoutOp, Meter, Op, Periods, RateOp, Reply, StateKind,
};
use crate::overrides::Override;
use crate::overrides::storage::{self};
use crate::runtime::{Engine, Refusal};
use crate::seed::{NO_ALLOWANCE, Snapshot};
use crate::store::{KeyWalk, ListError, Store, StoreError};
use crate::telemetry::audit::AuditLine;

const OVERRIDES_PER_STEP: usize = 1000;
/// Redis serves nobody else while it scans, and takes well under a millisecond for this many.
const KEYS_PER_STEP: usize = 500;
/// Decisions queue behind these at the store, for under a millisecond on Redis.
pub(super) const CALLS_AT_ONCE: usize = 64;
/// Past this many lockouts, one may be written twice. That does no harm.
const MAX_KNOWN_LOCKOUTS: usize = 100_000;

/// Export overrides and long counters
///
/// As JSON lines, for `POST /import`. They hold whole values, so this needs the scope `write`. If
/// the store fails midway, the transfer is broken off.
#[utoipa::path(
    get,
    path = "/export",
    params(
        ("only" = Option<String>, Query, description = "`overrides`, or `counters` with lockouts."),
    ),
    responses(
        (status = 200, description = "The export.", content((String = "application/x-ndjson"))),
        (status = 501, description = "The store cannot list its keys.", body = ApiError),
    ),
)]
pub(super) async fn export(
    State(admin): State<Admin>,
    caller: Caller,
    mut query: Query,
) -> Result<Response, ApiError> {
    let only = query.take("only")?;
    if !matches!(only.as_deref(), None | Some("overrides" | "counters")) {
        return Err(ApiError::field("only", "must be `overrides` or `counters`"));
    }
    query.finish()?;
    let engine = admin.context.worker.engine().clone();
    let rules = engine.rules().ok_or(Refusal::NoRules)?;
    let keys = &engine.behaviour().keys;
    let store = admin.store().await?;

    let mut steps = Vec::new();
    if only.as_deref() != Some("overrides") {
        // Once the reply has begun, a store that cannot list could no longer be told of.
        let (prefix, after, count) = (keys.namespace(), None, 1);
        store
            .keys(KeyWalk {
                prefix,
                after,
                count,
            })
            .await?;
        steps.push(Step::Keys(keys.namespace().into(), None));
        steps.push(Step::Keys(keys.marker_prefix(), None));
        steps.push(Step::Rules);
    }
    if only.as_deref() != Some("counters") {
        let all = admin.overrides.all().await?;
        let chunks = all.chunks(OVERRIDES_PER_STEP).rev();
        steps.extend(chunks.map(|chunk| Step::Overrides(chunk.to_vec())));
    }
    audit(&engine, "export", "export started", &caller, json!(only));

    let header = Header::new(keys.namespace(), keys.hashes_values(), date(engine.now().0));
    let export = Export {
        identifier: Arc::new(Identifier::new(
            admin.context.worker.clone(),
            rules,
            SubjectFilter::all(),
            None,
            true,
        )),
        engine,
        store,
        steps,
        has_moved_counts: false,
        known_lockouts: HashSet::new(),
        has_skipped: AtomicBool::new(false),
    };
    let pieces = stream::try_unfold(Some((export, Writer::new(header))), next_piece);
    let pieces = pieces.inspect_err(|error| {
        tracing::warn!(
            %error,
            "an export was broken off; run it again once the store answers"
        )
    });
    let headers = [
        (CONTENT_TYPE, "application/x-ndjson"),
        (CONTENT_DISPOSITION, "attachment; filename=weir.jsonl"),
    ];
    Ok((headers, Body::from_stream(pieces)).into_response())
}

enum Step {
    Overrides(Vec<Arc<Override>>),
    /// It comes before the keys.
    Rules,
    /// The keys with this prefix, from this cursor on.
    Keys(String, Option<String>),
}

struct Export {
    engine: Arc<Engine>,
    store: Arc<dyn Store>,
    identifier: Arc<Identifier>,
    /// What is left to do, the next step last.
    steps: Vec<Step>,
    /// Whether an edit has carried any billing period's count into another.
    has_moved_counts: bool,
    /// The lockouts that were found by their markers.
    known_lockouts: HashSet<Key>,
    has_skipped: AtomicBool,
}

/// A counter or a lockout to read.
struct Source {
    /// What its line calls it.
    name: String,
    key: Key,
    allowance: Option<Allowance>,
    /// For a billing period from before an edit, today's counter, which may take its open count.
    successor: Option<(Key, Allowance)>,
}

/// `None` once the last line is out.
type Unfinished = Option<(Export, Writer)>;

async fn next_piece(state: Unfinished) -> Result<Option<(Vec<u8>, Unfinished)>, ApiError> {
    let Some((mut export, mut writer)) = state else {
        return Ok(None);
    };
    while let Some(step) = export.steps.pop() {
        for record in export.take(step).await? {
            writer.write(&record);
        }
        // This thread also accepts connections.
        tokio::task::yield_now().await;
        if writer.pending() > 0 {
            return Ok(Some((writer.take(), Some((export, writer)))));
        }
    }
    Ok(Some((writer.finish(), None)))
}

impl Export {
    async fn take(&mut self, step: Step) -> Result<Vec<Record>, ApiError> {
        let (prefix, after) = match step {
            Step::Overrides(overrides) => {
                let record = |each: &Arc<_>| Record::Override(storage::to_json(each));
                return Ok(overrides.iter().map(record).collect());
            }
            Step::Rules => {
                let has_moved_counts = self.identifier.worker.has_moved_counts(&*self.store);
                self.has_moved_counts = has_moved_counts.await.map_err(ListError::Store)?;
                let engine = self.engine.clone();
                let lines = in_background(move || Ok(engine.export_rules())).await?;
                let record = |line: Vec<u8>| {
                    Record::Rules(serde_json::from_slice(&line).expect("a line is plain JSON"))
                };
                return Ok(lines.into_iter().map(record).collect());
            }
            Step::Keys(prefix, after) => (prefix, after),
        };
        let walk = KeyWalk {
            prefix: &prefix,
            after: after.as_deref(),
            count: KEYS_PER_STEP,
        };
        let page = self.store.keys(walk).await?;
        let sources = if prefix == self.engine.behaviour().keys.marker_prefix() {
            self.marked_lockouts(page.keys).await?
        } else {
            self.long_keys(page.keys).await?
        };
        if page.next.is_some() {
            self.steps.push(Step::Keys(prefix, page.next));
        }
        let reads = stream::iter(sources).map(|source| self.read(source));
        let records: Vec<_> = reads.buffer_unordered(CALLS_AT_ONCE).try_collect().await?;
        Ok(records.into_iter().flatten().collect())
    }

    /// These go by their counters' keys, from which their own can be made under any prefix.
    async fn marked_lockouts(&mut self, markers: Vec<String>) -> Result<Vec<Source>, ApiError> {
        let mut identified = self.identify(markers.clone()).await?;
        let keys = &self.engine.behaviour().keys;
        let mut sources = Vec::new();
        for marker in markers {
            let counter = keys.marked_counter(&marker);
            let Some(mut counter) = counter.and_then(|name| keys.key_of_stored(&name)) else {
                continue;
            };
            let mut key = keys.lockout_key(&counter, false);
            if self.known_lockouts.len() < MAX_KNOWN_LOCKOUTS {
                self.known_lockouts.insert(key.clone());
            }
            if let Some(today) = identified.remove(&counter)
                && let Some(lockout) = today.lockout
            {
                counter = today.key;
                key = lockout;
            }
            sources.push(Source {
                name: keys.without_namespace(&counter).into(),
                key,
                allowance: None,
                successor: None,
            });
        }
        Ok(sources)
    }

    async fn long_keys(&self, names: Vec<String>) -> Result<Vec<Source>, ApiError> {
        let keys = &self.engine.behaviour().keys;
        let found = names.iter().filter_map(|name| keys.key_of_stored(name));
        let is_lasting = |key: &Key| key.is_long() || key.kind() == StateKind::Marks;
        let wanted = found.filter(|key| is_lasting(key) && !self.known_lockouts.contains(key));
        let wanted: Vec<_> = wanted.collect();
        let names: Vec<_> = wanted.iter().map(|key| key.as_str().to_owned()).collect();
        let mut identified = self.identify(names).await?;
        let source = |key: Key, allowance| Source {
            name: keys.without_namespace(&key).into(),
            key,
            allowance,
            successor: None,
        };
        let mut sources = Vec::new();
        for stored in wanted {
            let Some(today) = identified.remove(&stored) else {
                sources.push(source(stored, None));
                continue;
            };
            let allowance = today.limit.map(|it| it.allowance());
            // An earlier billing period also has the periods that have ended.
            if today.key != stored && stored.meter().is_some_and(Meter::is_billing_period) {
                sources.push(Source {
                    successor: Some((today.key.clone(), allowance.unwrap_or(NO_ALLOWANCE))),
                    ..source(stored, None)
                });
            }
            sources.push(source(today.key, allowance));
        }
        Ok(sources)
    }

    /// By the key of the stored counter. One from before an edit is exported as today's, since the
    /// store that it goes into has no history of the rules.
    async fn identify(&self, names: Vec<String>) -> Result<HashMap<Key, Identified>, ApiError> {
        let identifier = self.identifier.clone();
        let (known, _) = in_background(move || Ok(identifier.identify(&names))).await?;
        let by_stored_key = |it: Identified| (it.found_by.as_ref().unwrap_or(&it.key).clone(), it);
        Ok(known.into_iter().map(by_stored_key).collect())
    }

    /// `None` if nothing is counted under the key.
    async fn read(&self, source: Source) -> Result<Option<Record>, ApiError> {
        let Source { name, key, .. } = source;
        // Under the lowest limit, a bucket refills the least.
        let allowance = source.allowance.unwrap_or(NO_ALLOWANCE);
        let is_billing_period = key.meter().is_some_and(Meter::is_billing_period);
        let ops: &[Op] = match key.kind() {
            StateKind::Lockout => &[Op::Lockout(LockoutOp::Peek)],
            StateKind::Marks => &[Op::ReadMark],
            _ if is_billing_period => &Periods::reads(Anchoring::default()),
            _ => &[Op::Rate(allowance, RateOp::READ)],
        };
        if earlier_keys(&key).next().is_some() {
            let carried = self.identifier.worker.carry_into(&key, allowance).await;
            carried.map_err(ListError::Store)?;
        }
        let as_of = self.engine.now();
        let replies = match self.store.apply(&key, ops).await {
            Err(StoreError::Key(cause)) => {
                if !self.has_skipped.swap(true, Relaxed) {
                    tracing::warn!(%cause, "an export leaves out keys that hold no counter");
                }
                return Ok(None);
            }
            replies => replies.map_err(ListError::Store)?,
        };
        if let Reply::LatestMark(latest) = replies[0] {
            let of_open_period = latest.filter(|it| it.period_end > as_of);
            return Ok(of_open_period.map(|it| Record::Announced(AnnouncedRecord::new(name, it))));
        }
        if is_billing_period {
            let mut periods = Periods::from_replies(&replies);
            let worker = &self.identifier.worker;
            if let Some((successor, allowance)) = &source.successor {
                let carried = worker.carry_into(successor, *allowance).await;
                carried.map_err(ListError::Store)?;
                // It limits nothing any longer, so it is treated as one that has ended.
                let open = std::mem::take(&mut periods.open.period);
                periods.ended.insert(0, open);
            }
            if self.has_moved_counts || source.successor.is_some() {
                let moved = worker.leave_out_moved_count(&*self.store, &key, &mut periods.ended);
                moved.await.map_err(ListError::Store)?;
            }
            return Ok(PeriodsRecord::new(name, &periods).map(Record::Periods));
        }
        let Some(snapshot) = Snapshot::of(&replies[0], as_of).filter(|it| it.used > 0) else {
            return Ok(None);
        };
        if key.kind() == StateKind::Lockout {
            return Ok(Some(Record::Lockout(LockoutRecord {
                key: name,
                violations: snapshot.used,
                wait_ms: snapshot.reset,
                as_of: as_of.0,
            })));
        }
        Ok(Some(Record::Counter(CounterRecord {
            key: name,
            used: snapshot.used,
            reset_ms: snapshot.reset,
            as_of: as_of.0,
            rate: allowance.rate,
            capacity: source.allowance.map_or(snapshot.used, |it| it.capacity),
        })))
    }
}

pub(super) fn audit(
    engine: &Engine,
    action: &'static str,
    message: &'static str,
    by: &Caller,
    after: Value,
) {
    let line = AuditLine {
        action,
        message,
        subject: Value::Null,
        before: Value::Null,
        after,
        caller: &by.0,
        reason: None,
    };
    line.log(engine);
}
