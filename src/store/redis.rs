//! The Redis store. Each call is one Lua script on one key, timed by the Redis clock. No command
//! that may have run is ever sent again.
//!
//! This file calls the scripts, and knows nothing of servers. Below it:
//!
//! - [`router`] sends a command to the master of its key, and follows redirects.
//! - [`topology`] keeps the routing table current, by asking a [`cluster`] or the [`sentinel`]s.
//! - [`node`] is one server behind its breaker. [`connector`] opens a [`connection`] to it.
//! - [`errors`] says what each error reply means.
//! - [`transactions`] replaces the scripts where Redis forbids them.

mod cluster;
mod connection;
mod connector;
mod errors;
mod estimates;
mod node;
mod router;
mod sentinel;
#[cfg(test)]
mod tests;
mod topology;
mod transactions;

use std::sync::Arc;

use futures_util::future::{BoxFuture, join_all};
use redis::{Cmd, Value, cmd};

use self::connection::pack;
use self::connector::Connector;
use self::errors::CommandError;
use self::estimates::LoneEstimates;
use self::node::warn_of_refused_time;
use self::router::Router;
pub(crate) use self::transactions::Transactions;
use super::health::{HealthCheck, HealthChecked, TrialReason, trial_operations};
use super::settings::ConnectError;
use super::url::RedisUrl;
use super::{Clock, ForeignRead, KeyStep, KeyWalk, NodeHealth, Store, StoreError, StoreSettings};
use crate::algorithm::script::{Invocation, Skew, WHICH_CLOCK};
use crate::model::{Algorithm, Key, Operation, Verdicts};
use crate::net::NodeStatus;

pub(crate) struct RedisStore {
    router: Router,
    clock: Clock,
    skew: Skew,
    health_check: HealthCheck,
    estimates: LoneEstimates,
}

impl RedisStore {
    /// Returns at once, and connects in the background on the current runtime until it is dropped.
    pub(crate) fn connect(
        url: &RedisUrl,
        settings: &StoreSettings,
        clock: Clock,
    ) -> Result<Self, ConnectError> {
        let router = Router::start(url, settings, Connector::new(url, settings)?)?;
        Ok(Self {
            router,
            clock,
            skew: Skew::default(),
            health_check: HealthCheck::default(),
            estimates: LoneEstimates::default(),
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
        if matches!(reply, Err(CommandError::NoScript)) {
            // EVAL also caches the script, on just the server that lacks it, even behind a proxy.
            reply = send("EVAL", call.script().source).await;
        }
        match reply? {
            Value::BulkString(reply) => call.verdicts(&reply),
            Value::Int(reply) => call.verdicts_from_number(reply),
            _ => None,
        }
        .inspect(|verdicts| self.health_check.observe(key, operations, verdicts))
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
        Box::pin(self.router.scan(walk, ""))
    }

    fn read<'a>(&'a self, name: &'a str) -> ForeignRead<'a> {
        Box::pin(self.router.read(name, self.router.deadline()))
    }

    fn started(&self) -> BoxFuture<'_, ()> {
        Box::pin(self.health_check.first_round())
    }

    fn nodes(&self) -> Vec<NodeHealth> {
        self.router.nodes()
    }
}

impl HealthChecked for RedisStore {
    fn health_check(&self) -> &HealthCheck {
        &self.health_check
    }

    async fn first_dial(&self) {
        self.router.started().await;
    }

    fn node_status(&self, key: &str) -> Option<Arc<NodeStatus>> {
        self.router.node_status(key)
    }

    async fn trial(&self, keys: &[Key], reason: TrialReason) -> Result<(), StoreError> {
        let Some(first) = keys.first().map(Key::as_str) else {
            return Ok(());
        };
        if reason == TrialReason::Routine {
            // The key does not exist, so this writes nothing. A server that refuses writes still
            // refuses it.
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
        for outcome in join_all(calls).await {
            outcome?;
        }
        let clock = self
            .send(first, cmd("EVAL").arg(WHICH_CLOCK).arg(1).arg(first))
            .await?;
        if clock == Value::Int(0)
            && let Some(status) = self.node_status(first)
        {
            warn_of_refused_time(&status.address);
        }
        Ok(())
    }
}
