//! Counters in Redis: one script call on one key, timed by the Redis clock.
//!
//! This file knows the scripts and nothing of servers. [`router`] finds the node for a key, and [`node`] sends to it.
//! At no level is a command that may have run sent again.

mod cluster;
mod greeter;
mod link;
mod node;
mod refusal;
mod router;
mod routes;
mod sentinel;
mod survey;
#[cfg(test)]
mod tests;
mod transactions;

use futures_util::future::BoxFuture;
use redis::{Cmd, Value};

use self::greeter::Greeter;
use self::link::pack;
use self::refusal::Setback;
use self::router::Router;
pub(crate) use self::transactions::Transactions;
use super::access::ConnectError;
use super::url::RedisUrl;
use super::{Clock, NodeHealth, Store, StoreError, StoreSettings};
use crate::algorithm::script::Invocation;
use crate::model::{Key, Operation, Verdicts};

pub(crate) struct RedisStore {
    router: Router,
    clock: Clock,
}

impl RedisStore {
    /// Returns at once, and connects in the background on the current runtime until it is dropped.
    pub(crate) fn connect(url: &RedisUrl, settings: &StoreSettings, clock: Clock) -> Result<Self, ConnectError> {
        Ok(Self { router: Router::start(url, settings, Greeter::new(url, settings)?)?, clock })
    }

    /// Sends a plain command, whose only key is `key`, at most once.
    pub(crate) async fn send(&self, key: &str, command: &Cmd) -> Result<Value, StoreError> {
        Ok(self.router.send(key, |out| command.write_packed_command(out), self.router.deadline()).await?)
    }

    async fn run(&self, key: &Key, operations: &[Operation]) -> Result<Verdicts, StoreError> {
        let call = Invocation::new(key.meter(), operations, self.clock.now(), self.clock.manual_now().is_some());
        let deadline = self.router.deadline();
        let send = |name: &'static str, script: &'static str| {
            let (call, head) = (&call, [name.as_bytes(), script.as_bytes(), b"1", key.as_bytes()]);
            let write = move |out: &mut Vec<u8>| {
                pack(out, head.len() + call.arguments().len(), head.into_iter().chain(call.arguments()))
            };
            self.router.send(key.as_str(), write, deadline)
        };
        let mut reply = send("EVALSHA", &call.script().sha).await;
        if matches!(reply, Err(Setback::NoScript)) {
            // EVAL also caches the script, on just the server that lacks it, even behind a proxy.
            reply = send("EVAL", call.script().source).await;
        }
        match reply? {
            Value::BulkString(reply) => call.verdicts(&reply),
            Value::Int(reply) => call.verdicts_from_number(reply),
            _ => None,
        }
        .ok_or_else(super::foreign_value)
    }
}

impl Store for RedisStore {
    fn apply<'a>(&'a self, key: &'a Key, operations: &'a [Operation]) -> BoxFuture<'a, Result<Verdicts, StoreError>> {
        Box::pin(self.run(key, operations))
    }

    fn started(&self) -> BoxFuture<'_, ()> {
        Box::pin(self.router.started())
    }

    fn nodes(&self) -> Vec<NodeHealth> {
        self.router.nodes()
    }
}
