//! The rule table: its order, its filter and the keyboard's focus.

use super::browser::Browser;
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
