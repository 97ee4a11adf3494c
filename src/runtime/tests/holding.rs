//! Holds, settles and lockouts while the store is slow or away.

use super::*;
use crate::model::HoldId;

/// Whether a call with Envoy's deadline passes.
async fn passes(worker: &Worker, intent: Intent, cost: u64) -> bool {
    let deadline = Instant::now() + Duration::from_millis(15);
    let call = request(&["k=a"], intent, cost);
    let outcome = worker.decide(&call, Some(deadline)).await;
    !outcome.unwrap().over_limit
}

fn hold(id: u64) -> Intent {
    Intent::Hold(HoldId(id))
}

fn settle(id: u64) -> Intent {
    Intent::Settle(HoldId(id))
}

#[tokio::test(start_paused = true)]
async fn a_slow_store_leaves_each_cost_in_the_local_count_once() {
    for (estimate, cost) in [(100, 1000), (1000, 1000), (1000, 500)] {
        let (worker, remote) = worker_on("unit: day, requests_per_unit: 10000");
        remote.reply_delay_ms.store(40, Relaxed);
        let mut served = 0;
        while served < 100 && passes(&worker, hold(served), estimate).await {
            assert!(passes(&worker, settle(served), cost).await);
            sleep(Duration::from_millis(500)).await;
            served += 1;
        }
        // A reply from the store can show both the estimate and the bill of a hold that is being
        // settled. So the count may be one estimate too high, but that never adds up.
        let holds_within = |budget: u64| (budget - estimate) / cost + 1;
        let expected = holds_within(10_000 - estimate)..=holds_within(10_000);
        assert!(expected.contains(&served), "{served} of {estimate}, {cost}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_local_count_loses_an_estimate_that_only_the_store_had() {
    let (worker, remote) = worker_on("unit: day, requests_per_unit: 10000");
    assert!(passes(&worker, hold(1), 9000).await);
    remote.reply_delay_ms.store(40, Relaxed);
    assert!(passes(&worker, settle(1), 1000).await);
    sleep(Duration::from_millis(500)).await;
    assert!(!passes(&worker, Intent::DryRun, 9001).await);
    assert!(passes(&worker, Intent::DryRun, 9000).await);
}

#[tokio::test(start_paused = true)]
async fn a_good_login_that_is_stored_late_ends_no_later_lockout() {
    let (worker, remote) =
        worker_on("unit: day, requests_per_unit: 5, lockout: [1h], clear_on_success: true");
    remote.broken.store(true, Relaxed);
    assert!(passes(&worker, hold(1), 1).await);
    assert!(passes(&worker, settle(1), 0).await);
    for guess in 0..6 {
        assert_eq!(passes(&worker, hold(10 + guess), 1).await, guess < 5);
    }
    remote.broken.store(false, Relaxed);
    pass(&worker, &remote, 10).await;
    assert!(!passes(&worker, hold(20), 1).await);
}

#[tokio::test(start_paused = true)]
async fn a_bill_is_owed_until_its_bucket_has_refilled_it() {
    let (worker, remote) =
        worker_on("unit: minute, requests_per_unit: 1000, algorithm: token_bucket");
    remote.broken.store(true, Relaxed);
    assert!(passes(&worker, settle(1), 20_000).await);
    pass(&worker, &remote, 180).await;
    remote.broken.store(false, Relaxed);
    pass(&worker, &remote, 60).await;
    assert!((16_000..=17_000).contains(&used(&worker, "k=a").await));
}

#[tokio::test(start_paused = true)]
async fn each_hold_of_a_repeated_id_meets_a_settle_after_an_outage() {
    let (worker, remote) = worker_on("unit: day, requests_per_unit: 10000");
    remote.broken.store(true, Relaxed);
    for (intent, cost) in [(hold(1), 1000), (settle(1), 100)] {
        for _ in 0..3 {
            assert!(passes(&worker, intent, cost).await);
        }
    }
    remote.broken.store(false, Relaxed);
    pass(&worker, &remote, 10).await;
    assert_eq!(used(&worker, "k=a").await, 300);
}

#[tokio::test(start_paused = true)]
async fn a_sole_replica_keeps_its_local_slots_until_they_are_settled() {
    let (worker, remote) = worker_on("concurrent: 5, max_hold: 10m");
    remote.broken.store(true, Relaxed);
    for id in 1..=30 {
        assert_eq!(passes(&worker, hold(id), 1).await, id <= 5, "{id}");
        assert!(passes(&worker, settle(100 + id), 1).await);
        pass(&worker, &remote, 2).await;
    }
    assert!(passes(&worker, settle(1), 1).await);
    assert!(passes(&worker, hold(31), 1).await);
}

#[tokio::test(start_paused = true)]
async fn a_slot_is_freed_after_an_outage_that_is_longer_than_a_lowered_max_hold() {
    let (worker, remote) = worker_on("concurrent: 5, max_hold: 1h");
    assert!(passes(&worker, hold(1), 1).await);
    set_rules(
        worker.engine(),
        "- {key: k, rate_limit: {concurrent: 5, max_hold: 10s}}",
    );
    remote.broken.store(true, Relaxed);
    assert!(passes(&worker, settle(1), 1).await);
    pass(&worker, &remote, 15).await;
    pass(&worker, &remote, 1).await;
    remote.broken.store(false, Relaxed);
    pass(&worker, &remote, 10).await;
    assert_eq!(used(&worker, "k=a").await, 0);
}
