//! Keeps this process's table of overrides up to date with the store, the clock and the rules.
//!
//! A poll reads the head of the index, which is all that it does while nothing changes. It rereads
//! the pages whose tag has changed, and tidies them. A page that cannot be read stays as it was
//! last seen.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until};

use super::backend::{Backend, Index, Tag};
use super::{OverrideStore, PAGES, PAGES_AT_ONCE, now};
use crate::overrides::block_among;
use crate::store::StoreError;

/// A change has 2 s to reach every replica, which leaves room for polls that fail.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// Once in this many polls, one page is reread whatever its tag says.
const POLLS_PER_SCRUB: u32 = 20;
/// The most blocked overrides that the log names at the start.
const MAX_LOGGED: usize = 100;

pub(super) struct Poller {
    store: Arc<OverrideStore>,
    /// As it was last read.
    index: Index,
    /// For each page, the tag that it had when it was last read. `None` asks for a reread.
    read_tags: Vec<Option<Tag>>,
    last_scrubbed: usize,
    /// The digest of the rules that the table was last checked against.
    rules_digest: String,
    /// How many overrides with a missing limit the log last told of.
    logged_orphans: usize,
    state: SyncState,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum SyncState {
    Starting,
    /// The store has failed since the start.
    NeverRead,
    InSync,
    Failing,
}

impl OverrideStore {
    /// Polls the store for as long as the current runtime lives. Returns after the first poll.
    pub(crate) async fn start_polling(self: Arc<Self>) {
        let (sender, first_poll) = oneshot::channel();
        tokio::spawn(async move {
            let mut poller = Poller::new(self);
            let mut sender = Some(sender);
            for count in (1..=POLLS_PER_SCRUB).cycle() {
                let next = Instant::now() + POLL_INTERVAL;
                poller.poll(count == POLLS_PER_SCRUB).await;
                if let Some(sender) = sender.take() {
                    _ = sender.send(());
                }
                sleep_until(next).await;
            }
        });
        _ = first_poll.await;
    }

    /// Rereads a page, removes its obsolete lines and renews its copies.
    async fn refresh(
        &self,
        backend: &dyn Backend,
        number: usize,
        tag: Tag,
    ) -> Result<(), StoreError> {
        let state = &self.pages[number];
        let _lock = state.lock.lock().await;
        let page = self.read(backend, number).await?;
        let edit = page.edit();
        // Replicas that start later read only pages with a tag, so a lost one must be put back.
        let has_lost_tag = tag == 0 && page.live().next().is_some();
        if has_lost_tag || !edit.add.is_empty() {
            state.unannounced.store(true, Relaxed);
        }
        if !edit.add.is_empty() || !edit.remove.is_empty() {
            backend.edit(number, edit).await?;
        }
        if state.unannounced.load(Relaxed) {
            self.announce(backend, vec![number]).await?;
        }
        Ok(())
    }
}

impl Poller {
    pub(super) fn new(store: Arc<OverrideStore>) -> Self {
        Self {
            store,
            index: Index::default(),
            read_tags: vec![Some(0); PAGES],
            last_scrubbed: fastrand::usize(..PAGES),
            rules_digest: String::new(),
            logged_orphans: 0,
            state: SyncState::Starting,
        }
    }

    pub(super) async fn poll(&mut self, scrub: bool) {
        let store = self.store.clone();
        let Ok(backend) = store.backend() else { return };
        self.drop_expired();
        self.follow_rules().await;
        let outcome = self.read_changes(backend, scrub).await;
        self.report(outcome).await;
        self.log_orphans();
    }

    /// Works while the store is down too. The page is then reread, which renews its copies.
    fn drop_expired(&mut self) {
        let now = now();
        for (number, page) in self.store.pages.iter().enumerate() {
            if page.first_expiry.lock().is_some_and(|expiry| expiry <= now) {
                self.store.install(number, |mut overrides| {
                    overrides.retain(|each| each.is_live(now));
                    overrides
                });
                self.read_tags[number] = None;
            }
        }
    }

    /// New rules may spell a subject differently, or no longer have a limit.
    async fn follow_rules(&mut self) {
        let mut digest = String::new();
        self.store
            .replica
            .with_rules(&mut |rules| digest.extend(rules.map(|it| it.digest())));
        if digest == self.rules_digest {
            return;
        }
        self.rules_digest = digest;
        if self.store.table().count() > 0 {
            for number in 0..PAGES {
                self.store.install(number, |overrides| overrides);
                tokio::task::yield_now().await;
            }
        }
    }

    async fn read_changes(&mut self, backend: &dyn Backend, scrub: bool) -> Result<(), StoreError> {
        let known_head = (!scrub).then(|| self.index.head());
        if let Some(index) = backend.index(known_head).await? {
            self.index = index;
        }
        if scrub {
            self.schedule_scrub();
        }
        let store = &*self.store;
        let mut due = Vec::new();
        for number in 0..PAGES {
            let tag = self.index.tag(number);
            let has_lost_tag = tag == 0 && !store.table().page(number).is_empty();
            let is_unannounced = store.pages[number].unannounced.load(Relaxed);
            if self.read_tags[number] != Some(tag) || has_lost_tag || is_unannounced {
                due.push((number, tag));
            }
        }
        let reads = stream::iter(due).map(|(number, tag)| async move {
            store
                .refresh(backend, number, tag)
                .await
                .map(|()| (number, tag))
        });
        let mut reads = reads.buffer_unordered(PAGES_AT_ONCE);
        let mut outcome = Ok(());
        while let Some(read) = reads.next().await {
            match read {
                Ok((number, tag)) => self.read_tags[number] = Some(tag),
                Err(error) => outcome = Err(error),
            }
            // This thread also accepts connections.
            tokio::task::yield_now().await;
        }
        outcome
    }

    /// A page can change without its tag: a writer dies between the two, or a failover loses one.
    fn schedule_scrub(&mut self) {
        let mut numbers = (1..=PAGES).map(|step| (self.last_scrubbed + step) % PAGES);
        if let Some(number) = numbers.find(|&number| self.index.tag(number) != 0) {
            self.last_scrubbed = number;
            self.read_tags[number] = None;
        }
    }

    /// Sets `sync_error`, and logs when reading starts or stops failing.
    async fn report(&mut self, outcome: Result<(), StoreError>) {
        *self.store.sync_error.lock() = outcome.as_ref().err().map(ToString::to_string);
        let before = self.state;
        let is_first_read = matches!(before, SyncState::Starting | SyncState::NeverRead);
        let was_failing = matches!(before, SyncState::NeverRead | SyncState::Failing);
        if let Err(error) = outcome {
            self.state = if is_first_read {
                SyncState::NeverRead
            } else {
                SyncState::Failing
            };
            if !was_failing {
                tracing::warn!(%error, "cannot read the overrides; the last known apply");
            }
            return;
        }
        self.state = SyncState::InSync;
        let count = self.store.table().count();
        if was_failing || (is_first_read && count > 0) {
            tracing::info!(count, "overrides read");
        }
        if is_first_read {
            self.log_blocked().await;
        }
    }

    /// In earlier releases the most specific override won, so a raise may be meant as an exemption.
    async fn log_blocked(&self) {
        let table = self.store.table();
        let now = now();
        if !table.list(None, now).any(|each| each.effect.is_block()) {
            return;
        }
        let mut count = 0;
        for number in 0..PAGES {
            for each in table
                .page(number)
                .iter()
                .filter(|each| !each.effect.is_block())
            {
                let covering = table.covering_scope(each.scope_id, &each.scope, now);
                let Some(block) = block_among(&covering) else {
                    continue;
                };
                count += 1;
                if count <= MAX_LOGGED {
                    tracing::warn!(
                        id = %each.id(),
                        block = %block.id(),
                        "a block keeps this override from applying; `exempt` passes a wider block"
                    );
                }
            }
            tokio::task::yield_now().await;
        }
        if count > MAX_LOGGED {
            tracing::warn!(
                count,
                "more overrides are under a block; GET /config marks them all"
            );
        }
    }

    fn log_orphans(&mut self) {
        let table = self.store.table();
        let count = table.orphan_count();
        if count > self.logged_orphans
            && let Some(first) = table.first_orphan()
        {
            tracing::warn!(
                count,
                %first,
                "overrides name a limit that the rules do not have, and do nothing; \
                 GET /config marks them with `limit_gone`"
            );
        }
        self.logged_orphans = count;
    }
}
