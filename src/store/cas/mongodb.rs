//! Items in MongoDB: one document each, `{_id, version, value, expires}`, replaced only where its version matches.
//!
//! A version is random, so a document that was deleted and made again never passes for the one that was read.

mod clock;
mod deployment;

use std::sync::Arc;

use futures_util::future::BoxFuture;
use mongodb::bson::spec::BinarySubtype;
use mongodb::bson::{Binary, DateTime, Document, doc};
use mongodb::error::{Error, ErrorKind, WriteFailure};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::Instant;

use self::deployment::{Deployment, Link, describe};
use super::breaker::{Breaker, Fault, Server, Turn};
use super::{Backend, Change, Found, Swap, Write, foreign_value};
use crate::store::redis::ConnectError;
use crate::store::url::Secret;
use crate::store::{NodeHealth, StoreError, StoreSettings};

/// The largest document, less room for the other fields.
const MAX_VALUE: usize = (16 << 20) - 1024;
const DUPLICATE_KEY: i32 = 11000;

pub(crate) struct Mongodb(Breaker<Deployment>);

impl Mongodb {
    /// Returns at once, and connects in the background on the current runtime until it is dropped.
    pub(crate) fn connect(url: &Secret, settings: &StoreSettings) -> Result<Self, ConnectError> {
        Ok(Self(Breaker::start(Deployment::new(url, settings)?, settings.timeout)))
    }
}

impl Backend for Mongodb {
    fn swap<'a>(
        &'a self,
        key: &'a str,
        change: Change<'a>,
        deadline: Instant,
    ) -> BoxFuture<'a, Result<Swap, StoreError>> {
        Box::pin(self.0.call(deadline, async move |turn| swap(turn, key, change).await))
    }

    fn kind(&self) -> &'static str {
        Deployment::KIND
    }

    fn max_value(&self) -> usize {
        MAX_VALUE
    }

    fn started(&self) -> BoxFuture<'_, ()> {
        Box::pin(async { _ = self.0.link().await })
    }

    fn nodes(&self) -> Vec<NodeHealth> {
        vec![self.0.health()]
    }
}

async fn swap(turn: &mut Turn<Link>, key: &str, change: Change<'_>) -> Result<Swap, Fault> {
    let link = turn.link.clone();
    let seat = link.seats.clone().acquire_owned().await.map_err(|_| Fault::Lost("its client has closed".into()))?;
    let seat = Arc::new(seat);
    let (items, filter) = (link.items.clone(), doc! { "_id": key });
    let document = finish(&link, &seat, async move { items.find_one(filter).await }).await?.map_err(fault)?;

    let now = link.clock.now();
    let (value, version) = match &document {
        Some(document) => read(document, now).ok_or_else(|| Fault::Key(foreign_value()))?,
        None => (None, None),
    };
    let replacement = match change(Found { value, now: Some(now) }) {
        Write::Nothing => return Ok(Swap::Done),
        Write::Delete => None,
        Write::Put { value, lifetime } => {
            let value = Binary { subtype: BinarySubtype::Generic, bytes: value };
            let mut document = doc! { "_id": key, "version": fastrand::i64(..), "value": value };
            if let Some(lifetime) = lifetime {
                let expires = i64::try_from(u128::from(now) + lifetime.as_millis()).unwrap_or(i64::MAX);
                document.insert("expires", DateTime::from_millis(expires));
            }
            Some(document)
        }
    };

    turn.writing = true;
    let (items, unchanged) = (link.items.clone(), version.map(|version| doc! { "_id": key, "version": version }));
    let write = async move {
        Ok(match (unchanged, replacement) {
            (None, None) => true,
            (None, Some(document)) => items.insert_one(document).await.map(|_| true)?,
            (Some(unchanged), None) => items.delete_one(unchanged).await?.deleted_count == 1,
            (Some(unchanged), Some(document)) => items.replace_one(unchanged, document).await?.matched_count == 1,
        })
    };
    match finish(&link, &seat, write).await? {
        Ok(true) => Ok(Swap::Done),
        Ok(false) => Ok(Swap::Conflict),
        Err(error) if is_duplicate(&error) => Ok(Swap::Conflict),
        Err(error) => Err(fault(error)),
    }
}

/// The value and the version. The server deletes expired documents only once a minute, so their values are hidden.
fn read(document: &Document, now: u64) -> Option<(Option<&[u8]>, Option<i64>)> {
    let (value, version) = (document.get_binary_generic("value").ok()?, document.get_i64("version").ok()?);
    let expired = document.get_datetime("expires").is_ok_and(|expires| expires.timestamp_millis() <= now.cast_signed());
    Some(((!expired).then_some(value), Some(version)))
}

/// The driver's futures must not be dropped halfway while their client is in use. So each is a task, which keeps its
/// seat after its caller has left, and is cut short only when the link has been given up.
async fn finish<T: Send + 'static>(
    link: &Link,
    seat: &Arc<OwnedSemaphorePermit>,
    command: impl Future<Output = Result<T, Error>> + Send + 'static,
) -> Result<Result<T, Error>, Fault> {
    let (seat, given_up) = (seat.clone(), link.given_up.clone());
    let task = tokio::spawn(async move {
        let _seat = seat;
        given_up.run_until_cancelled(command).await
    });
    task.await.ok().flatten().ok_or_else(|| Fault::Lost("its client has closed".into()))
}

fn is_duplicate(error: &Error) -> bool {
    matches!(&*error.kind, ErrorKind::Write(WriteFailure::WriteError(error)) if error.code == DUPLICATE_KEY)
}

fn fault(error: Error) -> Fault {
    const UNAUTHORIZED: i32 = 13;
    match &*error.kind {
        ErrorKind::Command(failure) if failure.code == UNAUTHORIZED => Fault::Refused(describe(&error)),
        ErrorKind::Write(WriteFailure::WriteError(_)) => Fault::Refused(describe(&error)),
        _ => Fault::Lost(describe(&error)),
    }
}
