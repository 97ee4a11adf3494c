//! A client's page when it has several overrides, and when colleagues change them meanwhile.

use serde_json::{Value, json};

use super::browser::{Browser, ENTER, TAB};
use crate::support::api::{get, ok, post, shop, with};
use crate::support::http;
use crate::support::weir::Weir;
use crate::support::wire::descriptor;

const RULES: &str = "
domain: shop
descriptors:
  - key: user
    rate_limits:
      - { name: burst, unit: hour, requests_per_unit: 10, align: first_hit }
      - { name: monthly, unit: month, requests_per_unit: 1000, align: first_hit }
  - key: unnamed
    rate_limits:
      - { unit: hour, requests_per_unit: 3 }
      - { unit: day, requests_per_unit: 7 }
  - key: pool
    value: 'p*'
    share_threshold: true
    rate_limit: { unit: hour, requests_per_unit: 5, align: first_hit }
";

fn open(weir: &Weir, key: &str, value: &str) -> Browser {
    let link = format!("/#subject?domain=shop&key={key}&value={value}");
    let browser = Browser::open(&weir.admin_url(&link));
    browser.expect_within("#usage", "Remaining");
    browser
}

fn set_for_ann(weir: &Weir, terms: Value) -> Value {
    ok(post(weir, "/config", &with(shop("user", "ann"), terms)))
}

fn total(weir: &Weir) -> Value {
    ok(get(weir, "/config"))["total"].take()
}

fn field(browser: &Browser, id: &str) -> Value {
    browser.evaluate(&format!("document.getElementById('{id}').value"))
}

#[test]
fn each_number_is_explained_and_each_override_ends_alone_on_a_desktop_and_a_phone() {
    for width in [1400, 380] {
        let weir = Weir::serve(RULES).start();
        let plan = with(
            shop("user", "ann"),
            json!({"limit_name": "monthly", "limit": 5000}),
        );
        let sync = http::build("PUT", &weir.admin_url("/config/sets/billing"));
        ok(http::send(sync.json(&json!({"overrides": [plan]}))));
        let browser = open(&weir, "user", "ann");
        browser.set_width(width);

        browser.fill("#override-limit", "50");
        browser.expect_within("#override-preview", "sets “burst” at 50 for shop: user=ann");
        browser.press(&[ENTER]);
        browser.expect_within("#usage", "burst: 50 per hour");
        browser.click("#override-kind [value='add:monthly']");
        browser.fill("#override-add", &format!("7{ENTER}"));
        browser.expect_within("#usage", "monthly: 5,007 per month");
        let steps = browser.texts("#usage .limit:nth-child(2) li");
        assert_eq!(steps[0], "Rule 1,000 per month");
        assert!(
            steps[1].contains("5,000 with no expiry · set in the set “billing” by"),
            "{steps:?}"
        );
        assert!(
            steps[2].contains("top-up of 7 on “monthly” until"),
            "{steps:?}"
        );
        browser.click("#block");
        browser.expect("#usage dd", &["Blocked"]);
        browser.expect("#covering .tag.warning", &["under a block"; 3]);
        browser.assert_clean();
        browser.set_width(width);

        for (words, left, titles) in [
            ("“burst” at 50", 3, ["burst: 10 per", "monthly: 5,007 per"]),
            ("blocked", 2, ["burst: 10 per", "Remaining 5,007"]),
            (
                "“monthly” at 5,000",
                1,
                ["burst: 10 per", "monthly: 1,007 per"],
            ),
            ("top-up", 0, ["burst: 10 per", "monthly: 1,000 per"]),
        ] {
            browser.click(&format!("#covering .danger[aria-label*='{words}']"));
            for title in titles {
                browser.expect_within("#usage", title);
            }
            assert_eq!(total(&weir), left);
        }
    }
}

#[test]
fn an_undo_leaves_a_colleagues_block_and_refuses_to_take_back_a_colleagues_change() {
    let weir = Weir::serve(RULES).start();
    let browser = open(&weir, "user", "ann");
    browser.fill("#override-limit", &format!("50{ENTER}"));
    browser.expect_within("#usage", "burst: 50 per hour");
    set_for_ann(&weir, json!({"block": true}));
    browser.click("#undo");
    browser.expect_within("#usage", "burst: 10 per hour");
    browser.expect("#usage dd", &["Blocked"]);

    browser.fill("#override-limit", &format!("60{ENTER}"));
    browser.expect_within("#subject-done", "But the block of shop: user=ann");
    set_for_ann(
        &weir,
        json!({"limit_name": "burst", "limit": 70, "expires_in_seconds": 900}),
    );
    browser.click("#undo");
    browser.expect_within("#subject-error", "changed meanwhile");
    browser.expect_within("#usage", "burst: 70 per hour");
}

#[test]
fn a_block_has_its_own_expiry_and_reason_and_leaves_the_form_as_it_was() {
    let weir = Weir::serve(RULES).start();
    set_for_ann(
        &weir,
        json!({"limit_name": "monthly", "limit": 5000, "reason": "gold plan"}),
    );
    let browser = open(&weir, "user", "ann");
    browser.click("#block");
    browser.expect("#usage dd", &["Blocked"]);
    let block = ok(get(&weir, "/config?blocks=true"))["overrides"][0].take();
    assert!(
        block["expires_at"].is_string() && block["reason"].is_null(),
        "{block}"
    );
    let form = ["override-kind", "override-limit"].map(|id| field(&browser, id));
    assert_eq!(form, ["limit:monthly", "5000"]);
    browser.fill("#override-filter", "blocked");
    browser.expect("#override-count", &["1 of 2"]);
}

#[test]
fn an_edited_descriptor_must_be_looked_up_and_blocking_everyone_asks_first_by_keyboard() {
    let weir = Weir::serve(RULES).start();
    let browser = open(&weir, "user", "ann");
    browser.click("#entries option[value=any]");
    browser.expect_within("#edited", "Look it up");
    browser.expect_true("document.querySelector('#block').matches(':disabled')");
    browser.click("#look-up");
    browser.expect("#found-name", &["shop: any user"]);

    browser.fill("#block-reason", &format!("attack{ENTER}"));
    browser.expect_within("#confirm", "denies every call of shop: any user");
    browser.expect("#confirm :focus", &["Cancel"]);
    browser.press(&[ENTER]);
    browser.expect_true("document.activeElement.id === 'block-reason'");
    browser.expect_true("!document.querySelector('#block').ariaBusy");
    assert_eq!(total(&weir), 0);
    browser.press(&[ENTER]);
    browser.expect("#confirm :focus", &["Cancel"]);
    browser.press(&[TAB, ENTER]);
    browser.expect("#usage dd", &["Blocked"]);
    assert!(
        !weir
            .client()
            .hit("shop", descriptor("user", "bob"))
            .allowed()
    );
}

#[test]
fn the_form_starts_from_a_wider_override_and_keeps_what_is_typed_when_a_colleague_sets_one() {
    let weir = Weir::serve(RULES).start();
    let everyone = json!({"domain": "shop", "entries": [{"key": "user", "any": true}], "scale": 3});
    ok(post(&weir, "/config", &everyone));
    let browser = open(&weir, "user", "ann");
    assert_eq!(field(&browser, "override-limit"), "30");
    browser.fill("#override-limit", "4");
    set_for_ann(
        &weir,
        json!({"limit_name": "burst", "limit": 70, "expires_in_seconds": 900}),
    );
    browser.expect_within("#override-preview", "replaces “burst” at 70");
    assert_eq!(field(&browser, "override-limit"), "4");
}

#[test]
fn a_limit_with_no_name_is_raised_and_an_override_that_ends_is_called_expired() {
    let weir = Weir::serve(RULES).start();
    let browser = open(&weir, "unnamed", "a");
    browser.click("#override-kind [value='limit:7-per-86400s']");
    browser.fill("#override-limit", &format!("70{ENTER}"));
    browser.expect_within("#usage", "70 per day");
    browser.expect_within("#usage", "3 per hour");

    // It is renewed until the page has seen it.
    crate::support::wait::eventually("the page lists it", || {
        set_for_ann(&weir, json!({"block": true, "expires_in_seconds": 2}));
        browser.texts("#overrides .block").len() == 1
    });
    browser.expect("#overrides .gone .danger", &["Expired"]);
}

#[test]
fn a_reset_says_what_it_clears_and_asks_before_clearing_several_limits_or_clients() {
    let weir = Weir::serve(RULES).start();
    weir.client().hit("shop", descriptor("user", "ann").cost(4));
    weir.client().hit("shop", descriptor("pool", "p1").cost(4));
    let browser = open(&weir, "user", "ann");
    browser.click("#reset");
    browser.expect_within(
        "#confirm",
        "clears “burst” and “monthly” for shop: user=ann",
    );
    browser.click("#confirm-no");
    browser.click("#reset-limit [value=burst]");
    browser.click("#reset");
    browser.expect_within("#usage", "Remaining 10 Used 0");
    browser.expect_within("#usage", "Remaining 996 Used 4");

    browser.visit(&weir.admin_url("/#subject?domain=shop&key=pool&value=p2"));
    browser.expect_within("#usage", "Remaining 1 Used 4");
    browser.click("#reset");
    browser.expect_within("#confirm", "every client that shares its counter");
    browser.click("#confirm-yes");
    browser.expect_within("#usage", "Remaining 5 Used 0");
}
