//! Files as people and tools write them.

use serde_json::json;

use super::{EVERY_FIELD, entries, file, line, load, load_error, reach};
use crate::model::{Algorithm, Align, FailurePolicy, Overdraft, RateLimit, Unit, Window};
use crate::rules::{LimitDefaults, Options, RuleSet, load_files, load_text};

const MANIFEST: &str = include_str!("../../../tests/fixtures/rules/manifest.yaml");

fn rate(rules: &RuleSet, descriptor: &str) -> Option<(u64, Unit)> {
    let limit = reach(rules, &entries(descriptor))?.limits[0].limit;
    Some((limit.requests_per_unit, limit.meter.window.unit()))
}

#[test]
fn tests_among_the_rules_are_skipped() {
    let rules = file(["key: k, LIMIT"]);
    let tests = "{rules: ., domain: d, tests: []}";
    let config_map =
        serde_json::json!({"kind": "ConfigMap", "data": {"a.yaml": rules, "a.test.yaml": tests}});
    for text in [format!("{rules}---\n{tests}"), config_map.to_string()] {
        let loaded = load(&text);
        assert_eq!((loaded.rules.rules().len(), loaded.warnings), (1, vec![]));
    }
    assert!(load_error(&format!("{rules}tests: []")).contains("unknown field `tests`"));
}

#[test]
fn every_field_reaches_the_rule() {
    let rules = load(EVERY_FIELD).rules;
    let [user, api_key, _, exempt, _, nested] = rules.rules() else {
        panic!("{rules:?}")
    };
    let bucket = RateLimit {
        burst: Some(5),
        overdraft: Some(Overdraft::Charge),
        on_store_failure: Some(FailurePolicy::Deny),
        ..RateLimit::new(
            Algorithm::TokenBucket,
            1,
            Window::new(Unit::Minute, 15, Align::Epoch).unwrap(),
        )
    };
    assert_eq!(
        (user.limits[0].limit, &user.limits[0].name[..]),
        (bucket, &b"basic"[..])
    );
    assert_eq!(
        [
            user.shadow_mode,
            user.detailed_metric,
            user.quota_mode,
            user.listed
        ],
        [true, true, false, false]
    );
    let metadata = json!({
        "tier": "free", "weight": 2, "ratio": 0.5, "beta": true, "code": "7", "tags": ["a", null],
    });
    assert_eq!(user.metadata.as_ref(), metadata.as_object());
    let aligns: Vec<_> = api_key
        .limits
        .iter()
        .map(|named| named.limit.meter.window.align())
        .collect();
    assert_eq!(aligns, [Align::FirstHit, Align::Calendar]);
    assert!(api_key.listed && api_key.quota_mode && api_key.replaces == ["basic"]);
    assert_eq!(api_key.limits[0].limit.overdraft, None);
    assert!(exempt.limits.is_empty());
    assert!(nested.path[0].value_to_metric && !nested.path[1].value_to_metric);
}

#[test]
fn generated_files_load() {
    let helm = load(include_str!("../../../tests/fixtures/rules/helm.yaml")).rules;
    assert_eq!(rate(&helm, "plan=large"), Some((1_000_000, Unit::Day)));
    assert_eq!(rate(&helm, "plan=1.10"), Some((250, Unit::Hour)));
    assert_eq!(rate(&helm, "plan=1.1"), None);

    let gateway = load(include_str!("../../../tests/fixtures/rules/gateway.yaml")).rules;
    let descriptor = "checkout-route=checkout-route,masked_remote_address=0.0.0.0/0";
    assert_eq!(rate(&gateway, descriptor), Some((7, Unit::Minute)));
    assert_eq!(
        gateway
            .domain(b"team/policy")
            .unwrap()
            .find(&entries("policy=x")),
        Some(1)
    );
}

#[test]
fn any_scalar_value_keeps_its_typed_text() {
    for value in [
        "true",
        "True",
        "yes",
        "443",
        "1.10",
        "010",
        "1e3",
        "0x1F",
        "2026-01-02",
        "12:30",
        "é",
    ] {
        let rules = load(&file([format!("key: k, value: {value}, LIMIT")])).rules;
        assert_eq!(
            (line(&rules, &format!("k={value}")), line(&rules, "k=other")),
            (Some(3), None),
            "{value}"
        );
    }
    for (value, bare) in [
        ("null", true),
        ("~", true),
        ("''", true),
        ("'null'", false),
        ("!!str null", false),
    ] {
        let rules = load(&file([format!("key: k, value: {value}, LIMIT")])).rules;
        assert_eq!(line(&rules, "k=other").is_some(), bare, "{value}");
    }
}

#[test]
fn numbers_and_truth_values_have_many_spellings() {
    let numbers = [
        ("'12'", 12),
        ("' 12 '", 12),
        ("1e+06", 1_000_000),
        ("1_000", 1000),
        ("5.0", 5),
        ("+5", 5),
    ];
    for (typed, number) in numbers.into_iter().chain([
        ("0x10", 16),
        ("010", 8),
        ("'010'", 10),
        ("2e10", 20_000_000_000),
        ("4503599627370496", 1 << 52),
    ]) {
        let rules = load(&file([format!(
            "key: k, rate_limit: {{unit: days, requests_per_unit: {typed}}}"
        )]))
        .rules;
        assert_eq!(rate(&rules, "k=v"), Some((number, Unit::Day)), "{typed}");
    }
    for (typed, truth) in [
        ("yes", true),
        ("On", true),
        ("'TRUE'", true),
        ("y", true),
        ("off", false),
        ("~", false),
    ] {
        let rules = load(&file([format!("key: k, shadow_mode: {typed}, LIMIT")])).rules;
        assert_eq!(rules.rules()[0].shadow_mode, truth, "{typed}");
    }
}

#[test]
fn encodings_and_line_ends_change_nothing() {
    let describe = |bytes: &[u8]| {
        format!(
            "{:?}",
            load_files([("f", bytes)], &Options::default())
                .unwrap()
                .rules
                .rules()
        )
    };
    let windows = format!("\u{feff}{}", EVERY_FIELD.replace('\n', "\r\n"));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [
        windows.as_bytes(),
        &utf16,
        EVERY_FIELD.trim_end().as_bytes(),
    ] {
        assert_eq!(describe(bytes), describe(EVERY_FIELD.as_bytes()));
    }
    let latin1 =
        load_files([("f", &b"domain: d\n# caf\xe9\n"[..])], &Options::default()).unwrap_err();
    assert_eq!(
        latin1.to_string(),
        "f:2:6: error: this is not UTF-8; save the file as UTF-8"
    );
}

#[test]
fn json_loads_with_tabs_and_escapes() {
    let text = "{\n\t\"domain\":\"d\",\n\
        \t\"descriptors\":[{\"key\":\"k\",\"value\":\"\\/\\u00e9\\ud83d\\ude00\",\n\t\t\
                \"rate_limit\":{\"unit\":\"day\",\"requests_per_unit\":3}}]\n}";
    assert_eq!(rate(&load(text).rules, "k=/é😀"), Some((3, Unit::Day)));
}

#[test]
fn anchors_and_merge_keys_apply() {
    let loaded = load(&file([
        "key: a, rate_limit: &slow {unit: day, requests_per_unit: 1}",
        "key: b, rate_limit: &fast {<<: *slow, unit: second}",
        "key: c, rate_limit: {<<: [*fast, *slow], requests_per_unit: 3}",
        "key: d, rate_limit: *slow",
    ]));
    let rates = ["b=v", "c=v", "d=v"].map(|descriptor| rate(&loaded.rules, descriptor).unwrap());
    assert_eq!(
        rates,
        [(1, Unit::Second), (3, Unit::Second), (1, Unit::Day)]
    );
    assert_eq!(loaded.warnings, []);
}

#[test]
fn an_overriding_limit_keeps_what_it_leaves_out() {
    let text = "domain: d\ndescriptors:\n- &a {key: a, rate_limit: {unit: day, requests_per_unit: \
        1}}\n\
                - {<<: *a, key: b, rate_limit: {requests_per_unit: 2}}\n\
        - {<<: *a, key: c, rate_limit: {unlimited: true}}";
    let loaded = load(text);
    assert_eq!(rate(&loaded.rules, "b=v"), Some((2, Unit::Day)));
    assert_eq!(
        loaded
            .warnings
            .iter()
            .map(|warning| warning.place.line)
            .collect::<Vec<_>>(),
        [4]
    );
}

#[test]
fn a_config_map_is_read_with_the_places_of_its_file() {
    for text in [MANIFEST.to_owned(), MANIFEST.replace('\n', "\r\n")] {
        let rules = load(&text).rules;
        let places: Vec<_> = rules
            .rules()
            .iter()
            .map(|rule| format!("{} {}", rule.domain, rule.place))
            .collect();
        assert_eq!(places, ["shop f:20:9", "search f:24:16"]);
    }
    assert!(
        load_error(&MANIFEST.replace("minute", "minuet"))
            .starts_with("f:22:17: error: `unit` is `minuet`")
    );
    assert!(
        load_error(&MANIFEST.replace("unit: minute", "unit: a: b"))
            .starts_with("f:22:18: error: invalid YAML")
    );
    assert!(load_error("apiVersion: v1\nkind: Service").contains("no ConfigMap"));
    assert_eq!(load(MANIFEST).warnings, []);
    for remnant in ["'# domain: d'", "'- key: k'"] {
        let warnings = load(&format!("{MANIFEST}  old.yaml: {remnant}")).warnings;
        assert!(
            warnings[0]
                .to_string()
                .starts_with("f:25:3: warning: this entry has no `domain`"),
            "{warnings:?}"
        );
    }
    let list =
        "kind: List\nitems:\n- kind: ConfigMap\n  data: {a.yaml: '{domain: d, descriptors: []}'}";
    assert!(load(list).rules.domain(b"d").is_some());
}

#[test]
fn months_follow_the_calendar_on_request() {
    let limits = [
        "unit: month",
        "unit: month, align: epoch",
        "unit: month, algorithm: sliding_log",
        "unit: year",
    ];
    let text = file(
        limits
            .map(|limit| format!("key: '{limit}', rate_limit: {{{limit}, requests_per_unit: 1}}")),
    );
    let rules = load_text(
        "f",
        &text,
        &Options {
            defaults: LimitDefaults {
                calendar_months: true,
                ..LimitDefaults::default()
            },
            check: None,
        },
    )
    .unwrap()
    .rules;
    let aligns: Vec<_> = rules
        .rules()
        .iter()
        .map(|rule| rule.limits[0].limit.meter.window.align())
        .collect();
    assert_eq!(
        aligns,
        [Align::Calendar, Align::Epoch, Align::Epoch, Align::Epoch]
    );
}
