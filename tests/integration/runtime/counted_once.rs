//! Every cost is counted once, where two features meet or one meets an ordinary event. Each test
//! runs on a real Redis, with default settings unless it says otherwise.

use std::thread::sleep;
use std::time::Duration;

use serde_json::{Value, json};

use crate::servers::Redis;
use crate::support::api::{check, delete, ok, post, with};
use crate::support::distant::Distant;
use crate::support::grpc::Client;
use crate::support::wait::eventually;
use crate::support::weir::{self, Launch, Weir};
use crate::support::wire::{Descriptor, YEAR, descriptor, request};

const RULES: &str = "
domain: test
descriptors:
  - { key: burst, rate_limit: { unit: year, requests_per_unit: 14 } }
  - { key: quota, rate_limit: { unit: year, requests_per_unit: 100000 } }
  - { key: five, rate_limit: { unit: year, requests_per_unit: 5 } }
  - { key: address, rate_limit: { unit: year, requests_per_unit: 5 } }
  - { key: second, rate_limit: { unit: second, requests_per_unit: 1000 } }
  - { key: billed, rate_limit: { unit: year, requests_per_unit: 1000, overdraft: charge } }
  - { key: strict, rate_limit: { unit: year, requests_per_unit: 1000, overdraft: refuse } }
  - { key: default, rate_limit: { unit: year, requests_per_unit: 1000 } }
  - { key: fixed_window, rate_limit: { unit: year, requests_per_unit: 1000, algorithm: fixed_window } }
  - { key: sliding_log, rate_limit: { unit: year, requests_per_unit: 1000, algorithm: sliding_log } }
  - { key: sliding_counter, rate_limit: { unit: year, requests_per_unit: 1000, algorithm: sliding_counter } }
  - { key: token_bucket, rate_limit: { unit: year, requests_per_unit: 1000, algorithm: token_bucket } }
  - key: list
    rate_limits: [{ unit: year, requests_per_unit: 1000 }, { unit: day, requests_per_unit: 9000 }]
  - key: brief
    rate_limit: { unit: second, unit_multiplier: 4, requests_per_unit: 1000, align: first_hit }
  - { key: tokens, rate_limit: { unit: day, requests_per_unit: 100000, align: first_hit } }
  - key: both
    rate_limits: [{ concurrent: 20 }, { unit: day, requests_per_unit: 100000, align: first_hit }]
  - { key: two, rate_limit: { concurrent: 2, on_store_failure: deny } }
  - { key: slots, rate_limit: { concurrent: 5, max_hold: 10m } }
  - key: login
    rate_limit: { unit: year, requests_per_unit: 5, lockout: [1h, 3h], clear_on_success: true }
  - key: trial
    shadow_mode: true
    rate_limit: { unit: year, requests_per_unit: 1, lockout: [1h] }
";

/// For tests in which the store does not fail, however busy the machine is.
fn with_long_timeout(redis: &Redis) -> Launch {
    Weir::serve(RULES).store(&redis.url())
}

/// With the store timeout that weir has by default.
fn start(url: &str) -> Weir {
    let weir = Weir::serve(RULES)
        .store(url)
        .flag("--store-timeout", "100ms")
        .start();
    wait_for_store(&weir, true);
    weir
}

fn wait_for_store(weir: &Weir, is_up: bool) {
    let is_ok = || weir.get("/health").json()["status"] == "ok";
    eventually("weir sees the store's state", || is_ok() == is_up);
}

fn of(key: &str) -> Descriptor {
    descriptor(key, "a")
}

fn hold(key: &str, id: impl ToString, cost: u64) -> Descriptor {
    of(key).and("weir.hold", id.to_string()).cost(cost)
}

fn settle(key: &str, id: impl ToString) -> Descriptor {
    of(key).and("weir.settle", id.to_string())
}

fn passes(client: &Client, descriptor: Descriptor) -> bool {
    client.hit("test", descriptor).allowed()
}

fn subject(key: &str) -> Value {
    json!({ "domain": "test", "entries": [{ "key": key, "value": "a" }] })
}

/// Each limit of a key's rule, once the store is the one that answers.
fn usage(weir: &Weir, key: &str) -> Vec<Value> {
    let dry_run = with(subject(key), json!({ "cost": 0, "dry_run": true }));
    let mut limits = Vec::new();
    eventually("the store answers", || {
        limits = check(weir, &dry_run).json()["limits"]
            .as_array()
            .unwrap()
            .clone();
        limits.iter().all(|limit| limit["counted_by"] == "store")
    });
    limits
}

fn used(weir: &Weir, key: &str) -> Vec<u64> {
    usage(weir, key)
        .iter()
        .map(|limit| limit["requests_in_window"].as_u64().unwrap())
        .collect()
}

/// Waits until no replica owes the store anything.
fn wait_for_debts(replicas: &[&Weir]) {
    let owes_nothing = |weir: &&Weir| weir.metric("weir_write_back_keys", &[]) == 0.0;
    eventually("the debts are paid", || replicas.iter().all(owes_nothing));
}

fn reload(weir: &Weir, from: &str, to: &str, has_reloaded: impl FnMut() -> bool) {
    assert!(RULES.contains(from));
    weir.write("rules/rules.yaml", RULES.replace(from, to));
    eventually("the rules are reloaded", has_reloaded);
}

#[test]
fn a_call_that_one_descriptor_denies_is_billed_to_no_other() {
    let redis = Redis::start();
    for (flag, billed) in [
        (None, 14),
        (Some("--all-or-nothing"), 14),
        (Some("--stop-increment-when-over-limit"), 14),
        (Some("--all-or-nothing=false"), 40),
    ] {
        redis.run(&["FLUSHALL"]);
        let weir = flag
            .into_iter()
            .fold(with_long_timeout(&redis), Launch::arg)
            .start();
        let client = weir.client();
        let served = (0..40).filter(|_| client.ask("test", [of("burst"), of("quota")]).allowed());
        assert_eq!(
            (served.count(), used(&weir, "quota")),
            (14, vec![billed]),
            "{flag:?}"
        );
    }
}

#[test]
fn a_raised_limit_applies_at_once() {
    let redis = Redis::start();
    let weir = with_long_timeout(&redis).start();
    let client = weir.client();
    assert_eq!((0..60).filter(|_| passes(&client, of("five"))).count(), 5);
    let from = "five, rate_limit: { unit: year, requests_per_unit: 5";
    let to = "five, rate_limit: { unit: year, requests_per_unit: 50";
    reload(&weir, from, to, || usage(&weir, "five")[0]["limit"] == 50);
    assert_eq!(usage(&weir, "five")[0]["remaining"], 45);
}

/// How many of 50 requests are served, if each is checked at a cost of 0 and then costs 300.
fn served_on_a_budget(client: &Client, budget: &Descriptor) -> usize {
    let serve = |_: &u32| {
        let is_served = passes(client, budget.clone().cost(0));
        if is_served {
            client.hit("test", budget.clone().cost(300));
        }
        is_served
    };
    (0..50).filter(serve).count()
}

#[test]
fn a_budget_that_is_charged_after_the_response_trips_with_nothing_spelled_out() {
    let redis = Redis::start();
    let weir = with_long_timeout(&redis)
        .flag("--default-algorithm", "token_bucket")
        .start();
    let client = weir.client();
    let keys = [
        "fixed_window",
        "sliding_log",
        "sliding_counter",
        "token_bucket",
        "list",
        "default",
    ];
    for key in keys {
        assert_eq!(served_on_a_budget(&client, &of(key)), 4, "{key}");
        assert_eq!(used(&weir, key)[0], 1200, "{key}");
    }
    for key in ["quota", "no_rule"] {
        assert_eq!(
            served_on_a_budget(&client, &of(key).overridden(1000, YEAR)),
            4,
            "{key}"
        );
    }
    assert_eq!(
        served_on_a_budget(&client, &of("strict")),
        50,
        "it spells out `refuse`"
    );
    assert_eq!(
        weir.logs().matches("checked at a cost of 0").count(),
        keys.len() + 2
    );

    // A cost of 1 is a request like any other, and a reload forgets nothing.
    assert!(!passes(&client, of("sliding_log")));
    reload(
        &weir,
        "requests_per_unit: 14",
        "requests_per_unit: 15",
        || usage(&weir, "burst")[0]["limit"] == 15,
    );
    assert!(!passes(&client, of("sliding_log").cost(2)));
    assert_eq!(used(&weir, "sliding_log"), [1202]);
}

#[test]
fn only_envoys_own_checks_make_a_rule_record_what_it_denies() {
    let redis = Redis::start();
    let weir = with_long_timeout(&redis).start();
    let client = weir.client();
    usage(&weir, "default");
    ok(check(
        &weir,
        &with(subject("default"), json!({ "cost": 0 })),
    ));
    assert!(
        passes(&client, hold("default", 1, 0)) && passes(&client, settle("default", 1).cost(0))
    );
    let asked = weir::run([
        "check",
        "--addr",
        &weir.grpc,
        "--cost",
        "0",
        "test",
        "default=a",
    ]);
    assert!(asked.status.success());
    assert!(!passes(&client, of("default").cost(1001)));
    assert_eq!(used(&weir, "default"), [0]);
}

#[test]
fn the_refund_after_a_429_returns_only_what_that_call_was_charged() {
    let redis = Redis::start();
    let weir = with_long_timeout(&redis).start();
    let client = weir.client();
    assert!(passes(&client, of("five")) && passes(&client, of("five").refund(1)));
    assert!(passes(&client, of("five").cost(5)));
    for _ in 0..10 {
        assert!(!passes(&client, of("five")) && passes(&client, of("five").refund(1)));
    }
    assert_eq!(used(&weir, "five"), [5]);
}

#[test]
fn a_cost_of_0_is_denied_once_nothing_is_left_unless_the_limit_counts_as_the_go_service() {
    let redis = Redis::start();
    let weir = with_long_timeout(&redis).start();
    let like_go = with_long_timeout(&redis)
        .arg("--all-or-nothing=false")
        .start();
    for (key, passes_like_go) in [("billed", false), ("default", true), ("sliding_log", false)] {
        assert!(passes(&weir.client(), of(key).cost(1000)));
        assert!(!passes(&weir.client(), of(key).cost(0)), "{key}");
        assert_eq!(
            passes(&like_go.client(), of(key).cost(0)),
            passes_like_go,
            "{key}"
        );
    }
}

#[test]
fn a_request_that_outlasts_its_window_pays_in_the_next() {
    let redis = Redis::start();
    let weir = with_long_timeout(&redis).start();
    let client = weir.client();
    assert!(
        passes(&client, hold("brief", "long", 100)) && passes(&client, hold("brief", "cheap", 100))
    );
    eventually("the window ends", || used(&weir, "brief") == [0]);
    let ends = [
        settle("brief", "long").cost(5000),
        settle("brief", "cheap").cost(0),
    ];
    assert!(client.ask("test", ends).allowed());
    assert!(!passes(&client, hold("brief", "next", 100)));
    assert_eq!(used(&weir, "brief"), [4900]);
}

/// Eight holds of 1,000, each settled at 100 at the other replica. `fail` is called first, and
/// between the holds and the settles.
fn hold_and_settle_eight(replicas: [&Weir; 2], mut fail: impl FnMut(bool)) {
    let clients = replicas.map(|weir| weir.client().with_timeout(Duration::from_millis(20)));
    fail(false);
    for id in 0..8 {
        // A call that is dropped for being late has been counted all the same.
        _ = clients[id % 2].call(&request("test", [hold("both", id, 1000)]));
    }
    fail(true);
    for id in 0..8 {
        _ = clients[(id + 1) % 2].call(&request("test", [settle("both", id).cost(100)]));
    }
}

fn assert_only_the_real_cost_is_left(replicas: [&Weir; 2], case: &str) {
    eventually(case, || used(replicas[0], "both") == [0, 800]);
    wait_for_debts(&replicas);
    assert_eq!(used(replicas[1], "both"), [0, 800], "{case}");
}

#[test]
fn holds_that_are_settled_while_redis_is_away_end_at_their_real_cost() {
    let mut redis = Redis::start();
    let [one, other] = [(); 2].map(|()| start(&redis.url()));
    redis.process.kill();
    for weir in [&one, &other] {
        wait_for_store(weir, false);
    }
    hold_and_settle_eight([&one, &other], |_| {});
    redis.restart();
    assert_only_the_real_cost_is_left([&one, &other], "Redis is back");
}

#[test]
fn holds_end_at_their_real_cost_whenever_redis_freezes() {
    for (case, for_holds, for_settles) in [
        ("both", true, true),
        ("holds", true, false),
        ("settles", false, true),
    ] {
        let redis = Redis::start();
        let [one, other] = [(); 2].map(|()| start(&redis.url()));
        hold_and_settle_eight([&one, &other], |is_settling| {
            match if is_settling { for_settles } else { for_holds } {
                true => redis.process.freeze(),
                false => redis.process.thaw(),
            }
        });
        sleep(Duration::from_millis(500));
        redis.process.thaw();
        assert_only_the_real_cost_is_left([&one, &other], case);
    }
}

#[test]
fn holds_end_at_their_real_cost_when_redis_is_further_away_than_the_deadline() {
    let redis = Redis::start();
    let distant = Distant::of(redis.port);
    let [one, other] = [(); 2].map(|()| start(&format!("redis://{}", distant.address)));
    hold_and_settle_eight([&one, &other], |_| {
        distant.set_round_trip(Duration::from_millis(40))
    });
    assert_only_the_real_cost_is_left([&one, &other], "the debts are paid");
}

#[test]
fn a_settle_that_overtakes_its_hold_is_kept_for_it() {
    let redis = Redis::start();
    let [one, other] = [(); 2].map(|()| with_long_timeout(&redis).start());
    for (id, cost) in [(1, 70), (2, 0)] {
        assert!(passes(&one.client(), settle("tokens", id).cost(cost)));
        assert!(passes(&other.client(), hold("tokens", id, 1000)));
    }
    assert_eq!(used(&one, "tokens"), [70]);
}

#[test]
fn a_settle_that_overtakes_its_hold_still_frees_the_slot() {
    let redis = Redis::start();
    for store in [&*redis.url(), "memory://"] {
        let weir = Weir::serve(RULES).store(store).start();
        let client = weir.client();
        assert!(passes(&client, hold("slots", "other", 1)));
        assert!(passes(&client, settle("slots", "late")));
        assert!(passes(&client, hold("slots", "late", 1)));
        eventually("the late slot is freed", || {
            // With `memory://`, the worker that had the settle retries it on its next call.
            passes(&client, of("quota")) && used(&weir, "slots") == [1]
        });
    }
}

#[test]
fn a_settle_gets_past_a_block_and_past_an_override() {
    let redis = Redis::start();
    let weir = with_long_timeout(&redis).start();
    let client = weir.client();
    for (round, limit) in [(1, 0), (2, 50_000)] {
        assert!(
            ["a", "b"]
                .iter()
                .all(|id| passes(&client, hold("both", format!("{id}{round}"), 100)))
        );
        ok(post(
            &weir,
            "/config",
            &with(
                subject("both"),
                json!({ "limit": limit, "window_seconds": 60 }),
            ),
        ));
        assert_eq!(passes(&client, of("both")), limit > 0);
        assert!(
            ["a", "b"]
                .iter()
                .all(|id| passes(&client, settle("both", format!("{id}{round}")).cost(3000)))
        );
        ok(delete(&weir, "/config?domain=test&key=both&value=a"));
        assert_eq!(used(&weir, "both"), [0, 6000 * round]);
    }
}

#[test]
fn a_settle_with_no_cost_frees_the_slot_and_leaves_the_estimate() {
    let redis = Redis::start();
    let weir = with_long_timeout(&redis).start();
    let client = weir.client();
    assert!(passes(&client, hold("both", 1, 100)) && passes(&client, hold("both", 2, 100)));
    assert!(passes(&client, settle("both", 1)) && passes(&client, settle("both", "unknown")));
    ok(check(
        &weir,
        &with(subject("both"), json!({ "settle": "2" })),
    ));
    assert_eq!(used(&weir, "both"), [0, 200]);
}

#[test]
fn a_hold_that_a_policy_denies_keeps_no_slot_that_the_store_grants_late() {
    let redis = Redis::start();
    let weir = start(&redis.url());
    let client = weir.client();
    assert_eq!(used(&weir, "two"), [0]);
    redis.process.freeze();
    let calls = [1, 2].map(|id| client.send(&request("test", [hold("two", id, 1)])).unwrap());
    assert_eq!(
        calls.map(|call| call.answer().unwrap().allowed()),
        [false; 2]
    );
    wait_for_store(&weir, false);
    redis.process.thaw();
    eventually("the late slots are freed", || {
        redis.info("cmdstat_zadd").starts_with("calls=") && used(&weir, "two") == [0]
    });
}

#[test]
fn a_hold_whose_caller_resets_the_call_keeps_nothing() {
    let redis = Redis::start();
    let weir = with_long_timeout(&redis).start();
    let client = weir.client();
    redis.process.freeze();
    let calls: Vec<_> = (0..10)
        .map(|id| {
            client
                .send(&request("test", [hold("both", id, 100)]))
                .unwrap()
        })
        .collect();
    // Replies come in the order of the calls, so each of these shows that weir has read all before.
    let wait_until_read = || assert!(client.hit("test", descriptor("no_rule", "a")).allowed());
    wait_until_read();
    for call in calls {
        call.reset();
    }
    wait_until_read();
    redis.process.thaw();
    eventually("the holds are rolled back", || {
        redis.info("cmdstat_zadd").starts_with("calls=") && used(&weir, "both") == [0, 0]
    });
}

#[test]
fn slots_keep_their_time_when_max_hold_is_lowered() {
    let redis = Redis::start();
    let weir = with_long_timeout(&redis).start();
    let lowered = Weir::serve(&RULES.replace("max_hold: 10m", "max_hold: 1s"));
    let lowered = lowered.store(&redis.url()).start();
    assert!(
        passes(&weir.client(), hold("slots", 1, 1))
            && passes(&lowered.client(), hold("slots", 2, 1))
    );
    sleep(Duration::from_millis(1200));
    assert_eq!(used(&lowered, "slots"), [1]);
}

#[test]
fn an_outage_shuts_out_no_client_with_one_request_at_a_time_and_bounds_one_with_many() {
    let redis = Redis::start();
    let replicas = [(); 3].map(|()| {
        Weir::serve(RULES)
            .store(&redis.url())
            .flag("--store-timeout", "100ms")
            .start()
    });
    for weir in &replicas {
        weir.wait_for_replicas(3);
    }
    redis.process.freeze();
    for weir in &replicas {
        wait_for_store(weir, false);
    }
    let clients = replicas.each_ref().map(Weir::client);
    let serve = |id: &usize| {
        let is_served = passes(&clients[id % 3], hold("slots", id, 1));
        assert!(passes(&clients[(id + 1) % 3], settle("slots", id)));
        is_served
    };
    let served = (0..100).filter(serve).count();
    assert!(served >= 90, "{served}");

    // Envoy settles the requests that it turns away, too.
    let mut open = 0;
    for id in 0..60 {
        let many = |marker| descriptor("slots", "many").and(marker, id.to_string());
        if passes(&clients[id % 3], many("weir.hold")) {
            open += 1;
        } else {
            passes(&clients[(id + 1) % 3], many("weir.settle"));
        }
    }
    assert!((5..=10).contains(&open), "{open}");
}

/// The seconds for which Redis has the one lockout of a test running, if it has one.
fn stored_lockout(redis: &Redis) -> Option<u64> {
    let key = redis.keys().into_iter().find(|key| key.contains(":lo:"))?;
    let state: Vec<u8> = redis.query(&["GET", &key]);
    let until = u64::from_le_bytes(state[8..16].try_into().unwrap()) / 1000;
    until.checked_sub(std::time::UNIX_EPOCH.elapsed().unwrap().as_secs())
}

fn wait_for_an_hours_lockout(redis: &Redis) {
    let is_an_hour = |seconds| (3500..=3601).contains(&seconds);
    eventually("the lockout is stored", || {
        stored_lockout(redis).is_some_and(is_an_hour)
    });
}

#[test]
fn a_burst_that_two_limits_deny_starts_one_lockout() {
    let redis = Redis::start();
    let weir = with_long_timeout(&redis).start();
    let client = weir.client();
    // The calls wait together, and so share their batches.
    redis.process.freeze();
    let burst = [(); 10].map(|()| {
        client
            .send(&request("test", [of("login"), of("address")]))
            .unwrap()
    });
    assert!(client.hit("test", descriptor("no_rule", "a")).allowed());
    redis.process.thaw();
    let served = burst.map(|call| call.answer().unwrap().allowed());
    assert_eq!(served.iter().filter(|&&served| served).count(), 5);
    wait_for_an_hours_lockout(&redis);
    assert_eq!(weir.metric("weir_lockouts_total", &[]), 1.0);
}

#[test]
fn a_lockout_is_stored_though_another_descriptor_misses_the_deadline() {
    let [redis, per_second] = [(); 2].map(|()| Redis::start());
    let weir = with_long_timeout(&redis)
        .flag("--per-second-store", per_second.url())
        .start();
    assert!(passes(&weir.client(), of("login").cost(5)));
    per_second.process.freeze();
    let client = weir.client().with_timeout(Duration::from_secs(1));
    let reply = client.ask("test", [of("login"), of("second")]);
    assert!(!reply.allowed());
    wait_for_an_hours_lockout(&redis);
}

#[test]
fn a_lockout_that_starts_in_an_outage_outlasts_it() {
    let mut redis = Redis::start();
    let weir = start(&redis.url());
    redis.process.kill();
    wait_for_store(&weir, false);
    let client = weir.client();
    assert_eq!((0..9).filter(|_| passes(&client, of("login"))).count(), 5);
    redis.restart();
    wait_for_an_hours_lockout(&redis);
    assert_eq!(usage(&start(&redis.url()), "login")[0]["locked_out"], true);
}

#[test]
fn a_requests_own_limit_does_not_get_past_a_lockout() {
    let redis = Redis::start();
    let weir = with_long_timeout(&redis).start();
    let client = weir.client();
    assert!(passes(&client, of("login").overridden(100, YEAR)));
    assert!(!passes(&client, of("login").cost(5)));
    assert!(!passes(&client, of("login").overridden(100, YEAR)));
}

#[test]
fn a_lockout_from_shadow_mode_does_not_outlive_it() {
    let redis = Redis::start();
    let weir = with_long_timeout(&redis).start();
    assert!(passes(&weir.client(), of("trial").cost(2)));
    assert_eq!(usage(&weir, "trial")[0]["locked_out"], true);
    let enforced = Weir::serve(&RULES.replace("shadow_mode: true", "shadow_mode: false"));
    let enforced = enforced.store(&redis.url()).start();
    assert_eq!(
        [(); 2].map(|()| passes(&enforced.client(), of("trial"))),
        [true, false]
    );
}

#[test]
fn a_good_login_clears_the_count_and_the_violations() {
    let redis = Redis::start();
    let weir = with_long_timeout(&redis).start();
    let client = weir.client();
    for id in 0..4 {
        assert!(
            passes(&client, hold("login", id, 1)) && passes(&client, settle("login", id).cost(1))
        );
    }
    assert!(
        passes(&client, hold("login", "good", 1)) && !passes(&client, hold("login", "denied", 1))
    );
    assert!(passes(&client, settle("login", "denied").cost(0)));
    assert_eq!(
        (used(&weir, "login"), stored_lockout(&redis).is_some()),
        (vec![5], true)
    );
    assert!(passes(&client, settle("login", "good").cost(0)));
    assert_eq!(
        (used(&weir, "login"), stored_lockout(&redis)),
        (vec![0], None)
    );
}

#[test]
fn a_refund_on_another_rule_leaves_a_flood_to_the_cache() {
    let redis = Redis::start();
    let weir = with_long_timeout(&redis).flag("--workers", "1").start();
    let client = weir.client();
    assert!(passes(&client, of("quota").refund(1)) && passes(&client, of("five").cost(5)));
    let started = std::time::Instant::now();
    assert!((0..300).all(|_| !passes(&client, of("five"))));
    // The store is asked once for each second that the flood lasts.
    let from_store = 300.0 - weir.metric("weir_deny_cache_hits_total", &[]);
    assert!(
        from_store <= 2.0 + started.elapsed().as_secs_f64(),
        "{from_store}"
    );
}
