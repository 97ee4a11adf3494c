//! Rules: what a file says, its validation, and the immutable tree that descriptors are matched against.
//!
//! Text becomes a `yaml` tree, `read` turns that into a `spec`, and `compile` turns specs into a `RuleSet`.
//! Each stage carries on after a problem, so that one run reports them all.

mod address;
#[cfg(feature = "server")]
pub(crate) mod cases;
mod compile;
mod explain;
mod fields;
mod holds;
mod networks;
mod normalize;
mod on_deny;
mod pattern;
mod pattern_list;
mod problem;
mod reach;
mod read;
mod rule;
#[cfg(test)]
mod schema;
pub(crate) mod spec;
#[cfg(test)]
mod tests;
mod tree;
mod unordered;
mod wording;
mod yaml;

pub(crate) use address::{canonical_address, client_network, parse_network};
pub(crate) use compile::{LimitDefaults, Loaded, Options, compile};
pub(crate) use explain::{Explanation, descriptor_text, limit_text};
pub(crate) use fields::Choice;
pub(crate) use on_deny::{Blanks, OnDeny};
pub(crate) use problem::{Problem, Problems, Severity};
pub(crate) use reach::Values;
#[cfg(feature = "server")]
pub(crate) use read::suite::load_suite;
pub(crate) use rule::{NamedLimit, Place, Rule, Selector, Step};
pub(crate) use tree::{Domain, RuleSet};
pub(crate) use wording::{escape, quoted, shown, suggestion};

use crate::model::ValueDigest;

/// The most that all rule files may hold together.
pub(crate) const MAX_BYTES: usize = 16 << 20;
const MAX_RULES: usize = 100_000;
const MAX_LEVELS: usize = 24;

/// Loads one file's text. `name` stands for the file in problems.
pub(crate) fn load_text(name: &str, text: &str, options: &Options) -> Result<Loaded, Problems> {
    load_files([(name, text.as_bytes())], options)
}

/// Loads the names and contents of several files as one set of rules.
pub(crate) fn load_files<'a>(
    files: impl IntoIterator<Item = (&'a str, &'a [u8])>,
    options: &Options,
) -> Result<Loaded, Problems> {
    let mut problems = Problems::default();
    let mut budget = yaml::Budget::default();
    let mut domains = Vec::new();
    let (mut bytes, mut first_suite, mut digests) = (0, None, Vec::new());
    for (name, content) in files {
        bytes += content.len();
        if bytes > MAX_BYTES {
            problems.error(Place::whole(name), too_many_bytes());
            return Err(problems);
        }
        match read::file(name, content, &mut budget, &mut problems) {
            Some(specs) => {
                domains.extend(specs);
                digests.push(ValueDigest::of(content));
            }
            None => first_suite = first_suite.or(Some(name)),
        }
    }
    if let Some(name) = first_suite.filter(|_| domains.is_empty() && !problems.has_errors()) {
        problems.error(
            Place::whole(name),
            "this is a file for `weir test`, and there are no rules beside it",
        );
    }
    compile::compile_after(problems, domains, options).map(|loaded| loaded.read_from(digests))
}

pub(crate) fn too_many_bytes() -> String {
    format!("rule files may hold at most {} MiB in all", MAX_BYTES >> 20)
}
