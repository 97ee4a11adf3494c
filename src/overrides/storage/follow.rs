//! Keeps this process's copy of the overrides up to date. While nothing changes, a poll is one tiny
//! read.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::iter;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until};

use super::shelf::{Index, Stamp};
use super::{Book, PAGES, Shelf, now};
use crate::store::StoreError;

/// A change has 2 s to reach every replica, which leaves room for polls that fail.
const POLL: Duration = Duration::from_millis(500);
/// One page is read again every so many polls, whatever its stamp says.
const POLLS_PER_AUDIT: u32 = 20;
/// Enough to hide the round trips, and few enough not to hold up the store's other callers.
const PAGES_AT_ONCE: usize = 16;

pub(super) struct Follower {
    book: Arc<Book>,
    /// The latest that was read.
    index: Index,
    /// The stamp under which each page was last read.
    read_under: Vec<Stamp>,
    audited: usize,
    /// The digest of the rules by which the overrides were last respelled.
    rules: String,
}

impl Book {
    /// Follows the store for as long as the current runtime lives. Ends when the first attempt to
    /// read it has.
    pub(crate) async fn follow(self: Arc<Self>) {
        let (tried, first_attempt) = oneshot::channel();
        tokio::spawn(async move {
            let mut follower = Follower::new(self);
            let mut tried = Some(tried);
            for polls in (1..=POLLS_PER_AUDIT).cycle() {
                let next = Instant::now() + POLL;
                follower.poll(polls == POLLS_PER_AUDIT).await;
                _ = tried.take().map(|tried| tried.send(()));
                sleep_until(next).await;
            }
        });
        _ = first_attempt.await;
    }

    fn drop_lapsed(&self) {
        let now = now();
        for (number, page) in self.pages.iter().enumerate() {
            if page
                .known
                .lock()
                .first_expiry
                .is_some_and(|expiry| expiry <= now)
            {
                self.install(number, self.live_on(number));
            }
        }
    }

    fn note_sync(&self, outcome: Result<(), StoreError>, first: bool) {
        let error = outcome.err().map(|error| error.to_string());
        let was_failing =
            std::mem::replace(&mut *self.sync_error.lock(), error.clone()).is_some() && !first;
        match error {
            Some(error) if !was_failing => {
                tracing::warn!(%error, "cannot read the overrides; the last known apply")
            }
            None if was_failing || first && self.count() > 0 => {
                tracing::info!(count = self.count(), "overrides read")
            }
            _ => {}
        }
    }
}

impl Follower {
    pub(super) fn new(book: Arc<Book>) -> Self {
        Self {
            book,
            index: Index::default(),
            read_under: Vec::new(),
            audited: fastrand::usize(..PAGES),
            rules: String::new(),
        }
    }

    pub(super) async fn poll(&mut self, audit: bool) {
        let book = self.book.clone();
        let Ok(shelf) = book.shelf.as_deref() else {
            return;
        };
        let first = self.read_under.is_empty();
        self.read_under.resize(PAGES, 0);
        book.drop_lapsed();
        self.follow_rules(&book).await;
        book.note_sync(self.catch_up(&book, shelf, audit).await, first);
    }

    async fn follow_rules(&mut self, book: &Book) {
        let mut digest = String::new();
        book.engine
            .with_rules(&mut |rules| digest.push_str(rules.digest()));
        if std::mem::replace(&mut self.rules, digest) == self.rules || book.count() == 0 {
            return;
        }
        for page in &book.pages {
            book.respell(&mut page.known.lock());
            tokio::task::yield_now().await;
        }
    }

    async fn catch_up(
        &mut self,
        book: &Book,
        shelf: &dyn Shelf,
        audit: bool,
    ) -> Result<(), StoreError> {
        if let Some(index) = shelf.index((!audit).then(|| self.index.head())).await? {
            self.index = index;
        }
        let audited = if audit { self.next_to_audit() } else { None };
        let Self {
            index, read_under, ..
        } = self;
        let is_due = |&number: &usize| {
            let known = book.pages[number].known.lock();
            let unlisted = index.stamp(number) == 0 && !known.records.is_empty();
            index.stamp(number) != read_under[number]
                || audited == Some(number)
                || unlisted
                || known.unannounced
        };
        let due: Vec<_> = (0..PAGES).filter(is_due).collect();
        let mut readings = iter(due)
            .map(|number| {
                let stamp = index.stamp(number);
                async move {
                    (
                        number,
                        stamp,
                        refresh(book, shelf, number, stamp, audited == Some(number)).await,
                    )
                }
            })
            .buffer_unordered(PAGES_AT_ONCE);
        let mut outcome = Ok(());
        while let Some((number, stamp, reading)) = readings.next().await {
            match reading {
                Ok(()) => read_under[number] = stamp,
                Err(error) => outcome = Err(error),
            }
            // This thread also accepts connections.
            tokio::task::yield_now().await;
        }
        outcome
    }

    /// A page can change without its stamp: a writer dies between the two, or a failover loses one
    /// of them.
    fn next_to_audit(&mut self) -> Option<usize> {
        let mut pages = (1..=PAGES).map(|step| (self.audited + step) % PAGES);
        self.audited = pages.find(|&number| self.index.stamp(number) != 0)?;
        Some(self.audited)
    }
}

async fn refresh(
    book: &Book,
    shelf: &dyn Shelf,
    number: usize,
    stamp: Stamp,
    tidy: bool,
) -> Result<(), StoreError> {
    let page = &book.pages[number];
    let _turn = page.turn.lock().await;
    let contents = book.read(shelf, number).await?;
    // Replicas that start later read only pages with a stamp, so one that the index has lost needs
    // it back.
    if stamp == 0 && contents.live().next().is_some() || page.known.lock().unannounced {
        book.announce(shelf, number).await?;
    }
    let obsolete = if tidy {
        contents.obsolete(None)
    } else {
        Vec::new()
    };
    if obsolete.is_empty() {
        Ok(())
    } else {
        shelf.edit(number, None, obsolete).await
    }
}
