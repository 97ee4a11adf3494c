//! The Redis store. Each call is one Lua script on one key, timed by the Redis clock. No command
//! that may have run is ever sent again.
//!
//! This file calls the scripts, and knows nothing of servers. Below it:
//!
//! - [`router`] sends a command to the master of its key, and follows redirects.
//! - [`topology`] keeps the routing table current, by asking a [`cluster`] or the [`sentinel`]s.
//! - [`node`] is one server behind its breaker. [`connector`] opens a [`connection`] to it.
//! - [`errors`] says what each error reply means.
//! - [`durability`] asks a server whether it evicts, and whether it outlasts a restart.
//! - [`transactions`] replaces the scripts where Redis forbids them.

mod cluster;
mod connection;
mod connector;
mod durability;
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
use self::node::{Deadline, warn_of_refused_time};
use self::router::Router;
pub(crate) use self::transactions::Transactions;
use super::health::{HealthCheck, HealthChecked, TrialReason, trial_operations};
use super::settings::ConnectError;
use super::url::RedisUrl;
use super::{
    Applying, Clock, ForeignRead, KeyStep, KeyWalk, LossRisk, NodeHealth, OnOverdue, RiskQuery,
    Store, StoreError, StoreSettings,
};
use crate::algorithm::script::{ClockOffset, Invocation, WHICH_CLOCK};
use crate::model::{Key, Op, Replies, Reply, UnixTime};
use crate::net::NodeStatus;

pub(crate) struct RedisStore {
    router: Router,
    clock: Clock,
    clock_offset: ClockOffset,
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
            clock_offset: ClockOffset::default(),
            health_check: HealthCheck::default(),
            estimates: LoneEstimates::default(),
        })
    }

    /// Sends a plain command, whose only key is `key`, at most once.
    pub(crate) async fn send(&self, key: &str, command: &Cmd) -> Result<Value, StoreError> {
        let write = |out: &mut Vec<u8>| command.write_packed_command(out);
        Ok(self
            .router
            .send(key, write, self.router.deadline().into())
            .await?)
    }

    /// Sends a command whose only argument is `key`. Its refusal is not held against the node.
    pub(super) async fn send_optional(
        &self,
        command: &str,
        key: &str,
    ) -> Result<Value, StoreError> {
        let deadline = self.router.deadline().into();
        self.router.send_optional(command, key, deadline).await
    }

    /// The id of the connection to a key's master, if one is open.
    pub(super) fn connection_of(&self, key: &str) -> Option<u64> {
        self.router.node_status(key)?.connection_id()
    }

    /// The ids of the connections that are open to masters.
    pub(super) fn connections(&self) -> Vec<u64> {
        self.router.connections()
    }

    async fn run(
        &self,
        key: &Key,
        ops: &[Op],
        on_overdue: Option<OnOverdue<'_>>,
    ) -> Result<Replies, StoreError> {
        let on_overdue = on_overdue.map(|on_overdue| {
            move |error: &StoreError| {
                self.router.refresh();
                on_overdue(error);
            }
        });
        let on_overdue = on_overdue.as_ref().map(|call| call as OnOverdue);
        let deadline = Deadline {
            at: self.router.deadline(),
            on_overdue,
        };
        // Plain commands count by the server's own clock, so a manual one needs the script.
        let is_manual = self.clock.manual_now().is_some();
        if let (&[Op::Estimate(op)], false) = (ops, is_manual)
            && let Some(reply) =
                Box::pin(self.estimates.apply(&self.router, key, op, deadline)).await?
        {
            return Ok([Reply::Estimate(reply)].into());
        }

        let now = || UnixTime(self.clock.now());
        let call = &Invocation::new(key, ops, now(), is_manual, &self.clock_offset);
        let mut sends_source = false;
        let reply = loop {
            let write = move |out: &mut Vec<u8>| write_script_call(out, key, call, sends_source);
            match self.router.send(key.as_str(), write, deadline).await {
                Err(CommandError::NoScript) if !sends_source => sends_source = true,
                reply => break reply,
            }
        };
        let replies = match reply? {
            Value::BulkString(reply) => call.read_string(&reply, now()),
            Value::Int(reply) => call.read_number(reply, now()),
            _ => None,
        };
        replies.ok_or_else(super::foreign_value)
    }
}

/// Sending the source with `EVAL` also caches the script, on just the server that lacks it, even
/// behind a proxy.
fn write_script_call(out: &mut Vec<u8>, key: &Key, call: &Invocation, sends_source: bool) {
    let (command, script) = if sends_source {
        ("EVAL", call.script().source)
    } else {
        ("EVALSHA", call.script().sha.as_str())
    };
    let head = [command.as_bytes(), script.as_bytes(), b"1", key.as_bytes()];
    call.with_arguments(|arguments| {
        let words = head.iter().chain(arguments).copied();
        pack(out, head.len() + arguments.len(), words);
    });
}

impl Store for RedisStore {
    fn apply<'a>(&'a self, key: &'a Key, ops: &'a [Op]) -> Applying<'a> {
        Box::pin(self.run(key, ops, None))
    }

    fn apply_and_wait<'a>(
        &'a self,
        key: &'a Key,
        ops: &'a [Op],
        on_overdue: OnOverdue<'a>,
    ) -> Applying<'a> {
        Box::pin(self.run(key, ops, Some(on_overdue)))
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

    fn node_status(&self, key: &str) -> Option<Arc<NodeStatus>> {
        self.router.node_status(key)
    }

    fn nodes(&self) -> Vec<NodeHealth> {
        self.router.nodes()
    }

    fn loss_risks(&self, query: RiskQuery) -> BoxFuture<'_, Vec<LossRisk>> {
        Box::pin(self.router.loss_risks(query))
    }

    fn may_evict(&self) -> bool {
        self.health_check.may_evict()
    }
}

impl HealthChecked for RedisStore {
    fn health_check(&self) -> &HealthCheck {
        &self.health_check
    }

    async fn first_dial(&self) {
        self.router.started().await;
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
            trial_operations().map(|each| async move { self.run(key, &[each], None).await })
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
