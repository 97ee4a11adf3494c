//! Keeps the routes current, by asking several servers where the masters are. No call waits for it.
//!
//! Servers disagree while news spreads, and for as long as one is cut off. Each failover raises an epoch, so
//! the answer with the highest epoch is believed.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use tokio::time::{sleep, timeout};

use super::routes::{RouteTable, Routes};
use crate::net::Outage;

const MIN_PERIOD: Duration = Duration::from_millis(100);
/// How long the others are waited for after the first answer.
const GRACE: Duration = Duration::from_millis(50);
/// An epoch can truly fall, when the servers are rebuilt. It is believed after this many surveys in a row.
const SURVEYS_TO_FORGET: u32 = 10;

/// Where one server says that the masters are.
pub(super) struct Sighting<T> {
    /// `u64::MAX` beats every other answer of its survey, and none of a later one.
    pub epoch: u64,
    pub layout: T,
}

/// It ends by itself, with an answer or the cause of there being none.
pub(super) type Inquiry<'a, T> = BoxFuture<'a, Result<Sighting<T>, String>>;

/// A way to learn where the masters are.
pub(super) trait Topology {
    type Layout;
    /// The time between surveys while all is well.
    const PERIOD: Duration;

    /// What is being looked for, for logs.
    fn subject(&self) -> String;

    /// `urgent` when a master is down or the last survey found nothing.
    fn inquiries<'a>(&'a self, routes: &'a Routes, urgent: bool) -> Vec<Inquiry<'a, Self::Layout>>;

    fn table(&mut self, layout: Self::Layout, routes: &Routes) -> RouteTable;
}

pub(super) async fn follow<T: Topology>(mut topology: T, routes: Arc<Routes>) {
    let mut outage = Outage::of(routes.greeter.kind, topology.subject());
    let (mut epoch, mut stale_surveys, mut urgent) = (0, 0, true);
    loop {
        let found = newest(topology.inquiries(&routes, urgent)).await;
        let failed = found.is_err();
        match found {
            Ok(answer) if answer.epoch < epoch && stale_surveys < SURVEYS_TO_FORGET => {
                stale_surveys += 1
            }
            Ok(answer) => {
                (epoch, stale_surveys) = (
                    if answer.epoch == u64::MAX {
                        0
                    } else {
                        answer.epoch
                    },
                    0,
                );
                routes.install(topology.table(answer.layout, &routes));
                outage.end();
            }
            // Masters that were found earlier stay in use, and report their own outages.
            Err(cause) if routes.table.load().masters().is_empty() => {
                outage.begin(&cause);
                routes.install(RouteTable::Unknown(cause.into()));
            }
            Err(cause) => tracing::debug!(cause, "cannot learn where the Redis masters are"),
        }
        routes.searched.cancel();
        sleep(MIN_PERIOD).await;
        if !routes.table.load().is_wanting() {
            let _ = timeout(T::PERIOD - MIN_PERIOD, routes.doubt.notified()).await;
        }
        urgent = failed || routes.table.load().is_wanting();
    }
}

async fn newest<T>(inquiries: Vec<Inquiry<'_, T>>) -> Result<Sighting<T>, String> {
    let mut answers: FuturesUnordered<_> = inquiries.into_iter().collect();
    let mut causes = Vec::new();
    let mut best = loop {
        match answers.next().await {
            Some(Ok(answer)) => break answer,
            Some(Err(cause)) => causes.push(cause),
            None => return Err(causes.join("; ")),
        }
    };
    let others = async {
        while let Some(answer) = answers.next().await {
            if let Some(newer) = answer.ok().filter(|answer| answer.epoch > best.epoch) {
                best = newer;
            }
        }
    };
    let _ = timeout(GRACE, others).await;
    Ok(best)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(millis: u64, outcome: Result<u64, &'static str>) -> Inquiry<'static, ()> {
        Box::pin(async move {
            sleep(Duration::from_millis(millis)).await;
            Ok(Sighting {
                epoch: outcome?,
                layout: (),
            })
        })
    }

    #[tokio::test(start_paused = true)]
    async fn the_newest_answer_wins_and_a_silent_server_is_not_waited_for() {
        let inquiries = vec![
            after(0, Err("refused")),
            after(1, Ok(3)),
            after(9, Ok(4)),
            after(20, Ok(2)),
            after(900, Ok(9)),
        ];
        assert_eq!(newest(inquiries).await.unwrap().epoch, 4);
    }

    #[tokio::test(start_paused = true)]
    async fn with_no_answer_every_cause_is_given() {
        assert_eq!(
            newest(vec![after(0, Err("a")), after(900, Err("b"))])
                .await
                .err()
                .unwrap(),
            "a; b"
        );
    }
}
