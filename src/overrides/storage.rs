//! Live overrides: kept in the store, copied into each process, and read by decisions from that
//! copy alone.
//!
//! The store holds [`Record`]s on pages, and an index with a random stamp for each page. A writer
//! changes a page and then its stamp; every replica polls the index and reads the pages whose stamp
//! is new to it. A page that cannot be read stays as it was last seen.

mod contents;
mod follow;
mod record;
mod shelf;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use parking_lot::Mutex;

pub(crate) use record::{Covers, Record, Terms, id_of, shown_entries};
pub(crate) use shelf::{ItemShelf, MemoryShelf, RedisShelf, Shelf};

use crate::model::Millis;
use crate::overrides::{Overrides, PAGES, Respelling, SubjectId};
use crate::rules::RuleSet;
use crate::store::{Clock, StoreError};
use contents::Contents;

pub(crate) const MAX_OVERRIDES: usize = 100_000;

/// The process whose calls the overrides apply to.
pub(crate) trait Replica: Send + Sync {
    fn overrides(&self) -> &Overrides;

    /// Calls `visit` with the rules in force, if there are any yet.
    fn with_rules(&self, visit: &mut dyn FnMut(&RuleSet));
}

pub(crate) struct Book {
    engine: Arc<dyn Replica>,
    /// Or why the store cannot hold overrides.
    shelf: Result<Box<dyn Shelf>, &'static str>,
    pages: Box<[Page]>,
    /// New overrides that are on their way to the store.
    arriving: AtomicUsize,
    /// Why this process's copy may be out of date.
    sync_error: Mutex<Option<String>>,
}

#[derive(Default)]
struct Page {
    /// Held from reading the page to installing it, so that an older reading never replaces a newer
    /// one.
    turn: tokio::sync::Mutex<()>,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    /// In the order of their ids.
    records: Vec<Arc<Record>>,
    first_expiry: Option<Millis>,
    respellings: Vec<Respelling>,
    /// The page may have been changed from here without getting a new stamp.
    unannounced: bool,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum ChangeError {
    #[error("{0}")]
    Unsupported(&'static str),
    #[error("there are {MAX_OVERRIDES} overrides, which is the limit; delete some first")]
    Full,
    #[error("the store failed, and nothing was changed: {0}")]
    NotMade(StoreError),
    #[error("the store failed, and the change may or may not have been made; send it again: {0}")]
    PerhapsMade(StoreError),
}

impl Book {
    pub(crate) fn new(
        engine: Arc<dyn Replica>,
        shelf: Result<Box<dyn Shelf>, &'static str>,
    ) -> Arc<Self> {
        let sync_error = Mutex::new(
            shelf
                .is_ok()
                .then(|| "the overrides are still being read".into()),
        );
        let pages = (0..PAGES).map(|_| Page::default()).collect();
        Arc::new(Self {
            engine,
            shelf,
            pages,
            arriving: AtomicUsize::new(0),
            sync_error,
        })
    }

    /// Why an override would not outlast this process, if so.
    pub(crate) fn impermanence(&self) -> Option<&'static str> {
        self.shelf
            .as_ref()
            .map_or_else(|reason| Some(*reason), |shelf| shelf.impermanence())
    }

    pub(crate) fn sync_error(&self) -> Option<String> {
        self.sync_error.lock().clone()
    }

    pub(crate) fn count(&self) -> usize {
        self.engine.overrides().count()
    }

    pub(crate) fn get(&self, id: SubjectId) -> Option<Arc<Record>> {
        self.live_on(id.page()).find(|record| record.id == id)
    }

    /// In the order of their ids.
    pub(crate) fn list(&self, after: Option<SubjectId>) -> impl Iterator<Item = Arc<Record>> {
        let records =
            (after.map_or(0, SubjectId::page)..PAGES).flat_map(|number| self.live_on(number));
        records.filter(move |record| Some(record.id) > after)
    }

    fn live_on(&self, number: usize) -> impl Iterator<Item = Arc<Record>> + use<> {
        let now = now();
        self.pages[number]
            .known
            .lock()
            .records
            .clone()
            .into_iter()
            .filter(move |record| record.is_live(now))
    }

    /// Sets a subject's override, or with `None` removes it, and returns the one that it had. The
    /// change applies in this process by then. The future must be run to its end.
    pub(crate) async fn change(
        &self,
        id: SubjectId,
        new: Option<Record>,
    ) -> Result<Option<Arc<Record>>, ChangeError> {
        let shelf = self
            .shelf
            .as_deref()
            .map_err(|reason| ChangeError::Unsupported(reason))?;
        let _turn = self.pages[id.page()].turn.lock().await;
        let contents = self
            .read(shelf, id.page())
            .await
            .map_err(ChangeError::NotMade)?;
        let old = contents.live().find(|record| record.id == id).cloned();
        if old.is_none() && new.is_none() {
            return Ok(None);
        }
        let arriving = usize::from(old.is_none());
        let others = self.arriving.fetch_add(arriving, Relaxed);
        let outcome = if old.is_none() && self.count() + others >= MAX_OVERRIDES {
            Err(ChangeError::Full)
        } else {
            self.write(shelf, id, new, &contents).await
        };
        self.arriving.fetch_sub(arriving, Relaxed);
        outcome?;
        self.announce(shelf, id.page())
            .await
            .map_err(ChangeError::PerhapsMade)?;
        Ok(old)
    }

    async fn write(
        &self,
        shelf: &dyn Shelf,
        id: SubjectId,
        new: Option<Record>,
        contents: &Contents,
    ) -> Result<(), ChangeError> {
        let number = id.page();
        // If the index is out of reach, no other replica could learn of the change, so it is better
        // not made.
        shelf.announce(number).await.map_err(ChangeError::NotMade)?;
        let new = new.map(|record| Record {
            revision: contents.next_revision(id),
            ..record
        });
        if let Err(error) = shelf
            .edit(
                number,
                new.as_ref().map(Record::encode),
                contents.obsolete(Some(id)),
            )
            .await
        {
            self.pages[number].known.lock().unannounced = true;
            return Err(ChangeError::PerhapsMade(error));
        }
        self.install(
            number,
            contents
                .live()
                .filter(|record| record.id != id)
                .cloned()
                .chain(new.map(Arc::new)),
        );
        Ok(())
    }

    /// What fails here is tried again at each poll.
    async fn announce(&self, shelf: &dyn Shelf, number: usize) -> Result<(), StoreError> {
        let outcome = shelf.announce(number).await;
        self.pages[number].known.lock().unannounced = outcome.is_err();
        outcome
    }

    /// Brings a page up to date. The caller holds its turn.
    async fn read(&self, shelf: &dyn Shelf, number: usize) -> Result<Contents, StoreError> {
        let contents = Contents::decode(number, shelf.page(number).await?, now());
        self.install(number, contents.live().cloned());
        Ok(contents)
    }

    fn install(&self, number: usize, records: impl Iterator<Item = Arc<Record>>) {
        let mut records: Vec<_> = records.collect();
        records.sort_unstable_by_key(|record| record.id);
        let mut known = self.pages[number].known.lock();
        self.engine
            .overrides()
            .replace(number, records.iter().map(|record| record.applied()));
        known.first_expiry = records.iter().filter_map(|record| record.expires_at).min();
        known.records = records;
        self.respell(&mut known);
    }

    /// Notes which of a page's overrides the present rules spell otherwise.
    fn respell(&self, known: &mut Known) {
        let mut respellings = Vec::new();
        self.engine.with_rules(&mut |rules| {
            respellings.extend(
                known
                    .records
                    .iter()
                    .filter_map(|record| record.respelling(rules)),
            );
        });
        self.engine
            .overrides()
            .respelled
            .replace(&known.respellings, &respellings);
        known.respellings = respellings;
    }
}

fn now() -> Millis {
    Clock::default().now()
}
