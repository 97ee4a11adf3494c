//! What prefetch costs in accuracy. This prints the figures:
//!
//! ```sh
//! cargo test --lib prefetching -- --nocapture
//! ```

use super::*;

const LIMIT: usize = 10_000;

/// The hits that are admitted before the first denial, at 10,000 a second. From `quiet_at` hits on,
/// only the first worker gets any, so the others keep their leases to no purpose.
async fn before_the_first_denial(workers: usize, quiet_at: usize) -> usize {
    let rules = format!(
        "- {{key: k, rate_limit: {{unit: hour, requests_per_unit: {LIMIT}, overdraft: refuse}}}}"
    );
    let behaviour = Behaviour {
        prefetch: true,
        ..Behaviour::default()
    };
    let (first, remote) = remote_limiter(&rules, behaviour);
    let fleet: Vec<_> = (0..workers)
        .map(|_| Worker::new(first.engine().clone(), remote.clone(), None))
        .collect();
    let mut rng = fastrand::Rng::with_seed(1);
    let mut admitted = 0;
    while !hit(
        &fleet[if admitted < quiet_at {
            rng.usize(..workers)
        } else {
            0
        }],
        &["k=a"],
    )
    .await
    .over_limit
    {
        admitted += 1;
        if admitted % 10 == 0 {
            sleep(Duration::from_millis(1)).await;
        }
    }
    sleep(Duration::from_secs(5)).await;
    assert_eq!(
        used(&first, "k=a").await,
        admitted as u64,
        "all leases are back"
    );
    admitted
}

#[tokio::test(start_paused = true)]
async fn a_denial_comes_early_by_at_most_a_hundredth_of_the_limit_for_each_other_worker() {
    for workers in [2, 10, 100] {
        let even = before_the_first_denial(workers, LIMIT + 1).await;
        let idle = before_the_first_denial(workers, LIMIT / 2).await;
        println!(
            "{workers} workers: {even} of {LIMIT} under even load, {idle} if all but one go idle halfway"
        );
        assert!(
            [even, idle]
                .iter()
                .all(|admitted| (LIMIT - (workers - 1) * LIMIT / 100..=LIMIT).contains(admitted))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_reset_elsewhere_shows_within_five_seconds() {
    let rules = "- {key: k, rate_limit: {unit: hour, requests_per_unit: 1000000, prefetch: true}}";
    let (worker, remote) = remote_limiter(rules, Behaviour::default());
    for _ in 0..1000 {
        hit(&worker, &["k=a"]).await;
    }
    let elsewhere = limiter_over(remote, rules, Behaviour::default());
    elsewhere
        .decide(&request(&["k=a"], Intent::Reset, 0), None)
        .await
        .unwrap();
    assert_eq!(usage(&hit(&worker, &["k=a"]).await, 0).verdict.used, 1001);
    sleep(Duration::from_secs(5)).await;
    assert_eq!(usage(&hit(&worker, &["k=a"]).await, 0).verdict.used, 1);
}
