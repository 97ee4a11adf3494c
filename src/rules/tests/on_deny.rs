//! `on_deny`: which rule gets which, what is filled in, and what is refused.

use super::problems::{assert_only, warnings};
use super::{file, load, load_error};
use crate::rules::Placeholders;

const BLANKS: Placeholders = Placeholders {
    retry_after: 7,
    limit: 5,
    name: "<é> {limit}\"",
};

fn with(on_deny: &str) -> String {
    file([format!("key: k, LIMIT, on_deny: {{{on_deny}}}")])
}

#[test]
fn a_rule_has_its_own_or_else_that_of_its_document() {
    let first = file(["key: a, LIMIT, on_deny: {body: own}, descriptors: [{key: b, LIMIT}]"]);
    let rules = load(&format!(
        "{first}on_deny: {{body: shared}}\n---\n{}",
        file(["key: c, LIMIT"])
    ))
    .rules;
    let bodies: Vec<_> = rules
        .rules()
        .iter()
        .map(|rule| Some(rule.on_deny.as_ref()?.body(BLANKS)))
        .collect();
    assert_eq!(bodies, [Some("own".into()), Some("shared".into()), None]);
}

#[test]
fn what_is_filled_in_is_escaped_for_its_place() {
    for (content_type, body, expected) in [
        (
            "text/plain",
            "{name} {limit} {retry_after} {}",
            "<é> {limit}\" 5 7 {}",
        ),
        (
            "application/problem+json",
            r#"{"n": "{name}", "s":{retry_after}}"#,
            r#"{"n": "<é> {limit}\"", "s":7}"#,
        ),
        (
            "text/HTML; charset=utf-8",
            "<p>{name}",
            "<p>&lt;é&gt; {limit}&#34;",
        ),
    ] {
        let rules = load(&with(&format!(
            "body: '{body}', headers: {{Content-Type: {content_type}, x: '{{name}}'}}"
        )))
        .rules;
        let on_deny = rules.rules()[0].on_deny.as_ref().unwrap();
        assert_eq!(on_deny.body(BLANKS), expected);
        assert_eq!(
            on_deny.headers(BLANKS).last(),
            Some(("x".into(), "%3C%C3%A9%3E {limit}%22".into()))
        );
    }
}

#[test]
fn a_template_that_would_break_the_response_is_refused() {
    for (fields, cause) in [
        (
            r#"headers: {x: "a\r\nset-cookie: b"}"#,
            r"has `\r`, but must be one line of ASCII",
        ),
        (r#"headers: {x: "a\0"}"#, "one line of ASCII"),
        ("headers: {'a b': c}", "not a header's name"),
        ("headers: {':status': 200}", "not a header's name"),
        ("headers: {Content-Length: 5}", "for Envoy to set"),
        ("headers: {x: a, X: b}", "set twice"),
        ("headers: {retry-after: {retry_after}}", "needs quotes"),
        ("headers: {x: '{user}'}", "`{user}` cannot be filled in"),
        ("body: '{retry-after}'", "did you mean `retry_after`?"),
        ("body: {error: slow}", "needs quotes"),
        (
            r#"body: '{"n": {name}}', headers: {content-type: application/json}"#,
            "not the JSON",
        ),
        (&format!("body: {}", "x".repeat(20_000)), "at most 16 KiB"),
        (
            &format!("headers: {{x: {}}}", "x".repeat(9000)),
            "8 KiB in all",
        ),
    ] {
        assert_only(&load_error(&with(fields)), 3, cause);
    }
    assert_only(&warnings(&with(r#"body: '{"a": 1}'"#)), 3, "as text/plain");
    assert_only(
        &warnings(&file(["key: k, on_deny: {body: x}"])),
        3,
        "does nothing without a limit",
    );
}
