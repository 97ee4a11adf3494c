//! The Clients view: searching, narrowing, and telling denials from shadow mode.

use serde_json::json;

use super::browser::Browser;
use crate::support::wait::eventually;
use crate::support::weir::Weir;
use crate::support::wire::descriptor;

const RULES: &str = "
domain: shop
descriptors:
  - key: user
    rate_limits:
      - { name: burst, unit: hour, requests_per_unit: 1, align: first_hit }
      - { name: monthly, unit: month, requests_per_unit: 1, align: first_hit }
  - { key: trial, shadow_mode: true, rate_limit: { unit: year, requests_per_unit: 1 } }
  - { key: slots, rate_limit: { concurrent: 1 } }
";

fn call_twice(weir: &Weir, key: &str, value: &str) {
    for _ in 0..2 {
        weir.client().hit("shop", descriptor(key, value));
    }
}

#[test]
fn clients_are_searched_for_and_the_list_and_its_file_are_narrowed_to_one_limit() {
    let weir = Weir::serve(RULES).start();
    let browser = Browser::open(&weir.admin_url("/#clients"));
    browser.expect_within("#top-note", "Nobody was denied.");
    call_twice(&weir, "user", "annabelle");
    call_twice(&weir, "user", "bob");
    for (id, text) in [
        ("#clients-domain", "shop"),
        ("#clients-filter", "annabelle"),
    ] {
        browser.click(id);
        // Each letter comes at about the time that the search for the last one starts.
        browser.type_slowly(text, 195);
        assert_eq!(
            browser.evaluate(&format!("document.querySelector('{id}').value")),
            text
        );
    }
    browser.expect("#top a", &["shop: user=annabelle"]);

    browser.fill("#counters-limit", "monthly");
    browser.click("#list-counters");
    browser.expect(
        "#counters th",
        &["shop: user=annabelle monthly: 1 per month"],
    );
    browser.expect_within("#counters-age", "s ago");
    let folder = tempfile::tempdir().unwrap();
    let downloads = json!({"behavior": "allow", "downloadPath": folder.path()});
    browser.devtools("Browser.setDownloadBehavior", downloads);
    browser.click("#save-counters");
    eventually("the file has that one counter", || {
        let saved = std::fs::read_to_string(folder.path().join("counters.csv"));
        saved.is_ok_and(|text| text.lines().count() == 2 && text.contains("annabelle,user,monthly"))
    });
    browser.assert_clean();
}

#[test]
fn shadow_mode_is_not_shown_as_denial_and_full_slots_promise_no_time() {
    let weir = Weir::serve(RULES).start();
    let browser = Browser::open(&weir.admin_url("/#rules?filter=trial"));
    call_twice(&weir, "trial", "a");
    call_twice(&weir, "slots", "a");
    browser.expect("#tree .totals", &["1 / 0 1 shadow"]);

    browser.click("nav [href='#clients']");
    browser.expect("#top .warning", &["1 shadow"]);
    browser.expect("#top .denied", &["1"]);
    browser.click("#list-counters");
    browser.expect_within("#counters tr", "1 in flight 1 of 1 as calls end");
    browser.click("#top a[href*=trial]");
    browser.expect_within(
        "#usage",
        "Shadow mode: calls are counted, and none is denied",
    );
    browser.expect("#usage .denied", &[]);
}
