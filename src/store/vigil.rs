//! Finds a node that answers pings but cannot count, so that it is never called healthy.
//!
//! A task tries counting on each node, with keys of its own, when the node is new or a call has had an error reply
//! from it. The verdict changes only health and the log. Calls still go to such a node, since some may work.
//! A timeout proves nothing here: it may be this process's own delay, and silence is for the breaker to judge.

mod witnesses;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use self::witnesses::Witnesses;
use super::{Store, StoreError};
use crate::model::{
    Action, Algorithm, Align, Allowance, Counted, Key, KeyFormat, Meter, Operation, Overdraft,
    Verdicts, Window,
};
use crate::net::{Outage, Pulse, patiently};

const TICK: Duration = Duration::from_millis(250);
/// The time between trials of a node that is not new. A refusal also stands for this long after a call met it.
const PERIOD: Duration = Duration::from_secs(1);
/// One node that hangs must not keep the others from being tried.
const ROUND_LIMIT: Duration = Duration::from_secs(1);
/// Enough to find a key on a master that has one slot of 16,384.
const KEYS_SEARCHED: usize = 200_000;

/// Why a node is tried.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Occasion {
    NewLink,
    /// It has given an error reply, or is known to refuse.
    Doubt,
    /// Nothing is amiss. A trial is optional, and must write nothing.
    Routine,
}

/// A shared store, as its vigil sees it.
pub(super) trait Watched: Store {
    fn vigil(&self) -> &Vigil;

    /// Ends when the first attempt to reach the nodes has ended, well or not.
    fn reached(&self) -> impl Future<Output = ()> + Send;

    /// That of the node which has this key.
    fn pulse(&self, key: &str) -> Option<Arc<Pulse>>;

    /// Applies each of [`trial_operations`] in a call of its own. `keys` has one key for each algorithm.
    fn trial(
        &self,
        keys: &[Key],
        occasion: Occasion,
    ) -> impl Future<Output = Result<(), StoreError>> + Send;
}

/// They open a counter, add to it, and leave nothing behind.
pub(super) fn trial_operations() -> [Operation; 3] {
    let allowance = Allowance {
        rate: 10,
        capacity: 10,
        overdraft: Overdraft::Charge,
    };
    [Action::Charge, Action::Charge, Action::Reset]
        .map(|action| Operation::new(action, 1, allowance))
}

/// It does nothing until it is given to [`keep`].
#[derive(Default)]
pub(super) struct Vigil {
    witnesses: Witnesses,
    first_round: OnceLock<CancellationToken>,
}

impl Vigil {
    /// For each call that the store has answered.
    pub(super) fn saw(&self, key: &Key, operations: &[Operation], verdicts: &Verdicts) {
        self.witnesses.offer(key, operations, verdicts);
    }

    /// Ends when every node that could be reached at the start has been tried.
    pub(super) async fn tried(&self) {
        if let Some(first_round) = self.first_round.get() {
            first_round.cancelled().await;
        }
    }
}

/// Watches `store` on the current runtime until it is dropped. Trial keys are made by `format`, as an ACL may demand.
pub(super) fn keep<S: Watched>(store: S, format: KeyFormat) -> Arc<S> {
    let store = Arc::new(store);
    let mut first_round = Some(
        store
            .vigil()
            .first_round
            .get_or_init(CancellationToken::new)
            .clone()
            .drop_guard(),
    );
    let (weak, mut posts) = (Arc::downgrade(&store), HashMap::<String, Post>::new());
    tokio::spawn(async move {
        while let Some(store) = weak.upgrade() {
            if first_round.is_some() {
                store.reached().await;
            }
            let nodes = store.nodes();
            posts.retain(|address, _| nodes.iter().any(|node| node.address == *address));
            for node in nodes.into_iter().filter(|node| node.up || node.refusing) {
                posts.entry(node.address).or_default();
            }
            let rounds = posts
                .iter_mut()
                .map(|(address, post)| post.round(&*store, address, &format));
            patiently(ROUND_LIMIT, join_all(rounds)).await;
            store.vigil().witnesses.want_more();
            drop((store, first_round.take()));
            sleep(TICK).await;
        }
    });
    store
}

/// What the vigil keeps for one node.
#[derive(Default)]
struct Post {
    keys: Vec<Key>,
    /// The last links on which a trial ended with an answer, and on which the witnesses were heard.
    tried_link: Option<u64>,
    heard_link: Option<u64>,
    tried_at: Option<Instant>,
    refused_at: Option<Instant>,
    outage: Option<Outage>,
}

impl Post {
    async fn round(&mut self, store: &impl Watched, address: &str, format: &KeyFormat) {
        let pulse_here = |key: &Key| {
            store
                .pulse(key.as_str())
                .filter(|pulse| pulse.address == address)
        };
        if self.keys.is_empty() || !self.keys.iter().all(|key| pulse_here(key).is_some()) {
            let here =
                |algorithm| trial_keys(format, algorithm).find(|key| pulse_here(key).is_some());
            self.keys = Algorithm::ALL.into_iter().map_while(here).collect();
        }
        let Some(pulse) = self.keys.first().and_then(pulse_here) else {
            return;
        };
        let link @ Some(_) = pulse.link() else { return };
        if self.heard_link != link
            && store
                .vigil()
                .witnesses
                .hear(store, &pulse, |key| pulse_here(key).is_some())
                .await
        {
            self.heard_link = link;
        }

        let rebuff = pulse.take_rebuff();
        if let Some(rebuff) = rebuff.as_ref().filter(|rebuff| rebuff.certain) {
            return self.refuses(&pulse, &rebuff.cause);
        }
        let refusing = pulse.refusal.lock().is_some();
        let is_recent = |time: Option<Instant>| time.is_some_and(|time| time.elapsed() < PERIOD);
        let occasion = match (self.tried_link == link, rebuff.is_some() && !refusing) {
            (false, _) if !refusing => Occasion::NewLink,
            (_, true) => Occasion::Doubt,
            _ if is_recent(self.tried_at) || is_recent(self.refused_at) => return,
            _ if refusing => Occasion::Doubt,
            _ => Occasion::Routine,
        };
        self.tried_at = Some(Instant::now());
        let outcome = store.trial(&self.keys, occasion).await;
        match (outcome, pulse.take_rebuff()) {
            (Err(_), Some(rebuff)) => self.refuses(&pulse, &rebuff.cause),
            (Ok(()), Some(rebuff)) if rebuff.certain => self.refuses(&pulse, &rebuff.cause),
            (Err(StoreError::Key(_)), None) => {
                self.refuses(&pulse, "it does not give back what weir has just written")
            }
            (Err(_), None) => return,
            (Ok(()), _) => {
                *pulse.refusal.lock() = None;
                self.outage.iter_mut().for_each(Outage::end);
            }
        }
        if occasion == Occasion::NewLink {
            self.tried_link = link;
        }
    }

    fn refuses(&mut self, pulse: &Pulse, cause: &str) {
        self.refused_at = Some(Instant::now());
        *pulse.refusal.lock() = Some(pulse.says(cause));
        self.outage
            .get_or_insert_with(|| Outage::of_counting(pulse.kind, pulse.address.clone()))
            .begin(cause);
    }
}

/// No rule's domain is empty, so these name no client's counter.
fn trial_keys(format: &KeyFormat, algorithm: Algorithm) -> impl Iterator<Item = Key> {
    let meter = Window::of_seconds(10, Align::Epoch).map(|window| Meter { algorithm, window });
    let key = move |_| {
        Some(format.key(
            meter?,
            b"",
            [(
                &b"trial"[..],
                Counted::Value(fastrand::u32(..).to_string().as_bytes()),
            )],
        ))
    };
    (0..KEYS_SEARCHED).map_while(key)
}
