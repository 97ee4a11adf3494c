//! Each stated limit, at its edge and just past it.

use super::{file, line, load, load_error};
use crate::rules::{MAX_BYTES, Options, load_files};

#[test]
fn files_may_hold_16_mib_in_all() {
    let first = file(["key: k, LIMIT"]);
    let mut second = "domain: e\n#".to_owned();
    second += &" ".repeat((16 << 20) - first.len() - second.len());
    let both = |second: &str| {
        load_files(
            [("a", first.as_bytes()), ("b", second.as_bytes())],
            &Options::default(),
        )
    };
    assert_eq!(first.len() + second.len(), MAX_BYTES);
    assert_eq!(both(&second).unwrap().rules.domains().count(), 2);
    assert_eq!(
        both(&(second + " ")).unwrap_err().to_string(),
        "b: error: rule files may hold at most 16 MiB in all"
    );
}

#[test]
fn there_may_be_100_000_rules() {
    let shared = |n| {
        if n == 0 {
            "&l {unit: day, requests_per_unit: 1}"
        } else {
            "*l"
        }
    };
    let text =
        file((0..100_000).map(|n| format!("key: k, value: {n}, rate_limit: {} ", shared(n))));
    let rules = load(&text).rules;
    assert_eq!(
        (rules.rules().len(), line(&rules, "k=99999")),
        (100_000, Some(100_002))
    );
    let problems = load_error(&(text + "- {key: j, rate_limit: *l }"));
    assert_eq!(
        problems,
        "f:100003:3: error: there may be at most 100000 rules"
    );
}

#[test]
fn there_may_be_24_levels() {
    let nested = |levels: usize| {
        let above = "key: k, descriptors: [{".repeat(levels - 1);
        file([format!("{above}key: k, LIMIT{}", "}]".repeat(levels - 1))])
    };
    assert_eq!(
        line(&load(&nested(24)).rules, &["k=v"; 24].join(",")),
        Some(3)
    );
    for levels in [25, 60, 100_000] {
        assert!(
            load_error(&nested(levels)).contains("24 levels"),
            "{levels}"
        );
    }
}

#[test]
fn windows_logs_and_lists_have_a_largest_size() {
    let limit = |fields: &str| file([format!("key: k, rate_limit: {{{fields}}}")]);
    for (fields, edge, cause) in [
        (
            "requests_per_unit: 1, unit: year, unit_multiplier:",
            10,
            "10 years",
        ),
        (
            "requests_per_unit: 1, unit: second, unit_multiplier:",
            315_360_000,
            "10 years",
        ),
        (
            "requests_per_unit: 1, unit: year, algorithm: token_bucket, burst:",
            10,
            "10 years",
        ),
        (
            "unit: day, algorithm: sliding_log, requests_per_unit:",
            100_000,
            "at most 100000",
        ),
    ] {
        assert_eq!(
            load(&limit(&format!("{fields} {edge}")))
                .rules
                .rules()
                .len(),
            1
        );
        assert!(
            load_error(&limit(&format!("{fields} {}", edge + 1))).contains(cause),
            "{fields}"
        );
    }
    let list = |length| {
        let limits: String = (1..=length)
            .map(|n| format!("{{unit: day, unit_multiplier: {n}, requests_per_unit: 1}},"))
            .collect();
        file([format!("key: k, rate_limits: [{limits}]")])
    };
    assert_eq!(load(&list(16)).rules.rules()[0].limits.len(), 16);
    assert!(load_error(&list(17)).contains("at most 16 limits"));
}

#[test]
fn aliases_cannot_multiply_or_deepen_a_file_without_bound() {
    let chain = |length, uses| {
        let lines =
            (1..length).map(|n| format!("  - &a{n} [{}]\n", format!("*a{} ,", n - 1).repeat(uses)));
        "domain: d\ndescriptors:\n- key: k\n  metadata:\n   m:\n    - &a0 x\n".to_owned()
            + &lines.collect::<String>().replace("  -", "    -")
    };
    assert_eq!(load(&chain(4, 9)).warnings, []);
    assert!(load_error(&chain(30, 9)).contains("with aliases expanded"));
    assert!(load_error(&chain(1000, 1)).contains("nested too deeply"));
}

#[test]
fn a_repeated_mistake_is_reported_a_bounded_number_of_times() {
    let problems = load_error(&file(["kye: k"; 5000]));
    assert_eq!(problems.lines().count(), 1001);
    assert!(problems.ends_with("the rest are not shown"));
}

#[test]
fn a_thousand_ranges_wildcards_and_patterns_share_a_level() {
    let selectors = (0..1000).flat_map(|n| {
        [
            format!("cidr: 10.{}.{}.0/24", n / 256, n % 256),
            format!("value: '/w/*/{n}'"),
            format!(r"regex: '/r{n}/\w+'"),
        ]
    });
    let loaded = load(&file(
        selectors.map(|selector| format!("key: k, {selector}, LIMIT")),
    ));
    assert_eq!(loaded.warnings, []);
    for n in 0..1000 {
        let values = [
            format!("10.{}.{}.9", n / 256, n % 256),
            format!("/w/1/2/{n}"),
            format!("/r{n}/a1"),
        ];
        assert_eq!(
            values.map(|value| line(&loaded.rules, &format!("k={value}")).unwrap() - 3 * n),
            [3, 4, 5]
        );
    }
    assert_eq!(
        line(&loaded.rules, &format!("k={}", "/w//1/r1/".repeat(10_000))),
        None
    );
}

#[test]
fn file_order_holds_across_the_indexes_of_a_very_long_list() {
    let rules = load(&file(
        (0..9000)
            .rev()
            .map(|n| format!("key: k, value: '*<{n}>*', LIMIT")),
    ))
    .rules;
    assert_eq!(
        ["k=<1><8999>", "k=<8999><1>", "k=<0>"].map(|value| line(&rules, value).unwrap()),
        [3, 3, 9002]
    );
}
