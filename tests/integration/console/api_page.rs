//! The token, and `/docs` when things are not as by default.

use std::process::Command;

use serde_json::json;

use super::browser::{Browser, ENTER};
use crate::admin::scale::store_overrides;
use crate::servers::{Memcached, Redis, program};
use crate::support::api::{ok, post};
use crate::support::http;
use crate::support::wait::eventually;
use crate::support::weir::Weir;
use crate::support::wire::descriptor;

const RULES: &str =
    "{domain: shop, descriptors: [{key: user, rate_limit: {unit: year, requests_per_unit: 2}}]}";
const SET: &str = "[data-route='POST /config']";

fn on_the_network(weir: &Weir, path: &str) -> String {
    weir.admin_url(path).replace("0.0.0.0", "127.0.0.1")
}

#[test]
fn a_listener_open_to_the_network_says_that_it_needs_a_token() {
    let weir = Weir::serve(RULES).flag("--admin-addr", "0.0.0.0:0").start();
    let browser = Browser::open(&on_the_network(&weir, "/"));
    browser.expect_within("#connection", "--admin-token-file");
}

#[test]
fn a_read_token_sees_usage_and_unmatched_keys_and_nothing_that_makes_a_change() {
    let weir = Weir::serve(
        &RULES
            .replace("}]}", "}, {key: tier, rate_limit: {unlimited: true}}]}")
            .replace("user", "api_key"),
    )
    .file("tokens", "finance read r3ad\n")
    .flag("--admin-token-file", "tokens")
    .start();
    weir.client().hit("shop", descriptor("api_key", "a"));
    weir.client().hit("shop", descriptor("apikey", "a"));
    let browser = Browser::open(&weir.admin_url("/#subject?domain=shop&key=api_key&value=a"));
    browser.fill("#token", &format!("r3ad{ENTER}"));
    browser.expect_within("#usage", "Remaining 1");
    browser.expect("#reset, #override-form button", &[]);

    browser.click("nav a[href='#rules']");
    browser.expect_within("#unmatched", "shop: apikey");
    browser.expect_within("#unmatched", "has no key `apikey`");
    browser.click("#order [value=unreached]");
    browser.expect("#page", &["1 of 2 rules"]);
    browser.expect_within("#tree", "tier");
}

#[test]
fn a_token_given_after_a_cancel_loads_the_view_and_signing_out_forgets_it() {
    let weir = Weir::serve(RULES)
        .flag("--admin-addr", "0.0.0.0:0")
        .env("WEIR_ADMIN_TOKEN", "s3cret")
        .start();
    for (view, loaded) in [
        ("subject?domain=shop&key=user&value=a", "#usage dd"),
        ("playground", ".lane"),
    ] {
        let browser = Browser::open(&on_the_network(&weir, &format!("/#{view}")));
        browser.click("dialog [type=button]");
        browser.expect_within("section .notice", "token");
        browser.click("#enter-token");
        browser.fill("#token", &format!("s3cret{ENTER}"));
        browser.expect_within(loaded, "");
        browser.expect(".notice", &[]);

        browser.click("#sign-out");
        browser.expect_within("dialog", "needs its token");
        browser.expect(loaded, &[]);
    }
}

#[test]
fn the_page_tells_of_the_token_and_defaults_sends_once_and_names_the_real_http_address() {
    let folder = tempfile::tempdir().unwrap();
    for address in [
        "0.0.0.0:0".into(),
        format!("unix:{}/it's.sock", folder.path().display()),
    ] {
        let weir = Weir::serve(RULES).flag("--http-addr", address).start();
        let browser = Browser::open(&weir.admin_url("/docs/"));
        browser.expect_within("#access", "Authorization: Bearer");
        browser.click(&format!("{SET} summary"));
        browser.click_twice(&format!("{SET} button"));
        browser.expect(&format!("{SET} .reply .tag"), &["200"]);
        browser.expect_within(SET, "Some subjects, and one of limit");
        assert_eq!(weir.logs().matches("override set").count(), 1);

        browser.click("[data-route='POST /check'] summary");
        browser.expect_within("[data-route='POST /check']", "cost integer, default 1");
        let line = browser.evaluate("document.querySelector('.curl').textContent");
        let mut shell = Command::new(program("sh"));
        shell
            .args(["-c", line.as_str().unwrap()])
            .env_clear()
            .env("PATH", program("curl").with_file_name(""));
        let output = shell.output().unwrap();
        assert!(
            String::from_utf8_lossy(&output.stdout).contains(r#""allowed":true"#),
            "{line} {output:?}"
        );
    }
}

#[test]
fn refusals_are_shown_with_their_cause_and_are_all_documented() {
    let redis = Redis::start();
    let memcached = Memcached::start();
    store_overrides(&redis, 100_000);
    let [full, unable] =
        [redis.url(), memcached.url()].map(|url| Weir::serve(RULES).store(&url).start());
    eventually("it has read them", || {
        http::get(&full.admin_url("/config?page_size=1")).json()["total"] == 100_000
    });
    let browser = Browser::open(&unable.admin_url("/docs"));
    let send = |status: &str, cause: &str| {
        browser.fill(
            &format!("{SET} textarea"),
            r#"{"client_id": "a", "endpoint": "/", "shadow": true}"#,
        );
        browser.click(&format!("{SET} button"));
        browser.expect(&format!("{SET} .reply .tag"), &[status]);
        browser.expect_within(&format!("{SET} .reply"), cause);
        browser.expect_within(&format!("{SET} .members > li > code"), status);
    };
    browser.click(&format!("{SET} summary"));
    send("501", "Memcached cannot hold overrides");
    browser.visit(&full.admin_url("/docs"));
    browser.click(&format!("{SET} summary"));
    send("409", "100000 overrides");
    drop(redis);
    send("503", "nothing was changed");
}

#[test]
fn a_range_and_any_value_can_be_named_and_no_example_makes_a_lasting_change() {
    let weir = Weir::serve(RULES).start();
    let entries = json!([
        {"key": "ip", "cidr": "10.0.0.0/8"}, {"key": "user", "value": "a"},
        {"key": "path", "any": true},
    ]);
    ok(post(
        &weir,
        "/config",
        &json!({"domain": "shop", "entries": entries, "block": true}),
    ));
    let browser = Browser::open(&weir.admin_url("/docs"));
    let send = |route: &str, fields: &[(&str, &str)]| {
        let route = format!("[data-route='{route}']");
        browser.click(&format!("{route} summary"));
        for (name, lines) in fields {
            browser.fill(
                &format!("{route} [name={name}]"),
                &lines.replace('|', ENTER),
            );
        }
        browser.click(&format!("{route} button"));
        browser.expect(&format!("{route} .reply .tag"), &["200"]);
    };
    let scope = [
        ("domain", "shop"),
        ("key", "ip|user|path"),
        ("cidr", "10.0.0.0/8"),
        ("value", "|a"),
        ("any", "||true"),
    ];
    send("GET /config", &scope);
    browser.expect_within(".reply", r#""block": true"#);
    send("DELETE /config", &scope);

    for route in ["POST /config", "PUT /config", "PUT /config/sets/{name}"] {
        send(route, &[]);
    }
    let listed = http::get(&weir.admin_url("/config")).json()["overrides"].take();
    let expiries = listed
        .as_array()
        .unwrap()
        .iter()
        .map(|each| each["expires_at"].is_string());
    assert_eq!(expiries.collect::<Vec<_>>(), [true; 3]);
    browser.expect_within(SET, "sliding_counter | token_bucket");
    assert!(!browser.texts(SET)[0].contains("concurrent"));
}
