//! Overrides in a compare-and-swap store that keeps what it is given: an item for the index and one
//! for each page.

use std::collections::BTreeSet;

use super::{Index, Names, Shelf, Shelved, Stamp};
use crate::store::cas::{Items, Write};

pub(crate) struct ItemShelf {
    items: Items,
    names: Names,
    /// Every change writes the index, so those of one process queue rather than conflict.
    announcing: tokio::sync::Mutex<()>,
}

impl ItemShelf {
    pub(crate) fn new(items: Items, namespace: &str) -> Self {
        Self {
            items,
            names: Names::new(namespace),
            announcing: tokio::sync::Mutex::default(),
        }
    }
}

/// A record has no line break: JSON escapes them.
fn lines(page: Option<&[u8]>) -> impl Iterator<Item = &[u8]> {
    page.unwrap_or_default()
        .split(|&byte| byte == b'\n')
        .filter(|line| !line.is_empty())
}

impl Shelf for ItemShelf {
    fn index(&self, _unless_head: Option<Stamp>) -> Shelved<'_, Option<Index>> {
        Box::pin(async {
            Ok(Some(Index(
                self.items
                    .read(&self.names.index)
                    .await?
                    .unwrap_or_default(),
            )))
        })
    }

    fn announce(&self, page: usize) -> Shelved<'_, ()> {
        Box::pin(async move {
            let _turn = self.announcing.lock().await;
            let announced = self.items.update(&self.names.index, |found| {
                let mut index = Index(found.value.unwrap_or_default().to_vec());
                index.announce(page);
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

    fn page(&self, page: usize) -> Shelved<'_, Vec<Vec<u8>>> {
        Box::pin(async move {
            let value = self.items.read(&self.names.page(page)).await?;
            Ok(lines(value.as_deref()).map(<[u8]>::to_vec).collect())
        })
    }

    fn edit(&self, page: usize, add: Option<Vec<u8>>, remove: Vec<Vec<u8>>) -> Shelved<'_, ()> {
        Box::pin(async move {
            let name = self.names.page(page);
            let edited = self.items.update(&name, |found| {
                let mut kept: BTreeSet<_> = lines(found.value).chain(add.as_deref()).collect();
                remove.iter().for_each(|line| _ = kept.remove(&line[..]));
                let value = Vec::from_iter(kept).join(&b'\n');
                Ok((
                    if value.is_empty() {
                        Write::Delete
                    } else {
                        Write::Put {
                            value,
                            lifetime: None,
                        }
                    },
                    (),
                ))
            });
            edited.await
        })
    }
}
