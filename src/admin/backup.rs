//! `GET /export` and `POST /import`, the routes behind `weir export` and `weir import`.
//!
//! An export is made as its caller reads it: the overrides, then the lockouts that have a marker,
//! then every other long key of the store. An import is checked whole before it changes anything.
//! A large file is sent as many small exports, so neither side holds much. [`crate::backup`] has
//! the format.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, TryStreamExt, stream};
use http::StatusCode;
use http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use super::guard::Caller;
use super::identify::{Identified, Identifier, earlier_keys};
use super::lists::SubjectFilter;
use super::overrides::json::date;
use super::overrides::take_flag;
use super::{Admin, in_background, uncancellable};
use crate::backup::{
    AnnouncedRecord, CounterRecord, Header, LineError, LockoutRecord, PeriodsRecord, Reader,
    Record, Totals, Writer,
};
use crate::edits::is_history_line;
use crate::http_api::{ApiError, Query, read_body_up_to};
use crate::model::{
    Allowance, Anchoring, Key, LockoutOp, Meter, Op, Periods, RateLimit, RateOp, Reply, StateKind,
    UnixTime,
};
use crate::overrides::storage::{self, MAX_OVERRIDES};
use crate::overrides::{Effect, Override};
use crate::runtime::{Engine, Refusal, Worker};
use crate::seed::{self, NO_ALLOWANCE, Snapshot};
use crate::store::{KeyWalk, ListError, Store, StoreError};
use crate::telemetry::audit::AuditLine;

const MAX_BODY_BYTES: usize = 30 << 20;
const OVERRIDES_PER_STEP: usize = 1000;
/// Redis serves nobody else while it scans, and takes well under a millisecond for this many.
const KEYS_PER_STEP: usize = 500;
/// Decisions queue behind these at the store, for under a millisecond on Redis.
const CALLS_AT_ONCE: usize = 64;
/// Past this many lockouts, one may be written twice. That does no harm.
const MAX_KNOWN_LOCKOUTS: usize = 100_000;
const UNKNOWN_RULES: &str =
    "this weir cannot read how these rules counted; import it with the release that wrote it";
const UNKNOWN_KEY: &str =
    "this weir does not know its kind of key; import it with the release that wrote it";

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
    /// Whether it is a billing period whose open count is exported as its successor's.
    is_superseded: bool,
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
                is_superseded: false,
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
            is_superseded: false,
        };
        let mut sources = Vec::new();
        for stored in wanted {
            let Some(today) = identified.remove(&stored) else {
                sources.push(source(stored, None));
                continue;
            };
            // An earlier billing period also has the periods that have ended.
            if today.key != stored && stored.meter().is_some_and(Meter::is_billing_period) {
                sources.push(Source {
                    is_superseded: today.meter.is_billing_period(),
                    ..source(stored, None)
                });
            }
            sources.push(source(today.key, today.limit.map(|it| it.allowance())));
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
            if source.is_superseded {
                periods.open.period.used = 0;
            }
            if self.has_moved_counts {
                let worker = &self.identifier.worker;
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

/// What an import did, or would do.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize, ToSchema)]
pub(crate) struct ImportReply {
    /// The overrides that were set, and the counters and lockouts that now have at least the
    /// export's count.
    pub imported: Totals,
    /// Overrides that the store has already, or has a later change of.
    pub kept: u64,
    /// Lines whose override, window or lockout is over.
    pub ended: u64,
    /// Lines that fit only the export's key prefix, because their key is a digest.
    pub left_out: u64,
    /// How many more overrides the store could hold before this import.
    pub room: u64,
    /// The overrides that replaced none.
    pub added: u64,
}

impl ImportReply {
    /// Adds the reply to a later batch of the same file.
    pub(crate) fn include(&mut self, batch: Self) {
        self.imported.overrides += batch.imported.overrides;
        self.imported.counters += batch.imported.counters;
        self.imported.lockouts += batch.imported.lockouts;
        self.kept += batch.kept;
        self.ended += batch.ended;
        self.left_out += batch.left_out;
        self.room = self.room.max(batch.room);
        self.added += batch.added;
    }
}

/// Import an export
///
/// The body is what `GET /export` gave, of at most 30 MiB; `weir import` takes any size. It is
/// checked whole before anything changes. An import lowers no count, replaces no later override,
/// and can be repeated.
#[utoipa::path(
    post,
    path = "/import",
    params(("dry_run" = Option<bool>, Query, description = "`true` changes nothing.")),
    request_body(content = String, content_type = "application/x-ndjson"),
    responses(
        (status = 200, description = "What was imported.", body = ImportReply),
        (status = 409, description = "There would be over 100,000 overrides.", body = ApiError),
        (status = 501, description = "The store cannot hold overrides.", body = ApiError),
    ),
)]
pub(super) async fn import(
    State(admin): State<Admin>,
    caller: Caller,
    mut query: Query,
    body: Body,
) -> Result<Json<ImportReply>, ApiError> {
    let dry_run = take_flag(&mut query, "dry_run")?;
    query.finish()?;
    let body = read_body_up_to(body, MAX_BODY_BYTES).await?;
    let worker = admin.context.worker.clone();
    let plan = in_background(move || {
        let text = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&body);
        Plan::read(text, &worker).map_err(ApiError::bad_request)
    });
    let plan = plan.await?;
    let reply = uncancellable(async move {
        let outcome = plan.apply(&admin, dry_run).await;
        let engine = admin.context.worker.engine();
        match &outcome {
            _ if dry_run => {}
            Ok(reply) => audit(engine, "import", "imported", &caller, json!(reply.imported)),
            Err(error) => audit(engine, "import", "import failed", &caller, json!(error)),
        }
        outcome
    });
    Ok(Json(reply.await??))
}

/// An export that has proved sound, as what to do in this store.
#[derive(Default)]
struct Plan {
    overrides: Vec<Override>,
    /// Lines of the history of the rules.
    rules: Vec<Vec<u8>>,
    raises: Vec<(Key, Allowance, Snapshot)>,
    histories: Vec<(Key, Vec<Op>)>,
    reply: ImportReply,
}

impl Plan {
    fn read(text: &[u8], worker: &Worker) -> Result<Self, LineError> {
        let mut reader = Reader::new(text)?;
        let header = reader.header.clone();
        if header.hash_values != worker.engine().behaviour().keys.hashes_values() {
            let with = if header.hash_values {
                "with"
            } else {
                "without"
            };
            return Err(reader.error(format!(
                "it was exported {with} --hash-values, so only a weir that runs {with} that flag \
                 can import it"
            )));
        }
        let mut plan = Self::default();
        while let Some(record) = reader.next()? {
            let added = plan.add(record, &header.namespace, worker);
            added.map_err(|cause| reader.error(cause))?;
        }
        Ok(plan)
    }

    fn add(&mut self, record: Record, namespace: &str, worker: &Worker) -> Result<(), String> {
        let (name, allowance, snapshot) = match &record {
            Record::Override(json) => {
                self.overrides.push(read_override(json, worker)?);
                return Ok(());
            }
            Record::Rules(json) if is_history_line(json.get().as_bytes()) => {
                self.rules.push(json.get().into());
                return Ok(());
            }
            Record::Rules(_) => return Err(UNKNOWN_RULES.into()),
            Record::Announced(it) => return self.add_announced(it, worker),
            Record::Periods(it) => return self.add_periods(it, namespace, worker),
            Record::Counter(it) => {
                let allowance = Allowance {
                    rate: it.rate,
                    capacity: it.capacity,
                };
                (&it.key, allowance, snapshot(it.used, it.reset_ms, it.as_of))
            }
            Record::Lockout(it) => {
                let snapshot = snapshot(it.violations, it.wait_ms, it.as_of);
                (&it.key, NO_ALLOWANCE, snapshot)
            }
        };
        let keys = &worker.engine().behaviour().keys;
        let key = keys.key_of_exported(name).ok_or(UNKNOWN_KEY)?;
        let targets = match (&record, key.meter()) {
            (Record::Counter(_), Some(meter)) if !meter.is_billing_period() => {
                worker.check(&RateLimit::new(
                    meter.algorithm,
                    allowance.capacity,
                    meter.window,
                ))?;
                vec![key]
            }
            (Record::Counter(_), _) => return Err(UNKNOWN_KEY.into()),
            _ if key.kind() == StateKind::Marks => return Err(UNKNOWN_KEY.into()),
            _ if key.kind() == StateKind::Lockout => vec![key],
            _ => {
                let lockout = keys.lockout_key(&key, false);
                [lockout]
                    .into_iter()
                    .chain(keys.lockout_marker(&key))
                    .collect()
            }
        };
        if seed::import(&targets[0], allowance, snapshot, worker.engine().now()).is_none() {
            self.reply.ended += 1;
        } else if !keys.can_move_from(namespace, name) {
            self.reply.left_out += 1;
        } else {
            self.reply.imported.count(&record);
            let raises = targets.into_iter().map(|key| (key, allowance, snapshot));
            self.raises.extend(raises);
        }
        Ok(())
    }

    /// Without these, each customer who is past a share would be told of that again.
    fn add_announced(&mut self, record: &AnnouncedRecord, worker: &Worker) -> Result<(), String> {
        let key = worker
            .engine()
            .behaviour()
            .keys
            .key_of_exported(&record.key);
        let key = key.filter(|key| key.kind() == StateKind::Marks);
        let op = Op::Mark(record.to_stored().restoring_op());
        self.histories.push((key.ok_or(UNKNOWN_KEY)?, vec![op]));
        Ok(())
    }

    fn add_periods(
        &mut self,
        record: &PeriodsRecord,
        namespace: &str,
        worker: &Worker,
    ) -> Result<(), String> {
        let keys = &worker.engine().behaviour().keys;
        let key = keys.key_of_exported(&record.key).ok_or(UNKNOWN_KEY)?;
        let meter = key.meter().filter(|meter| meter.is_billing_period());
        let retention = meter.ok_or(UNKNOWN_KEY)?.window.retention();
        let now = worker.engine().now();
        if record.periods().all(|it| it.end.plus(retention) <= now) {
            self.reply.ended += 1;
        } else if !keys.can_move_from(namespace, &record.key) {
            self.reply.left_out += 1;
        } else {
            self.reply.imported.counters += 1;
            let anchoring = Anchoring::from_number(record.anchor).unwrap_or_default();
            let ops = Periods::restoring(record.periods(), record.limit, anchoring);
            self.histories.push((key, ops));
        }
        Ok(())
    }

    async fn apply(self, admin: &Admin, dry_run: bool) -> Result<ImportReply, ApiError> {
        let mut reply = self.reply;
        reply.room = MAX_OVERRIDES.saturating_sub(admin.overrides.table().count()) as u64;
        if !self.overrides.is_empty() {
            let overrides = admin.overrides.import(self.overrides, dry_run).await?;
            reply.imported.overrides = overrides.set;
            reply.kept = overrides.kept;
            reply.ended += overrides.ended;
            reply.added = overrides.added;
        }
        if dry_run {
            return Ok(reply);
        }
        let store = &admin.store().await?;
        let engine = admin.context.worker.engine();
        if !self.rules.is_empty() {
            let engine = engine.clone();
            let rules = self.rules;
            in_background(move || {
                engine.import_rules(&rules);
                Ok(())
            })
            .await?;
        }
        let raises = self
            .raises
            .into_iter()
            .filter_map(|(key, allowance, snapshot)| {
                let op = seed::import(&key, allowance, snapshot, engine.now())?;
                Some((key, vec![op]))
            });
        let raises = stream::iter(raises.chain(self.histories))
            .map(|(key, ops)| async move { store.apply(&key, &ops).await.map(drop) });
        let raised = raises.buffer_unordered(CALLS_AT_ONCE).try_collect::<()>();
        raised.await.map_err(|error: StoreError| {
            let message = format!("the store failed midway; import it again: {error}");
            ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message)
        })?;
        Ok(reply)
    }
}

fn snapshot(used: u64, reset: u64, as_of: u64) -> Snapshot {
    let as_of = UnixTime(as_of);
    Snapshot { used, reset, as_of }
}

/// An error is the cause, to follow the line's number.
pub(crate) fn read_override(
    json: &serde_json::value::RawValue,
    worker: &Worker,
) -> Result<Override, String> {
    let unknown = "this weir cannot read this override; import it with the release that wrote it";
    let read = storage::from_json(json).ok_or(unknown)?;
    if let Effect::Replace(limit) = &read.effect {
        worker.check(limit)?;
    }
    Ok(read)
}

fn audit(engine: &Engine, action: &'static str, message: &'static str, by: &Caller, after: Value) {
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
