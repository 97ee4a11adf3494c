//! The MongoDB back end of `cas`. Each key is one document, `{_id, version, value, expires}`, which
//! is replaced only if its version is still the one that was read.
//!
//! A version is random, so a document that was deleted and made again never passes for the old one.
//! A TTL index on `expires` deletes old documents. `connection` sets up the driver.

mod connection;

use std::sync::Arc;
use std::time::Duration;

use futures_util::TryStreamExt;
use futures_util::future::BoxFuture;
use mongodb::bson::spec::BinarySubtype;
use mongodb::bson::{Binary, DateTime, Document, doc};
use mongodb::error::{Error, ErrorKind, WriteFailure};
use tokio::sync::{OwnedSemaphorePermit, SemaphorePermit};
use tokio::time::{Instant, timeout_at};

use self::connection::{Deployment, MongoConnection, describe};
use super::cas::{Backend, Change, Found, Items, Swap, Swapping, Write};
use super::settings::ConnectError;
use super::url::Secret;
use super::{
    KeyPage, KeyStep, KeyWalk, ListError, NodeHealth, StoreError, StoreSettings, as_not_applied,
    foreign_value, unanswered,
};
use crate::net::{Breaker, Fault, NodeStatus, Unanswered, ping_timeout};

const KIND: &str = "MongoDB";
/// The largest document, less the space for the other fields.
const MAX_VALUE: usize = (16 << 20) - 1024;
const DUPLICATE_KEY: i32 = 11000;

pub(crate) struct Mongodb {
    breaker: Breaker<MongoConnection>,
    timeout: Duration,
}

impl Mongodb {
    /// Returns at once, and connects in the background on the current runtime until it is dropped.
    pub(crate) fn connect(url: &Secret, settings: &StoreSettings) -> Result<Items, ConnectError> {
        let deployment = Deployment::new(url, settings)?;
        let server = Breaker::start(
            KIND,
            deployment.address(),
            deployment,
            ping_timeout(settings.timeout),
        );
        let backend = Box::new(Self {
            breaker: server,
            timeout: settings.timeout,
        });
        Ok(Items {
            backend,
            kind: KIND,
            max_value: MAX_VALUE,
            timeout: settings.timeout,
        })
    }
}

impl Backend for Mongodb {
    fn swap<'a>(&'a self, key: &'a str, change: Change<'a>, deadline: Instant) -> Swapping<'a> {
        Box::pin(
            async move { swap(Call::begin(&self.breaker, deadline).await?, key, change).await },
        )
    }

    fn node_status(&self, _key: &str) -> Option<Arc<NodeStatus>> {
        Some(self.breaker.status().clone())
    }

    fn keys<'a>(&'a self, walk: KeyWalk<'a>) -> KeyStep<'a> {
        let deadline = Instant::now() + self.timeout;
        Box::pin(async move { keys(Call::begin(&self.breaker, deadline).await?, walk).await })
    }

    fn started(&self) -> BoxFuture<'_, ()> {
        Box::pin(async { _ = self.breaker.connection().await })
    }

    fn nodes(&self) -> Vec<NodeHealth> {
        vec![self.breaker.health()]
    }
}

async fn swap(call: Call<'_>, key: &str, change: Change<'_>) -> Result<Swap, StoreError> {
    let items = call.connection.items.clone();
    let filter = doc! { "_id": key };
    let document = call
        .finish(async move { items.find_one(filter).await })
        .await
        .map_err(as_not_applied)?;

    let now = call.connection.clock.now();
    let (value, version) = match &document {
        Some(document) => read(document, now).ok_or_else(foreign_value)?,
        None => (None, None),
    };
    let replacement = match change(Found {
        value,
        now: Some(now),
    }) {
        Write::Nothing => return Ok(Swap::Done),
        Write::Delete => None,
        Write::Put { value, lifetime } => {
            let value = Binary {
                subtype: BinarySubtype::Generic,
                bytes: value,
            };
            let mut document = doc! { "_id": key, "version": fastrand::i64(..), "value": value };
            if let Some(lifetime) = lifetime {
                let expires =
                    i64::try_from(u128::from(now) + lifetime.as_millis()).unwrap_or(i64::MAX);
                document.insert("expires", DateTime::from_millis(expires));
            }
            Some(document)
        }
    };

    let items = call.connection.items.clone();
    let unchanged = version.map(|version| doc! { "_id": key, "version": version });
    let write = async move {
        Ok(match (unchanged, replacement) {
            (None, None) => true,
            (None, Some(document)) => match items.insert_one(document).await {
                Err(error) if is_duplicate(&error) => false,
                inserted => inserted.map(|_| true)?,
            },
            (Some(unchanged), None) => items.delete_one(unchanged).await?.deleted_count == 1,
            (Some(unchanged), Some(document)) => {
                items.replace_one(unchanged, document).await?.matched_count == 1
            }
        })
    };
    Ok(if call.finish(write).await? {
        Swap::Done
    } else {
        Swap::Conflict
    })
}

/// Lists keys in the order of their names, so the last name of a page is the next page's cursor.
async fn keys(call: Call<'_>, walk: KeyWalk<'_>) -> Result<KeyPage, ListError> {
    // In hex, as a key has characters that mean something in a query. Keys are ASCII, so none sorts
    // after DEL.
    let after = walk.after.map_or(Some(walk.prefix.into()), |hex| {
        String::from_utf8(hex::decode(hex).ok()?).ok()
    });
    let after = after
        .filter(|after| after.starts_with(walk.prefix))
        .ok_or(ListError::Cursor)?;
    let items = call.connection.items.clone();
    let range = doc! { "_id": { "$gt": after, "$lt": format!("{}\x7f", walk.prefix) } };
    let count = walk.count;
    let find = async move {
        let found = items
            .find(range)
            .projection(doc! { "_id": 1 })
            .sort(doc! { "_id": 1 })
            .limit(count as i64);
        found.await?.try_collect::<Vec<_>>().await
    };
    let documents = call.finish(find).await?;
    let keys: Vec<_> = documents
        .iter()
        .filter_map(|document| Some(document.get_str("_id").ok()?.to_owned()))
        .collect();
    Ok(KeyPage {
        next: keys.last().filter(|_| keys.len() == count).map(hex::encode),
        keys,
    })
}

/// The value and the version. The server deletes expired documents only once a minute, so their
/// values are hidden.
fn read(document: &Document, now: u64) -> Option<(Option<&[u8]>, Option<i64>)> {
    let value = document.get_binary_generic("value").ok()?;
    let version = document.get_i64("version").ok()?;
    let expired = document
        .get_datetime("expires")
        .is_ok_and(|expires| expires.timestamp_millis() <= now.cast_signed());
    Some(((!expired).then_some(value), Some(version)))
}

/// A call that the breaker has admitted, and that has a permit for one of the driver's connections.
struct Call<'a> {
    server: &'a Breaker<MongoConnection>,
    connection: Arc<MongoConnection>,
    permit: Arc<OwnedSemaphorePermit>,
    deadline: Instant,
    _permit: SemaphorePermit<'a>,
}

impl<'a> Call<'a> {
    async fn begin(
        server: &'a Breaker<MongoConnection>,
        deadline: Instant,
    ) -> Result<Self, StoreError> {
        let (connection, _permit) = server
            .admit(deadline)
            .await
            .map_err(StoreError::NotApplied)?;
        let Ok(Ok(permit)) = timeout_at(deadline, connection.permits.clone().acquire_owned()).await
        else {
            return Err(unanswered(
                server,
                Unanswered::Unsent("no connection within the store timeout"),
            ));
        };
        Ok(Self {
            server,
            connection,
            permit: Arc::new(permit),
            deadline,
            _permit,
        })
    }

    /// Runs a command until the call's deadline. The driver's futures must not be dropped halfway
    /// while their client is in use. So each runs as a task, which keeps its permit after its
    /// caller has left, and is cut short only when the connection is dropped.
    async fn finish<T: Send + 'static>(
        &self,
        command: impl Future<Output = Result<T, Error>> + Send + 'static,
    ) -> Result<T, StoreError> {
        let permit = self.permit.clone();
        let closed = self.connection.closed.clone();
        let task = tokio::spawn(async move {
            let _connection_permit = permit;
            closed.run_until_cancelled(command).await
        });
        match timeout_at(self.deadline, task).await {
            Ok(Ok(Some(outcome))) => outcome.map_err(|error| classify(self.server, &error)),
            _ => Err(unanswered(
                self.server,
                Unanswered::Sent("no answer within the store timeout"),
            )),
        }
    }
}

fn is_duplicate(error: &Error) -> bool {
    match &*error.kind {
        ErrorKind::Write(WriteFailure::WriteError(error)) => error.code == DUPLICATE_KEY,
        _ => false,
    }
}

fn classify(server: &Breaker<MongoConnection>, error: &Error) -> StoreError {
    const UNAUTHORIZED: i32 = 13;
    let note = |remedy, fault| server.status().note_error(describe(error) + remedy, fault);
    match &*error.kind {
        ErrorKind::Command(failure) if failure.code == UNAUTHORIZED => {
            StoreError::NotApplied(note("; give the user the readWrite role", Fault::Server))
        }
        ErrorKind::Write(WriteFailure::WriteError(_)) => {
            StoreError::NotApplied(note("", Fault::Server))
        }
        ErrorKind::Command(_) | ErrorKind::Write(_) => {
            StoreError::PerhapsApplied(note("", Fault::Unclear))
        }
        kind => {
            server.ping_now();
            // The driver had no connection on which to send the command.
            let unsent = matches!(
                kind,
                ErrorKind::ServerSelection { .. } | ErrorKind::Authentication { .. }
            );
            let cause = server.message(describe(error));
            if unsent {
                StoreError::NotApplied(cause)
            } else {
                StoreError::PerhapsApplied(cause)
            }
        }
    }
}
