//! What a denied call is charged, and what is rolled back.

use futures_util::future::join_all;

use super::*;

const RULES: &str = "
- {key: shared, rate_limit: {unit: minute, requests_per_unit: 10}}
- {key: user, rate_limit: {unit: minute, requests_per_unit: 3}}
- {key: billed, rate_limit: {unit: minute, requests_per_unit: 10, overdraft: charge}}
- {key: banned, rate_limit: {unit: minute, requests_per_unit: 0}}
- {key: narrow, rate_limit: {unit: minute, requests_per_unit: 1}}
- {key: trial, shadow_mode: true, rate_limit: {unit: minute, requests_per_unit: 1}}
- {key: plan, quota_mode: true, rate_limit: {unit: minute, requests_per_unit: 1}}
- {key: spare, quota_mode: true, rate_limit: {unit: minute, requests_per_unit: 3}}
- {key: list, rate_limits: [{unit: second, requests_per_unit: 2}, {unit: minute, requests_per_unit: 3}]}
";

fn all_or_nothing() -> (Arc<Worker>, Arc<Remote>) {
    remote_limiter(RULES, Behaviour::default())
}

/// Sends five calls, and returns what each of their descriptors has used.
async fn used_after_five(behaviour: Behaviour, pairs: &[&str]) -> Vec<u64> {
    let (worker, _) = remote_limiter(RULES, behaviour);
    for _ in 0..5 {
        hit(&worker, pairs).await;
    }
    join_all(pairs.iter().map(|pair| used(&worker, pair))).await
}

#[tokio::test(start_paused = true)]
async fn each_mode_keeps_what_it_says() {
    let pairs = ["shared=x", "user=a", "billed=x"];
    assert_eq!(used_after_five(like_go(), &pairs).await, [5, 5, 5]);
    assert_eq!(
        used_after_five(Behaviour::default(), &pairs).await,
        [3, 3, 5]
    );
}

#[tokio::test(start_paused = true)]
async fn only_a_call_that_is_really_denied_rolls_back() {
    assert_eq!(
        used_after_five(Behaviour::default(), &["shared=x", "trial=a"]).await,
        [5, 1]
    );
    assert_eq!(
        used_after_five(Behaviour::default(), &["shared=x", "plan=a", "spare=a"]).await,
        [3, 1, 3]
    );
}

#[tokio::test(start_paused = true)]
async fn the_reply_reports_what_is_left_after_the_rollback() {
    for denier in ["banned=a", "narrow=a"] {
        let denied = request(&["shared=x", denier], Intent::Charge, 2);
        let decision = all_or_nothing().0.decide(&denied, None).await.unwrap();
        assert_eq!(
            (decision.over_limit, usage(&decision, 0).remaining()),
            (true, 10)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_blocked_users_flood_takes_nothing_from_others() {
    let (worker, _) = all_or_nothing();
    for _ in 0..4 {
        hit(&worker, &["shared=x", "user=a"]).await;
    }
    let flood = join_all((0..100).map(|_| hit(&worker, &["shared=x", "user=a"])));
    let (flood, other) = tokio::join!(biased; flood, hit(&worker, &["shared=x", "user=b"]));
    assert!(flood.iter().all(|decision| decision.over_limit) && !other.over_limit);
    assert_eq!(used(&worker, "shared=x").await, 4);
}

#[tokio::test(start_paused = true)]
async fn concurrent_denials_that_are_not_cached_leave_the_shared_limit_as_it_was() {
    let (worker, _) = all_or_nothing();
    for _ in 0..3 {
        hit(&worker, &["shared=x", "user=a"]).await;
    }
    join_all((0..100).map(|_| hit(&worker, &["shared=x", "user=a"]))).await;
    assert_eq!(used(&worker, "shared=x").await, 3);
}

#[tokio::test(start_paused = true)]
async fn a_list_rolls_back_within_itself_and_reports_its_tightest_limit() {
    let (worker, _) = remote_limiter(RULES, like_go());
    let mut seen = Vec::new();
    for wait in [0, 0, 0, 1, 0] {
        sleep(Duration::from_secs(wait)).await;
        let usage = usage(&hit(&worker, &["list=a", "shared=x"]).await, 0);
        seen.push((
            usage.verdict.admitted,
            usage.limit.requests_per_unit,
            usage.wait(),
        ));
    }
    assert_eq!(
        seen,
        [
            (true, 2, 1000),
            (true, 2, 1000),
            (false, 2, 1000),
            (true, 3, 59_000),
            (false, 3, 59_000)
        ]
    );
    assert_eq!(used(&worker, "shared=x").await, 5);
}

#[tokio::test(start_paused = true)]
async fn a_rollback_outlives_its_caller_and_its_deadline() {
    let (worker, remote) = all_or_nothing();
    let denied = request(&["shared=x", "narrow=a"], Intent::Charge, 2);
    remote.reply_delay_ms.store(50, Relaxed);
    assert!(
        tokio::time::timeout(Duration::from_millis(1), worker.decide(&denied, None))
            .await
            .is_err()
    );
    assert!(
        worker
            .decide(&denied, Some(Instant::now() + Duration::from_millis(15)))
            .await
            .unwrap()
            .over_limit
    );
    sleep(Duration::from_secs(1)).await;
    assert_eq!(used(&worker, "shared=x").await, 0);

    // The second call was also counted, and rolled back, by the policy `local`.
    remote.broken.store(true, Relaxed);
    assert_eq!(used(&worker, "shared=x").await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_burst_that_another_limit_denies_too_starts_a_lockout() {
    let limits = "[{unit: minute, requests_per_unit: 5, lockout: [1h]}, {unit: second, requests_per_unit: 1}]";
    let (worker, _) = remote_limiter(
        &format!("- {{key: k, rate_limits: {limits}}}"),
        Behaviour::default(),
    );
    join_all((0..10).map(|_| hit(&worker, &["k=a"]))).await;
    sleep(Duration::from_secs(1)).await;
    assert!(usage(&hit(&worker, &["k=a"]).await, 0).locked_out);
}
