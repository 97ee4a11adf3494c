//! Overrides in Redis: a set for each page and a string for the index.
//!
//! Every command is a plain one on one key, so this works on a cluster, behind a proxy and without
//! Lua.

use redis::{FromRedisValue, ToRedisArgs};

use super::{Index, Names, STAMP_BYTES, Shelf, Shelved, Stamp, new_stamp, offset};
use crate::store::StoreError;
use crate::store::redis::RedisStore;

pub(crate) struct RedisShelf {
    store: RedisStore,
    names: Names,
}

impl RedisShelf {
    pub(crate) fn new(store: RedisStore, namespace: &str) -> Self {
        Self {
            store,
            names: Names::new(namespace),
        }
    }

    async fn ask<T: FromRedisValue>(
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
        self.ask("GETRANGE", &self.names.index, (0, bytes - 1))
            .await
            .map(Index)
    }
}

impl Shelf for RedisShelf {
    fn index(&self, unless_head: Option<Stamp>) -> Shelved<'_, Option<Index>> {
        Box::pin(async move {
            if unless_head.is_some()
                && Some(self.index_up_to(STAMP_BYTES).await?.head()) == unless_head
            {
                return Ok(None);
            }
            self.index_up_to(offset(super::PAGES)).await.map(Some)
        })
    }

    fn announce(&self, page: usize) -> Shelved<'_, ()> {
        Box::pin(async move {
            for start in [offset(page), 0] {
                self.ask::<()>("SETRANGE", &self.names.index, (start, &new_stamp()[..]))
                    .await?;
            }
            Ok(())
        })
    }

    fn page(&self, page: usize) -> Shelved<'_, Vec<Vec<u8>>> {
        Box::pin(async move {
            self.ask("SMEMBERS", &self.names.page(page), None::<u8>)
                .await
        })
    }

    fn edit(&self, page: usize, add: Option<Vec<u8>>, remove: Vec<Vec<u8>>) -> Shelved<'_, ()> {
        Box::pin(async move {
            for (name, lines) in [("SADD", Vec::from_iter(add)), ("SREM", remove)] {
                if !lines.is_empty() {
                    self.ask::<()>(name, &self.names.page(page), lines).await?;
                }
            }
            Ok(())
        })
    }
}
