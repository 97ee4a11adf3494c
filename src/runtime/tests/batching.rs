//! Batches and the cache of denials save store calls, and change no verdict.

use futures_util::future::join_all;
use proptest::prelude::*;
use proptest::sample::select;

use super::*;
use crate::model::{Algorithm, Align, FailurePolicy, RequestedLimit, Window};
use crate::runtime::{Refusal, Source};
use crate::store::contract::generate::runner;

const FIVE_A_MINUTE: &str = "- {key: k, rate_limit: {unit: minute, requests_per_unit: 5}}";
const STRICT: &str =
    "- {key: k, rate_limit: {unit: minute, requests_per_unit: 1, overdraft: refuse}}";

#[tokio::test(start_paused = true)]
async fn a_lone_call_never_waits_and_those_behind_it_share_one_store_call() {
    let (worker, remote) = remote_limiter(FIVE_A_MINUTE, like_go());
    remote.reply_delay_ms.store(10, Relaxed);
    let started = Instant::now();
    let first = async { (hit(&worker, &["k=a"]).await, started.elapsed()).1 };
    let others = join_all((1..8).map(async |delay| {
        sleep(Duration::from_millis(delay)).await;
        usage(&hit(&worker, &["k=a"]).await, 0).verdict
    }));
    let (waited, others) = tokio::join!(first, others);
    assert_eq!(waited, Duration::from_millis(10));
    assert_eq!(*remote.calls.lock(), [1, 7]);
    let others: Vec<_> = others
        .iter()
        .map(|verdict| (verdict.used, verdict.admitted))
        .collect();
    assert_eq!(
        others,
        (2..9).map(|used| (used, used <= 5)).collect::<Vec<_>>()
    );
}

#[tokio::test(start_paused = true)]
async fn a_flood_is_cached_unless_its_limit_records_denials() {
    let with_go_cache = Behaviour {
        caches_recorded_denials: true,
        ..like_go()
    };
    for (behaviour, store_calls, count) in [
        (Behaviour::default(), 6, 5),
        (like_go(), 500, 500),
        (with_go_cache, 6, 6),
    ] {
        let (worker, remote) = remote_limiter(FIVE_A_MINUTE, behaviour);
        for _ in 0..500 {
            hit(&worker, &["k=a"]).await;
        }
        assert_eq!(remote.calls.lock().len(), store_calls);
        assert_eq!(used(&worker, "k=a").await, count);
    }
}

#[tokio::test(start_paused = true)]
async fn a_reset_elsewhere_shows_within_a_second_of_the_store_call() {
    let (worker, remote) = remote_limiter(STRICT, Behaviour::default());
    worker
        .decide(&request(&["k=a"], Intent::Charge, 1), None)
        .await
        .unwrap();
    remote.reply_delay_ms.store(50, Relaxed);
    hit(&worker, &["k=a"]).await;
    remote.reply_delay_ms.store(0, Relaxed);
    let elsewhere = limiter_over(remote, STRICT, Behaviour::default());
    elsewhere
        .decide(&request(&["k=a"], Intent::Reset, 0), None)
        .await
        .unwrap();
    sleep(Duration::from_millis(949)).await;
    assert_eq!(
        usage(&hit(&worker, &["k=a"]).await, 0).source,
        Source::Cache
    );
    sleep(Duration::from_millis(1)).await;
    assert!(!hit(&worker, &["k=a"]).await.over_limit);
}

#[tokio::test(start_paused = true)]
async fn the_cache_is_bounded() {
    let (worker, _) = remote_limiter(STRICT, Behaviour::default());
    let mut cached = 0;
    for client in 0..16_390 {
        let pair = format!("k={client}");
        hit(&worker, &[&pair]).await;
        hit(&worker, &[&pair]).await;
        cached += usize::from(usage(&hit(&worker, &[&pair]).await, 0).source == Source::Cache);
    }
    assert_eq!(cached, 16_384);
}

#[tokio::test(start_paused = true)]
async fn a_queue_is_bounded_and_holds_up_no_other_key() {
    let behaviour = Behaviour {
        on_store_failure: FailurePolicy::Error,
        ..Behaviour::default()
    };
    let (worker, _) = remote_limiter(FIVE_A_MINUTE, behaviour);
    let large = ["k=a"; 1024];
    let small = ["k=a"];
    let other = ["k=b"];
    let requests: Vec<_> = [&large[..]; 16]
        .into_iter()
        .chain([&small[..], &other[..]])
        .collect();
    let requests: Vec<_> = requests
        .into_iter()
        .map(|pairs| request(pairs, Intent::Charge, 1))
        .collect();
    let results = join_all(requests.iter().map(|request| worker.decide(request, None))).await;
    let refused: Vec<_> = (0..18)
        .filter(|&index| matches!(results[index], Err(Refusal::Store(_))))
        .collect();
    assert_eq!(refused, [16]);
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_leaves_is_still_charged_and_strands_nobody() {
    let (worker, remote) = remote_limiter(FIVE_A_MINUTE, Behaviour::default());
    remote.reply_delay_ms.store(50, Relaxed);
    assert!(
        tokio::time::timeout(Duration::from_millis(1), hit(&worker, &["k=a"]))
            .await
            .is_err()
    );
    let deadline = Instant::now() + Duration::from_millis(15);
    let hasty = worker
        .decide(&request(&["k=a"], Intent::Charge, 1), Some(deadline))
        .await
        .unwrap();
    assert_eq!(
        (Instant::now(), usage(&hasty, 0).source),
        (deadline, Source::Local)
    );
    assert_eq!(usage(&hit(&worker, &["k=a"]).await, 0).verdict.used, 3);
}

fn requests() -> impl Strategy<Value = Request> {
    let intent = prop_oneof![40 => Just(Intent::Charge), 1 => select(vec![Intent::Refund, Intent::DryRun, Intent::Reset])];
    let cost = prop_oneof![12 => Just(1), 1 => 0..6u64];
    let limit = prop::option::weighted(0.04, 1..9u32);
    (select(vec!["k=a", "k=a", "k=b"]), intent, cost, limit).prop_map(
        |(pair, intent, cost, limit)| {
            let window = Window::of_seconds(2, Align::Epoch).unwrap();
            let mut request = request(&[pair], intent, cost);
            request.descriptors[0].limit = limit.map(|requests_per_unit| RequestedLimit {
                requests_per_unit,
                window,
            });
            request
        },
    )
}

/// A store in this process has no cache, and gets one call at a time.
#[test]
fn one_worker_gives_the_same_verdicts_with_batching_and_the_cache_as_without() {
    let gap = prop_oneof![6 => 0..60u64, 2 => 0..1500u64, 1 => select(vec![999, 1000, 2000])];
    let bursts = prop::collection::vec((gap, prop::collection::vec(requests(), 1..6)), 1..40);
    let cached = AtomicU64::new(0);
    let batched = AtomicBool::new(false);
    let cases = (
        select(Algorithm::ALL.to_vec()),
        select(vec![", overdraft: charge", ", overdraft: refuse", ""]),
        bursts,
    );
    let outcome = runner(300).run(&cases, |(algorithm, overdraft, bursts)| {
        let limit = format!("unit: second, unit_multiplier: 2, requests_per_unit: 4{overdraft}");
        let rules = format!(
            "- {{key: k, rate_limit: {{{limit}, algorithm: {}}}}}",
            algorithm.name()
        );
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build()
            .unwrap();
        runtime.block_on(async {
            let (with, remote) = remote_limiter(&rules, Behaviour::default());
            let clock = Clock::manual(START);
            let without = limiter_over(
                Arc::new(MemoryStore::new(100, clock.clone())),
                &rules,
                Behaviour::default(),
            );
            for (gap, burst) in bursts {
                sleep(Duration::from_millis(gap)).await;
                clock.set(START + remote.since.elapsed().as_millis() as u64);
                let decisions =
                    join_all(burst.iter().map(|request| with.decide(request, None))).await;
                for (request, decision) in burst.iter().zip(decisions) {
                    let got = usage(&decision.unwrap(), 0);
                    let expected = usage(&without.decide(request, None).await.unwrap(), 0);
                    let told = |usage: &Reading| {
                        (
                            usage.verdict.admitted,
                            usage.remaining(),
                            usage.wait(),
                            usage.verdict.reset,
                        )
                    };
                    prop_assert_eq!(told(&got), told(&expected));
                    prop_assert!(got.source == Source::Cache || got.verdict == expected.verdict);
                    cached.fetch_add((got.source == Source::Cache).into(), Relaxed);
                }
            }
            batched.fetch_or(
                remote.calls.lock().iter().any(|&length| length > 2),
                Relaxed,
            );
            Ok(())
        })
    });
    outcome.unwrap();
    assert!(
        cached.into_inner() > 1000 && batched.into_inner(),
        "the mechanisms were hardly used"
    );
}
