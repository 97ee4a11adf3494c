//! The rule table: its order, its filter and the keyboard's focus.

use super::browser::{Browser, ENTER};
use crate::support::wait::eventually;
use crate::support::weir::Weir;
use crate::support::wire::descriptor;

const RULES: &str = "
domain: shop
descriptors:
  - { key: idle, rate_limit: { unit: day, requests_per_unit: 0 } }
  - { key: busy, rate_limit: { unit: day, requests_per_unit: 0 } }
  - { key: remote_address, cidr: 10.0.0.0/8, rate_limit: { unit: hour, requests_per_unit: 7 } }
  - { key: path, value: LONG, rate_limit: { unit: minute, requests_per_unit: 9, name: long } }
";

fn start() -> (Weir, String) {
    let long = "/é".repeat(100);
    (Weir::serve(&RULES.replace("LONG", &long)).start(), long)
}

#[test]
fn the_rule_that_is_denying_now_comes_first_and_the_focus_follows_its_row() {
    let (weir, _) = start();
    let client = weir.client();
    for _ in 0..5 {
        client.ask("shop", vec![descriptor("idle", "a"); 1000]);
    }
    let browser = Browser::open(&weir.admin_url("/"));
    browser.click("#order [value=most_denied]");
    browser.expect_within("#tree .totals", "0 / 5,000");
    browser.evaluate("document.querySelector('#tree .rule button').focus()");
    eventually("the busy rule is first", || {
        client.hit("shop", descriptor("busy", "a"));
        browser.texts("#tree .rule button")[0] == "busy"
    });
    browser.expect("#tree :focus", &["idle"]);

    weir.write("rules/rules.yaml", RULES.replace("idle", "other"));
    browser.expect_true("document.activeElement.id === 'filter'");
}

#[test]
fn each_row_is_found_by_its_own_text_and_a_long_value_opens_whole() {
    let (weir, long) = start();
    let browser = Browser::open(&weir.admin_url("/"));
    browser.expect("#page", &["4 rules"]);
    for (rule, limit) in browser
        .texts("#tree .rule th")
        .iter()
        .zip(browser.texts("#tree .limits"))
    {
        browser.fill("#filter", &format!("domain shop {rule} {limit}"));
        browser.expect("#tree .rule th", &[rule]);
    }
    browser.click("#tree .rule button");
    browser.expect("#found-name", &[&format!("shop: path={long}")]);
    browser.expect_within("#usage", "Remaining 9");
}

#[test]
fn the_most_denied_rule_comes_before_its_parent_and_is_found_by_its_name_in_the_metrics() {
    let rules = "
domain: shop
descriptors:
  - { key: trial, shadow_mode: true, rate_limit: { unit: day, requests_per_unit: 0 } }
  - key: user
    rate_limit: { unit: day, requests_per_unit: 9 }
    descriptors:
      - { key: path, value: /login, rate_limit: { unit: day, requests_per_unit: 0 } }";
    let weir = Weir::serve(rules).start();
    weir.client()
        .hit("shop", descriptor("user", "a").and("path", "/login"));
    weir.client().ask("shop", vec![descriptor("trial", "a"); 5]);
    let browser = Browser::open(&weir.admin_url("/"));
    browser.click("#order [value=most_denied]");
    browser.expect("#tree .rule th", &["user › path = /login", "trial", "user"]);
    browser.fill("#filter", "user.path_/login");
    browser.expect("#tree .rule th", &["user › path = /login"]);
}

#[test]
fn paging_starts_at_the_top_and_a_reload_and_going_back_keep_the_place() {
    let rule = |n| format!("- {{key: k, value: v{n}, rate_limit: {{unlimited: true}}}}\n");
    let rules: String = (0..250).map(rule).collect();
    let weir = Weir::serve(&format!("domain: shop\ndescriptors:\n{rules}")).start();
    let browser = Browser::open(&weir.admin_url("/"));
    browser.click("#next-page");
    browser.expect_within("#page", "page 2 of 3");
    browser.expect_true("document.querySelector('#tree .rule').getBoundingClientRect().top >= 0");

    browser.fill("#filter", "k=v249");
    browser.expect("#tree .rule th", &["k = v249"]);
    browser.navigate("refresh");
    browser.expect("#tree .rule th", &["k = v249"]);
    browser.evaluate("document.querySelector('#tree .rule button').focus()");
    browser.press(&[ENTER]);
    browser.expect("#subject-view :focus", &["Subject"]);
    browser.navigate("back");
    browser.expect("#tree :focus", &["k = v249"]);
}

#[test]
fn with_large_text_on_a_phone_no_tab_breaks_in_mid_word() {
    let (weir, _) = start();
    let browser = Browser::open(&weir.admin_url("/"));
    browser.set_width(380);
    browser.evaluate("document.body.style.fontSize = '28px'");
    browser.expect_true(
        "[...document.querySelectorAll('nav a')]
            .map((tab) => tab.getBoundingClientRect())
            .every((box) => box.height < 2 * 28 * 1.5 && box.right <= 380)",
    );
}
