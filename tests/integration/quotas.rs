//! Paid quotas: billing periods, their anchors, changes of plan, top-ups and the history.

use std::fs;
use std::time::{Duration, SystemTime};

use jiff::{Timestamp, ToSpan};
use serde_json::{Value, json};

use crate::backup::{export, import};
use crate::servers::{Cluster, Memcached, Redis};
use crate::support::api::{assert_has, assert_names, check, get, ok, post, with};
use crate::support::http;
use crate::support::wait::eventually;
use crate::support::weir::{Weir, run};
use crate::support::wire::{DAY, Descriptor, HOUR, descriptor};

const PLANS: &str = "
domain: api
descriptors:
  - key: plan
    value: free
    counted: false
    descriptors:
      - key: customer
        rate_limits:
          - { name: burst, unit: year, requests_per_unit: 50000, algorithm: token_bucket }
          - { name: quota, unit: month, requests_per_unit: 1000, algorithm: billing_period }
  - key: plan
    value: pro
    counted: false
    descriptors:
      - key: customer
        rate_limits:
          - { name: burst, unit: year, requests_per_unit: 500000, algorithm: token_bucket }
          - { name: quota, unit: month, requests_per_unit: 100000, algorithm: billing_period }
  - key: team
    rate_limit:
      unit: day
      requests_per_unit: 10
      algorithm: billing_period
      timezone: America/New_York
      anchor: 2026-01-01T13:40
  - key: api_key
    rate_limit: { name: daily, unit: day, requests_per_unit: 100, algorithm: billing_period }
  - { key: user, rate_limit: { unit: year, requests_per_unit: 5 } }
";

fn customer(plan: &str, name: &str) -> Value {
    let entries = [("plan", plan), ("customer", name)];
    json!({"domain": "api", "entries": entries.map(|(key, value)| json!({"key": key, "value": value}))})
}

fn anchored(mut subject: Value, anchor: &str) -> Value {
    let entries = subject["entries"].as_array_mut().unwrap();
    entries.push(json!({"key": "weir.anchor", "value": anchor}));
    subject
}

fn on_plan(plan: &str, name: &str) -> Descriptor {
    descriptor("plan", plan).and("customer", name)
}

fn usage(weir: &Weir, plan: &str, name: &str) -> Value {
    let query = format!("domain=api&key=plan&value={plan}&key=customer&value={name}");
    ok(get(weir, &format!("/usage?{query}")))
}

/// The time this many seconds from now, to the second.
fn from_now(seconds: i64) -> Timestamp {
    Timestamp::from_second(Timestamp::now().as_second() + seconds).unwrap()
}

fn wait_until(time: Timestamp) {
    let left = SystemTime::from(time).duration_since(SystemTime::now());
    std::thread::sleep(left.unwrap_or_default() + Duration::from_millis(20));
}

/// Runs one test of `weir test` on [`PLANS`].
#[track_caller]
fn assert_passes(start: &str, calls: &[impl AsRef<str>]) {
    let folder = tempfile::tempdir().unwrap();
    let mut suite = format!("rules: rules.yaml\ndomain: api\ntests:\n- start: {start}\n  calls:\n");
    for call in calls {
        suite += &format!("  - {{{}}}\n", call.as_ref());
    }
    fs::write(folder.path().join("rules.yaml"), PLANS).unwrap();
    fs::write(folder.path().join("t.yaml"), suite).unwrap();
    let output = run(["test", folder.path().join("t.yaml").to_str().unwrap()]);
    assert!(output.status.success(), "{output:?}");
}

#[test]
fn a_customer_who_joined_on_21_july_renews_on_21_august() {
    let acme = "descriptors: ['plan=free,customer=acme,weir.anchor=2026-07-21']";
    let calls = [
        format!("{acme}, cost: 1000, expect: allowed, remaining: 0"),
        format!("at: 2026-08-01, {acme}, expect: denied, retry_after: 20d"),
        format!("at: '2026-08-20T23:59:59Z', {acme}, expect: denied, retry_after: 1s"),
        format!("at: 2026-08-21, {acme}, expect: allowed, remaining: 999"),
    ];
    assert_passes("2026-07-25", &calls);
}

#[test]
fn retry_after_is_the_time_to_the_customers_own_renewal() {
    let weir = Weir::serve(PLANS).start();
    let renewal = from_now(5 * 86_400);
    let acme = anchored(customer("free", "acme"), &renewal.to_string());
    ok(check(&weir, &with(acme.clone(), json!({"cost": 1000}))));
    let denial = check(&weir, &acme);
    let wait: i64 = denial.header("retry-after").unwrap().parse().unwrap();
    assert!((5 * 86_400 - 60..=5 * 86_400).contains(&wait), "{wait}");
    // The counter remembers the anchor, so a read need not bring it.
    let expected = json!({"period_end": renewal.to_string(), "periods": []});
    assert_has(&usage(&weir, "free", "acme"), expected);
}

#[test]
fn a_customer_who_joined_on_31_january_renews_on_28_february_and_31_march() {
    let acme = "descriptors: ['plan=free,customer=acme,weir.anchor=2027-01-31']";
    let calls = [
        format!("{acme}, cost: 1000, expect: allowed"),
        format!("at: 2027-02-27, {acme}, expect: denied, retry_after: 1d"),
        format!("at: 2027-02-28, {acme}, cost: 1000, expect: allowed"),
        format!("at: 2027-03-28, {acme}, expect: denied, retry_after: 3d"),
        format!("at: 2027-03-31, {acme}, expect: allowed, remaining: 999"),
    ];
    assert_passes("2027-01-31", &calls);
}

#[test]
fn a_daily_budget_renews_at_13_40_in_new_york_over_a_change_of_the_clocks() {
    let team = "descriptors: [team=a]";
    let calls = [
        format!("at: '2026-03-07T13:40-05:00', {team}, cost: 10, expect: allowed"),
        format!("{team}, expect: denied, retry_after: 23h"),
        format!("at: '2026-03-08T13:40-04:00', {team}, cost: 10, expect: allowed"),
        format!("at: '2026-10-31T13:40-04:00', {team}, cost: 10, expect: allowed"),
        format!("{team}, expect: denied, retry_after: 25h"),
        format!("at: '2026-11-01T13:40-05:00', {team}, expect: allowed, remaining: 9"),
    ];
    assert_passes("2026-03-07", &calls);
}

#[test]
fn an_override_comes_before_the_entry_and_moves_only_the_next_period() {
    let weir = Weir::serve(PLANS).start();
    let [first, second] = [2, 9].map(|days| from_now(days * 86_400).to_string());
    let moved = |name| with(customer("free", name), json!({"anchor": second}));
    let spend = |name| ok(check(&weir, &anchored(customer("free", name), &first)));

    ok(post(&weir, "/config", &moved("new")));
    spend("new");
    assert_has(&usage(&weir, "free", "new"), json!({"period_end": second}));

    spend("old");
    ok(post(&weir, "/config", &moved("old")));
    spend("old");
    let expected = json!({"period_end": first, "requests_in_window": 2, "overridden": true});
    assert_has(&usage(&weir, "free", "old"), expected);
    assert_eq!(ok(get(&weir, "/config"))["overrides"][0]["anchor"], second);

    let user = json!({"domain": "api", "entries": [{"key": "user", "value": "a"}]});
    for wrong in [
        with(customer("free", "a"), json!({"anchor": "the 21st"})),
        with(moved("a"), json!({"block": true})),
        with(user, json!({"anchor": first})),
    ] {
        assert_names(&post(&weir, "/config", &wrong), "anchor");
    }
}

#[test]
fn an_unreadable_anchor_is_ignored_and_counted() {
    let weir = Weir::serve(PLANS).start();
    let client = weir.client();
    for (anchor, left) in [(&b"soon"[..], 999), (b"", 998), (b"\xff", 997)] {
        let reply = client.hit("api", on_plan("free", "acme").and("weir.anchor", anchor));
        assert_eq!(reply.verdict(), (true, left));
    }
    assert_eq!(weir.metric("weir_unreadable_anchors_total", &[]), 3.0);
    let end = &usage(&weir, "free", "acme")["period_end"];
    assert!(end.as_str().unwrap().ends_with("-01T00:00:00Z"), "{end}");
}

#[test]
fn an_anchor_stands_on_either_side_of_a_hold_and_a_late_settle_corrects_its_own_period() {
    let redis = Redis::start();
    let weir = Weir::serve(PLANS).store(&redis.url()).start();
    let client = weir.client();
    let end = from_now(4);
    let acme = || on_plan("free", "acme");
    let anchor = end.to_string();
    let first = acme().and("weir.anchor", &anchor).and("weir.hold", "less");
    let second = acme().and("weir.hold", "more").and("weir.anchor", &anchor);
    assert_eq!(client.hit("api", first.cost(100)).verdict(), (true, 900));
    assert_eq!(client.hit("api", second.cost(200)).verdict(), (true, 700));

    wait_until(end);
    client.hit("api", acme().and("weir.settle", "less").cost(40));
    client.hit("api", acme().and("weir.settle", "more").cost(205));
    let usage = usage(&weir, "free", "acme");
    assert_has(
        &usage,
        json!({"period_start": anchor, "requests_in_window": 5}),
    );
    assert_has(&usage["periods"][0], json!({"end": anchor, "used": 240}));
}

#[test]
fn a_change_of_plan_keeps_the_usage_and_listings_show_the_limit_that_was_last_met() {
    let (redis, memcached) = (Redis::start(), Memcached::start());
    for url in ["memory://".into(), redis.url(), memcached.url()] {
        let weir = Weir::serve(PLANS).store(&url).start();
        let anchor = from_now(86_400).to_string();
        let spend = |plan, cost| {
            let call = on_plan(plan, "acme").and("weir.anchor", &anchor);
            weir.client().hit("api", call.cost(cost)).verdict()
        };
        assert_eq!(spend("free", 900), (true, 100));
        assert_has(&usage(&weir, "pro", "acme"), json!({"remaining": 99_100}));
        assert_eq!(spend("pro", 200), (true, 98_900));
        if url.starts_with("memcache") {
            continue;
        }
        let listed = |query: &str| ok(get(&weir, &format!("/counters?{query}")))["counters"].take();
        let on_pro = json!({"limit": 100_000, "guessed": false, "uncounted": ["plan"]});
        let quota = &listed("limit_name=quota&filter=pro")[0];
        assert_has(quota, with(customer("pro", "acme"), on_pro));
        assert_eq!(listed("limit_name=quota&filter=free"), json!([]));
        assert_has(&listed("limit_name=burst")[0], json!({"guessed": true}));

        // A denial meets a limit too.
        assert_eq!(spend("free", 1), (false, 0));
        let on_free = json!({"limit": 1000, "used": 1100, "guessed": false});
        assert_has(&listed("limit_name=quota")[0], on_free);
    }
}

#[test]
fn an_operators_limit_and_a_requests_own_go_on_with_the_count_and_the_anchor() {
    let weir = Weir::serve(PLANS).start();
    let client = weir.client();
    let anchor = from_now(86_400).to_string();
    let acme = on_plan("free", "acme").and("weir.anchor", &anchor);
    client.hit("api", acme.cost(900));
    let plain = json!({"limit": 2000, "window_seconds": 30 * 86_400});
    ok(post(
        &weir,
        "/config",
        &with(customer("pro", "acme"), plain),
    ));
    let expected = json!({"remaining": 1100, "period_end": anchor});
    assert_has(&usage(&weir, "pro", "acme"), expected);

    let own = client.hit("api", descriptor("team", "a").overridden(50, DAY));
    let of_rule = client.hit("api", descriptor("team", "b"));
    let apart = own.status().reset_seconds() - of_rule.status().reset_seconds();
    assert!(apart.abs() < 60 || apart.abs() > 82_000, "{apart} s apart");
    // An hour is no billing period.
    let hourly = client.hit("api", descriptor("team", "a").overridden(50, HOUR));
    assert_eq!(hourly.verdict(), (true, 49));
    assert!(hourly.status().reset_seconds() <= 3600);
}

#[test]
fn a_top_up_that_is_sent_twice_counts_once_and_ends_with_the_period() {
    let redis = Redis::start();
    let weir = Weir::serve(PLANS).store(&redis.url()).start();
    let renewal = from_now(3 * 86_400).to_string();
    ok(check(&weir, &anchored(customer("free", "acme"), &renewal)));
    let mut every_plan = customer("free", "acme");
    every_plan["entries"][0] = json!({"key": "plan", "any": true});
    let top_up = json!({"add": 10_000, "limit_name": "quota", "reference": "order 1"});
    for _ in 0..2 {
        ok(post(
            &weir,
            "/config",
            &with(every_plan.clone(), top_up.clone()),
        ));
    }
    assert_has(&usage(&weir, "free", "acme"), json!({"remaining": 10_999}));
    assert_has(&usage(&weir, "pro", "acme"), json!({"remaining": 109_999}));
    let listed = &ok(get(&weir, "/config"))["overrides"];
    assert_eq!(listed.as_array().unwrap().len(), 1);
    assert_eq!(listed[0]["expires_at"], renewal);
}

#[test]
fn a_top_up_before_the_first_call_ends_on_the_customers_own_day() {
    let top_up = |name| {
        let fields = "add: 500, limit_name: quota, reference: welcome";
        format!("descriptors: ['plan=free,customer={name}'], override: {{{fields}}}")
    };
    let call = |name, anchor| format!("descriptors: ['plan=free,customer={name}{anchor}']");
    let late = call("late", ",weir.anchor=2026-07-10");
    let early = call("early", ",weir.anchor=2026-07-21");
    let plain = call("plain", "");
    let calls = [
        top_up("late"),
        top_up("early"),
        top_up("plain"),
        format!("{early}, expect: allowed, remaining: 1499"),
        format!("at: 2026-07-21, {early}, expect: allowed, remaining: 999"),
        format!("at: 2026-07-31, {plain}, expect: allowed, remaining: 1499"),
        format!("at: 2026-08-01, {plain}, expect: allowed, remaining: 999"),
        format!("at: 2026-08-09, {late}, expect: allowed, remaining: 1499"),
        format!("at: 2026-08-10, {late}, expect: allowed, remaining: 999"),
    ];
    assert_passes("2026-07-15", &calls);
}

#[test]
fn a_top_up_keeps_its_periods_end_through_a_change_of_the_anchor() {
    let acme = "descriptors: ['plan=free,customer=acme']";
    let on = |anchor| format!("descriptors: ['plan=free,customer=acme,weir.anchor={anchor}']");
    let [old, new] = ["2026-07-10", "2026-07-20"].map(on);
    let calls = [
        format!("{acme}, override: {{add: 500, limit_name: quota, reference: one}}"),
        format!("{old}, cost: 1200, expect: allowed, remaining: 300"),
        format!("at: 2026-07-25, {new}, expect: allowed, remaining: 299"),
        // The next period has no cost yet, so its dates are still those of the next call.
        format!("at: 2026-09-08, {acme}, override: {{add: 7, limit_name: quota, reference: two}}"),
        format!("{old}, expect: allowed, remaining: 1006"),
        format!("at: 2026-09-10, {old}, expect: allowed, remaining: 999"),
    ];
    assert_passes("2026-07-15", &calls);
}

#[test]
fn a_first_cost_that_comes_without_the_anchor_is_billed_to_the_customers_own_period() {
    let call = |name, anchor| format!("descriptors: ['plan=free,customer={name}{anchor}']");
    let anchor = ",weir.anchor=2026-07-21";
    let [held, settled] = [call("held", anchor), call("held", "")];
    let [anchored, bare] = [call("bare", anchor), call("bare", "")];
    let calls = [
        format!("{held}, hold: a, cost: 0, expect: allowed"),
        format!("{settled}, settle: a, cost: 1000"),
        // Its hold is still on its way, as after an outage.
        format!("{bare}, settle: b, cost: 1000"),
        format!("{anchored}, expect: denied, retry_after: 27d"),
        format!("at: 2026-08-01, {held}, expect: denied, retry_after: 20d"),
        format!("{anchored}, expect: denied, retry_after: 20d"),
    ];
    assert_passes("2026-07-25", &calls);
}

#[test]
fn a_soft_quota_is_invoiced_in_full() {
    let rules = "
domain: api
descriptors:
  - key: customer
    rate_limits:
      - { name: burst, unit: year, requests_per_unit: 5000 }
      - name: quota
        unit: month
        requests_per_unit: 1000
        algorithm: billing_period
        shadow_mode: true
        overdraft: charge
";
    let weir = Weir::serve(rules).start();
    let end = from_now(3);
    for cost in [1000, 300] {
        let call = descriptor("customer", "acme").and("weir.anchor", end.to_string());
        assert!(weir.client().hit("api", call.cost(cost)).allowed());
    }
    wait_until(end);
    assert_eq!(ok(get(&weir, "/periods"))["periods"][0]["used"], 1300);
    let usage = ok(get(&weir, "/usage?domain=api&key=customer&value=acme"));
    assert_eq!(usage["limits"][1]["periods"][0]["used"], 1300);
}

#[test]
fn every_replica_and_the_usage_end_an_early_top_up_on_the_customers_own_day() {
    let redis = Redis::start();
    let [one, other] = [(); 2].map(|()| Weir::serve(PLANS).store(&redis.url()).start());
    let top_up = json!({"add": 500, "limit_name": "quota", "reference": "welcome"});
    ok(post(
        &one,
        "/config",
        &with(customer("free", "acme"), top_up),
    ));
    let limit = || usage(&other, "free", "acme")["limit"].clone();
    eventually("the other replica has the top-up", || limit() == 1500);

    let renewal = from_now(4);
    let acme = anchored(customer("free", "acme"), &renewal.to_string());
    assert_has(&ok(check(&other, &acme)), json!({"remaining": 1499}));
    let listed = || ok(get(&one, "/config"))["overrides"][0].clone();
    eventually("the top-up has its date", || {
        listed().get("undated_period").is_none()
    });
    wait_until(renewal);
    assert_eq!(limit(), 1000);
    assert_has(&ok(check(&other, &acme)), json!({"remaining": 999}));
}

#[test]
fn an_ended_period_can_be_read_and_exported_and_outlasts_a_reset_and_its_rule() {
    let cluster = Cluster::start(3, 0);
    let weir = Weir::serve(PLANS).store(&cluster.url()).start();
    let client = weir.client();
    let end = from_now(5);
    let anchor = end.to_string();
    let spend = |subject: Descriptor, cost| {
        let reply = client.hit("api", subject.and("weir.anchor", &anchor).cost(cost));
        assert!(reply.allowed());
    };
    for number in 1..=40 {
        spend(on_plan("pro", &format!("c{number}")), number);
    }
    spend(descriptor("api_key", "=1+1"), 7);
    assert_eq!(ok(get(&weir, "/periods"))["periods"], json!([]));

    wait_until(end);
    spend(on_plan("pro", "c9"), 3);
    let reset = ok(post(&weir, "/reset", &customer("pro", "c9")));
    assert_has(
        &reset["limits"][1],
        json!({"requests_in_window": 0, "period_start": anchor}),
    );
    assert_has(&reset["periods"][0], json!({"end": anchor, "used": 9}));
    assert_eq!(reset["limits"][0].get("periods"), None);

    let span = format!("from={}&to={end}", end - 1.second());
    let mut used = Vec::new();
    let mut path = format!("/periods?{span}&limit_name=quota&page_size=7");
    loop {
        let page = ok(get(&weir, &path));
        for period in page["periods"].as_array().unwrap() {
            let entries = json!([{"key": "customer", "value": format!("c{}", period["used"])}]);
            assert_has(
                period,
                json!({"entries": entries, "name": "quota", "end": anchor}),
            );
            used.push(period["used"].as_u64().unwrap());
        }
        let Some(next) = page["next"].as_str() else {
            break;
        };
        path = format!("/periods?{span}&limit_name=quota&page_size=7&after={next}");
    }
    used.sort_unstable();
    assert_eq!(used, Vec::from_iter(1..=40));
    for query in [
        format!("from={end}"),
        "to=2026-01-01".into(),
        "domain=x".into(),
    ] {
        assert_eq!(
            ok(get(&weir, &format!("/periods?{query}")))["periods"],
            json!([])
        );
    }
    assert_names(&get(&weir, "/periods?from=June"), "from");
    assert_names(&get(&weir, "/periods?from=2026-07-01&to=2026-06-01"), "to");

    let csv = || get(&weir, "/periods?domain=api&format=csv&page_size=7").body;
    let file = csv();
    let heading = "domain,customer,team,api_key,name,start,end,used,other_entries\n";
    let row = format!("\napi,,,'=1+1,daily,{},{end},7,\n", end - 24.hours());
    assert!(file.starts_with(heading) && file.contains(&row), "{file}");
    assert_eq!(file.lines().count(), 42);

    weir.write(
        "rules/rules.yaml",
        "domain: api\ndescriptors: [{ key: gone }]",
    );
    eventually("the rules are reloaded", || {
        csv().starts_with("domain,name,")
    });
    let file = csv();
    assert!(
        file.contains(&format!(",{end},40,customer=c40\n")),
        "{file}"
    );
    assert_eq!(file.lines().count(), 42);
}

#[test]
fn a_read_token_gets_periods_with_secrets_in_their_short_form() {
    let weir = Weir::serve(PLANS)
        .file("tokens", "finance read r3ad\nops write wr1te\n")
        .flag("--admin-token-file", "tokens")
        .start();
    let end = from_now(3);
    let call = descriptor("api_key", "abc").and("weir.anchor", end.to_string());
    assert!(weir.client().hit("api", call).allowed());
    wait_until(end);
    for path in ["/periods", "/periods?format=csv"] {
        let read = |token| http::send(http::build("GET", &weir.admin_url(path)).bearer_auth(token));
        let shortened = read("r3ad").body;
        assert!(shortened.contains("#ba7816bf8f01") && !shortened.contains("abc"));
        assert!(read("wr1te").body.contains("abc"));
        assert_eq!(read("wrong").status, 401);
    }
}

#[test]
fn what_an_outage_admits_across_a_periods_end_is_written_back_to_each_period() {
    let redis = Redis::start();
    let weir = Weir::serve(PLANS).store(&redis.url()).start();
    let client = weir.client();
    let end = from_now(5);
    let spend = |cost| {
        let call = on_plan("free", "acme").and("weir.anchor", end.to_string());
        client.hit("api", call.cost(cost)).verdict()
    };
    assert_eq!(spend(900), (true, 100));
    redis.run(&["ACL", "SETUSER", "default", "-evalsha", "-eval"]);
    assert_eq!([60, 60, 40].map(spend), [(true, 40), (false, 0), (true, 0)]);
    assert_eq!(usage(&weir, "free", "acme").get("periods"), None);
    wait_until(end);
    assert_eq!(spend(7), (true, 993));

    redis.run(&["ACL", "SETUSER", "default", "+evalsha", "+eval"]);
    eventually("both periods have their costs", || {
        let usage = usage(&weir, "free", "acme");
        usage["periods"][0]["used"] == 1000 && usage["requests_in_window"] == 7
    });
}

/// The open period's end and count, and then those of each ended one.
fn history(weir: &Weir, name: &str) -> Value {
    let usage = usage(weir, "free", name);
    let quota = &usage["limits"][1];
    let mut all = vec![json!([quota["period_end"], quota["requests_in_window"]])];
    for period in quota["periods"].as_array().into_iter().flatten() {
        all.push(json!([period["end"], period["used"]]));
    }
    all.into()
}

#[test]
fn an_export_moves_every_period_and_its_dates_to_another_store() {
    let (redis, memcached) = (Redis::start(), Memcached::start());
    let old = Weir::serve(PLANS).store(&redis.url()).start();
    let end = from_now(3);
    let next_end = from_now(2 * 86_400).to_string();
    let spend = |name, anchor: &str, cost| {
        let call = on_plan("free", name).and("weir.anchor", anchor);
        assert!(old.client().hit("api", call.cost(cost)).allowed());
    };
    spend("acme", &end.to_string(), 900);
    spend("idle", &end.to_string(), 5);
    wait_until(end);
    spend("acme", &next_end, 30);
    let expected = json!([[next_end, 30], [end.to_string(), 900]]);
    assert_eq!(history(&old, "acme"), expected);

    let file = export(&old);
    for url in ["memory://".into(), memcached.url()] {
        let new = Weir::serve(PLANS).store(&url).start();
        new.wait_until_ready();
        for _ in 0..2 {
            import(&new, &file);
            assert_eq!(history(&new, "acme"), expected);
            assert_eq!(history(&new, "idle"), history(&old, "idle"));
        }
    }
}

#[test]
fn two_replicas_put_back_the_history_with_what_an_outage_added_to_it() {
    let redis = Redis::start();
    let replicas = [(); 2].map(|()| Weir::serve(PLANS).store(&redis.url()).start());
    let [one, other] = &replicas;
    one.wait_for_replicas(2);
    let spend = |weir: &Weir, name, anchor: Timestamp, cost| {
        let call = on_plan("free", name).and("weir.anchor", anchor.to_string());
        assert!(weir.client().hit("api", call.cost(cost)).allowed());
    };
    let [early, late, distant] = [3, 9, 2 * 86_400].map(from_now);
    spend(one, "early", early, 100);
    spend(other, "early", early, 20);
    spend(one, "late", late, 300);
    spend(other, "late", late, 40);
    wait_until(early);
    spend(one, "early", distant, 7);
    wait_until(early + 3.seconds());

    // The store fails, a period ends, and the store comes back empty.
    redis.run(&["ACL", "SETUSER", "default", "-evalsha", "-eval"]);
    spend(one, "late", late, 5);
    wait_until(late);
    spend(other, "late", late, 6);
    redis.run(&["FLUSHALL"]);
    redis.run(&["ACL", "SETUSER", "default", "+evalsha", "+eval"]);

    let next = (late.to_zoned(jiff::tz::TimeZone::UTC) + 1.month()).timestamp();
    let [early, late, next, distant] = [early, late, next, distant].map(|time| time.to_string());
    let expected = [
        json!([[distant, 7], [early, 120]]),
        json!([[next, 6], [late, 345]]),
    ];
    let found = || ["early", "late"].map(|name| history(one, name));
    eventually("every period is back", || found() == expected);
    std::thread::sleep(Duration::from_secs(3));
    assert_eq!(found(), expected);
}

#[test]
fn a_switch_from_a_fixed_window_keeps_the_months_count_until_the_customers_own_day() {
    let rules = |fields: &str| {
        let limit = format!("{{ name: quota, unit: month, requests_per_unit: 1000, {fields} }}");
        format!("domain: api\ndescriptors: [{{ key: customer, rate_limit: {limit} }}]")
    };
    let redis = Redis::start();
    let weir = Weir::serve(&rules("align: calendar")).store(&redis.url());
    let weir = weir.start();
    let usage = || ok(get(&weir, "/usage?domain=api&key=customer&value=other"));
    let spend = |anchor: Timestamp, cost| {
        let call = descriptor("customer", "acme").and("weir.anchor", anchor.to_string());
        weir.client().hit("api", call.cost(cost)).verdict()
    };
    assert_eq!(spend(from_now(0), 900), (true, 100));
    weir.write("rules/rules.yaml", rules("algorithm: billing_period"));
    eventually("the rules are reloaded", || {
        usage()["algorithm"] == "billing_period"
    });

    let renewal = from_now(4);
    assert_eq!(spend(renewal, 1), (true, 99));
    wait_until(renewal);
    assert_eq!(spend(renewal, 1), (true, 999));
    // The old window is read again meanwhile, and must not be carried into the new period too.
    wait_until(renewal + 3.seconds());
    assert_eq!(spend(renewal, 1), (true, 998));
    let listed = ok(get(&weir, "/periods"));
    assert_has(
        &listed["periods"][0],
        json!({"end": renewal.to_string(), "used": 901}),
    );
    assert_eq!(listed["periods"].as_array().unwrap().len(), 1);
}

#[test]
fn a_count_that_an_edit_has_carried_is_invoiced_once_and_so_after_an_import() {
    let end = from_now(6);
    let rules = |unit: &str| {
        let fields = format!("requests_per_unit: 1000, algorithm: billing_period, anchor: '{end}'");
        let limit = format!("{{ name: quota, unit: {unit}, {fields} }}");
        format!("domain: api\ndescriptors: [{{ key: customer, rate_limit: {limit} }}]")
    };
    let redis = Redis::start();
    let weir = Weir::serve(&rules("day")).store(&redis.url()).start();
    let spend = |name, cost| {
        let call = descriptor("customer", name).cost(cost);
        weir.client().hit("api", call).verdict()
    };
    assert_eq!(spend("busy", 900), (true, 100));
    assert_eq!(spend("idle", 50), (true, 950));
    weir.write("rules/rules.yaml", rules("week"));
    let usage = || ok(get(&weir, "/usage?domain=api&key=customer&value=other"));
    eventually("the rules are reloaded", || {
        usage()["window_seconds"] == 7 * 86_400
    });
    assert_eq!(spend("busy", 1), (true, 99));
    wait_until(end);

    let invoices = |weir: &Weir| {
        let listed = ok(get(weir, "/periods"));
        let periods = listed["periods"].as_array().unwrap().iter();
        let mut counts: Vec<_> = periods.map(|it| it["used"].as_u64().unwrap()).collect();
        counts.sort_unstable();
        counts
    };
    assert_eq!(invoices(&weir), [50, 901]);
    let other = Weir::serve(&rules("week")).start();
    import(&other, export(&weir));
    assert_eq!(invoices(&other), [50, 901]);
}

#[test]
fn the_periods_from_before_a_change_of_the_time_zone_keep_their_limits_name() {
    let end = from_now(3);
    let rules = |zone: &str| {
        let fields = format!("requests_per_unit: 9, timezone: {zone}, anchor: '{end}'");
        let limit = format!("{{ name: quota, unit: month, {fields} }}");
        format!("domain: api\ndescriptors: [{{ key: customer, rate_limit: {limit} }}]")
    };
    let weir = Weir::serve(&rules("Asia/Tokyo")).start();
    assert!(
        weir.client()
            .hit("api", descriptor("customer", "acme"))
            .allowed()
    );
    wait_until(end);
    weir.write("rules/rules.yaml", rules("Asia/Seoul"));
    weir.wait_for_log("carried");
    let listed = ok(get(&weir, "/periods?limit_name=quota"));
    assert_has(&listed["periods"][0], json!({"name": "quota", "used": 1}));
}

#[test]
fn rules_that_cannot_be_billed_are_refused_with_their_cause() {
    let cases = [
        (
            "unit: hour, algorithm: billing_period",
            "days, weeks, months or years",
        ),
        (
            "unit: day, anchor: 21st",
            "`anchor` is `21st`, but must be a date",
        ),
        (
            "unit: day, anchor: 2026-07-21, algorithm: sliding_log",
            "only to billing_period",
        ),
        (
            "unit: day, anchor: 2026-07-21, align: first_hit",
            "`align` applies only",
        ),
        (
            "unit: day, algorithm: billing_period, prefetch: true",
            "`prefetch` applies only",
        ),
    ];
    let mut rules = String::from("domain: api\ndescriptors:\n");
    for (number, (fields, _)) in cases.iter().enumerate() {
        rules +=
            &format!("- {{ key: k{number}, rate_limit: {{ requests_per_unit: 1, {fields} }} }}\n");
    }
    rules += "- { key: ip, counted: false, ip_prefix: { v4: 24 } }\n";
    let refusal = Weir::serve(&rules).refused();
    let causes = cases.map(|(_, cause)| cause);
    for (line, cause) in (3..).zip(causes.into_iter().chain(["`counted: false` contradicts"])) {
        let place = format!("rules.yaml:{line}:");
        let is_named = |said: &str| said.contains(&place) && said.contains(cause);
        assert!(refusal.lines().any(is_named), "{cause}: {refusal}");
    }
}

#[test]
fn the_library_counts_by_an_anchor_and_reads_the_periods() {
    use weir::{BillingCycle, Limit, Store};

    let redis = Redis::start();
    let limit = Limit::billing_period(10, BillingCycle::Weeks(2));
    let limit = limit.in_timezone("Asia/Tokyo").unwrap();
    let end = from_now(4);
    let limiters = ["memory://".into(), redis.url()].map(|url: String| {
        let store = Store::builder(&url).timeout(Duration::from_secs(10)).open();
        let limiter = store.unwrap().limiter("quota", limit.clone());
        limiter.unwrap().blocking()
    });
    for limiter in &limiters {
        let acme = limiter.anchored_at(&end.to_string()).unwrap();
        assert!(acme.check("acme", 10).unwrap().is_allowed());
        assert!(acme.check("acme", 1).unwrap().retry_after() <= Some(Duration::from_secs(4)));
        assert!(limiter.anchored_at("the 21st").is_err());
    }
    wait_until(end);
    for limiter in &limiters {
        let periods = limiter.periods("acme").unwrap();
        let ends = periods.iter().map(|period| (period.end, period.used));
        let expected = [((end + (14 * 24).hours()).into(), 0), (end.into(), 10)];
        assert_eq!(Vec::from_iter(ends), expected);
    }
}
