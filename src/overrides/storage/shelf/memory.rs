//! Overrides that go no further than this process.

use std::collections::{BTreeMap, BTreeSet};
use std::future::ready;
use std::sync::Arc;

use parking_lot::Mutex;

use super::{Index, Shelf, Shelved, Stamp};

/// Clones share their contents.
#[derive(Clone, Default)]
pub(crate) struct MemoryShelf {
    index: Arc<Mutex<Index>>,
    pages: Arc<Mutex<BTreeMap<usize, BTreeSet<Vec<u8>>>>>,
}

impl Shelf for MemoryShelf {
    fn index(&self, _unless_head: Option<Stamp>) -> Shelved<'_, Option<Index>> {
        Box::pin(ready(Ok(Some(self.index.lock().clone()))))
    }

    fn announce(&self, page: usize) -> Shelved<'_, ()> {
        self.index.lock().announce(page);
        Box::pin(ready(Ok(())))
    }

    fn page(&self, page: usize) -> Shelved<'_, Vec<Vec<u8>>> {
        Box::pin(ready(Ok(self
            .pages
            .lock()
            .get(&page)
            .into_iter()
            .flatten()
            .cloned()
            .collect())))
    }

    fn edit(&self, page: usize, add: Option<Vec<u8>>, remove: Vec<Vec<u8>>) -> Shelved<'_, ()> {
        let mut pages = self.pages.lock();
        let lines = pages.entry(page).or_default();
        lines.extend(add);
        remove.iter().for_each(|line| _ = lines.remove(line));
        Box::pin(ready(Ok(())))
    }

    fn impermanence(&self) -> Option<&'static str> {
        Some(
            "the store is memory://, so overrides apply to this process only and are lost when it restarts",
        )
    }
}
