//! One client is one count: the forms of an address, and `normalize`.

use bytes::Bytes;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::problems::{assert_only, warnings};
use super::{entries, file, line, load, load_error};
use crate::rules::fields::Choice;
use crate::rules::normalize::Normalizer::{self, Address, Email, Lowercase, Path, Trim};
use crate::rules::normalize::normal_form;
use crate::rules::{Options, descriptor_text, load_files};

#[track_caller]
fn assert_become(steps: &[Normalizer], spellings: &[&str], expected: &str) {
    for spelling in spellings {
        assert_eq!(
            normal_form(steps, &Bytes::from(spelling.to_string())),
            expected,
            "{spelling}"
        );
    }
}

/// As `file`, with `normalize` on the last line.
fn normalizing(steps: &str, descriptors: &[&str]) -> String {
    file(descriptors) + &format!("normalize: {{k: [{steps}]}}")
}

#[test]
fn an_address_is_read_in_every_form() {
    let decorated = [
        "198.51.100.7:5001",
        " 198.51.100.7\t",
        "\"198.51.100.7:_hidden\"",
        "198.51.100.7%2",
        "198.51.100.7/32",
    ];
    let mapped = [
        "::ffff:198.51.100.7",
        "[::FFFF:c633:6407]:80",
        "::ffff:198.51.100.7:80",
        "::ffff:198.51.100.7/128",
    ];
    let carried = [
        "64:ff9b::198.51.100.7",
        "::198.51.100.7",
        "::ffff:0:198.51.100.7",
        "2002:c633:6407:1::/64",
    ];
    let teredo = ["2001:0:4136:e378:8000:63bf:39cc:9bf8"];
    assert_become(
        &[Address],
        &[&decorated[..], &mapped, &carried, &teredo].concat(),
        "198.51.100.7",
    );
    let v6 = [
        "2001:DB8:0::1",
        "[2001:db8::1]",
        "[2001:db8::1]:443",
        "2001:db8::1%eth0",
        "[2001:db8::1%25en0]:80",
    ];
    assert_become(&[Address], &v6, "2001:db8::1");
    assert_become(
        &[Address],
        &["2001:db8:0:0:0:0:0:1:443", "2001:db8::1:46532"],
        "2001:db8::1",
    );
    assert_become(
        &[Address],
        &["203.0.113.9/24", "::ffff:203.0.113.0/120"],
        "203.0.113.0/24",
    );
    for stays in [
        "::1",
        "::/64",
        "2001:db8::1:443",
        "2002:a00:1::",
        "2002::/16",
        "Host:80",
        "1.2.3.4:65536",
        "1.2.3.4, 5.6.7.8",
    ] {
        assert_become(&[Address], &[stays], stays);
    }
}

#[test]
fn a_path_has_one_spelling() {
    let logins = [
        "/login?x=1",
        "/login#a",
        "//login/",
        "/a/../login",
        "/../login/.",
        "/%6cogin",
        "/a/%2E%2e/login",
        "/login;jsessionid=7",
        "/a;x/..;y/;z/login;?q=;",
    ];
    assert_become(&[Path], &logins, "/login");
    assert_become(&[Path], &["/", "//", "/a/..", "/?x"], "/");
    assert_become(&[Path], &["/a%2fb%3f", "/a%2Fb%3F"], "/a%2Fb%3F");
    assert_become(
        &[Path],
        &["/caf%c3%a9/a b@c", "/café/a%20b%40c"],
        "/café/a%20b@c",
    );
    for stays in [
        "/Login",
        "/%252e%252e/a",
        "/%FF%00",
        "/a%3Bb",
        "a/b",
        "*",
        "",
    ] {
        assert_become(&[Path], &[stays], stays);
    }
    assert_become(&[Lowercase, Path], &["/%4Cogin"], "/login");
}

#[test]
fn case_and_padding_go_in_any_alphabet() {
    assert_become(
        &[Trim, Lowercase],
        &["Ann@Example.com", "\u{a0} ann@example.com\r\n"],
        "ann@example.com",
    );
    assert_become(&[Lowercase], &["ΟΔΟΣ", "οδος"], "οδοσ");
    assert_eq!(
        normal_form(&[Trim, Lowercase], &Bytes::from_static(b" A\xff B ")),
        b"a\xff b"[..]
    );
}

#[test]
fn an_email_address_has_one_spelling() {
    let anns = [
        " Ann@Example.com\n",
        "a nn@example.com",
        "ann+a+b@example.com",
        "ann+a@b@example.com",
        "Ａｎｎ＋1＠example.com",
        "𝐀nn@example.com",
    ];
    assert_become(&[Email], &anns, "ann@example.com");
    assert_become(&[Email], &["JOSE\u{301}@x", "jos\u{e9}@x"], "jos\u{e9}@x");
    for stays in [
        "a.nn@x",
        "ann@x+y",
        "ann+1",
        "+15550100@sms.example",
        "@",
        "",
    ] {
        assert_become(&[Email], &[stays], stays);
    }

    let descriptors = [
        "key: k, value: Ann+1@X, LIMIT",
        "key: k, regex: 'Bob@.*', LIMIT",
    ];
    let rules = load(&normalizing("email", &descriptors)).rules;
    let lines = ["k=ann+2@x", "k=BOB+3@y"].map(|descriptor| line(&rules, descriptor));
    assert_eq!(lines, [Some(3), Some(4)]);
    let both = normalizing("path, email", &["key: k, LIMIT"]);
    let refused = load_files([("a", both.as_bytes())], &Options::default());
    assert!(refused.is_err_and(|problems| problems.to_string().contains("`path` and `email`")));
}

#[test]
fn the_rules_own_values_are_normalised_too() {
    let selectors = [
        "value: /Login/",
        "value: /API//*",
        "regex: '/Orders/[0-9]+'",
        "value: /x%2A",
    ];
    let descriptors = selectors.map(|selector| format!("key: k, {selector}, LIMIT"));
    let rules = load(&normalizing(
        "path, lowercase",
        &descriptors.each_ref().map(String::as_str),
    ))
    .rules;
    let lines = ["/LOGIN?a", "/Api/x", "/ORDERS/7/", "/x*", "/xy"]
        .map(|value| line(&rules, &format!("k={value}")));
    assert_eq!(lines, [Some(3), Some(4), Some(5), Some(6), None]);
    let explained = rules.explain(b"d", &entries("k=/LOGIN?a")).to_string();
    assert!(
        explained.starts_with("d k=/LOGIN?a\n  normalized: k=/login\n"),
        "{explained}"
    );
    assert!(
        explained.contains("note: normalize: [path, lowercase] for `k`"),
        "{explained}"
    );

    let twins = normalizing("lowercase", &["key: k, value: Ann", "key: k, value: ann"]);
    assert_only(
        &load_error(&twins),
        4,
        "`k=ann` is already defined at f:3:3",
    );
    assert_only(
        &warnings(&normalizing("path", &["key: k, value: '/s?q=*'"])),
        3,
        "`/s?q=*` means `/s`",
    );
    assert_only(
        &warnings(&normalizing("trim", &["key: K"])),
        4,
        "has that key; did you mean `K`?",
    );
}

#[test]
fn the_files_of_a_domain_share_normalize_and_must_agree() {
    let with = |other: &str| {
        let first = "domain: d\nnormalize: {k: [trim, lowercase]}";
        load_files(
            [("a", first.as_bytes()), ("b", other.as_bytes())],
            &Options::default(),
        )
    };
    assert_eq!(
        line(
            &with(&file(["key: k, value: A, LIMIT"])).unwrap().rules,
            "k= a"
        ),
        Some(3)
    );
    assert!(with(&normalizing("trim, lowercase", &["key: k"])).is_ok());
    assert_eq!(
        with(&normalizing("trim", &["key: k"]))
            .unwrap_err()
            .to_string(),
        "b:4:13: error: `normalize` has [trim] for `k` here, but [trim, lowercase] at a:2:13"
    );
}

#[test]
fn a_subject_has_one_text_where_its_rule_reads_addresses() {
    let text = normalizing(
        "lowercase",
        &["key: k, descriptors: [{key: ip, ip_prefix: {v6: 64}, LIMIT}, {key: raw, LIMIT}]"],
    );
    let set = load(&text).rules;
    let subject = |typed| {
        let domain = set.domain(b"d").unwrap();
        let normal = domain.normalize(&entries(typed)).into_owned();
        descriptor_text(&set.rules()[domain.find(&normal).unwrap()].canonical(&normal))
    };
    assert_eq!(
        subject("k=A,ip=[2001:DB8:2:0::1]:80"),
        "k=a,ip=2001:db8:2::1"
    );
    assert_eq!(subject("k=A,raw=1.2.3.4:80"), "k=a,raw=1.2.3.4:80");
}

fn value() -> impl Strategy<Value = Vec<u8>> {
    let pieces = [
        "/",
        ".",
        "..",
        "%",
        "%2",
        "%41",
        "%2e",
        "%2F",
        "%25",
        "%20",
        "%C3",
        "%89",
        "%EF%AC%80",
        "?",
        "#",
        " ",
        "\u{a0}",
        "A",
        "ẞ",
        "İ",
        "ﬀ",
        "1.2.3.4",
        "::",
        "::1",
        ":80",
        "[",
        "]",
        "\"",
        "/24",
        "2002:",
        "64:ff9b::",
        "ffff:",
        "%31",
        ";",
        "%3B",
        "+",
        "@",
        "＋",
        "¨",
        "\u{301}",
        "\u{345}",
        "ᾼ",
    ];
    let piece = prop_oneof![
        9 => prop::sample::select(pieces.to_vec()).prop_map(|piece| piece.as_bytes().to_vec()),
        1 => prop::collection::vec(any::<u8>(), 1..3),
    ];
    prop::collection::vec(piece, 0..9).prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 10_000, rng_seed: RngSeed::Fixed(1), failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_bytes_normalised_twice_are_as_normalised_once(
        steps in prop::sample::subsequence(
            Vec::from_iter(Normalizer::choices().into_iter().map(|(_, step)| step)),
            1..=4,
        )
        .prop_filter("rules cannot have both", |steps| {
            !(steps.contains(&Path) && steps.contains(&Email))
        })
        .prop_shuffle(),
        value in value(),
    ) {
        let once = normal_form(&steps, &value.into());
        prop_assert_eq!(normal_form(&steps, &once), once);
    }
}
