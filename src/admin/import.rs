//! `POST /import`, the route behind `weir import`. [`crate::backup`] has the format.
//!
//! An import is checked whole before it changes anything. A large file is sent as many small
//! exports, so neither side holds much.

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::json;
use utoipa::ToSchema;

use super::export::{CALLS_AT_ONCE, audit};
use super::guard::Caller;
use super::overrides::take_flag;
use super::{Admin, in_background, uncancellable};
use crate::backup::{AnnouncedRecord, LineError, PeriodsRecord, Reader, Record, Totals};
use crate::edits::is_history_line;
use crate::http_api::{ApiError, Query, read_body_up_to};
use crate::model::{Allowance, Anchoring, Key, Op, Periods, RateLimit, StateKind, UnixTime};
use crate::overrides::storage::{self, MAX_OVERRIDES};
use crate::overrides::{Effect, Override};
use crate::runtime::Worker;
use crate::seed::{self, NO_ALLOWANCE, Snapshot};
use crate::store::StoreError;

const MAX_BODY_BYTES: usize = 30 << 20;
const UNKNOWN_RULES: &str =
    "this weir cannot read how these rules counted; import it with the release that wrote it";
const UNKNOWN_KEY: &str =
    "this weir does not know its kind of key; import it with the release that wrote it";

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
