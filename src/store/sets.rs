//! Sets of lines under a key, for the little that replicas tell each other.
//!
//! Redis has sets of its own. Each command is a plain one on one key, so they work on a cluster,
//! behind a proxy and without Lua. The other stores keep a set as one item, with a line break
//! between its lines, and change it by compare-and-swap.

use std::collections::BTreeSet;

use redis::{FromRedisValue, cmd};

use super::cas::{Items, Write};
use super::redis::RedisStore;
use super::settings::ConnectError;
use super::{Clock, StoreError, StoreSettings, StoreUrl, foreign_value};

/// It is not empty, and has no line break.
pub(crate) type Line = Vec<u8>;

pub(crate) enum Sets {
    Redis(Box<RedisStore>),
    Items(Items),
}

impl Sets {
    /// `None` for `memory://`, which is not shared. It dials in the background.
    pub(crate) fn open(settings: &StoreSettings) -> Result<Option<Self>, ConnectError> {
        Ok(match &settings.url {
            StoreUrl::Memory => None,
            StoreUrl::Redis(url) => {
                let store = RedisStore::connect(url, settings, Clock::default())?;
                Some(Self::Redis(Box::new(store)))
            }
            _ => Some(Self::Items(super::items(settings)?)),
        })
    }

    pub(crate) async fn read(&self, key: &str) -> Result<Vec<Line>, StoreError> {
        match self {
            Self::Redis(store) => {
                let reply = store.send(key, cmd("SMEMBERS").arg(key)).await?;
                Vec::from_redis_value(reply).map_err(|_| foreign_value())
            }
            Self::Items(items) => {
                let value = items.read(key).await?;
                Ok(lines(value.as_deref()).map(<[u8]>::to_vec).collect())
            }
        }
    }

    /// Adds lines, and then removes others.
    pub(crate) async fn edit(
        &self,
        key: &str,
        add: &[Line],
        remove: &[Line],
    ) -> Result<(), StoreError> {
        match self {
            Self::Redis(store) => {
                for (name, lines) in [("SADD", add), ("SREM", remove)] {
                    if !lines.is_empty() {
                        store.send(key, cmd(name).arg(key).arg(lines)).await?;
                    }
                }
                Ok(())
            }
            Self::Items(items) => {
                let edited = items.update(key, |found| Ok((edited(found.value, add, remove), ())));
                edited.await
            }
        }
    }
}

fn lines(item: Option<&[u8]>) -> impl Iterator<Item = &[u8]> {
    item.unwrap_or_default()
        .split(|&byte| byte == b'\n')
        .filter(|line| !line.is_empty())
}

fn edited(item: Option<&[u8]>, add: &[Line], remove: &[Line]) -> Write {
    let mut kept: BTreeSet<_> = lines(item).chain(add.iter().map(Vec::as_slice)).collect();
    for line in remove {
        kept.remove(line.as_slice());
    }
    if kept.is_empty() {
        return Write::Delete;
    }
    Write::Put {
        value: Vec::from_iter(kept).join(&b'\n'),
        lifetime: None,
    }
}
