//! `/json`, `/rlconfig`, and the variables that change a reply.

use prost_types::value::Kind;
use serde_json::{Value, json};

use super::{GoLaunch, RULES, shop_on, standard};
use crate::servers::Redis;
use crate::support::http::{self, Reply};
use crate::support::weir::Weir;
use crate::support::wire::*;

const ANN: &str =
    r#"{"domain": "shop", "descriptors": [{"entries": [{"key": "user", "value": "ann"}]}]}"#;

fn post(weir: &Weir, body: impl Into<String>) -> Reply {
    http::send(http::build("POST", &weir.http_url("/json")).body(body.into()))
}

fn in_memory(rules: &str, variables: &str) -> Weir {
    standard()
        .file("data/ratelimit/config/a.yaml", rules)
        .env("WEIR_STORE", "memory://")
        .variables(variables)
        .start()
}

#[test]
fn json_answers_in_proto3s_form() {
    let weir = Weir::serve(RULES).start();
    let reply = post(&weir, ANN);
    assert_eq!(
        (reply.status, reply.header("content-type")),
        (200, Some("application/json"))
    );
    let reset = reply.json()["statuses"][0]["durationUntilReset"].clone();
    assert!(
        reset
            .as_str()
            .unwrap()
            .strip_suffix('s')
            .unwrap()
            .parse::<u32>()
            .unwrap()
            > 0
    );
    let limit = json!({ "requestsPerUnit": 2, "unit": "YEAR" });
    let status = json!({
        "code": "OK",
        "currentLimit": limit,
        "limitRemaining": 1,
        "durationUntilReset": reset,
    });
    assert_eq!(
        reply.json(),
        json!({ "overallCode": "OK", "statuses": [status] })
    );

    let reply = post(
        &weir,
        ANN.replace(r#""domain""#, r#""hits_addend": "2", "domain""#),
    );
    assert_eq!(
        (reply.status, &reply.json()["overallCode"]),
        (429, &json!("OVER_LIMIT"))
    );
    assert_eq!(
        reply.json()["statuses"][0].get("limitRemaining"),
        None,
        "proto3 leaves out a zero"
    );

    let overridden =
        r#""limit": {"requestsPerUnit": 9, "unit": "MONTH"}, "hitsAddend": 4, "entries""#;
    let padded = ANN.replace(r#""entries""#, overridden) + &" ".repeat(100_000);
    assert_eq!(
        post(&weir, padded).json()["statuses"][0]["limitRemaining"],
        5
    );
}

#[test]
fn json_names_what_is_wrong() {
    let mut redis = Redis::start();
    let weir = shop_on(&redis)
        .env("WEIR_ON_STORE_FAILURE", "error")
        .start();
    let crowd = format!(
        r#"{{"domain": "shop", "descriptors": [{}{{}}]}}"#,
        "{},".repeat(1_000_000)
    );
    let cases = [
        ("", "EOF"),
        (&format!("{ANN} x"), "trailing"),
        (r#"{"domian": "shop"}"#, "domian"),
        (r#"{"domain": "shop"}"#, "at least one descriptor"),
        (&crowd, "at most 1024 descriptors"),
    ];
    for (body, cause) in cases {
        let reply = post(&weir, body);
        assert!(
            reply.status == 400 && reply.body.contains(cause),
            "{reply:?}"
        );
    }
    redis.process.kill();
    assert_eq!(post(&weir, ANN).status, 503);
}

#[test]
fn rlconfig_lists_each_limit_on_a_line() {
    let bucket = r#"  - key: "a\nb"
    rate_limit: { unit: day, requests_per_unit: 1, algorithm: token_bucket, burst: 4 }"#;
    let weir = in_memory(&[RULES, bucket].concat(), "");
    let lines = [
        "shop.user: unit=YEAR requests_per_unit=2, MODES",
        "shop.path_/login.address: unit=YEAR requests_per_unit=10, MODES",
        "shop.staff: unit=UNKNOWN requests_per_unit=0, MODES",
        "shop.burst: unit=SECOND requests_per_unit=1000, MODES",
        "shop.a\\nb: unit=DAY requests_per_unit=1, MODES, algorithm: token_bucket, burst: 4\n",
    ];
    let expected = lines
        .join("\n")
        .replace("MODES", "shadow_mode: false, quota_mode: false");
    assert_eq!(http::get(&weir.admin_url("/rlconfig")).body, expected);
}

#[test]
fn headers_tell_of_the_tightest_limit() {
    let weir = in_memory(
        RULES,
        "LIMIT_RESPONSE_HEADERS_ENABLED=true LIMIT_REMAINING_HEADER=X-Left",
    );
    let client = weir.client();
    let headers = |login_cost| {
        let login = descriptor("path", "/login")
            .and("address", "a")
            .cost(login_cost);
        let reply = client.ask(
            "shop",
            [descriptor("staff", "x"), descriptor("user", "ann"), login],
        );
        let [limit, left, reset] = &reply.response_headers_to_add[..] else {
            panic!("{reply:?}")
        };
        assert_eq!(
            [&limit.key, &left.key, &reset.key],
            ["RateLimit-Limit", "X-Left", "RateLimit-Reset"]
        );
        assert!(
            (reset.value.parse::<i64>().unwrap() - reply.statuses[1].reset_seconds()).abs() <= 1
        );
        [limit.value.clone(), left.value.clone()]
    };
    assert_eq!(headers(1), ["2", "1"]);
    assert_eq!(
        headers(10),
        ["10", "0"],
        "a denial beats a limit that is just used up"
    );
    assert_eq!(
        client
            .hit("shop", descriptor("staff", "x"))
            .response_headers_to_add,
        []
    );

    let plain = in_memory(RULES, "")
        .client()
        .hit("shop", descriptor("user", "ann"));
    assert_eq!(
        (plain.response_headers_to_add, plain.dynamic_metadata),
        (vec![], None)
    );
}

#[test]
fn metadata_quotes_the_request_and_merges_that_of_the_rules_that_admit() {
    let rules = "domain: ai\ndescriptors:
  - key: a
    quota_mode: true
    metadata: { model: big }
    rate_limit: { unit: year, requests_per_unit: 0 }
  - key: b
    quota_mode: true
    metadata: { model: mid, to: { x: [1] } }
    rate_limit: { unit: year, requests_per_unit: 9 }
  - key: c
    metadata: { model: small, to: { z: true } }
    rate_limit: { unit: year, requests_per_unit: 9 }";
    let weir = in_memory(rules, "RESPONSE_DYNAMIC_METADATA=true");
    let entries = |key| json!([{ "key": key, "value": "v" }]);
    let descriptors = json!([
        { "entries": entries("a") },
        { "entries": entries("b"), "hitsAddend": 3 },
        { "entries": entries("c") },
        { "entries": entries("d"), "limit": { "requestsPerUnit": 5, "unit": "DAY" } },
    ]);
    let reply = post(
        &weir,
        json!({ "domain": "ai", "hitsAddend": 2, "descriptors": descriptors }).to_string(),
    );
    let expected: Value = json!({
        "domain": "ai",
        "hitsAddend": 2.0,
        "descriptors": [
            { "entries": ["a=v"] },
            { "entries": ["b=v"], "hitsAddend": 3.0 },
            { "entries": ["c=v"] },
            { "entries": ["d=v"], "limit": "requests_per_unit:5 unit:DAY" },
        ],
        "metadata": { "model": "mid", "to": { "x": [1.0], "z": true } },
        "passedBackends": [],
    });
    assert_eq!(
        (reply.status, &reply.json()["dynamicMetadata"]),
        (200, &expected)
    );

    let odd = weir
        .client()
        .hit("ai", descriptor("c", b"\xff"))
        .dynamic_metadata
        .unwrap();
    assert!(
        matches!(odd.fields["descriptors"].kind, Some(Kind::ListValue(_))),
        "the reply stays valid UTF-8"
    );
}

#[test]
fn the_modes_change_decisions_as_in_the_go_service() {
    // Whether a call with one denied descriptor passes, and what its other descriptor has left
    // afterwards.
    let cases = [
        ("", (false, 9)),
        ("SHADOW_MODE=true", (true, 9)),
        ("QUOTA_MODE=true", (true, 9)),
        ("STOP_CACHE_KEY_INCREMENT_WHEN_OVERLIMIT=true", (false, 10)),
    ];
    for (variables, expected) in cases {
        let weir = in_memory(RULES, variables);
        let client = weir.client();
        let login = descriptor("path", "/login").and("address", "a");
        let allowed = client
            .ask("shop", [descriptor("user", "ann").cost(3), login.clone()])
            .allowed();
        assert_eq!(
            (allowed, client.hit("shop", login.cost(0)).verdict().1),
            expected,
            "{variables}"
        );
    }
}

#[test]
fn months_may_follow_the_calendar() {
    let weir = in_memory(
        &RULES.replace("year", "month"),
        "USE_CALENDAR_MONTH_RATE_LIMIT=true",
    );
    let reset = weir
        .client()
        .hit("shop", descriptor("user", "ann"))
        .status()
        .reset_seconds();
    let end = std::time::SystemTime::now() + std::time::Duration::from_secs(reset as u64);
    assert!(
        humantime::format_rfc3339(end)
            .to_string()
            .contains("-01T00:0"),
        "{reset}"
    );
}

const MANY_WINDOWS: &str = "domain: d
descriptors:
- { key: team, rate_limit: { unit: year, requests_per_unit: 50 } }
- key: user
  rate_limits:
  - { unit: year, requests_per_unit: 9 }
  - { unit: minute, unit_multiplier: 15, requests_per_unit: 3, align: first_hit, name: short }
  - { unit: day, requests_per_unit: 7, align: first_hit }
";

#[test]
fn headers_may_cover_each_unit_and_go_upstream() {
    let variables = "LIMIT_PER_UNIT_HEADERS_ENABLED=true LIMIT_REQUEST_HEADERS_ENABLED=true
                     LIMIT_REQUEST_REMAINING_HEADER=X-Left";
    let weir = in_memory(MANY_WINDOWS, variables);
    let reply = weir
        .client()
        .ask("d", [descriptor("team", "a"), descriptor("user", "ann")]);
    let lines = |headers: &[Header]| -> Vec<String> {
        headers
            .iter()
            .map(|header| format!("{}: {}", header.key, header.value))
            .collect()
    };
    let per_unit = [
        "RateLimit-Limit-15Minutes: 3",
        "RateLimit-Remaining-15Minutes: 2",
        "RateLimit-Limit-Days: 7",
        "RateLimit-Remaining-Days: 6",
        "RateLimit-Limit-Years: 9",
        "RateLimit-Remaining-Years: 8",
    ];
    assert_eq!(lines(&reply.response_headers_to_add), per_unit);
    let upstream = ["RateLimit-Limit: 3", "X-Left: 2", "RateLimit-Reset: 900"];
    assert_eq!(lines(&reply.request_headers_to_add), upstream);
}

#[test]
fn the_metadata_of_a_denial_names_its_rule_and_limit() {
    let weir = in_memory(MANY_WINDOWS, "RESPONSE_DYNAMIC_METADATA=true");
    let denied_by = |key: &str, cost: u32| {
        let descriptors = json!([{ "entries": [{ "key": key, "value": "a" }] }]);
        let request = json!({ "domain": "d", "hitsAddend": cost, "descriptors": descriptors });
        post(&weir, request.to_string()).json()["dynamicMetadata"]
            .get("denied_by")
            .cloned()
    };
    assert_eq!(denied_by("user", 3), None);
    assert_eq!(
        denied_by("user", 1),
        Some(json!({ "rule": "user", "limit": "short" }))
    );
    assert_eq!(
        denied_by("team", 51),
        Some(json!({ "rule": "team", "limit": "50-per-31536000s" }))
    );
}
