//! What overrides need of a store, and how each kind of store provides it.
//!
//! That is pages, which are sets of lines, and an index with a tag for each page. The index starts
//! with a head, which changes with every tag, so that a poll need read no more while all is quiet.

use std::collections::{BTreeMap, BTreeSet};
use std::future::ready;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use redis::{FromRedisValue, ToRedisArgs};

use super::PAGES;
use super::page::Edit;
use crate::store::StoreError;
use crate::store::cas::{Items, Write};
use crate::store::redis::RedisStore;

/// Random rather than counted, so that a store that was emptied does not repeat one. 0 means never
/// written.
pub(crate) type Tag = u32;
const TAG_BYTES: usize = size_of::<Tag>();

pub(crate) type BackendResult<'a, T> = BoxFuture<'a, Result<T, StoreError>>;

pub(crate) trait Backend: Send + Sync {
    /// May be `None` if the index still has this head.
    fn index(&self, unless_head: Option<Tag>) -> BackendResult<'_, Option<Index>>;

    /// Gives these pages new tags, and then the index a new head.
    fn announce(&self, pages: Vec<usize>) -> BackendResult<'_, ()>;

    fn page(&self, page: usize) -> BackendResult<'_, Vec<Vec<u8>>>;

    /// Adds all its new lines to a page in one step, and then removes the old ones.
    fn edit(&self, page: usize, edit: Edit) -> BackendResult<'_, ()>;

    /// Why overrides here do not outlast the process, if so.
    fn impermanence(&self) -> Option<&'static str> {
        None
    }
}

/// As stored: the head and then a tag for each page, big-endian. What is past the end is 0.
#[derive(Clone, Debug, Default)]
pub(crate) struct Index(Vec<u8>);

impl Index {
    pub(super) fn head(&self) -> Tag {
        self.at(0)
    }

    pub(super) fn tag(&self, page: usize) -> Tag {
        self.at(offset(page))
    }

    fn at(&self, offset: usize) -> Tag {
        self.0
            .get(offset..)
            .and_then(<[u8]>::first_chunk)
            .map_or(0, |bytes| Tag::from_be_bytes(*bytes))
    }

    fn announce(&mut self, pages: &[usize]) {
        self.0.resize(offset(PAGES), 0);
        for start in offsets_to_announce(pages) {
            self.0[start..start + TAG_BYTES].copy_from_slice(&new_tag());
        }
    }
}

fn offset(page: usize) -> usize {
    (1 + page) * TAG_BYTES
}

/// The offsets of some pages' tags, and then of the head.
fn offsets_to_announce(pages: &[usize]) -> impl Iterator<Item = usize> + '_ {
    pages.iter().copied().map(offset).chain([0])
}

fn new_tag() -> [u8; TAG_BYTES] {
    fastrand::u32(1..).to_be_bytes()
}

/// The names of the index and the pages in a store.
struct Names {
    index: String,
    page_prefix: String,
}

impl Names {
    fn new(namespace: &str) -> Self {
        Self {
            index: format!("{namespace}ov:index"),
            page_prefix: format!("{namespace}ov:"),
        }
    }

    fn page(&self, page: usize) -> String {
        format!("{}{page}", self.page_prefix)
    }
}

/// A set for each page, and a string for the index. Every command is a plain one on one key, so
/// this works on a cluster, behind a proxy and without Lua.
pub(crate) struct RedisBackend {
    store: RedisStore,
    names: Names,
}

impl RedisBackend {
    pub(crate) fn new(store: RedisStore, namespace: &str) -> Self {
        Self {
            store,
            names: Names::new(namespace),
        }
    }

    async fn command<T: FromRedisValue>(
        &self,
        name: &str,
        key: &str,
        rest: impl ToRedisArgs,
    ) -> Result<T, StoreError> {
        let reply = self
            .store
            .send(key, redis::cmd(name).arg(key).arg(rest))
            .await?;
        T::from_redis_value(reply)
            .map_err(|_| StoreError::Key(format!("Redis gave an odd reply to {name}").into()))
    }

    async fn index_up_to(&self, bytes: usize) -> Result<Index, StoreError> {
        self.command("GETRANGE", &self.names.index, (0, bytes - 1))
            .await
            .map(Index)
    }
}

impl Backend for RedisBackend {
    fn index(&self, unless_head: Option<Tag>) -> BackendResult<'_, Option<Index>> {
        Box::pin(async move {
            if unless_head.is_some()
                && Some(self.index_up_to(TAG_BYTES).await?.head()) == unless_head
            {
                return Ok(None);
            }
            self.index_up_to(offset(PAGES)).await.map(Some)
        })
    }

    fn announce(&self, pages: Vec<usize>) -> BackendResult<'_, ()> {
        Box::pin(async move {
            for start in offsets_to_announce(&pages) {
                self.command::<()>("SETRANGE", &self.names.index, (start, &new_tag()[..]))
                    .await?;
            }
            Ok(())
        })
    }

    fn page(&self, page: usize) -> BackendResult<'_, Vec<Vec<u8>>> {
        Box::pin(async move {
            self.command("SMEMBERS", &self.names.page(page), None::<u8>)
                .await
        })
    }

    fn edit(&self, page: usize, edit: Edit) -> BackendResult<'_, ()> {
        Box::pin(async move {
            for (name, lines) in [("SADD", edit.add), ("SREM", edit.remove)] {
                if !lines.is_empty() {
                    self.command::<()>(name, &self.names.page(page), lines)
                        .await?;
                }
            }
            Ok(())
        })
    }
}

/// For a compare-and-swap store that evicts nothing: an item for each page, and one for the index.
pub(crate) struct ItemBackend {
    items: Items,
    names: Names,
    /// Every change writes the index, so those of one process queue rather than conflict.
    announcing: tokio::sync::Mutex<()>,
}

impl ItemBackend {
    pub(crate) fn new(items: Items, namespace: &str) -> Self {
        Self {
            items,
            names: Names::new(namespace),
            announcing: tokio::sync::Mutex::default(),
        }
    }
}

/// No line holds a line break, because JSON escapes them.
fn lines(page: Option<&[u8]>) -> impl Iterator<Item = &[u8]> {
    page.unwrap_or_default()
        .split(|&byte| byte == b'\n')
        .filter(|line| !line.is_empty())
}

impl Backend for ItemBackend {
    fn index(&self, _unless_head: Option<Tag>) -> BackendResult<'_, Option<Index>> {
        Box::pin(async {
            Ok(Some(Index(
                self.items
                    .read(&self.names.index)
                    .await?
                    .unwrap_or_default(),
            )))
        })
    }

    fn announce(&self, pages: Vec<usize>) -> BackendResult<'_, ()> {
        Box::pin(async move {
            let _lock = self.announcing.lock().await;
            let announced = self.items.update(&self.names.index, |found| {
                let mut index = Index(found.value.unwrap_or_default().to_vec());
                index.announce(&pages);
                Ok((
                    Write::Put {
                        value: index.0,
                        lifetime: None,
                    },
                    (),
                ))
            });
            announced.await
        })
    }

    fn page(&self, page: usize) -> BackendResult<'_, Vec<Vec<u8>>> {
        Box::pin(async move {
            let value = self.items.read(&self.names.page(page)).await?;
            Ok(lines(value.as_deref()).map(<[u8]>::to_vec).collect())
        })
    }

    fn edit(&self, page: usize, edit: Edit) -> BackendResult<'_, ()> {
        Box::pin(async move {
            let name = self.names.page(page);
            let edited = self.items.update(&name, |found| {
                let added = edit.add.iter().map(Vec::as_slice);
                let mut kept: BTreeSet<_> = lines(found.value).chain(added).collect();
                for line in &edit.remove {
                    kept.remove(&line[..]);
                }
                let value = Vec::from_iter(kept).join(&b'\n');
                let write = if value.is_empty() {
                    Write::Delete
                } else {
                    Write::Put {
                        value,
                        lifetime: None,
                    }
                };
                Ok((write, ()))
            });
            edited.await
        })
    }
}

/// Overrides that go no further than this process. Clones share their contents.
#[derive(Clone, Default)]
pub(crate) struct MemoryBackend {
    index: Arc<Mutex<Index>>,
    pages: Arc<Mutex<BTreeMap<usize, BTreeSet<Vec<u8>>>>>,
}

impl Backend for MemoryBackend {
    fn index(&self, _unless_head: Option<Tag>) -> BackendResult<'_, Option<Index>> {
        Box::pin(ready(Ok(Some(self.index.lock().clone()))))
    }

    fn announce(&self, pages: Vec<usize>) -> BackendResult<'_, ()> {
        self.index.lock().announce(&pages);
        Box::pin(ready(Ok(())))
    }

    fn page(&self, page: usize) -> BackendResult<'_, Vec<Vec<u8>>> {
        Box::pin(ready(Ok(self
            .pages
            .lock()
            .get(&page)
            .into_iter()
            .flatten()
            .cloned()
            .collect())))
    }

    fn edit(&self, page: usize, edit: Edit) -> BackendResult<'_, ()> {
        let mut pages = self.pages.lock();
        let lines = pages.entry(page).or_default();
        lines.extend(edit.add);
        for line in &edit.remove {
            lines.remove(line);
        }
        Box::pin(ready(Ok(())))
    }

    fn impermanence(&self) -> Option<&'static str> {
        Some(
            "the store is memory://, so overrides apply to this process only \
             and are lost when it restarts",
        )
    }
}
