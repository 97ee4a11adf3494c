//! Counters in Redis: one script call on one key, timed by the Redis clock.
//!
//! This file knows the scripts and nothing of servers. [`router`] finds the node for a key, and [`node`] sends to it.
//! At no level is a command that may have run sent again.

mod cluster;
mod estimates;
mod greeter;
mod link;
mod node;
mod refusal;
mod router;
mod routes;
mod scan;
mod sentinel;
mod survey;
#[cfg(test)]
mod tests;
mod transactions;

use std::sync::Arc;

use futures_util::future::{BoxFuture, join_all};
use redis::{Cmd, Value, cmd};

use self::estimates::LoneEstimates;
use self::greeter::Greeter;
use self::link::pack;
use self::node::tell_of_own_clock;
use self::refusal::Setback;
use self::router::Router;
pub(crate) use self::transactions::Transactions;
use super::access::ConnectError;
use super::url::RedisUrl;
use super::vigil::{Occasion, Vigil, Watched, trial_operations};
use super::{Clock, ForeignRead, KeyStep, KeyWalk, NodeHealth, Store, StoreError, StoreSettings};
use crate::algorithm::script::{Invocation, Skew, WHICH_CLOCK};
use crate::model::{Algorithm, Key, Operation, Verdicts};
use crate::net::Pulse;

pub(crate) struct RedisStore {
    router: Router,
    clock: Clock,
    skew: Skew,
    vigil: Vigil,
    estimates: LoneEstimates,
}

impl RedisStore {
    /// Returns at once, and connects in the background on the current runtime until it is dropped.
    pub(crate) fn connect(
        url: &RedisUrl,
        settings: &StoreSettings,
        clock: Clock,
    ) -> Result<Self, ConnectError> {
        let router = Router::start(url, settings, Greeter::new(url, settings)?)?;
        let (skew, vigil, estimates) = Default::default();
        Ok(Self {
            router,
            clock,
            skew,
            vigil,
            estimates,
        })
    }

    /// Sends a plain command, whose only key is `key`, at most once.
    pub(crate) async fn send(&self, key: &str, command: &Cmd) -> Result<Value, StoreError> {
        Ok(self
            .router
            .send(
                key,
                |out| command.write_packed_command(out),
                self.router.deadline(),
            )
            .await?)
    }

    async fn run(&self, key: &Key, operations: &[Operation]) -> Result<Verdicts, StoreError> {
        let (deadline, manual) = (self.router.deadline(), self.clock.manual_now().is_some());
        if let ([operation], Algorithm::Estimate, false) =
            (operations, key.meter().algorithm, manual)
            && let Some(verdict) = self
                .estimates
                .apply(&self.router, key, operation, deadline)
                .await?
        {
            return Ok([verdict].into());
        }
        let call = Invocation::new(
            key.meter(),
            operations,
            self.clock.now(),
            manual,
            &self.skew,
        );
        let send = |name: &'static str, script: &'static str| {
            let (call, head) = (
                &call,
                [name.as_bytes(), script.as_bytes(), b"1", key.as_bytes()],
            );
            let write = move |out: &mut Vec<u8>| {
                pack(
                    out,
                    head.len() + call.arguments().len(),
                    head.into_iter().chain(call.arguments()),
                )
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
        .inspect(|verdicts| self.vigil.saw(key, operations, verdicts))
        .ok_or_else(super::foreign_value)
    }
}

impl Store for RedisStore {
    fn apply<'a>(
        &'a self,
        key: &'a Key,
        operations: &'a [Operation],
    ) -> BoxFuture<'a, Result<Verdicts, StoreError>> {
        Box::pin(self.run(key, operations))
    }

    fn keys<'a>(&'a self, walk: KeyWalk<'a>) -> KeyStep<'a> {
        Box::pin(scan::scan(&self.router, walk, ""))
    }

    fn read<'a>(&'a self, name: &'a str) -> ForeignRead<'a> {
        Box::pin(self.router.read(name, self.router.deadline()))
    }

    fn started(&self) -> BoxFuture<'_, ()> {
        Box::pin(self.vigil.tried())
    }

    fn nodes(&self) -> Vec<NodeHealth> {
        self.router.nodes()
    }
}

impl Watched for RedisStore {
    fn vigil(&self) -> &Vigil {
        &self.vigil
    }

    async fn reached(&self) {
        self.router.started().await;
    }

    fn pulse(&self, key: &str) -> Option<Arc<Pulse>> {
        self.router.pulse(key)
    }

    async fn trial(&self, keys: &[Key], occasion: Occasion) -> Result<(), StoreError> {
        let Some(first) = keys.first().map(Key::as_str) else {
            return Ok(());
        };
        if occasion == Occasion::Routine {
            // The key is not there, so this writes nothing. Yet whatever refuses writes refuses it.
            return self
                .send(
                    first,
                    cmd("SET").arg(first).arg(0).arg("XX").arg("PX").arg(1),
                )
                .await
                .map(drop);
        }
        // They are sent together, so each key is gone again before another client is served.
        let calls = keys.iter().flat_map(|key| {
            trial_operations().map(|each| async move { self.run(key, &[each]).await })
        });
        join_all(calls)
            .await
            .into_iter()
            .try_for_each(|verdicts| verdicts.map(drop))?;
        if let (Value::Int(0), Some(pulse)) = (
            self.send(first, cmd("EVAL").arg(WHICH_CLOCK).arg(1).arg(first))
                .await?,
            self.pulse(first),
        ) {
            tell_of_own_clock(&pulse.address);
        }
        Ok(())
    }
}
