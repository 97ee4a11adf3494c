//! What overrides need of a store: pages that are sets of lines, and an index that says which have
//! changed.

mod items;
mod memory;
mod redis;

use futures_util::future::BoxFuture;

pub(crate) use self::items::ItemShelf;
pub(crate) use self::memory::MemoryShelf;
pub(crate) use self::redis::RedisShelf;
use super::PAGES;
use crate::store::StoreError;

/// Random rather than counted, so that a store that was emptied does not repeat one. 0 means never
/// written.
pub(crate) type Stamp = u32;
const STAMP_BYTES: usize = size_of::<Stamp>();

pub(crate) type Shelved<'a, T> = BoxFuture<'a, Result<T, StoreError>>;

pub(crate) trait Shelf: Send + Sync {
    /// May be `None` if the index still has this head.
    fn index(&self, unless_head: Option<Stamp>) -> Shelved<'_, Option<Index>>;

    /// Gives a page a new stamp, and then the index a new head.
    fn announce(&self, page: usize) -> Shelved<'_, ()>;

    fn page(&self, page: usize) -> Shelved<'_, Vec<Vec<u8>>>;

    /// Adds a line to a page, and then removes others.
    fn edit(&self, page: usize, add: Option<Vec<u8>>, remove: Vec<Vec<u8>>) -> Shelved<'_, ()>;

    /// Why overrides here do not outlast the process, if so.
    fn impermanence(&self) -> Option<&'static str> {
        None
    }
}

/// As stored: the head and then a stamp for each page, big-endian. What is past the end is 0.
#[derive(Clone, Debug, Default)]
pub(crate) struct Index(Vec<u8>);

impl Index {
    pub(super) fn head(&self) -> Stamp {
        self.at(0)
    }

    pub(super) fn stamp(&self, page: usize) -> Stamp {
        self.at(offset(page))
    }

    fn at(&self, offset: usize) -> Stamp {
        self.0
            .get(offset..)
            .and_then(<[u8]>::first_chunk)
            .map_or(0, |bytes| Stamp::from_be_bytes(*bytes))
    }

    fn announce(&mut self, page: usize) {
        self.0.resize(offset(PAGES), 0);
        for start in [offset(page), 0] {
            self.0[start..start + STAMP_BYTES].copy_from_slice(&new_stamp());
        }
    }
}

fn offset(page: usize) -> usize {
    (1 + page) * STAMP_BYTES
}

fn new_stamp() -> [u8; STAMP_BYTES] {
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
