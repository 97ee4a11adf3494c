//! Loading and matching, from text to the rule that a descriptor reaches.

mod explaining;
mod forms;
mod matching;
mod on_deny;
mod problems;
mod schema;
mod sizes;
mod spelling;
#[cfg(feature = "server")]
mod suite_schema;

use super::{Loaded, Options, Rule, RuleSet, load_text};
use crate::model::Entry;

const EVERY_FIELD: &str = include_str!("../../tests/fixtures/rules/every-field.yaml");

/// A file of the domain `d`, with the first descriptor on line 3. `LIMIT` stands for some limit.
fn file<S: AsRef<str>>(descriptors: impl IntoIterator<Item = S>) -> String {
    let lines = descriptors
        .into_iter()
        .map(|fields| format!("- {{{}}}\n", fields.as_ref()));
    let text = "domain: d\ndescriptors:\n".to_owned() + &lines.collect::<String>();
    text.replace("LIMIT", "rate_limit: {unit: day, requests_per_unit: 1}")
}

#[track_caller]
fn load(text: &str) -> Loaded {
    load_text("f", text, &Options::default()).unwrap_or_else(|problems| panic!("{problems}"))
}

#[track_caller]
fn load_error(text: &str) -> String {
    load_text("f", text, &Options::default())
        .map(|_| ())
        .expect_err("it loaded")
        .to_string()
}

/// From `key=value,key=value`.
fn entries(descriptor: &str) -> Vec<Entry> {
    descriptor
        .split(',')
        .filter_map(|entry| entry.split_once('='))
        .map(|(key, value)| Entry::new(key, value))
        .collect()
}

/// In the first domain.
fn reach<'r>(rules: &'r RuleSet, entries: &[Entry]) -> Option<&'r Rule> {
    let domain = rules.domains().next()?;
    domain
        .find(&domain.normalize(entries))
        .map(|id| &rules.rules()[id])
}

fn line(rules: &RuleSet, descriptor: &str) -> Option<u32> {
    reach(rules, &entries(descriptor)).map(|rule| rule.place.line)
}
