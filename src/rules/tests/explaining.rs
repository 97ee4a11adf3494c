//! The cause that `explain` gives for each common mistake.

use super::{EVERY_FIELD, entries, file, load};
use crate::model::Entry;
use crate::rules::explain::MissKind::*;

#[test]
fn a_miss_names_its_cause() {
    let rules = load(&file([
        "key: plan, LIMIT, descriptors: [{key: user, LIMIT}]",
        "key: plan, value: gold, descriptors: [{key: team, LIMIT}]",
        "key: method, value: GET, LIMIT",
        "key: path, value: '/api/*', LIMIT",
        "key: path, regex: '/orders/[0-9]+', LIMIT",
        "key: address, cidr: 10.0.0.0/8, LIMIT",
        "key: idle",
    ]));
    for (domain, descriptor, kind, cause) in [
        ("other", "plan=a", UnknownDomain, "the rules have `d`"),
        ("D", "plan=a", LetterCase, "`d` differs in letter case"),
        ("d", "Plan=a", LetterCase, "`plan` differs in letter case"),
        (
            "d",
            "method=get",
            LetterCase,
            "`GET` differs in letter case",
        ),
        (
            "d",
            "path=/API/x",
            LetterCase,
            "`/api/*` differs in letter case",
        ),
        (
            "d",
            "user=u,plan=a",
            WrongOrder,
            "plan=a,user=u reaches a rule",
        ),
        (
            "d",
            "user=u",
            UnknownKey,
            "that key is elsewhere in the tree, at f:3:",
        ),
        (
            "d",
            "plan=a,usr=u",
            UnknownKey,
            "level 2 has no key `usr`, only `user`",
        ),
        (
            "d",
            "plan=gold,user=u",
            UnknownKey,
            "The bare key at f:3:3 leads to a rule",
        ),
        (
            "d",
            "method=PUT",
            UnknownValue,
            "`method` has no value `PUT`, only `GET`",
        ),
        (
            "d",
            "path=/orders/1?x",
            UnknownValue,
            "must match the whole value",
        ),
        (
            "d",
            "address=host:80",
            UnknownValue,
            "only an IP address or a network",
        ),
        ("d", "plan=gold", TooFewEntries, "level 2 takes `team`"),
        ("d", "", TooFewEntries, "level 1 takes"),
        (
            "d",
            "method=GET,user=u",
            TooManyEntries,
            "the rules end at level 1, before user=u",
        ),
        ("d", "idle=1", NoLimit, "f:9:3 has no `rate_limit`"),
    ] {
        let explanation = rules.rules.explain(domain.as_bytes(), &entries(descriptor));
        let miss = explanation.miss.as_ref().unwrap();
        assert!(
            miss.kind == kind && miss.cause.contains(cause) && explanation.rule.is_none(),
            "{explanation:?}"
        );
    }
}

#[test]
fn a_hit_shows_the_path_and_the_limits() {
    let rules = load(EVERY_FIELD).rules;
    let expected = "shop path=/files/a,method=GET
  level 1: path=/files/a matches `path=/files/*` at f:31:5
  level 2: method=GET matches `method` at f:35:9
  rule: f:35:9
  limit: 3 per hour, sliding_log";
    assert_eq!(
        rules
            .explain(b"shop", &entries("path=/files/a,method=GET"))
            .to_string(),
        expected
    );
    let bucket = "1 per 15 minutes, token_bucket, burst 5, overdraft charge, on_store_failure \
        deny, named `basic`";
    assert_eq!(
        rules
            .explain(b"shop", &entries("user=u"))
            .rule
            .unwrap()
            .limits,
        [bucket]
    );
}

#[test]
fn a_callers_text_stays_short_and_on_its_line() {
    let rules = load(EVERY_FIELD).rules;
    let entry = Entry::new(b"a\n\x1b\xff", "x".repeat(100_000));
    let text = rules.explain(b"shop", &vec![entry; 100]).to_string();
    assert!(
        text.starts_with(r"shop a\n\u{1b}\xff=xxx")
            && text.lines().count() == 2
            && text.len() < 6000,
        "{text}"
    );
}

#[test]
fn a_hold_reaches_the_rule_of_its_subject() {
    let daily = "{unit: day, requests_per_unit: 5, align: calendar, timezone: asia/tokyo, \
        lockout: [90s, 1h]}";
    let rules = load(&file([format!(
        "key: k, rate_limits: [{{concurrent: 5}}, {daily}]"
    )]));
    let rule = rules
        .rules
        .explain(b"d", &entries("k=v,weir.hold=1"))
        .rule
        .unwrap();
    assert!(rule.notes[0].starts_with("a hold"));
    let daily =
        "5 per day, fixed_window, align calendar, timezone Asia/Tokyo, lockout [1m 30s, 1h]";
    assert_eq!(
        rule.limits,
        ["5 in flight, concurrent, max_hold 10m", daily]
    );
}
