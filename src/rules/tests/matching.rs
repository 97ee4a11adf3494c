//! Which rule a descriptor reaches, and which descriptors share its counter.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{EVERY_FIELD, entries, file, line, load, reach};
use crate::model::{Entry, KeyFormat};

#[test]
fn precedence_is_exact_wildcard_range_regex_bare_key() {
    let rules = load(&file([
        "key: k, LIMIT",
        "key: k, regex: '[0-9.]+', LIMIT",
        "key: k, regex: '[0-9a-z.]+', LIMIT",
        "key: k, cidr: 10.0.0.0/8, LIMIT",
        "key: k, cidr: 10.1.0.0/16, LIMIT",
        "key: k, value: '10.*.7', LIMIT",
        "key: k, value: '10.1.1.*', LIMIT",
        "key: k, value: 10.1.1.7, LIMIT",
    ]));
    let values = [
        "-",
        "11.0.0.1",
        "host1",
        "10.2.0.1",
        "10.1.0.1",
        "10.1.1.1.7",
        "10.1.1.1",
        "10.1.1.7",
    ];
    for (value, expected) in values.into_iter().zip(3..) {
        assert_eq!(
            line(&rules.rules, &format!("k={value}")),
            Some(expected),
            "{value}"
        );
    }
}

#[test]
fn only_the_last_entry_gives_the_limit_and_nothing_is_tried_again() {
    let rules = load(&file([
        "key: a, LIMIT, descriptors: [{key: b, LIMIT}]",
        "key: a, value: special, descriptors: [{key: c, LIMIT}]",
    ]));
    let found = |descriptor| rules.rules.domain(b"d").unwrap().find(&entries(descriptor));
    assert_eq!(
        ["a=", "a=1,b=2", "a=special,c=3"].map(found),
        [Some(0), Some(1), Some(2)]
    );
    assert_eq!(
        [
            "",
            "b=2",
            "a=special",
            "a=special,b=2",
            "a=1,c=3",
            "a=1,b=2,c=3"
        ]
        .map(found),
        [None; 6]
    );
}

#[test]
fn key_and_value_are_matched_apart() {
    let rules = load(&file([
        "key: a, value: b_c, LIMIT",
        "key: a_b, value: c, LIMIT",
        "key: 'x*', LIMIT",
    ]))
    .rules;
    let lines =
        ["a=b_c", "a_b=c", "a_b_c=", "xy=1", "x*=1"].map(|descriptor| line(&rules, descriptor));
    assert_eq!(lines, [Some(3), Some(4), None, None, Some(5)]);
}

#[test]
fn ranges_match_addresses_however_they_are_spelled() {
    let ranges = [
        "10.0.0.0/8",
        "'2001:DB8::/32'",
        "'::ffff:192.0.2.0/120'",
        "198.51.100.7",
        "'::/0'",
    ];
    let rules = load(&file(
        ranges.map(|range| format!("key: k, cidr: {range}, LIMIT")),
    ))
    .rules;
    let values = [
        "::ffff:10.1.2.3",
        "2001:db8:0:0::1",
        "192.0.2.255",
        "198.51.100.7",
        "::1",
    ];
    assert_eq!(
        values.map(|value| line(&rules, &format!("k={value}")).unwrap()),
        [3, 4, 5, 6, 7]
    );
    let values = [
        "10.0.0.1:80",
        "10.1.0.0/16",
        "[2001:db8::1]:443",
        "64:ff9b::198.51.100.7",
        "64:ff9b::11.0.0.1",
    ];
    assert_eq!(
        values.map(|value| line(&rules, &format!("k={value}")).unwrap()),
        [3, 3, 4, 6, 7]
    );
    for value in [
        "11.0.0.0",
        "198.51.100.8",
        "::ffff:11.0.0.0",
        "11.0.0.1:80",
        "10.0.0.0/7",
        "10.0.0.1:x",
        "",
    ] {
        assert_eq!(line(&rules, &format!("k={value}")), None, "{value}");
    }
}

#[test]
fn odd_bytes_do_not_slip_past_a_pattern() {
    let rules = load(&file([
        "key: k, regex: '/a/[^/]+/.+', LIMIT",
        "key: k, value: '/b/*', LIMIT",
    ]))
    .rules;
    for value in [
        &b"/a/\xff/\xff"[..],
        b"/a/x/\n",
        b"/a/\0/\xc3",
        b"/b/\xff\n",
    ] {
        assert!(
            reach(&rules, &[Entry::new("k", value)]).is_some(),
            "{value:?}"
        );
    }
}

#[test]
fn a_regex_may_use_flags_anchors_and_other_alphabets() {
    let patterns = ["^/v1/.*$", "(?i)/admin", "/café+", "(?u)/[α-ω]+", r"a\*b"];
    let rules = load(&file(
        patterns.map(|pattern| format!("key: k, regex: '{pattern}', LIMIT")),
    ))
    .rules;
    let values = ["/v1/x", "/ADMIN", "/caféé", "/λογ", "a*b"];
    assert_eq!(
        values.map(|value| line(&rules, &format!("k={value}")).unwrap()),
        [3, 4, 5, 6, 7]
    );
    assert_eq!(
        ["k=x/v1/", "k=/admin/", "k=axb"].map(|descriptor| line(&rules, descriptor)),
        [None; 3]
    );
}

#[test]
fn counters_are_shared_by_network_or_pattern_and_otherwise_not() {
    let rules = load(EVERY_FIELD).rules;
    let key = |descriptor: String| {
        let entries = entries(&descriptor);
        let rule = reach(&rules, &entries).unwrap();
        KeyFormat::new("", false).unwrap().key(
            rule.limits[0].limit.meter,
            b"d",
            rule.counted(&entries),
        )
    };
    for (name, one, other, shared) in [
        ("remote_address", "192.0.2.1", "192.0.2.200", true),
        ("remote_address", "192.0.2.1", "::ffff:192.0.2.9", true),
        ("remote_address", "192.0.2.1", "192.0.3.1", false),
        ("remote_address", "192.0.2.1", "192.0.2.0/24", true),
        ("remote_address", "192.0.2.1", "192.0.2.0/23", false),
        (
            "remote_address",
            "192.0.2.1:5001",
            "[::ffff:192.0.2.1]:5002",
            true,
        ),
        ("remote_address", "2001:db8::1", "2001:db8::ffff:2", true),
        ("remote_address", "2001:db8::1", "2001:db8:0:1::1", false),
        ("path", "/orders/1", "/orders/2", true),
        ("path", "/files/a,method=GET", "/files/b,method=GET", false),
    ] {
        assert_eq!(
            key(format!("{name}={one}")) == key(format!("{name}={other}")),
            shared,
            "{one} and {other}"
        );
    }
}

/// Compares with trying each pattern in turn through the `regex` crate. A rule called hidden must
/// never win.
fn agrees_with_a_plain_scan(
    field: &str,
    patterns: &[String],
    values: &[String],
    as_regex: fn(&str) -> String,
) {
    let mut patterns = patterns.to_vec();
    let mut seen = std::collections::HashSet::new();
    patterns.retain(|pattern| seen.insert(pattern.clone()));
    let loaded =
        load(&file(patterns.iter().map(|pattern| {
            format!("key: k, {field}: '{pattern}', LIMIT")
        })));
    let plain = regex::RegexSet::new(
        patterns
            .iter()
            .map(|pattern| format!("^(?:{})$", as_regex(pattern))),
    )
    .unwrap();
    for value in values {
        let rule = reach(&loaded.rules, &[Entry::new("k", value)]);
        assert_eq!(
            rule.map(|rule| rule.id),
            plain.matches(value).iter().next(),
            "{value}"
        );
        assert!(
            loaded
                .warnings
                .iter()
                .all(|warning| Some(&warning.place) != rule.map(|rule| &rule.place))
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64, rng_seed: RngSeed::Fixed(1), failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_first_matching_wildcard_wins(
        patterns in prop::collection::vec(r"[abc]{0,3}(\*[abc]{0,3}){1,3}", 1..30),
        values in prop::collection::vec("[abc]{0,8}", 60),
    ) {
        agrees_with_a_plain_scan("value", &patterns, &values, |pattern| pattern.replace('*', ".*"));
    }

    #[test]
    fn the_first_matching_regex_wins(
        patterns in prop::collection::vec(
            r"(a|b|ab|c|\.\*|\.\+|\.|b\?|\[ab\]\+|\(a\|bc\)|\(ab\)|\\\*|\|c){1,4}",
            1..30,
        ),
        values in prop::collection::vec("[abc*]{0,5}", 60),
    ) {
        agrees_with_a_plain_scan("regex", &patterns, &values, str::to_owned);
    }
}
