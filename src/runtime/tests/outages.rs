//! What is written back after `local` has answered, where windows and refills make that hard.

use super::*;
use crate::model::HoldId;
use crate::runtime::Refusal;

#[tokio::test(start_paused = true)]
async fn a_bucket_is_credited_its_refill_only_once() {
    let (worker, remote) = worker_on("unit: hour, requests_per_unit: 100, algorithm: token_bucket");
    remote.broken.store(true, Relaxed);
    for _ in 0..10 {
        assert!(
            !worker
                .decide(&request(&["k=a"], Intent::Charge, 10), None)
                .await
                .unwrap()
                .over_limit
        );
        pass(&worker, &remote, 60).await;
    }
    remote.broken.store(false, Relaxed);
    // 100 were spent, and ten minutes bring back 16 and two thirds.
    assert_eq!(used(&worker, "k=a").await, 84);
}

#[tokio::test(start_paused = true)]
async fn a_cost_does_not_outlast_the_first_hit_window_that_it_was_spent_in() {
    for (outage, left_over) in [(5, 2), (20, 0)] {
        let (worker, remote) = worker_on("unit: minute, requests_per_unit: 100, align: first_hit");
        hit(&worker, &["k=a"]).await;
        pass(&worker, &remote, 50).await;
        remote.broken.store(true, Relaxed);
        hit(&worker, &["k=a"]).await;
        pass(&worker, &remote, outage).await;
        remote.broken.store(false, Relaxed);
        assert_eq!(used(&worker, "k=a").await, left_over);
    }
}

#[tokio::test(start_paused = true)]
async fn a_settle_frees_the_slot_that_local_took_while_the_store_was_slow() {
    let (worker, remote) = worker_on("concurrent: 1");
    let ask = async |intent, timeout| {
        let deadline = Instant::now() + Duration::from_millis(timeout);
        !worker
            .decide(&request(&["k=a"], intent, 1), Some(deadline))
            .await
            .unwrap()
            .over_limit
    };
    remote.reply_delay_ms.store(50, Relaxed);
    assert!(ask(Intent::Hold(HoldId(1)), 15).await && ask(Intent::Settle(HoldId(1)), 200).await);
    remote.broken.store(true, Relaxed);
    assert!(ask(Intent::Hold(HoldId(2)), 15).await);
}

#[tokio::test(start_paused = true)]
async fn a_denied_call_leaves_nothing_in_the_local_counts() {
    let rules = "
- {key: shared, rate_limit: {unit: minute, requests_per_unit: 10}}
- {key: flight, rate_limit: {concurrent: 10}}
- {key: user, rate_limit: {unit: minute, requests_per_unit: 3}}
";
    let (worker, remote) = remote_limiter(rules, Behaviour::default());
    remote.broken.store(true, Relaxed);
    for id in 0..5 {
        let mut call = request(&["shared=x", "flight=x", "user=a"], Intent::Charge, 1);
        call.descriptors[1].intent = Intent::Hold(HoldId(id));
        let outcome = worker.decide(&call, None).await.unwrap();
        assert_eq!(outcome.over_limit, id >= 3);
    }
    assert_eq!(used(&worker, "shared=x").await, 3);
    assert_eq!(used(&worker, "flight=x").await, 3);
}

#[tokio::test(start_paused = true)]
async fn a_call_after_the_drain_is_refused_and_does_not_wait() {
    let (worker, _) = worker_on("unit: minute, requests_per_unit: 1");
    worker.drain().await;
    assert_eq!(
        worker
            .decide(&request(&["k=a"], Intent::Charge, 1), None)
            .await
            .err(),
        Some(Refusal::Stopping)
    );
}
