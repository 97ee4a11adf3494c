//! From a rule that is denying to its client, a change, and its undoing.

use serde_json::{Value, json};

use super::browser::{Browser, ENTER};
use crate::servers::Redis;
use crate::support::http;
use crate::support::wait::eventually;
use crate::support::weir::Weir;
use crate::support::wire::descriptor;

const RULES: &str = "
domain: shop
descriptors:
  - key: user
    rate_limits:
      - { name: hourly, unit: hour, requests_per_unit: 2, align: first_hit }
      - { name: yearly, unit: year, requests_per_unit: 50, align: first_hit }
  - { key: plain, rate_limit: { unit: hour, requests_per_unit: 5, align: first_hit } }
  - key: bucket
    rate_limit: { unit: year, requests_per_unit: 10, algorithm: token_bucket, burst: 20 }
  - key: ip
    ip_prefix: { v4: 24, v6: 64 }
    rate_limit: { unit: hour, requests_per_unit: 1, align: first_hit }
";
const ANN: &str = "<img src=x> ann&#?";

fn admitted(weir: &Weir, key: &str, value: &str, calls: usize) -> usize {
    let client = weir.client();
    (0..calls)
        .filter(|_| client.hit("shop", descriptor(key, value)).allowed())
        .count()
}

fn set(weir: &Weir, key: &str, value: &str, limit: u32) {
    let entries = json!([{"key": key, "value": value}]);
    let body =
        json!({"domain": "shop", "entries": entries, "limit": limit, "window_seconds": 3600});
    assert_eq!(
        http::send(http::build("POST", &weir.admin_url("/config")).json(&body)).status,
        200
    );
}

fn overrides(weir: &Weir) -> Value {
    http::get(&weir.admin_url("/config")).json()
}

fn link(weir: &Weir, key: &str, value: &str) -> String {
    weir.admin_url(&format!("/#subject?domain=shop&key={key}&value={value}"))
}

#[test]
fn a_denying_rule_leads_to_its_client_a_block_a_raise_and_back() {
    let weir = Weir::serve(RULES).start();
    let browser = Browser::open(&weir.admin_url("/"));
    browser.click("#tree .who a");
    assert_eq!(
        [
            admitted(&weir, "user", ANN, 5),
            admitted(&weir, "plain", "bob", 6)
        ],
        [2, 5]
    );
    browser.expect("#top tr", &[&format!("shop: user={ANN} rule user 5 3")]);
    browser.assert_clean();
    browser.click("#top a");
    browser.expect(
        "#usage .limit > p",
        &[
            "hourly: 2 per hour fixed_window",
            "yearly: 50 per year fixed_window",
        ],
    );

    browser.fill("#block-reason", "scraping");
    browser.click_twice("#block");
    browser.expect("#usage dd", &["Blocked"]);
    browser.expect_within("#in-force", "blocked until");
    browser.expect_within("#overrides .block", "scraping");
    browser.assert_clean();
    browser.click("#undo");
    browser.expect("#override-count", &["none"]);
    browser.expect("#covering li:not(.gone)", &[]);

    browser.fill("#override-limit", &format!("4{ENTER}"));
    browser.expect_within("#usage", "hourly: 4 per hour");
    browser.expect_within("#usage", "yearly: 50 per year");
    assert_eq!(admitted(&weir, "user", ANN, 5), 2);
    // The view follows the counts, and is the same after a reload.
    browser.expect_within("#usage", "Remaining 46 Used 4");
    browser.navigate("refresh");
    browser.expect("#found-name", &[&format!("shop: user={ANN}")]);
    browser.click("#covering .danger");
    browser.expect_within("#usage", "hourly: 2 per hour");
    browser.click("#covering .undo");
    browser.expect_within("#usage", "hourly: 4 per hour");
    assert_eq!(weir.logs().matches("override set").count(), 3);
}

#[test]
fn a_network_is_one_client_and_a_wider_override_is_named() {
    let weir = Weir::serve(RULES).start();
    let browser = Browser::open(&weir.admin_url("/#clients"));
    assert_eq!(
        ["10.0.0.1", "10.0.0.2"].map(|ip| admitted(&weir, "ip", ip, 1)),
        [1, 0]
    );
    browser.click("#top a");
    browser.expect("#found-name", &["shop: ip in 10.0.0.0/24"]);
    browser.expect_within("#usage", "Used 1");

    browser.click("#entries option[value=any]");
    browser.click("#look-up");
    browser.expect_within("#usage", "many subjects");
    browser.click("#block");
    browser.click("#confirm-yes");
    browser.expect_within("#subject-done", "shop: any ip: blocked");
    assert_eq!(admitted(&weir, "ip", "10.9.9.9", 1), 0);
    browser.navigate("back");
    browser.expect_within("#usage", "Override of shop: any ip");
    browser.click("#covering .danger");
    browser.expect_within("#confirm", "for all of shop: any ip");
}

#[test]
fn a_client_near_its_limit_is_found_and_saved_and_a_raise_that_is_too_small_says_so() {
    let weir = Weir::serve(RULES).arg("--all-or-nothing=false").start();
    assert_eq!(
        [
            admitted(&weir, "plain", "a", 60),
            admitted(&weir, "plain", "b", 1)
        ],
        [5, 1]
    );
    let browser = Browser::open(&weir.admin_url("/#clients"));
    let folder = tempfile::tempdir().unwrap();
    browser.devtools(
        "Browser.setDownloadBehavior",
        json!({"behavior": "allow", "downloadPath": folder.path()}),
    );
    browser.click("#save-counters");
    let saved = || std::fs::read_to_string(folder.path().join("counters.csv"));
    eventually("the file is saved", || {
        saved().is_ok_and(|text| text.contains("plain=a"))
    });

    browser.click("#list-counters");
    browser.expect("#counters .denied", &["60 of 5"]);
    browser.assert_clean();
    browser.click("#counters a");
    browser.fill("#override-limit", &format!("50{ENTER}"));
    browser.expect_within("#subject-done", "already used 60 of its 50");
    browser.expect_within("#usage", "until you reset its counters");
    browser.click("#reset");
    browser.expect_within("#usage", "Remaining 50 Used 0");
}

#[test]
fn the_form_starts_from_the_subject_so_only_what_is_edited_changes() {
    let weir = Weir::serve(RULES).start();
    set(&weir, "plain", "lasting", 9);
    let browser = Browser::open(&link(&weir, "bucket", "a"));
    let change = |limit: &str, shown: &str| {
        browser.fill("#override-limit", &format!("{limit}{ENTER}"));
        browser.expect_within("#in-force", shown);
    };
    let expiry = || {
        http::get(&weir.admin_url("/config?domain=shop&key=bucket&value=a")).json()["overrides"][0]
            .take()
    };
    browser.click("#override-expiry [value='900']");
    change("12", "12 per year, burst 20");
    let first = expiry();
    change("13", "13 per year, burst 20");
    assert!(first["expires_at"].is_string() && expiry()["expires_at"] == first["expires_at"]);

    browser.visit(&link(&weir, "plain", "lasting"));
    browser.expect_within("#in-force", "9 per hour");
    change("8", "8 per hour fixed_window, with no expiry");
    browser.visit(&link(&weir, "plain", "new"));
    browser.expect("#found-name", &["shop: plain=new"]);
    assert_eq!(
        browser.evaluate("document.querySelector('#override-expiry').value"),
        "3600"
    );
    browser.fill("#override-limit", &format!("99999999999999999{ENTER}"));
    browser.expect_within("#subject-error", "“Limit”");
    assert!(!browser.texts("#subject-error")[0].contains("column"));
}

#[test]
fn many_overrides_are_paged_and_filtered_and_two_clicks_remove_one_which_can_be_put_back() {
    let weir = Weir::serve(RULES).start();
    for number in 0..230 {
        set(&weir, "plain", &format!("user{number}"), number % 100);
    }
    let browser = Browser::open(&weir.admin_url("/#subject"));
    browser.expect("#override-count", &["230"]);
    let before = overrides(&weir)["overrides"].take();
    for (width, row) in [(1400, 3), (380, 5)] {
        browser.set_width(width);
        browser.click_twice(&format!("#overrides li:nth-child({row}) .danger"));
        browser.expect("#override-count", &["229"]);
        browser.expect("#overrides :focus", &["Removed"]);
        browser.click("#overrides .gone .undo");
        browser.expect("#override-count", &["230"]);
    }
    assert_eq!(weir.logs().matches("override removed").count(), 2);
    let terms = |list: &Value| {
        list.as_array()
            .unwrap()
            .iter()
            .map(|it| json!([it["id"], it["limit"]]))
            .collect::<Value>()
    };
    assert_eq!(terms(&overrides(&weir)["overrides"]), terms(&before));

    for page in ["Page 2 of 3", "Page 3 of 3"] {
        browser.click("#next-overrides");
        browser.expect_within("#overrides-note", page);
    }
    assert_eq!(browser.texts("#overrides li").len(), 30);
    browser.expect("#override-pages :focus", &["Next"]);
    browser.click("#blocks-only");
    browser.expect("#overrides .tag", &["blocked"; 3]);
    browser.fill("#override-filter", "plain=user200");
    browser.expect("#overrides a", &["shop: plain=user200"]);
    browser.expect("#override-count", &["1 of 230"]);
}

#[test]
fn a_failure_shows_beside_its_button_on_a_phone_too() {
    let redis = Redis::start();
    let weir = Weir::serve(RULES).store(&redis.url()).start();
    let browser = Browser::open(&link(&weir, "user", "a"));
    browser.set_width(380);
    browser.expect_within("#usage", "hourly");
    drop(redis);
    for (button, place) in [("#set-override", "#override-form"), ("#reset", "#standing")] {
        browser.click(button);
        if button == "#reset" {
            browser.click("#confirm-yes");
        }
        browser.expect_within(&format!("{place} #subject-error"), "the store failed");
        browser.expect_true(&format!(
            "[...document.querySelectorAll('{button}, #subject-error')]
                .map((each) => each.getBoundingClientRect())
                .every((box) => box.top >= 0 && box.bottom <= innerHeight)"
        ));
    }
}
